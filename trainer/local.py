"""A group of one process, with no gRPC."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from headrace.core.backends.base import HostArray
from headrace.core.checkpoint.journal import Journal
from headrace.core.checkpoint.keeper import Keeper
from headrace.core.checkpoint.model import held_in
from headrace.core.checkpoint.store import Store
from headrace.core.checkpoint.writing import ShardWriter
from headrace.core.executor import Feed, Pending
from headrace.core.ir.program import Program
from headrace.core.job import JobFolder
from headrace.core.metrics_log import MetricsLog
from headrace.core.notices import say
from headrace.core.optimizer.rates import rate_in_force
from headrace.core.primitives.remote import not_finite
from headrace.core.tables.stored import Keyed, RowChoice, View
from headrace.core.transpiler.trainer_side import check_gradients, sent_gradients
from headrace.proto import journal_pb2 as pb
from headrace.proto.checkpoint_pb2 import Part
from headrace.trainer.batches import BadBatches
from headrace.trainer.group import Group
from headrace.trainer.interrupts import Interrupts
from headrace.trainer.start import Start, choose_start
from headrace.trainer.task import Task


class LocalGroup(Group):
    def __init__(self, task: Task, job_dir: Path | None) -> None:
        self._task, self._call, self.job_dir = task, pb.Call(), job_dir
        self._bad_batches = BadBatches(job_dir, 0)
        self._running: deque[tuple[Pending, Feed, int, pb.Share]] = deque()
        self._interrupts = Interrupts(self._save_now)
        self._keeper: Keeper | None = None
        self._log: MetricsLog | None = None
        self._saving: Future[None] | None = None
        with ExitStack() as claim:
            self.start = self._choose_start(claim)
            self._journal = Journal(pb.Journal.FromString(self.start.past.SerializeToString()))
            self._notice = self._journal.tally.notice
            self._set_up()
            if job_dir:
                rate = partial(rate_in_force, task.scope)
                self._log = MetricsLog(job_dir, 0, self._journal, rate)
                claim.callback(self._log.close)
            self._claim = claim.pop_all()

    def begin(self, call: pb.Call) -> None:
        self.wait()
        self._call = call

    def step(self, feed: Feed, step: int, share: pb.Share) -> None:
        if self._keeper:  # First, so that a step which raises has not been taken.
            self._save_if_due(self._keeper)
        self._running.append((self._step.start(feed, self._task.scope, step), feed, step, share))
        while self._running and self._running[0][0].ready():
            self._record_step()

    def interruptible(self) -> AbstractContextManager[None]:
        return self._interrupts.ctrl_c_caught()

    def uninterrupted(self) -> AbstractContextManager[None]:
        return self._interrupts.deferred()

    def wait(self) -> None:
        while self._running:
            with self._interrupts.deferred():
                self._record_step()

    def tally(self, exact: bool = True) -> pb.Tally:
        if exact:
            self.wait()
        return self._journal.tally

    def joined(self, content: bytes) -> bytes:
        return content

    def note(self, json: str, finished: bool) -> None:
        with self._interrupts.deferred():
            self._journal.add_note(self._call, json, finished)

    def read(self, name: str, rows: RowChoice = None, view: View = View.ROWS) -> HostArray:
        held = self._task.scope.tensors[name]
        if isinstance(held, Keyed):
            return held.look(np.asarray(rows), view)
        return held.read_rows(rows if isinstance(rows, range) else range(held.dims[0]))

    def assign(self, name: str, values: HostArray, rows: RowChoice = None) -> None:
        held = self._task.scope.tensors[name]
        with self._interrupts.deferred():
            if not isinstance(held, Keyed):
                held.write_rows(rows if isinstance(rows, range) else range(held.dims[0]), values)
            elif rows is None:
                held.clear()
            else:
                held.assign(np.asarray(rows), values)
            self._journal.add_assignment(self._call)

    def reader(self, program: Program) -> Program:
        return program

    def close(self, error: BaseException | None = None) -> None:
        with self._claim, self._interrupts.deferred():
            if self._keeper and self.start.resumed and not error and not self._journal.changed:
                say(f"nothing was trained: the job had already reached step {self._journal.step}")
            try:
                self._save_now()
            finally:
                self._keeper = None

    def _choose_start(self, claim: ExitStack) -> Start:
        store = None
        if self.job_dir:
            claim.enter_context(JobFolder(self.job_dir).claimed())
            store = Store(JobFolder(self.job_dir).checkpoints(0))
            store.settle()
            if self._task.keep_checkpoints:
                self.store = store
                store.create()
                claim.enter_context(self._interrupts.caught())
        return choose_start(store, self._task.manifest(1, 0), self._task.warm_start)

    def _set_up(self) -> None:
        task, program = self._task, self._task.program.clone()
        self._names = list(sent_gradients(program))
        self._step = task.executor.compile(program, [task.loss, check_gradients(program)])
        task.executor.run(program.startup, scope=task.scope)
        held = held_in(task.scope, task.model, {})
        if self.start.checkpoint:
            self.start.checkpoint.load(held, self.start.names)
        if self.store:
            self._writer, self._committer = ShardWriter(0, held), ThreadPoolExecutor(1)
            policy = task.checkpoint_seconds, task.keep_checkpoints
            self._keeper = Keeper(self.store, self._journal, task.manifest(1, 0), *policy)

    def _record_step(self) -> None:
        pending, feed, step, share = self._running.popleft()
        loss, finite = map(np.asarray, pending.result())
        share.weight = 1
        share.loss = share.merged_loss = loss.item()
        if names := not_finite(self._names, finite):
            share.not_finite.extend(names)
        try:
            self._journal.add_step(self._call, {0: share}, 1)
            self._pass_on(self._journal.tally)
        finally:
            if names:
                self._bad_batches.save(feed, step)

    def _save_if_due(self, keeper: Keeper) -> None:
        if self._saving and self._saving.done():
            self._finish_saving()
        if not self._saving and keeper.due:
            self.wait()
            self._saving = self._committer.submit(self._snapshot(keeper, background=True))

    def _save_now(self) -> None:
        """It starts no thread, which an interpreter that is ending would refuse."""
        if self._keeper:
            self.wait()
            self._finish_saving()
            if self._keeper.unsaved:
                self._snapshot(self._keeper, background=False)()

    def _finish_saving(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def _snapshot(self, keeper: Keeper, background: bool) -> Callable[[], None]:
        """Returns what completes the checkpoint."""
        if self._log:
            self._log.end_line()
            self._log.write()
        serial, past = keeper.begin(), self._journal.message.SerializeToString()
        with keeper.discarding(serial):
            written = self._writer.snapshot(keeper.store.draft(serial), past, background)
        return partial(_commit, keeper, serial, self._journal.step, written)


def _commit(keeper: Keeper, serial: int, step: int, written: Callable[[], list[Part]]) -> None:
    with keeper.discarding(serial):
        keeper.commit(serial, step, written())
