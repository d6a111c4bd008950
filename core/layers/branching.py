"""Conditionals, and printing.

A branch is a `While` that runs at most once, so one that is not taken is not computed, raises
nothing and gives no gradient. To choose for each sample, use `where` or `IfElse`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Self, TypeAlias

from headrace.core.errors import Origin, Site
from headrace.core.ir.variable import Variable, VarType
from headrace.core.layers.arithmetic import equal, logical_and, logical_not
from headrace.core.layers.control_flow import While
from headrace.core.layers.helper import call, current_block, variable
from headrace.core.layers.tensor import assign, fill_constant

__all__ = ["IfElse", "Print", "Switch", "case", "cond", "switch_case", "while_loop"]

_Branch: TypeAlias = Callable[[], Any]  # Returns None, a Variable, or lists and tuples of those.


class Switch:
    """Runs the block of the first `case` that holds, or else that of `default`.

    The blocks `assign` to variables that were made before them.
    """

    def __init__(self, name: str | None = None) -> None:
        self._none_yet = fill_constant([1], "bool", True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    @contextmanager
    def case(self, condition: Variable) -> Iterator[None]:
        if variable(condition, "a branch").dtype != bool or set(condition.shape or ()) != {1}:
            raise TypeError(
                f"a branch's condition must be bool[1], not {condition.describe()}; "
                "to choose for each sample, use layers.where"
            )
        taken = logical_and(self._none_yet, condition)
        self._none_yet = logical_and(self._none_yet, logical_not(condition))
        with While(taken).block():
            yield
            fill_constant(taken.shape or (), "bool", False, out=taken)

    def default(self) -> AbstractContextManager[None]:
        return self.case(self._none_yet)


class IfElse:
    """Sends each row to one of two blocks, by a column `cond`, and puts their outputs together.

    choice = IfElse(x > 0)
    with choice.true_block():
        choice.output(sqrt(choice.input(x)))
    with choice.false_block():
        choice.output(-choice.input(x))
    [y] = choice()
    """

    def __init__(self, cond: Variable, name: str | None = None) -> None:
        self._condition, self._name = variable(cond, "IfElse"), name
        self._side: bool | None = None
        self._outputs: dict[bool, list[Variable]] = {True: [], False: []}

    def true_block(self) -> AbstractContextManager[None]:
        return self._block(True)

    def false_block(self) -> AbstractContextManager[None]:
        return self._block(False)

    def input(self, x: Variable) -> Variable:
        """The rows of `x` that go to this block. There may be none."""
        return call("rows_where", x, self._condition, holds=self._inside("input"), name=self._name)

    def output(self, *outs: Variable) -> None:
        self._outputs[self._inside("output")] += outs

    def __call__(self) -> list[Variable]:
        """If only one block has outputs, they have just its rows."""
        true, false = self._outputs[True], self._outputs[False]
        if not (true or false) or (true and false and len(true) != len(false)):
            raise ValueError(f"the blocks of an IfElse have {len(true)} and {len(false)} outputs")
        merged = partial(call, "merge_rows", self._condition, name=self._name)
        return list(map(merged, true, false) if true and false else true or false)

    @contextmanager
    def _block(self, side: bool) -> Iterator[None]:
        if self._side is not None:
            raise ValueError("the blocks of one IfElse cannot be nested")
        self._side = side
        try:
            yield
        finally:
            self._side = None

    def _inside(self, method: str) -> bool:
        if self._side is None:
            raise ValueError(f"IfElse.{method} can be called only in true_block or false_block")
        return self._side


def case(
    pred_fn_pairs: Sequence[tuple[Variable, _Branch]],
    default: _Branch | None = None,
    name: str | None = None,
) -> Any:
    """What the first function whose condition holds returns. The last serves as the default."""
    pairs, switch, outside = list(pred_fn_pairs), Switch(), current_block()
    default = default or pairs.pop()[1]
    site, results = Site("cond", (), Origin.of_caller()), None

    def vacancy(x: Variable) -> Variable:
        with outside.program.building_in(outside):
            return call(
                "vacant", shape=x.shape, dtype=x.dtype.name, lod_level=x.lod_level, name=name
            )

    for k, (condition, branch) in enumerate([*pairs, (None, default)]):
        with switch.default() if condition is None else switch.case(condition):
            returned = branch()
            results = results if k else _mapped(vacancy, returned)
            if _mapped(_kind, returned) != _mapped(_kind, results):
                described = (_mapped(Variable.describe, x) for x in (results, returned))
                raise site.error("one branch returns {}, but another {}".format(*described))
            for value, result in zip(_leaves(returned), _leaves(results), strict=True):
                assign(value, result)
    return results


def cond(
    pred: Variable,
    true_fn: _Branch | None = None,
    false_fn: _Branch | None = None,
    name: str | None = None,
) -> Any:
    """What `true_fn` returns if `pred`, one bool, holds as the program runs, or else `false_fn`."""
    return case([(pred, true_fn or _nothing)], false_fn or _nothing, name)


def switch_case(
    branch_index: Variable,
    branch_fns: Mapping[int, _Branch] | Sequence[tuple[int, _Branch] | _Branch],
    default: _Branch | None = None,
    name: str | None = None,
) -> Any:
    """What the function of that number returns. The highest serves as the default."""
    if not isinstance(branch_fns, Mapping):
        branch_fns = dict(x if isinstance(x, tuple) else (k, x) for k, x in enumerate(branch_fns))
    numbered = partial(fill_constant, [1], variable(branch_index, "switch_case").dtype)
    pairs = [(equal(branch_index, numbered(k)), branch_fns[k]) for k in sorted(branch_fns)]
    return case(pairs, default, name)


def while_loop(
    cond: Callable[..., Variable],
    body: Callable[..., Any],
    loop_vars: Sequence[Variable],
    is_test: bool = False,
    name: str | None = None,
) -> list[Variable]:
    """Replaces `loop_vars` by `body(*loop_vars)` for as long as `cond(*loop_vars)` holds."""
    state: list[Variable] = _mapped(_carried, list(loop_vars))
    running = assign(cond(*state))
    with While(running).block():
        # Copies first, since the body may return its arguments in another order.
        new, old = _leaves(_mapped(_carried, body(*state))), _leaves(state)
        if len(new) != len(old):
            raise ValueError(f"the body must return {len(old)} variables, not {len(new)}")
        for value, target in zip(new, old, strict=True):
            if value is not target:
                assign(value, target)
        assign(cond(*state), running)
    return state


def Print(
    input: Variable,
    first_n: int = -1,
    message: str | None = None,
    summarize: int = 20,
    print_tensor_name: bool = True,
    print_tensor_type: bool = True,
    print_tensor_shape: bool = True,
    print_tensor_lod: bool = True,
    print_phase: str = "both",
) -> Variable:
    """Prints `summarize` values in each of the `first_n` runs; -1 is all. Returns `input`.

    If the loss is computed from what it returns, it prints the gradient too.
    """
    name = variable(input, "Print").name if print_tensor_name else None
    title = " ".join(filter(None, [message, name]))
    return call(
        "print", input, title=title, first_n=first_n, summarize=summarize, print_phase=print_phase
    )


def _carried(x: Variable) -> Variable:
    """An array is written in place, and a tensor copied."""
    return x if x.type is VarType.LOD_TENSOR_ARRAY else assign(x)


def _nothing() -> None:
    pass


def _kind(x: Variable) -> object:
    return x.dtype, len(x.shape or ()), x.lod_level


def _mapped(function: Callable[[Variable], object], nest: Any) -> Any:
    if isinstance(nest, list | tuple):
        return [_mapped(function, x) for x in nest]
    return None if nest is None else function(variable(nest, "a branch or a loop"))


def _leaves(nest: Any) -> list[Variable]:
    found: list[Variable] = []
    _mapped(found.append, nest)
    return found
