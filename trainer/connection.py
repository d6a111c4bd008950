"""A trainer's stream to one server."""

import queue
from collections.abc import Iterable, Iterator

import grpc

from headrace.core.backends.base import HostArray
from headrace.core.errors import JobError
from headrace.proto import transport
from headrace.proto.frames import Destination, Encoder, Key, Message, read_message
from headrace.proto.service_pb2 import Frame

CONNECT_SECONDS = 120


class Connection:
    def __init__(
        self, server: int, endpoint: str, token: str, generation: int, trainer: int
    ) -> None:
        self._name = f"server {server} at {endpoint}"
        self._generation, self._trainer = generation, trainer
        self._encoder: Encoder | None = None
        # Every step waits for a reply, so this holds at most one step's gradients.
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._channel = transport.open_channel(endpoint)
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
            iter(self._outbox.get, None), metadata=transport.credentials(token)
        )

    def add(self, step: int, key: Key, tensor: HostArray) -> None:
        """Add a tensor to the message in progress. Full frames leave at once."""
        for frame in self._open(step).add(key, tensor):
            self._outbox.put(frame)

    def send(self, step: int, body: Frame, tensors: Iterable[tuple[Key, HostArray]] = ()) -> None:
        for key, tensor in tensors:
            self.add(step, key, tensor)
        self._outbox.put(self._open(step).finish(body))
        self._encoder = None

    def receive(self, destination: Destination = lambda *_: None) -> Message:
        try:
            if message := read_message(self._replies, destination):
                return message
        except grpc.RpcError as error:
            if error.code() is grpc.StatusCode.ABORTED:
                raise JobError(error.details()) from None
            verb = "is gone" if error.code() is grpc.StatusCode.UNAVAILABLE else "ended the stream"
            raise JobError(f"{self._name} {verb}: {error.details()}") from None
        raise JobError(f"{self._name} ended the stream")

    def close(self) -> None:
        self._outbox.put(None)
        self._channel.close()

    def _open(self, step: int) -> Encoder:
        self._encoder = self._encoder or Encoder(self._generation, step, self._trainer)
        return self._encoder
