"""Server 0 has every shard act at one step: to be saved or read, to pause, or to change its rate.

This needs no help from the trainers, so it works while they are slow, and after they have died.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import chain
from typing import TYPE_CHECKING, Any

from headrace.core.checkpoint.keeper import Keeper
from headrace.core.errors import CheckpointError, JobError, PeerLost
from headrace.core.job import JobFolder
from headrace.core.orders import read_orders, with_rate, write_orders
from headrace.core.rpc import Stub
from headrace.proto import admin_pb2 as pb
from headrace.proto.orders_pb2 import RateChange, Standing
from headrace.pserver.acting import SHARDS
from headrace.pserver.models import Model
from headrace.pserver.rounds import Failure

if TYPE_CHECKING:
    from headrace.pserver.server import Server

_POLL_SECONDS = 0.05
_STARTING_SECONDS = 10  # How long an operator's call waits for the other servers to come up.
_DESCRIBE_SECONDS = 30

log = logging.getLogger(__name__)


class Coordinator:
    def __init__(self, server: Server, folder: JobFolder) -> None:
        self._server, self.folder, self._control = server, folder, server.control
        self._turn = threading.Lock()  # One cut at a time.
        self._orders = read_orders(folder)  # As they are in the job's folder.
        self._halted = False
        self._stubs: dict[int, Stub] = {}
        self._threads = ThreadPoolExecutor(1 << 16)  # They are made only as they are needed.
        threading.Thread(target=self._keep_watch, daemon=True).start()

    @property
    def paused(self) -> bool:
        return self._orders.paused

    @property
    def has_stopped(self) -> bool:
        return self._orders.stop

    def checkpoint(self, halt: bool) -> None:
        """Save whatever has changed. With `halt`, no step is taken afterwards."""
        with self._turn:
            self._halted |= halt
            self._save([model for model in self._live_models() if halt or model.unsaved])

    def set_paused(self, paused: bool) -> int:
        """Like those below, it returns the step that every shard is at."""
        with self._at_rest():
            self._decree(Standing(paused=paused, rates=self._orders.rates))
            return self._step()

    def set_rate(self, model: Model, rate: float | None) -> int:
        """It is recorded with its step, so a recovery repeats earlier steps at the old rate."""
        with self._at_rest():
            change = RateChange(model=model.number, step=model.session.shard.step, rate=rate)
            self._decree(Standing(paused=self.paused, rates=with_rate(self._orders, change)))
            return change.step

    def stop(self) -> int:
        """The launcher ends the job when it next asks for the status."""
        with self._at_rest():
            self._halted = True
            self._save([model for model in self._live_models() if model.unsaved])
            self._decree(Standing(stop=True, rates=self._orders.rates))
            return self._step()

    def read(
        self, model: Model, name: str, rows: Sequence[int]
    ) -> tuple[int, Iterator[pb.Rectangle]]:
        """The step, and the values at it. Training goes on as soon as the shards have copies."""
        self._await_servers()
        everyone, of = range(self._control.pservers), self._about(model)
        if not all(d.has_model for d in self._everywhere("Describe", of=of)):
            raise JobError("the job is still starting: not every server has its part of the model")
        with self._turn:
            furthest = self._hold(model)
            at = pb.ActRequest(of=of, version=furthest.version, keep_holding=self._holding)
            streams = [self._shard(k).stream("Read", at=at, name=name, rows=rows) for k in everyone]
            _raise_worst([self._threads.submit(next, stream).exception() for stream in streams])
        return furthest.step, chain(*streams)

    def describe(self, model: Model, servers: Iterable[int], **wanted: bool) -> dict[int, Any]:
        """What those of the servers say that answer and have the model."""

        def ask(k: int) -> Any:
            return self._shard(k).call("Describe", _DESCRIBE_SECONDS, of=of, **wanted)

        of = self._about(model)
        calls = {k: self._threads.submit(ask, k) for k in servers}
        return {
            k: c.result() for k, c in calls.items() if not c.exception() and c.result().has_model
        }

    def trainer_program(self, model: Model) -> str:
        try:
            return self.folder.program_file(model.number).read_text("utf-8")
        except FileNotFoundError:
            raise JobError("the job is still starting: trainer 0 has yet to join") from None

    @property
    def _holding(self) -> bool:
        return self._halted or self.paused

    @contextmanager
    def _at_rest(self) -> Iterator[None]:
        """Inside the block every shard is held at one step. Afterwards each has the orders."""
        self._await_servers()
        with self._turn:
            if self._halted:
                raise JobError("the job is stopping, or is about to start again")
            try:
                replies = self._obey(hold=True)
                for model in self._live_models():
                    held = [r.held[model.number].version for r in replies if model.number in r.held]
                    if version := max(held, default=0):  # Before a step, a server may lack it.
                        of = self._about(model)
                        self._everywhere("Act", of=of, version=version, keep_holding=True)
                yield
            except BaseException:
                with suppress(JobError):
                    self._obey(self._holding)
                raise
            self._obey(self._holding)

    def _obey(self, hold: bool) -> list[Any]:
        orders = Standing(paused=hold, rates=self._orders.rates)
        return self._everywhere("Obey", generation=self._control.generation, orders=orders)

    def _decree(self, orders: Standing) -> None:
        self._check_generation()
        write_orders(self.folder, orders)
        self._orders = orders
        log.info("at step %d the orders are: %s", self._step(), " ".join(str(orders).split()))

    def _keep_watch(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            for _, model in self._server.all_models():
                with self._turn:
                    due = model.session.has_ended or (model.keeper and model.keeper.due)
                    if due and not model.retired and not model.stuck:
                        self._try_cut(model)

    def _save(self, models: list[Model]) -> None:
        _raise_worst([self._try_cut(model) for model in models])

    def _try_cut(self, model: Model) -> JobError | None:
        """A job that cannot be saved is stopped: going on would put more work at risk."""
        keeper = model.keeper if model.keeper and model.keeper.unsaved else None
        action = {"of": self._about(model), "keep_holding": self._holding}
        ended, serial = model.session.has_ended, 0
        try:
            furthest = self._hold(model)
            serial = keeper.begin() if keeper else 0
            replies = self._everywhere("Act", **action, version=furthest.version, save=serial)
            if keeper:
                self._commit(keeper, serial, furthest.step, replies)
                model.saved_at = time.time()
            if ended:
                self._everywhere("Act", **action, version=furthest.version, retire=True)
        except JobError as error:
            if keeper and serial:
                keeper.store.discard(serial)
            model.stuck = True
            model.session.fail(Failure(str(error), recoverable=isinstance(error, PeerLost)))
            if not isinstance(error, PeerLost):
                with suppress(JobError):  # A trainer that waits on a held shard would never hear.
                    self._obey(self._holding)
            return error
        return None

    def _hold(self, model: Model) -> Any:
        """The position of the shard that has come furthest."""
        positions = self._everywhere(
            "Hold", generation=self._control.generation, model=model.number
        )
        return max(positions, key=lambda position: position.version)

    def _commit(self, keeper: Keeper, serial: int, step: int, replies: list[Any]) -> None:
        self._check_generation()
        keeper.commit(serial, step, [part for reply in replies for part in reply.parts])
        log.info("saved step %d in %s", step, keeper.store.path(serial))

    def _check_generation(self) -> None:
        if self.folder.control().generation != self._control.generation:
            raise PeerLost("this server belongs to an earlier generation of the job")

    def _live_models(self) -> list[Model]:
        return [model for _, model in self._server.all_models() if not model.retired]

    def _about(self, model: Model) -> pb.HoldRequest:
        return pb.HoldRequest(generation=self._control.generation, model=model.number)

    def _step(self) -> int:
        model = self._server.current_model()
        return model.session.shard.step if model else 0

    def _everywhere(self, method: str, **fields: Any) -> list[Any]:
        """It waits for all, so that nobody is still writing if one has failed."""
        stubs = [self._shard(k) for k in range(self._control.pservers)]
        calls = [self._threads.submit(stub.call, method, **fields) for stub in stubs]
        _raise_worst([call.exception() for call in calls])
        return [call.result() for call in calls]

    def _await_servers(self) -> None:
        deadline = time.monotonic() + _STARTING_SECONDS
        for k in range(self._control.pservers):
            while not (k in self._stubs or self.folder.endpoint(k, self._control.generation)):
                if time.monotonic() > deadline:
                    raise JobError(f"the job is still starting: server {k} is not listening")
                time.sleep(_POLL_SECONDS)

    def _shard(self, server: int) -> Stub:
        if server not in self._stubs:
            control, credentials = self._control, self.folder.credentials
            if (endpoint := self.folder.endpoint(server, control.generation)) is None:
                raise PeerLost(f"server {server} is not listening")
            stub = Stub(SHARDS, f"server {server}", endpoint, credentials, control.lease_seconds)
            self._stubs.setdefault(server, stub)
        return self._stubs[server]


def _raise_worst(outcomes: Iterable[BaseException | None]) -> None:
    if errors := [error for error in outcomes if error]:
        raise max(errors, key=lambda error: isinstance(error, CheckpointError))
