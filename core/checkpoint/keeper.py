"""When to save, and the making of a checkpoint from its shards' parts."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from headrace.core.checkpoint.journal import Journal
from headrace.core.checkpoint.store import Store
from headrace.proto import checkpoint_pb2 as pb

_SHORTEST_INTERVAL = 10.0
_INTERVAL_PER_COST = 50  # Saving takes a fiftieth of the time, even if none of it is hidden.


class Keeper:
    def __init__(
        self,
        store: Store,
        journal: Journal,
        template: pb.Manifest,
        seconds: float | None,
        keep: int,
    ) -> None:
        """Without `seconds`, the interval follows the cost of the last save."""
        self.store, self._journal, self._template = store, journal, template
        self._seconds, self._keep = seconds, keep
        self.saved_step = journal.step if journal.message.records else None
        self._saved = self._saving = journal.entries
        self._began = time.monotonic()
        self._rest(0)

    @property
    def unsaved(self) -> bool:
        """After a run of bad gradients the weights may be ruined, so the last checkpoint stays."""
        return self._saved != self._journal.entries and not self._journal.diverged

    @property
    def due(self) -> bool:
        healthy = not self._journal.message.skipped_in_a_row
        return time.monotonic() >= self._next and self.unsaved and healthy

    def begin(self) -> int:
        self._began, self._saving = time.monotonic(), self._journal.entries
        return self.store.begin()

    @contextmanager
    def discarding(self, serial: int) -> Iterator[None]:
        """A draft that has failed must not go on filling the disk."""
        try:
            yield
        except Exception:
            self.store.discard(serial)
            raise

    def commit(self, serial: int, step: int, parts: Iterable[pb.Part]) -> None:
        manifest = pb.Manifest(step=step, time=time.time(), parts=parts)
        manifest.MergeFrom(self._template)
        self.store.commit(serial, manifest, self._keep)
        self._saved, self.saved_step = self._saving, step
        self._rest(time.monotonic() - self._began)

    def _rest(self, cost: float) -> None:
        automatic = max(_SHORTEST_INTERVAL, _INTERVAL_PER_COST * cost)
        self._next = time.monotonic() + (automatic if self._seconds is None else self._seconds)
