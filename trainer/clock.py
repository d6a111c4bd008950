"""Where a trainer's time goes. Each moment counts under exactly one heading."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

from headrace.core import tracing
from headrace.proto.journal_pb2 import Times


class Clock:
    def __init__(self) -> None:
        self._seconds = dict.fromkeys(("data", "compute", "network", "waiting"), 0.0)
        self._heading = "data"  # All that the script does between steps.
        self._since = self._arrived = perf_counter()

    def times(self) -> Times:
        return Times(**self._seconds)

    @contextmanager
    def during(self, heading: str, what: str, **details: object) -> Iterator[None]:
        outer, began = self._heading, self._switch(heading)
        try:
            yield
        finally:
            tracing.record(what, heading, began, **details)
            self._switch(outer)
            if outer == "data":
                tracing.flush()

    def arrive(self) -> None:
        """The trainer is about to send its part of a round."""
        self._arrived = perf_counter()

    def held(self, seconds: float) -> None:
        """A server says how long that round took. As far as the present exchange overlaps with
        it, the trainer has waited for other processes and not for the network."""
        until = min(self._arrived + seconds, perf_counter())
        if until > self._since:
            self._seconds["waiting"] += until - self._since
            self._since = until

    def _switch(self, heading: str) -> float:
        now = perf_counter()
        self._seconds[self._heading] += now - self._since
        self._heading, self._since = heading, now
        return now
