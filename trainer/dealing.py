"""The two ways in which an epoch's batches reach the trainers."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Protocol

from headrace.proto.journal_pb2 import Tally
from headrace.trainer.calls import Calls
from headrace.trainer.peers import Peers
from headrace.trainer.sources import Batch, Batches


class Dealing(Protocol):
    def among(self, numbers: range) -> Iterator[Batch]:
        """What this trainer is to do of these batches, which follow those of the last call."""


class InShares:
    """Sync mode: every trainer takes its share of every batch."""

    def __init__(
        self,
        data: Batches,
        batch_size: int,
        seed: Sequence[int] | None,
        peers: Peers,
        first: int,
        taken: Tally,
    ) -> None:
        """`taken` has the steps from batch `first` on. It has gaps if they were async."""
        self._gaps = {first + gap for gap in taken.gaps}
        self._untouched = first + taken.steps + len(taken.gaps)
        self._next = min(self._gaps, default=self._untouched)
        self._batches = data.epoch(batch_size, peers.rank, peers.size, seed, self._next)

    def among(self, numbers: range) -> Iterator[Batch]:
        first, self._next = self._next, numbers.stop
        for number, batch in enumerate(islice(self._batches, numbers.stop - first), first):
            if number >= self._untouched or number in self._gaps:
                yield batch


class InTurns:
    """Async mode: server 0 deals each whole batch to whoever asks next."""

    def __init__(
        self, data: Batches, batch_size: int, seed: Sequence[int] | None, calls: Calls
    ) -> None:
        self._calls, self._dealt = calls, deque[int]()
        self._batches = data.pick(batch_size, iter(self._dealt.popleft, None), seed)

    def among(self, numbers: range) -> Iterator[Batch]:
        while (place := self._calls.turn(len(numbers))) is not None:
            self._dealt.append(numbers[place])
            yield next(self._batches)
