"""The trainers that work on one model: this process alone, or all those of a launch."""

import itertools
import os
import time
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from headrace.core.backends.base import HostArray
from headrace.core.errors import JobError
from headrace.core.ir.program import Program
from headrace.core.ir.serde import digest
from headrace.core.job import JOB_DIR, RANK, ROLE, JobFolder
from headrace.core.primitives.remote import Link
from headrace.core.scope import Scope
from headrace.core.transpiler.plan import place
from headrace.core.transpiler.server_side import server_program
from headrace.core.transpiler.trainer_side import reading_from_servers, trainer_program


class Group:
    """One process, with no gRPC. `Trainer` is written against this, so it has no role branches."""

    rank, size = 0, 1
    link: Link | None = None

    def __init__(self, program: Program, scope: Scope) -> None:
        self.program = program  # What this process runs for a step.

    def reader(self, program: Program) -> Program:
        """What this process runs in place of a program that only reads the parameters."""
        return program

    def call(self, description: str, needs_all: bool = False) -> AbstractContextManager[None]:
        return nullcontext()

    def all_sum(self, values: HostArray) -> HostArray:
        return values

    def leave(self) -> None:
        pass

    def abandon(self, reason: str) -> None:
        pass


class LaunchedGroup(Group):
    _models = itertools.count()

    def __init__(self, program: Program, scope: Scope) -> None:
        from headrace.trainer.client import Client  # Local mode never imports gRPC.
        from headrace.trainer.connection import CONNECT_SECONDS, Connection

        folder = JobFolder(Path(os.environ[JOB_DIR]))
        topology = folder.topology()
        self.rank, self.size = int(os.environ[RANK]), topology.trainers
        plan, servers = place(program, topology.pservers), range(topology.pservers)
        self.program = trainer_program(program, plan, self.size)
        programs = [server_program(program, plan, server, self.size) for server in servers]

        connections = [
            Connection(
                k,
                _endpoint(folder, k, CONNECT_SECONDS),
                folder.token(),
                topology.generation,
                self.rank,
            )
            for k in servers
        ]
        self.link = self._client = Client(plan, self.rank, connections)
        self._client.join(next(self._models), self.size, digest(program, program.startup), programs)
        self._client.expose(scope)

    def reader(self, program: Program) -> Program:
        return reading_from_servers(program, self._client.plan)

    def call(self, description: str, needs_all: bool = False) -> AbstractContextManager[None]:
        return self._client.call(description, needs_all)

    def all_sum(self, values: HostArray) -> HostArray:
        return self._client.all_sum(values)

    def leave(self) -> None:
        self._client.leave()

    def abandon(self, reason: str) -> None:
        self._client.abandon(reason)


def join_group(program: Program, scope: Scope) -> Group:
    return (LaunchedGroup if os.environ.get(ROLE) == "trainer" else Group)(program, scope)


def _endpoint(folder: JobFolder, server: int, patience: float) -> str:
    deadline = time.monotonic() + patience
    while (endpoint := folder.endpoint(server)) is None:
        if time.monotonic() > deadline:
            raise JobError(
                f"server {server} did not start; see {folder.log_file('pserver', server)}"
            )
        time.sleep(0.02)
    return endpoint
