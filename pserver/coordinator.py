"""Server 0's part in checkpoints: it has every shard saved at one step, then writes the manifest.

This needs no help from the trainers, so it works while they are slow, and after they have died.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING, Any

from headrace.core.checkpoint.keeper import Keeper
from headrace.core.errors import CheckpointError, JobError, PeerLost
from headrace.core.job import JobFolder
from headrace.core.rpc import Stub
from headrace.proto import admin_pb2 as pb
from headrace.pserver.models import Model
from headrace.pserver.rounds import Failure

if TYPE_CHECKING:
    from headrace.pserver.server import Server

SHARDS = pb.DESCRIPTOR.services_by_name["Shards"]
_POLL_SECONDS = 0.05

log = logging.getLogger(__name__)


class Coordinator:
    def __init__(self, server: Server, folder: JobFolder) -> None:
        self._server, self._folder, self._control = server, folder, server.control
        self._turn = threading.Lock()  # One cut at a time.
        self._halted = False
        self._threads = ThreadPoolExecutor(self._control.pservers)
        threading.Thread(target=self._keep_watch, daemon=True).start()

    def checkpoint(self, halt: bool) -> None:
        """Save whatever has changed. With `halt`, no step is taken afterwards."""
        with self._turn:
            self._halted |= halt
            models = [(k, model) for k, model in self._server.all_models() if not model.retired]
            _raise_worst([self._try_cut(*entry) for entry in models])

    def _keep_watch(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            for number, model in self._server.all_models():
                with self._turn:
                    due = model.session.has_ended or (model.keeper and model.keeper.due)
                    if due and not model.retired and not model.stuck:
                        self._try_cut(number, model)

    def _try_cut(self, number: int, model: Model) -> JobError | None:
        """A job that cannot be saved is stopped: going on would put more work at risk."""
        keeper = model.keeper if model.keeper and model.keeper.unsaved else None
        of = pb.HoldRequest(generation=self._control.generation, model=number)
        action = {"of": of, "keep_holding": self._halted}
        ended, serial = model.session.has_ended, 0
        try:
            positions = self._everywhere("Hold", generation=of.generation, model=number)
            furthest = max(positions, key=lambda position: position.version)
            serial = keeper.begin() if keeper else 0
            replies = self._everywhere("Act", **action, version=furthest.version, save=serial)
            if keeper:
                self._commit(keeper, serial, furthest.step, replies)
            if ended:
                self._everywhere("Act", **action, version=furthest.version, retire=True)
        except JobError as error:
            if keeper and serial:
                keeper.store.discard(serial)
            model.stuck = True
            model.session.fail(Failure(str(error), recoverable=isinstance(error, PeerLost)))
            return error
        return None

    def _commit(self, keeper: Keeper, serial: int, step: int, replies: list[Any]) -> None:
        if self._folder.control().generation != self._control.generation:
            raise PeerLost("this server belongs to an earlier generation of the job")
        keeper.commit(serial, step, [part for reply in replies for part in reply.parts])
        log.info("saved step %d in %s", step, keeper.store.path(serial))

    def _everywhere(self, method: str, **fields: Any) -> list[Any]:
        """It waits for all, so that nobody is still writing if one has failed."""
        calls = [self._threads.submit(stub.call, method, **fields) for stub in self._shards]
        _raise_worst([call.exception() for call in calls])
        return [call.result() for call in calls]

    @cached_property
    def _shards(self) -> list[Stub]:
        control, credentials, stubs = self._control, self._folder.credentials, []
        for server in range(control.pservers):
            if (endpoint := self._folder.endpoint(server, control.generation)) is None:
                raise PeerLost(f"server {server} is not listening")
            name = f"server {server}"
            stubs.append(Stub(SHARDS, name, endpoint, credentials, control.lease_seconds))
        return stubs


def _raise_worst(outcomes: Iterable[BaseException | None]) -> None:
    if errors := [error for error in outcomes if error]:
        raise max(errors, key=lambda error: isinstance(error, CheckpointError))


def shard_answers(server: Server) -> dict[str, Any]:
    """Every server's side of the above."""

    def model_of(request: pb.HoldRequest) -> Model:
        model = server.models.get(request.model)
        if model is None or request.generation != server.control.generation:
            raise PeerLost(f"server {server.index} has no such model in this generation")
        return model

    def hold(request: pb.HoldRequest) -> pb.Position:
        version, step = model_of(request).session.hold()
        if version < 0:
            raise PeerLost(f"server {server.index} failed in the middle of a step")
        return pb.Position(version=version, step=step)

    def act(request: pb.ActRequest) -> pb.ActReply:
        model, written = model_of(request.of), None
        with model.session.at(request.version, request.keep_holding):
            if request.save and model.writer and model.store:
                journal = model.session.journal
                past = journal.message.SerializeToString() if journal else None
                written = model.writer.snapshot(model.store.draft(request.save), past)
            model.retired |= request.retire
        return pb.ActReply(parts=written() if written else [])

    return {"Hold": hold, "Act": act}
