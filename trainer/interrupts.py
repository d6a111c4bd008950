"""Saving on Ctrl-C and SIGTERM in local mode, never in the middle of an update."""

import _signal  # type: ignore[import-not-found]
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class Interrupts:
    def __init__(self, save: Callable[[], None]) -> None:
        self._save = save
        self._previous: dict[int, Any] = {}
        self._pending: int | None = None
        self._depth = 0

    @contextmanager
    def caught(self) -> Iterator[None]:
        """Inside the block a signal saves first, and then does what it did before."""
        for number in (signal.SIGINT, signal.SIGTERM) if _in_main_thread() else ():
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._previous[number] = signal.signal(number, self._handle)
        try:
            yield
        finally:
            for caught, previous in self._previous.items():
                if _in_main_thread() and signal.getsignal(caught) == self._handle:
                    signal.signal(caught, previous)

    @contextmanager
    def ctrl_c_caught(self) -> Iterator[None]:
        """For where `caught` is not in force: a notebook restores Python's handler in each cell.

        Every step passes here, and `signal`'s wrappers round `_signal` would cost it 20 µs.
        """
        default = signal.default_int_handler
        if _signal.getsignal(_signal.SIGINT) is not default or not _in_main_thread():
            yield
            return
        self._previous.setdefault(signal.SIGINT, default)
        _signal.signal(_signal.SIGINT, self._handle)
        try:
            yield
        finally:
            if _signal.getsignal(_signal.SIGINT) == self._handle:
                _signal.signal(_signal.SIGINT, default)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            if self._pending and not self._depth:
                number, self._pending = self._pending, None
                self._handle(number, None)

    def _handle(self, number: int, frame: object) -> None:
        if self._depth:
            self._pending = number
            return
        with self.deferred():
            self._save()
        if callable(previous := self._previous[number]):
            previous(number, frame)
        else:
            signal.signal(number, previous)
            signal.raise_signal(number)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
