"""The public executor: the core one, which also runs the programs that the transpiler made."""

from __future__ import annotations

import weakref
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from headrace.core import executor
from headrace.core.backends import Place, backend_for
from headrace.core.ir.operator import Operator
from headrace.core.ir.program import Program
from headrace.core.job import Control, own_credentials
from headrace.core.notices import say
from headrace.core.scope import DeviceTensor, Scope
from headrace.core.tensors import LoDTensor, SelectedRows
from headrace.core.transpiler.plan import Plan
from headrace.core.transpiler.trainer_side import reading_from_servers
from headrace.trainer.forwarded import forwarded

if TYPE_CHECKING:
    from headrace.trainer.client import Client


class Executor(executor.Executor):
    """Runs programs on a place, compiling each once.

    A server's program serves until all of its trainers have closed their executors. A trainer's
    connects on its first run; from then on, this executor and that scope use the servers'
    parameters in every program.
    """

    def __init__(self, place: Place | None = None, *, optimise: bool = True) -> None:
        super().__init__(place, optimise=optimise)
        self._client: Client | None = None
        self._remote_scope: Scope | None = None

    def close(self) -> None:
        """Tell the servers that this trainer is done. Its scope keeps the dense parameters."""
        super().close()
        if self._client and self._remote_scope:
            client, tensors, self._client = self._client, self._remote_scope.tensors, None
            for name, placement in client.plan.placements.items():
                remote = tensors.pop(name)
                if not placement.is_table:
                    tensors[name] = DeviceTensor(
                        name, remote.dims, remote.dtype, backend_for(self.place)
                    )
                    tensors[name].write(remote.read())
            self._leave()
            client.disconnect()

    def _run(
        self, program: Program, feed: executor.Feed, fetch_list: Any, scope: Scope, step: int
    ) -> list[LoDTensor | SelectedRows]:
        first = next(iter(program.global_block().ops), None)
        if first and first.type == "listen_and_serv":
            from headrace.pserver.server import serve_program

            serve_program(program, scope, own_credentials())
            return []
        if first and first.type == "recv":
            client = self._client or self._connect(first, scope)
            return self._step(client, self.compile(program, fetch_list), feed, scope, step)
        if self._client and scope is self._remote_scope:
            program = self._reader(program, program.version)
        return self.compile(program, fetch_list).run(feed, scope, step, self._client)

    def _step(
        self,
        client: Client,
        compiled: executor.Compiled,
        feed: executor.Feed,
        scope: Scope,
        step: int,
    ) -> list[LoDTensor | SelectedRows]:
        from headrace.proto.journal_pb2 import Call, Share

        client.call, share = Call(name="run"), Share()
        with client.stepping(share):
            fetched = compiled.run(feed, scope, step, client)
        if share.not_finite:
            say(f"step {step} is skipped: the gradient of {share.not_finite[0]!r} is not finite")
        return fetched

    def _connect(self, recv: Operator, scope: Scope) -> Client:
        from headrace.proto.checkpoint_pb2 import Model
        from headrace.proto.service_pb2 import Join
        from headrace.trainer.client import Client
        from headrace.trainer.connection import Connection

        plan, rank = Plan.from_json(recv.attr("plan")), recv.attr("trainer")
        control, credentials = Control(recv.attr("trainers"), plan.servers), own_credentials()
        endpoints = enumerate(recv.attr("endpoints"))
        connections = [Connection(k, at, credentials, control, rank) for k, at in endpoints]
        client = Client(plan, rank, connections)
        client.join(Join(trainers=control.trainers, description=Model(digest=recv.attr("digest"))))
        for variable in recv.output_variables("Out"):
            scope.tensors[variable.name] = forwarded(variable, client.read, client.assign)
        self._client, self._remote_scope = client, scope
        self._leave = weakref.finalize(self, client.leave)
        self._reader = lru_cache(64)(lambda program, version: reading_from_servers(program, plan))
        return client
