"""What files of weights and exported models have in common, and loading either into a scope."""

import math
import os
import secrets
import shutil
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from headrace.core.backends.base import Backend, HostArray
from headrace.core.errors import ProgramError
from headrace.core.files import sync
from headrace.core.graph.values import HASHED
from headrace.core.ir.variable import Variable
from headrace.core.primitives.indices import Index, distinct
from headrace.core.scope import DeviceTensor, Scope, Stored
from headrace.core.tables.limits import Limits
from headrace.core.tables.slots import NOTHING
from headrace.core.tables.stored import Column, Keyed
from headrace.core.tables.table import Fill, HashTable

AnyPath = str | os.PathLike[str]
STRETCH_BYTES = 16 << 20
IDS = "@ids"  # In a file, a hash table is a matrix and, under its name and this, each row's id.
DRAFT = ".headrace-draft-"
_MOST_LISTED = 10


class ModelFileError(ProgramError):
    """A model's file cannot be written or read, or does not fit the model."""


class TensorType(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @staticmethod
    def of(tensor: Variable | Stored) -> "TensorType":
        shape = tensor.dims if isinstance(tensor, Stored) else tensor.shape or ()
        return TensorType(tensor.dtype.name, shape)

    @property
    def is_hashed(self) -> bool:
        return self.shape[:1] == (HASHED,)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def row_bytes(self) -> int:
        """In a hash table a row has its id beside it."""
        return math.prod(self.shape[1:]) * np.dtype(self.dtype).itemsize + 8 * self.is_hashed

    def stretches(self) -> Iterator[range]:
        """Its rows, in runs that are small enough to hold. They depend on nothing else."""
        rows = range(self.shape[0])
        height = max(STRETCH_BYTES * len(rows) // max(self.bytes, 1), 1)
        return (rows[top : top + height] for top in rows[::height])

    def __str__(self) -> str:
        return f"{self.dtype}{[None if size == HASHED else size for size in self.shape]}"


class Stretch(NamedTuple):
    name: str
    rows: range | Index  # A hash table's are ids.
    values: HostArray

    def write_to(self, target: Stored) -> None:
        if isinstance(self.rows, range):
            target.write_rows(self.rows, self.values.ravel())
        else:
            assert isinstance(target, Keyed)
            target.assign(self.rows, self.values.ravel())


def runs_of(tensor: Stored) -> Iterator[range | Index]:
    """Its rows, in runs that are small enough to hold."""
    kind = TensorType.of(tensor)
    if isinstance(tensor, Keyed):
        return tensor.runs(max(STRETCH_BYTES // kind.row_bytes, 1))
    return kind.stretches()


def read_run(tensor: Stored, rows: range | Index) -> HostArray:
    if isinstance(rows, range):
        return tensor.read_rows(rows)
    assert isinstance(tensor, Keyed)
    return tensor.look(rows)


def checked_ids(name: str, ids: HostArray, count: int) -> Index:
    if (ids.dtype.name, ids.shape) != ("int64", (count,)) or distinct(None, ids)[0] < count:
        raise ValueError(f"{name + IDS!r} is not a distinct int64 for each row of {name!r}")
    return ids


class Saved(ABC):
    """Tensors on disk, open for reading."""

    path: Path
    types: dict[str, TensorType]  # In the order in which they were saved.

    @abstractmethod
    def stretches(self, names: Collection[str]) -> Iterator[Stretch]:
        """The rows of these tensors, in order. It raises on reaching any damage."""

    def verify(self, names: Collection[str]) -> None:
        deque(self.stretches(names), 0)

    def read(self, name: str) -> HostArray:
        whole = np.empty(self.types[name].shape, self.types[name].dtype)
        for _, rows, values in self.stretches([name]):
            whole[rows[0] : rows[-1] + 1] = values
        return whole

    def arrays(self, name: str) -> dict[str, HostArray]:
        """A tensor by its name or, for a hash table, its rows and their ids."""
        if not (kind := self.types[name]).is_hashed:
            return {name: self.read(name)}
        none = Stretch(name, NOTHING, np.empty((0, kind.shape[1]), kind.dtype))
        _, ids, rows = zip(none, *self.stretches([name]), strict=True)
        return {name: np.concatenate(rows), name + IDS: np.concatenate(ids)}

    def check_fits(
        self, wanted: Mapping[str, TensorType], others: Collection[str] | None = None
    ) -> None:
        """With `others`, any tensor that is neither wanted nor among those is a misfit too."""
        problems = [
            f"{name!r} is {found} there, but {needed} in the model"
            if (found := self.types.get(name))
            else f"{name!r} is in the model, but not there"
            for name, needed in wanted.items()
            if self.types.get(name) != needed
        ]
        extra = [name for name in self.types if others is not None and name not in others]
        problems += [
            f"{name!r} is there, but not in the model" for name in extra if name not in wanted
        ]
        if problems:
            more = [f"and {len(problems) - _MOST_LISTED} more"] * (len(problems) > _MOST_LISTED)
            listed = "; ".join([*problems[:_MOST_LISTED], *more])
            raise ModelFileError(f"{self.path} does not fit the model: {listed}")

    def load(self, variables: Iterable[Variable], scope: Scope, backend: Backend) -> None:
        """It changes nothing unless all is well. What servers hold is assigned to there."""
        named = {variable.name: variable for variable in variables}
        wanted = {name: TensorType.of(variable) for name, variable in named.items()}
        self.check_fits(wanted)
        if not scope.tensors.keys().isdisjoint(wanted):
            self.verify(wanted)
        targets: dict[str, Stored] = {}
        for name, kind in wanted.items():
            held = scope.find_var(name)
            fits = held and TensorType.of(held) == kind
            if not held or not fits or getattr(held, "backend", backend) is not backend:
                held = _blank(named[name], backend)
            targets[name] = held
        for name, target in targets.items():
            if isinstance(target, Keyed) and not named[name].rows_of:
                target.clear()
        for stretch in self.stretches(wanted):
            stretch.write_to(targets[stretch.name])
        scope.tensors.update(targets)


def _blank(variable: Variable, backend: Backend) -> Stored:
    name, shape = variable.name, variable.shape or ()
    if not variable.is_hashed:
        return DeviceTensor(name, shape, variable.dtype, backend)
    if variable.block.program.startup.global_block().has_var(name):
        raise ProgramError(
            f"run the startup program before loading the hash table {name!r}: only that knows "
            "its limits and how new rows start"
        )
    column = Column(name, shape[1], variable.dtype)
    column.join(HashTable(Limits()), Fill())
    return column


def as_path(path: AnyPath) -> Path:
    return Path(path).expanduser().absolute()


def held_tensors(variables: Iterable[Variable], scope: Scope) -> list[Stored]:
    tensors = []
    for variable in variables:
        if (held := scope.find_var(variable.name)) is None:
            raise ProgramError(
                f"{variable.name!r} has no value in this scope; run the startup program first. "
                "A Trainer has a scope of its own: use its `export` or `parameters.save`"
            )
        if TensorType.of(held) != TensorType.of(variable):
            raise ProgramError(f"the scope holds {TensorType.of(held)} for {variable!r}")
        tensors.append(held)
    return tensors


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole.

    Unlike a job's files it is meant to be handed on, so it gets the user's usual permissions, or
    those of the file that it replaces.
    """
    path = path.resolve()
    draft = path.with_name(DRAFT + secrets.token_hex(8))
    with blaming(path, "write"):
        if path.exists() and not path.is_file():  # Renaming would destroy a device or a pipe.
            raise OSError("it is not a regular file")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("xb") as file:
                if path.is_file():
                    shutil.copymode(path, draft)
                yield file
            sync(draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        sync(path.parent)


@contextmanager
def blaming(path: Path, verb: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelFileError(f"cannot {verb} {path}: {error.strerror or error}") from None
