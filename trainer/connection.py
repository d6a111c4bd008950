"""A trainer's stream to one server."""

import queue
from collections.abc import Iterable, Iterator
from contextlib import suppress

import grpc

from headrace.core.backends.base import HostArray
from headrace.core.credentials import Credentials
from headrace.core.errors import JobError, PeerLost
from headrace.core.job import Control
from headrace.core.rpc import as_job_error
from headrace.proto import admin_pb2, transport
from headrace.proto import service_pb2 as pb
from headrace.proto.frames import Destination, Encoder, Key, Message, read_message

CONNECT_SECONDS = 120
_SUPERVISION = admin_pb2.DESCRIPTOR.services_by_name["Supervision"]


class Connection:
    def __init__(
        self, server: int, endpoint: str, credentials: Credentials, control: Control, trainer: int
    ) -> None:
        self._name, self._control, self._trainer = (
            f"server {server} at {endpoint}",
            control,
            trainer,
        )
        self._encoder: Encoder | None = None
        self._sent = 0
        # Every step waits for a reply, so this holds at most one step's gradients.
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._metadata = transport.metadata(credentials)
        self._channel = transport.open_channel(endpoint, credentials, control.lease_seconds)
        try:
            grpc.channel_ready_future(self._channel).result(CONNECT_SECONDS)
        except grpc.FutureTimeoutError:
            self._channel.close()
            raise JobError(
                f"{self._name} did not come up within {CONNECT_SECONDS} seconds"
            ) from None
        exchange: grpc.StreamStreamMultiCallable[bytes, bytes]
        exchange = self._channel.stream_stream(transport.EXCHANGE)
        self._replies: Iterator[bytes] = exchange(
            iter(self._outbox.get, None), metadata=self._metadata
        )

    def add(self, step: int, key: Key, tensor: HostArray) -> None:
        """Add a tensor to the message in progress. Full frames leave at once."""
        for frame in self._open(step).add(key, tensor):
            self._outbox.put(frame)

    def send(
        self, step: int, body: pb.Frame, tensors: Iterable[tuple[Key, HostArray]] = ()
    ) -> None:
        for key, tensor in tensors:
            self.add(step, key, tensor)
        self._outbox.put(self._open(step).finish(body))
        self._encoder = None
        self._sent += 1

    def receive(self, destination: Destination) -> Message:
        try:
            if message := read_message(self._replies, destination):
                return message
        except grpc.RpcError as error:
            raise as_job_error(error, self._name) from None
        raise PeerLost(f"{self._name} ended the stream")

    def abandon(self, model: int, reason: str, step: int, patience: float) -> None:
        """Say why the stream is about to close, or the job would take it for a crash."""
        request = admin_pb2.AbandonRequest(
            model=model,
            trainer=self._trainer,
            generation=self._control.generation,
            reason=reason[:1000].encode(errors="replace").decode(),
            step=step,
            patience=patience,
        )
        with suppress(grpc.RpcError):
            call = transport.unary_method(self._channel, _SUPERVISION, "Abandon")
            call(request, patience + self._control.lease_seconds, self._metadata)

    def close(self) -> None:
        self._outbox.put(None)
        self._channel.close()
        # Its finaliser takes a lock that gRPC's daemon threads share. Once the interpreter has
        # begun to end, one of them may have been stopped while it held that lock.
        self._replies = iter(())

    def _open(self, step: int) -> Encoder:
        if self._encoder is None:
            self._encoder = Encoder(self._control.generation, step, self._trainer, self._sent)
        return self._encoder
