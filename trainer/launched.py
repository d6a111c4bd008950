"""A group of trainers and servers that a launcher has started."""

import itertools
import os
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

import numpy as np

from headrace.core import tracing
from headrace.core.backends.base import HostArray
from headrace.core.checkpoint.journal import Journal
from headrace.core.checkpoint.store import Store
from headrace.core.errors import JobError, PeerLost
from headrace.core.executor import Feed
from headrace.core.files import write_whole
from headrace.core.ir.program import Program
from headrace.core.job import JOB_DIR, RANK, RESTART_ME, RETURNING, Control, JobFolder, own_control
from headrace.core.notices import say
from headrace.core.tables.stored import RowChoice, View
from headrace.core.transpiler.plan import place
from headrace.core.transpiler.server_side import server_program
from headrace.core.transpiler.trainer_side import reading_from_servers, trainer_program
from headrace.proto.journal_pb2 import Call, Share, Tally
from headrace.proto.service_pb2 import Join
from headrace.trainer.batches import BadBatches
from headrace.trainer.client import Client
from headrace.trainer.connection import CONNECT_SECONDS, Connection
from headrace.trainer.group import Group
from headrace.trainer.start import choose_start
from headrace.trainer.task import Task

_LAST_STEP_SECONDS = 3
_models = itertools.count()


class LaunchedGroup(Group):
    def __init__(self, task: Task) -> None:
        folder, self._scope = JobFolder(Path(os.environ[JOB_DIR])), task.scope
        control, model = own_control(folder), next(_models)
        self.rank, self.size = int(os.environ[RANK]), control.trainers
        self.job_dir, self.recovering = folder.path, control.recovering
        self.is_async = control.is_async
        self._bad_batches = BadBatches(folder.path, self.rank)
        if control.profile:
            tracing.start(folder.traces, "trainer", self.rank)

        store, manifest = (
            Store(folder.checkpoints(model)),
            task.manifest(self.size, control.pservers),
        )
        store.create()
        self.store = store if control.keep_checkpoints else None
        link = store.starting_point(control.generation)
        self.start = choose_start(store, manifest, task.warm_start, link)

        plan, servers = place(task.program, control.pservers), range(control.pservers)
        program = trainer_program(task.program, plan, control.shares)
        programs = [server_program(task.program, plan, k, control.shares) for k in servers]
        if self.rank == 0:
            with folder.writing():
                write_whole(folder.program_file(model), str(program))
        connections = [
            Connection(k, _endpoint(folder, k, control), folder.credentials, control, self.rank)
            for k in servers
        ]
        self.link = self._client = Client(plan, self.rank, connections, self.start.step, _restart)
        request = Join(
            model=model,
            trainers=self.size,
            description=manifest.model,
            environment=manifest.environment,
            checkpoint=int(self.start.resumed.path.name) if self.start.resumed else 0,
            warm_start=self.start.names,
        )
        try:
            if past := self._client.join(request, programs):
                self.start = replace(self.start, past=past, under_way=True)
                self._client.step = Journal(past).step  # No shard may answer from an earlier one.
            if RETURNING in os.environ:
                self.start, self.recovering = replace(self.start, news=()), True
            task.executor.run(program.startup, scope=task.scope)
            self._step = task.executor.compile(program, task.loss)
        except BaseException as error:
            self.close(error)
            raise
        self._notice = self._client.tally.notice

    def begin(self, call: Call) -> None:
        self._client.call = call

    def step(self, feed: Feed, step: int, share: Share) -> None:
        with self._client.stepping(share):
            [loss] = self._step.run(feed, self._scope, step, self._client)
            share.loss = np.asarray(loss).item()
            if share.not_finite:  # Before the marker, which may end the job.
                self._bad_batches.save(feed, step)
        self._pass_on(self._client.tally)

    def meet(self) -> int:
        self._client.note("null", finished=False)
        self._client.forget()
        return self._client.step

    def turn(self, batches: int = 0) -> tuple[int, int | None]:
        batch = self._client.turn(batches)
        return self._client.step, batch

    def wait(self) -> None:
        pass

    def tally(self, exact: bool = True) -> Tally:
        if exact:
            self._client.catch_up()
            self._pass_on(self._client.tally)
        return self._client.tally

    def joined(self, content: bytes) -> bytes:
        return self._client.all_sum(np.frombuffer(content, np.uint8)).tobytes()

    def note(self, json: str, finished: bool) -> None:
        self._client.note(json, finished)

    def read(self, name: str, rows: RowChoice = None, view: View = View.ROWS) -> HostArray:
        if self.is_async:
            self._client.forget()
        return self._client.read(name, rows, view)

    def assign(self, name: str, values: HostArray, rows: RowChoice = None) -> None:
        if self.is_async:  # Server 0 must know that it has begun before any shard changes.
            self.joined(b"")
        self._client.assign(name, values, rows)

    def reader(self, program: Program) -> Program:
        return reading_from_servers(program, self._client.plan)

    def close(self, error: BaseException | None = None) -> None:
        if error:
            self._client.abandon(f"its script raised {error!r}", _LAST_STEP_SECONDS)
        self._client.leave()
        self._pass_on(self._client.tally)

    def exit(self) -> None:
        """The others must not go on without a trainer that has failed, so they wait for the
        launcher to say how this one ended."""
        if error := getattr(sys, "last_value", None):
            self.close(error)
        self._client.leave(exiting=True)
        self._pass_on(self._client.tally)


def _restart(error: PeerLost) -> NoReturn:
    """The script never sees the loss, so it cannot take it for an error of its own."""
    say(f"this trainer must start again: {error}")
    os._exit(RESTART_ME)


def _endpoint(folder: JobFolder, server: int, control: Control) -> str:
    deadline = time.monotonic() + CONNECT_SECONDS
    while (endpoint := folder.endpoint(server, control.generation)) is None:
        if time.monotonic() > deadline:
            raise JobError(
                f"server {server} did not start; see {folder.log_file('pserver', server)}"
            )
        time.sleep(0.02)
    return endpoint
