"""A parameter server process: the trainers' streams, and the models that they join."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import grpc
from google.protobuf.descriptor import ServiceDescriptor

from headrace.core import rpc, tracing
from headrace.core.checkpoint.journal import Journal
from headrace.core.credentials import Credentials
from headrace.core.errors import JobError, PeerLost
from headrace.core.ir.program import Program
from headrace.core.job import Control, JobFolder, own_control
from headrace.core.orders import read_orders
from headrace.core.scope import Scope
from headrace.proto import journal_pb2, sums_pb2, transport
from headrace.proto.frames import Message, ProtocolError, read_message
from headrace.proto.ordering_pb2 import Held
from headrace.proto.orders_pb2 import Standing
from headrace.pserver.acting import SHARDS, shard_answers
from headrace.pserver.admission import MOST_JOIN_BYTES
from headrace.pserver.async_session import AsyncSession
from headrace.pserver.coordinator import Coordinator
from headrace.pserver.models import Model, set_up
from headrace.pserver.monitor import Monitor
from headrace.pserver.ordering import ORDERING, follow, ordering_service
from headrace.pserver.rounds import Failure
from headrace.pserver.session import Session
from headrace.pserver.shard import Shard
from headrace.pserver.stream import Stream
from headrace.pserver.sums import SUMS, ShardSums
from headrace.pserver.supervision import add_services

_SECONDS_TO_HALT = 3

log = logging.getLogger(__name__)


class Server:
    """It is generic: its programs arrive with the first trainer, and it imports no user code."""

    def __init__(self, index: int, control: Control, folder: JobFolder | None = None) -> None:
        self.index, self.control, self.endpoint = index, control, ""
        self.models: dict[int, Model] = {}  # Replaced and never changed, so readers need no lock.
        self.exited: set[int] = set()
        self.orders = read_orders(folder) if folder else Standing()
        self._paused_at = time.monotonic()  # If the orders say that it is.
        self.monitor = Monitor(self)
        self.coordinator = Coordinator(self, folder) if folder and index == 0 else None
        self._folder = folder
        self._lock = threading.Lock()
        self._setting_up = threading.Lock()

    @property
    def is_busy(self) -> bool:
        return self._setting_up.locked() or any(m.session.busy for m in self.models.values())

    def all_models(self) -> list[tuple[int, Model]]:
        return sorted(self.models.items())

    def current_model(self) -> Model | None:
        """The one that matters most: one that has lost a process, or else the one in training."""

        def urgency(model: Model) -> tuple[bool, bool, float]:
            session = model.session
            failure = session.rounds.failure
            return bool(failure and failure.recoverable), not session.has_ended, session.last_round

        return max(self.models.values(), key=urgency, default=None)

    def obey(self, orders: Standing) -> list[Model]:
        """They hold for the live models, which it returns, and for those that are yet to come."""
        with self._lock:
            now = time.monotonic()
            self._paused_at = self._paused_at if self.orders.paused else now
            self.orders = orders
            live = [model for model in self.models.values() if not model.retired]
            for model in sorted(live, key=lambda model: model.session.last_round):
                model.session.shard.override.follow(orders, model.number)
                if not orders.paused:
                    model.session.release(now - self._paused_at)
        return live

    def start(self, endpoint: str, credentials: Credentials) -> str:
        """Returns the endpoint that it listens on."""
        service, method = transport.EXCHANGE.strip("/").split("/")
        exchange: dict[str, Any] = {method: grpc.stream_stream_rpc_method_handler(self._exchange)}
        handlers = [
            grpc.method_handlers_generic_handler(service, exchange),
            rpc.service(SHARDS, shard_answers(self)),
            rpc.service(SUMS, {"Fetch": self._offer}),
            ordering_service(self._leading),
        ]
        lease = self.control.lease_seconds
        self._grpc, self.endpoint = transport.start_server(
            endpoint, credentials, lease, handlers, partial(add_services, self)
        )
        log.info("server %d is listening on %s", self.index, self.endpoint)
        return self.endpoint

    def stop(self) -> None:
        self._grpc.stop(grace=1).wait()

    def trainer_exited(self, trainer: int) -> None:
        """It ended well, so every model goes on without it."""
        with self._lock:
            self.exited.add(trainer)
            models = self.models
        for model in models.values():
            model.session.leave(trainer)

    def may_replace(self, trainer: int) -> bool:
        """A script that has finished with one model could not join that again."""
        models = self.all_models()
        if not all(k == 0 and model.session.is_replaceable(trainer) for k, model in models):
            return False
        self.control = replace(self.control, restarts=self.control.restarts + 1)
        return True

    def link_shards(
        self,
        number: int,
        model: Model,
        locate: Callable[[int], str | None],
        credentials: Credentials,
    ) -> None:
        """Let a model's shard reach those on the other servers, whose endpoints `locate` gives."""
        control = self.control

        def connect(service: ServiceDescriptor, server: int) -> rpc.Stub:
            if (endpoint := locate(server)) is None:
                raise PeerLost(f"server {server} is not listening")
            return rpc.Stub(
                service, f"server {server}", endpoint, credentials, control.lease_seconds
            )

        model.session.sums = ShardSums(
            self.index, control.pservers, control.generation, number, partial(connect, SUMS)
        )
        if isinstance(model.session, AsyncSession) and self.index:
            hello = Held(generation=control.generation, model=number, server=self.index)
            how = model.session, hello, partial(connect, ORDERING, 0)
            threading.Thread(target=follow, args=how, daemon=True).start()

    def _leading(self, hello: Held) -> AsyncSession | None:
        control, model = self.control, self.models.get(hello.model)
        if self.index or not control.is_async or not 0 < hello.server < control.pservers:
            raise ProtocolError(f"server {self.index} does not lead a server {hello.server}")
        if hello.generation != control.generation:
            raise PeerLost(f"server {hello.server} belongs to another generation")
        return model.session if model and isinstance(model.session, AsyncSession) else None

    def _offer(self, request: sums_pb2.SumRequest) -> sums_pb2.SumReply:
        model = self.models.get(request.model)
        if not (model and model.session.sums) or request.generation != self.control.generation:
            raise PeerLost(f"server {self.index} has no such model in this generation")
        return model.session.sums.answer(request.serial, lambda: model.session.has_ended)

    def _exchange(self, frames: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        try:
            hello = read_message(frames, lambda *_: None, MOST_JOIN_BYTES)
            if hello is None:
                return
            session, trainer = self._admit(hello, context), hello.header.trainer
        except (JobError, ValueError) as error:
            rpc.abort(context, error)
        del hello
        # Callbacks run on gRPC's one dispatching thread, which must not wait for a session's lock.
        parting = threading.Thread(target=session.disconnect, args=[trainer], daemon=True)
        if not context.add_callback(parting.start):
            parting.start()
        try:
            yield from Stream(session, trainer).serve(frames)
        except JobError as error:
            rpc.abort(context, error)
        except (ValueError, MemoryError) as error:
            session.fail(Failure(f"trainer {trainer} sent a bad message: {error}", trainer))
            rpc.abort(context, error)

    def _admit(self, hello: Message, context: grpc.ServicerContext) -> Session:
        header, join, control = hello.header, hello.header.join, self.control
        if header.generation != control.generation:
            raise PeerLost(
                f"the job is in generation {control.generation}, "
                f"so a trainer of generation {header.generation} is shut out"
            )
        expected = self.index, control.trainers
        if not header.HasField("join") or (join.server, join.trainers) != expected:
            raise ProtocolError(
                f"this is server {self.index} for {control.trainers} trainers, "
                f"but the caller expects server {join.server} for {join.trainers} trainers"
            )
        if header.trainer >= control.trainers:
            raise ProtocolError(f"the job has no trainer {header.trainer}")
        with self._setting_up:
            model = self.models.get(join.model) or self._add_model(hello)
        if not context.is_active():  # Its replacement may be waiting for the same place.
            raise PeerLost("the stream is closed")
        model.session.join(header)
        log.info("trainer %d has joined at step %d", header.trainer, model.session.shard.step)
        return model.session

    def _add_model(self, hello: Message) -> Model:
        """The first trainer to come brings it, and the others must have the same."""
        if self._folder is None:
            raise ProtocolError("it serves only the model that it was started with")
        try:
            model = set_up(hello, self.index, self._folder, self.control)
        except JobError:
            raise
        except Exception as error:  # The program is a stranger's, so it may fail in any way.
            raise ProtocolError(f"it cannot set up the model: {error}") from None
        locate = partial(self._folder.endpoint, generation=self.control.generation)
        self.link_shards(hello.header.join.model, model, locate, self._folder.credentials)
        with self._lock:
            model.session.shard.override.follow(self.orders, model.number)
            if self.orders.paused:
                model.session.hold()
            for trainer in self.exited:
                model.session.leave(trainer)
            live = {k: m for k, m in self.models.items() if not (m.retired and m.session.is_over)}
            self.models = live | {hello.header.join.model: model}
        return model


def serve_job(folder: JobFolder, rank: int, listen: str) -> None:
    """Serve until killed. A scheduler sends SIGTERM to every process at once, so after that the
    launcher is given time to have a checkpoint made."""
    server, terminated = Server(rank, own_control(folder), folder), threading.Event()
    if server.control.profile:
        tracing.start(folder.traces, "pserver", rank)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    folder.announce(rank, server.control.generation, server.start(listen, folder.credentials))
    terminated.wait()
    time.sleep(_SECONDS_TO_HALT)
    if any(model.session.rounds.limit is not None for model in server.models.values()):
        threading.Event().wait()  # The job has halted, and its launcher will end this process.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)


def serve_program(program: Program, scope: Scope, credentials: Credentials) -> None:
    """Run a transpiled server program until all of its trainers have finished."""
    [op] = program.global_block().ops
    shard = Shard(program, scope)
    journal = Journal(journal_pb2.Journal()) if shard.server == 0 else None
    server = Server(shard.server, Control(shard.trainers, shard.plan.servers))
    session = Session(shard, journal, server.control, op.attr("digest"), "this server")
    server.models = {0: Model(session)}
    server.link_shards(0, server.models[0], op.attr("endpoints").__getitem__, credentials)
    server.start(op.attr("endpoint"), credentials)
    try:
        session.wait_until_over()
    finally:
        server.stop()
