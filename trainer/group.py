"""The trainers that work on one model. `Trainer` sees only this, so it has no role branches."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from headrace.core.backends.base import HostArray
from headrace.core.checkpoint.store import Store
from headrace.core.executor import Feed
from headrace.core.ir.program import Program
from headrace.core.notices import say
from headrace.core.primitives.remote import Link
from headrace.core.tables.stored import RowChoice, View
from headrace.proto.journal_pb2 import Call, Share, Tally
from headrace.trainer.start import Start


class Group(ABC):
    rank, size = 0, 1
    link: Link | None = None
    store: Store | None = None  # If the job keeps checkpoints.
    job_dir: Path | None = None
    recovering = False  # The script was started again by the launcher, not by the user.
    is_async = False
    start: Start
    _notice = ""

    @abstractmethod
    def begin(self, call: Call) -> None:
        """All that follows belongs to this call."""

    @abstractmethod
    def step(self, feed: Feed, step: int, share: Share) -> None:
        """Start a step. `share` is complete once `wait` has returned."""

    def meet(self) -> int:
        """In async mode, wait for every trainer to begin this call. Returns the global step."""
        raise NotImplementedError

    def turn(self, batches: int = 0) -> tuple[int, int | None]:
        """In async mode, wait until a step may begin. Returns the global step, and which of
        `batches` to take, or None once all have been applied."""
        raise NotImplementedError

    @abstractmethod
    def wait(self) -> None:
        """Wait for this trainer's own steps."""

    @abstractmethod
    def tally(self, exact: bool = True) -> Tally:
        """Unless `exact`, it waits for nothing and may lack the last steps."""

    @abstractmethod
    def joined(self, content: bytes) -> bytes:
        """Every trainer's, one after another."""

    @abstractmethod
    def note(self, json: str, finished: bool) -> None:
        """Put the call's result in the journal, or what it needs in order to go on from here."""

    @abstractmethod
    def read(self, name: str, rows: RowChoice = None, view: View = View.ROWS) -> HostArray: ...

    @abstractmethod
    def assign(self, name: str, values: HostArray, rows: RowChoice = None) -> None:
        """A hash table that is assigned no rows and no values is emptied."""

    @abstractmethod
    def reader(self, program: Program) -> Program:
        """What this process runs in place of a program that only reads the parameters."""

    @abstractmethod
    def close(self, error: BaseException | None = None) -> None:
        """Stop training. It may be called more than once."""

    def interruptible(self) -> AbstractContextManager[None]:
        """Inside this block Ctrl-C takes effect between two steps."""
        return nullcontext()

    def uninterrupted(self) -> AbstractContextManager[None]:
        """Where a signal saves the weights, it waits for the end of this block."""
        return nullcontext()

    def exit(self) -> None:
        """The interpreter is ending, and nobody has closed the group."""
        self.close()

    def _pass_on(self, tally: Tally) -> None:
        if self.rank == 0 and tally.notice != self._notice:
            self._notice = tally.notice
            say(tally.notice)
