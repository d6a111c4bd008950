"""What `Trainer` needs of a data set, whether that is in memory or streams from files."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from headrace.core.errors import ProgramError
from headrace.core.ir.variable import Variable
from headrace.core.tensors import LoDTensor

FIELD = "field "  # In an identity, before the name of a field whose checksum it gives.


class Batch(NamedTuple):
    size: int  # The samples of all trainers together,
    share: int  # and those of this one, which may be none.
    feed: dict[str, LoDTensor]


class Batches(ABC):
    """A data set as feeds for some data layers."""

    size: int  # The number of samples.

    @abstractmethod
    def identity(self) -> dict[str, object]:
        """What shows other ranks, and a later run, that the data is the same."""

    @abstractmethod
    def epoch(
        self,
        batch_size: int,
        rank: int = 0,
        trainers: int = 1,
        seed: Sequence[int] | None = None,
        skip: int = 0,
    ) -> Iterator[Batch]:
        """One pass, without its first `skip` batches. Every rank gets equally many.

        What batch n holds, over all ranks, depends only on `batch_size`, `seed` and n. With no
        seed the samples come in their own order.
        """

    @abstractmethod
    def pick(
        self, batch_size: int, numbers: Iterable[int], seed: Sequence[int] | None = None
    ) -> Iterator[Batch]:
        """Whole batches of that pass by number, up to the first number that is past its end."""

    def write_predictions(
        self, path: Path, keep: Sequence[str], batches: Iterator[dict[str, LoDTensor]]
    ) -> None:
        """Write each sample's outputs, which come in order, beside its columns `keep`."""
        raise ProgramError("predictions are written to a file only for rows from headrace.data")


class Source(ABC):
    """A data set that reads itself. `fit`, `evaluate` and `predict` take one as their samples."""

    transform: Callable[..., Any] | None = None  # The part of its mapping that is code.

    @abstractmethod
    def bind(self, layers: Sequence[Variable]) -> Batches:
        """`layers` are the data layers that the call needs."""

    def mapping(self) -> Any:
        """How its columns become feeds, as JSON data for an exported model to carry."""
        return None
