"""Saving and loading with an executor's scope, by Fluid's names; and converting to ONNX."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from headrace.core.backends.base import HostArray
from headrace.core.executor import Executor
from headrace.core.ir.defaults import default_main_program
from headrace.core.ir.program import Program
from headrace.core.ir.variable import Parameter, Variable
from headrace.core.saving.folder import MANIFEST, open_model, write_model
from headrace.core.saving.inference import Outputs, for_inference
from headrace.core.saving.opening import WEIGHTS, open_saved
from headrace.core.saving.saved import AnyPath, ModelFileError, as_path, held_tensors
from headrace.core.saving.weights import open_weights, write_tensors
from headrace.core.scope import global_scope

__all__ = [
    "export_onnx",
    "load_inference_model",
    "load_params",
    "load_persistables",
    "load_vars",
    "read_weights",
    "save_inference_model",
    "save_params",
    "save_persistables",
    "save_vars",
]

Predicate = Callable[[Variable], bool]


def save_vars(
    executor: Executor,
    dirname: AnyPath,
    main_program: Program | None = None,
    vars: Iterable[Variable | str] | None = None,
    predicate: Predicate | None = None,
    filename: str | None = None,
) -> None:
    """Save `vars`, or the persistable variables that `predicate` chooses, as one safetensors file.

    With no `filename`, other variables that were saved to this folder stay, as they do in Fluid.
    """
    chosen = held_tensors(_chosen(main_program, vars, predicate), global_scope())
    path, earlier = as_path(dirname) / (filename or WEIGHTS), None
    with ExitStack() as stack:
        if not filename:
            with suppress(ModelFileError):
                earlier = stack.enter_context(open_weights(path))
        write_tensors(path, chosen, earlier)


def load_vars(
    executor: Executor,
    dirname: AnyPath,
    main_program: Program | None = None,
    vars: Iterable[Variable | str] | None = None,
    predicate: Predicate | None = None,
    filename: str | None = None,
) -> None:
    """Load what `save_vars` would save. If any is missing, misshapen or damaged, none changes."""
    with open_saved(_source(as_path(dirname), filename)) as saved:
        variables = _chosen(main_program, vars, predicate)
        saved.load(variables, global_scope(), executor.backend)


def save_params(
    executor: Executor,
    dirname: AnyPath,
    main_program: Program | None = None,
    filename: str | None = None,
) -> None:
    """Save the parameters, in the order of their creation."""
    save_vars(executor, dirname, main_program, None, _is_parameter, filename)


def load_params(
    executor: Executor,
    dirname: AnyPath,
    main_program: Program | None = None,
    filename: str | None = None,
) -> None:
    """Load the parameters, from saved ones or from an exported model."""
    load_vars(executor, dirname, main_program, None, _is_parameter, filename)


def save_persistables(
    executor: Executor,
    dirname: AnyPath,
    main_program: Program | None = None,
    filename: str | None = None,
) -> None:
    """Save the parameters and all other state, such as the optimizer's."""
    save_vars(executor, dirname, main_program, filename=filename)


def load_persistables(
    executor: Executor,
    dirname: AnyPath,
    main_program: Program | None = None,
    filename: str | None = None,
) -> None:
    """Load the parameters and all other state, such as the optimizer's."""
    load_vars(executor, dirname, main_program, filename=filename)


def save_inference_model(
    dirname: AnyPath,
    feeded_var_names: Sequence[str] | str,
    target_vars: Outputs,
    executor: Executor,
    main_program: Program | None = None,
    model_filename: str | None = None,
    params_filename: str | None = None,
    export_for_deployment: bool = True,
) -> list[str]:
    """Export what computes the targets from the fed variables, and return the targets' names.

    The last three arguments are Fluid's, and change nothing: the format names its own files.
    """
    fed = [feeded_var_names] if isinstance(feeded_var_names, str) else list(feeded_var_names)
    model = for_inference(main_program or default_main_program(), target_vars, fed)
    write_model(as_path(dirname), model, held_tensors(model.weights, global_scope()))
    return model.outputs


def load_inference_model(
    dirname: AnyPath,
    executor: Executor,
    model_filename: str | None = None,
    params_filename: str | None = None,
) -> tuple[Program, list[str], list[Variable]]:
    """Load an export's weights into the scope. Returns its program, feed names and fetches."""
    with open_model(as_path(dirname)) as folder:
        model = folder.model()
        folder.load(model.weights, global_scope(), executor.backend)
    return model.program, model.inputs, list(map(model.program.global_block().var, model.outputs))


def read_weights(path: AnyPath) -> dict[str, HostArray]:
    """The arrays of a safetensors file or an exported model, in the order of their saving.

    A hash table is its rows and, under its name followed by "@ids", their ids.
    """
    with open_saved(as_path(path)) as saved:
        return {key: x for name in saved.types for key, x in saved.arrays(name).items()}


def export_onnx(dirname: AnyPath, path: AnyPath) -> None:
    """Convert the exported model in `dirname` to an ONNX file."""
    try:
        from headrace.core.onnx.model import write_onnx
    except ModuleNotFoundError as error:
        raise ImportError(f"{error}; install it with: pip install 'headrace[onnx]'") from None
    with open_model(as_path(dirname)) as folder:
        write_onnx(folder, as_path(path))


def _source(folder: Path, filename: str | None) -> Path:
    """An export has no file by the name that Fluid's `params_filename` gave."""
    if filename and ((folder / filename).exists() or not (folder / MANIFEST).exists()):
        return folder / filename
    return folder


def _is_parameter(variable: Variable) -> bool:
    return isinstance(variable, Parameter)


def _chosen(
    program: Program | None, listed: Iterable[Variable | str] | None, predicate: Predicate | None
) -> list[Variable]:
    block = (program or default_main_program()).global_block()
    if listed is not None:
        return [block.var(x) if isinstance(x, str) else x for x in listed]
    borrowed = {name for op in block.ops if op.type == "recv" for name in op.output("Out")}
    kept = [x for x in block.vars.values() if x.persistable or x.name in borrowed]
    return [x for x in kept if predicate is None or predicate(x)]
