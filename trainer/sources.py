"""What `Trainer` needs of a data set, whether that is in memory or streams from files."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from headrace.core.ir.variable import Variable
from headrace.core.tensors import LoDTensor


class Batch(NamedTuple):
    size: int  # The samples of all trainers together,
    share: int  # and those of this one, which may be none.
    feed: dict[str, LoDTensor]


class Batches(ABC):
    """A data set as feeds for some data layers."""

    size: int | None = None  # The number of samples, if it is known before they are read.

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


class Source(ABC):
    """A data set that reads itself. `fit`, `evaluate` and `predict` take one as their samples."""

    @abstractmethod
    def bind(self, layers: Sequence[Variable]) -> Batches:
        """`layers` are the data layers that the call needs."""

    def mapping(self) -> Any:
        """How its columns become feeds, as JSON data for an exported model to carry."""
        return None
