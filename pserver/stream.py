"""One trainer's messages, in order.

None is read until the one before has taken effect, so a fast trainer cannot disturb the round that
is being applied, and queues stay bounded.
"""

from collections.abc import Iterable, Iterator
from time import perf_counter
from typing import Any

import numpy as np

from headrace.core.backends.base import HostArray
from headrace.proto.frames import (
    DATA,
    FRAME_BYTES,
    MOST_TENSORS,
    ROWS,
    Encoder,
    Key,
    Message,
    ProtocolError,
    read_message,
)
from headrace.proto.service_pb2 import Frame, Reply
from headrace.pserver.session import Session

_SPARE_BYTES = 256 << 20  # What a message may hold besides the shard's gradients and their rows.
_Tensors = Iterable[tuple[Key, HostArray]]


class Stream:
    def __init__(self, session: Session, trainer: int) -> None:
        self._session, self._shard, self._trainer = session, session.shard, trainer
        self._staging: dict[Key, HostArray] = {}
        self._heard = perf_counter()  # When the message in hand had been read.
        self._waited = 0.0  # For messages that have no reply, since the last reply.

    def serve(self, frames: Iterator[bytes]) -> Iterator[bytes]:
        self._session.wait_for_turn(self._trainer)
        reply, journal = self._session.welcome(self._trainer)
        yield from self._reply([(("", DATA), np.frombuffer(journal, np.uint8))], reply)
        limit = self._shard.push_bytes + _SPARE_BYTES
        while message := read_message(frames, self._stage, limit):
            if message.header.trainer != self._trainer:
                raise ProtocolError(f"it is stamped for trainer {message.header.trainer}")
            if self._session.hears(message.header):
                self._heard = perf_counter()
                yield from self._answer(message)

    def _answer(self, message: Message) -> Iterator[bytes]:
        header, session = message.header, self._session
        match header.WhichOneof("body"):
            case "pull":
                if len(header.pull.parameters) > MOST_TENSORS:
                    raise ProtocolError(f"it asks for more than {MOST_TENSORS:,} tensors")
                session.wait_for_turn(self._trainer)  # One that has left waits for the rest.
                keys = ((name, k) for k, name in enumerate(header.pull.parameters))
                yield from self._reply((key, self._shard.answer(key, message)) for key in keys)
            case "end_of_push" | "assign":
                session.arrive(message)
                self._waited += perf_counter() - self._heard
            case "note":
                session.arrive(message)
                yield from self._reply(reply=Reply(as_of=session.noted_at))
            case "turn":
                yield from self._reply(reply=session.turn(header))
            case "give_back":
                session.give_back(self._trainer)
            case "sum":
                sent = message.tensors.get(("", DATA))
                if sent is None or sent.dtype not in (np.float64, np.uint8):
                    raise ProtocolError("a sum carries no float64 tensor, nor bytes")
                yield from self._reply([(("", DATA), session.sum(message))])
            case "leave":
                session.leave(self._trainer, header.leave.exiting)
                yield from self._reply()
            case other:
                raise ProtocolError(f"{other} is not for a server to receive")

    def _reply(self, tensors: _Tensors = (), reply: Reply | None = None) -> Iterable[bytes]:
        reply = reply or Reply()
        reply.waited, self._waited = self._waited + perf_counter() - self._heard, 0.0
        return self._session.steadily(self._encoded(tensors, reply))

    def _encoded(self, tensors: _Tensors, reply: Reply) -> Iterator[bytes]:
        encoder = Encoder(self._session.rounds.generation, self._shard.step, self._trainer)
        for key, tensor in tensors:
            yield from encoder.add(key, tensor)
        if journal := self._session.journal:
            reply.tally.CopyFrom(journal.tally)
        yield encoder.finish(Frame(reply=reply))

    def _stage(self, key: Key, dtype: np.dtype[Any], size: int) -> HostArray | None:
        """Large gradients land in the same memory each step, which saves faulting in new pages."""
        name, part = key
        if name and name not in self._shard.held:
            raise ProtocolError(f"server {self._shard.server} holds no part of {name!r:.200}")
        if size * dtype.itemsize < FRAME_BYTES or not name or part not in (DATA, ROWS):
            return None
        staged = self._staging.get(key)
        if staged is None or staged.dtype != dtype or len(staged) < size:
            staged = self._staging[key] = np.empty(size, dtype)
        return staged[:size]
