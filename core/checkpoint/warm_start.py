"""Matching a model's tensors with those of another job's checkpoint, for `init_from`."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from headrace.core.checkpoint.model import type_of
from headrace.core.checkpoint.reading import Checkpoint
from headrace.core.errors import CheckpointError
from headrace.core.graph.values import HASHED
from headrace.proto.checkpoint_pb2 import Model

_AUTOMATIC = re.compile(r"\w+_\d+\.[wb]_\d+")  # Such as fc_2.w_0, which counts the layers before.
_MOST_LISTED = 12


@dataclass(frozen=True)
class Match:
    names: dict[str, str]  # For each tensor that is loaded, its name in the checkpoint.
    report: str


def match(
    checkpoint: Checkpoint,
    model: Model,
    skip: Iterable[str],
    rename: Mapping[str, str],
    grow: Iterable[str],
) -> Match:
    """Every tensor on either side must be matched or skipped. State follows its parameter."""
    old, new = checkpoint.tensors, {tensor.name: tensor for tensor in model.tensors}
    skip, grow = list(skip), list(grow)
    problems = list(_idle_options(old, new, skip, rename, grow))

    sources: dict[str, Model.Tensor] = {}
    for tensor in old.values():
        name = _renamed(tensor, rename)
        chosen = (tensor.rows_of or tensor.name) in rename
        if _is_skipped(tensor, skip, chosen):
            continue
        if name in sources:
            problems.append(f"both {sources[name].name!r} and {tensor.name!r} would fill {name!r}")
        elif name not in new and _is_first(tensor, old, new, rename):
            problems.append(f"{tensor.name!r} is in the checkpoint, but not in the model")
        sources[name] = tensor

    names, fresh, grown = {}, [], []
    for name, tensor in new.items():
        source, owner = sources.get(name), tensor.rows_of or name
        chosen = owner in rename.values()
        if _is_skipped(tensor, skip, chosen):
            fresh += [name] * tensor.is_parameter
        elif tensor.rows_of and tensor.rows_of not in names:
            continue  # Its parameter has been found at fault already.
        elif source is None:
            problems.append(f"{name!r} is in the model, but not in the checkpoint")
        elif not chosen and (sign := _shift(source, tensor, old.values())):
            problems.append(
                f"{name!r} {sign}, so the automatic names seem to have shifted; "
                "rename it, to itself if they have not"
            )
        elif problem := _misfit(source, tensor, _listed(tensor, grow)):
            problems.append(problem)
        else:
            names[name] = source.name
            grown += [name] * (tensor.is_parameter and tensor.shape != source.shape)

    if problems:
        raise CheckpointError(
            "\n  ".join([f"cannot start from {checkpoint.path}:", *_shortened(problems)])
            + "\nGive Trainer skip=[names or patterns] for what starts afresh or is dropped "
            "('optimizer/*' is all optimizer state), rename={old: new} for what has moved, or "
            "grow=[names] for what has gained rows"
        )
    parameters = sum(new[name].is_parameter for name in names)
    lines = [
        f"starting at step {checkpoint.manifest.step} from {checkpoint.path}: loaded {parameters} "
        f"parameters and {len(names) - parameters} tensors of state",
        *(f"  {source} is now {name}" for source, name in rename.items() if name in names),
        *(f"  {name} keeps its first {sources[name].shape[0]} rows" for name in grown),
        *([f"  starting afresh: {', '.join(_shortened(fresh))}"] if fresh else []),
    ]
    return Match(names, "\n".join(lines))


def _shift(old: Model.Tensor, new: Model.Tensor, saved: Iterable[Model.Tensor]) -> str | None:
    """A sign that an automatic name now belongs to another layer."""
    if not _AUTOMATIC.fullmatch(new.name):
        return None
    if not set(old.fed_by) <= set(new.fed_by):
        return f"was fed by {list(old.fed_by)} and is now fed by {list(new.fed_by)}"
    for other in saved if old.meets != new.meets else ():
        is_alike = other.is_parameter and (other.shape, other.fed_by) == (old.shape, old.fed_by)
        if is_alike and other.meets == new.meets:
            return f"led to {list(old.meets)} and now to {list(new.meets)}, as {other.name!r} did"
    return None


def _misfit(old: Model.Tensor, new: Model.Tensor, may_grow: bool) -> str | None:
    same_rows = (old.dtype, *old.shape[1:]) == (new.dtype, *new.shape[1:])
    was, now = (math.inf if x.shape[0] == HASHED else x.shape[0] for x in (old, new))
    if same_rows and (was == now or (may_grow and was < now)):
        return None
    return f"{new.name!r} is {type_of(new)}, but {old.name!r} was saved as {type_of(old)}"


def _idle_options(
    old: Mapping[str, Model.Tensor],
    new: Mapping[str, Model.Tensor],
    skip: list[str],
    rename: Mapping[str, str],
    grow: list[str],
) -> Iterator[str]:
    """A misspelt name would otherwise load what the user meant to leave, without a word."""
    for pattern in (*skip, *grow):
        if not any(_listed(tensor, [pattern]) for tensor in (*old.values(), *new.values())):
            yield f"{pattern!r} matches nothing in the checkpoint or the model"
    for source, name in rename.items():
        if source not in old or name not in new:
            missing = f"checkpoint has no {source!r}" if name in new else f"model has no {name!r}"
            yield f"rename goes from the checkpoint's names to the model's, but the {missing}"


def _is_first(
    tensor: Model.Tensor,
    old: Mapping[str, Model.Tensor],
    new: Mapping[str, Model.Tensor],
    rename: Mapping[str, str],
) -> bool:
    """Whether a tensor's absence is news: it is not if its parameter is absent as well."""
    return tensor.rows_of not in old or _renamed(old[tensor.rows_of], rename) in new


def _renamed(tensor: Model.Tensor, rename: Mapping[str, str]) -> str:
    if tensor.rows_of in rename:
        before, _, after = tensor.name.rpartition(f"{tensor.rows_of}.")
        return f"{before}{rename[tensor.rows_of]}.{after}"
    return rename.get(tensor.name, tensor.name)


def _is_skipped(tensor: Model.Tensor, skip: list[str], is_renamed: bool) -> bool:
    """Renaming a parameter outweighs skipping it, but not skipping its state."""
    return _listed(tensor, skip) and not (is_renamed and _listed_as_parameter(tensor, skip))


def _listed(tensor: Model.Tensor, patterns: list[str]) -> bool:
    return _matches(tensor.name, patterns) or _listed_as_parameter(tensor, patterns)


def _listed_as_parameter(tensor: Model.Tensor, patterns: list[str]) -> bool:
    return _matches(tensor.rows_of or tensor.name, patterns)


def _matches(name: str, patterns: list[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)


def _shortened(items: list[str]) -> list[str]:
    more = len(items) - _MOST_LISTED
    return [*items[:_MOST_LISTED], f"and {more} more"] if more > 1 else items
