"""Tensors on a stream: raw bytes behind a protobuf header, in frames of four mebibytes.

A protobuf `bytes` field would cost five more copies, and gRPC refuses large messages. A frame is
the header's length (4 bytes), the header, and its chunks, each aligned to 8 bytes.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from headrace.proto.service_pb2 import Frame

FRAME_BYTES = 4 << 20  # Each frame costs about 0.3 ms in gRPC; larger ones leave too late.
MOST_TENSORS = 1 << 17  # In one message.
DATA, ROWS = 0, 1  # The parts of a gradient.
# Added to a tensor's part, these give the recipe for sums of its rows, which stand in for them.
BOUNDS, PICKS = MOST_TENSORS, 2 * MOST_TENSORS
_MOST_CHUNKS = 1024  # Keeps the header small when there are many tiny tensors.
_DTYPES = {
    name: np.dtype(name) for name in ("float32", "float64", "int32", "int64", "bool", "uint8")
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}

Tensor: TypeAlias = NDArray[Any]
Key: TypeAlias = tuple[str, int]  # A tensor's name and part.


class ProtocolError(ValueError):
    """A peer sent something that makes no sense."""


@dataclass(frozen=True)
class Message:
    header: Frame
    tensors: dict[Key, Tensor]


class Encoder:
    """Packs the flat tensors of one message into frames. Small ones share a frame, so a tensor
    must not change until the message has been finished."""

    def __init__(self, generation: int, step: int, trainer: int, sequence: int = 0) -> None:
        self._header = Frame(generation=generation, step=step, trainer=trainer, sequence=sequence)
        self._payload: list[Any] = []
        self._size = 0

    def add(self, key: Key, tensor: Tensor) -> Iterator[bytes]:
        """Yields the frames that the tensor fills."""
        rest, chunks = tensor, self._header.chunks
        if FRAME_BYTES - self._size < tensor.nbytes <= FRAME_BYTES:  # Whole, it is read in place.
            yield self._flush()
        while True:
            room = (FRAME_BYTES - self._size) // tensor.itemsize
            chunk, rest = rest[:room], rest[room:]
            chunks.add(
                name=key[0],
                part=key[1],
                dtype=_NAMES[tensor.dtype],
                total=len(tensor),
                count=len(chunk),
            )
            self._payload += [chunk.data, bytes(-chunk.nbytes % 8)]
            self._size += _aligned(chunk.nbytes)
            if self._size >= FRAME_BYTES or len(chunks) >= _MOST_CHUNKS:
                yield self._flush()
            if not len(rest):
                return

    def finish(self, body: Frame) -> bytes:
        self._header.MergeFrom(body)
        return self._flush()

    def _flush(self) -> bytes:
        header = self._header.SerializeToString()
        padding = bytes(-(4 + len(header)) % 8)
        frame = b"".join([len(header).to_bytes(4, "little"), header, padding, *self._payload])
        del self._header.chunks[:]
        self._payload, self._size = [], 0
        return frame


# Says where a tensor of this key, dtype and size goes. None leaves that to the decoder.
Destination: TypeAlias = Callable[[Key, np.dtype[Any], int], Tensor | None]


def read_message(
    frames: Iterator[bytes], destination: Destination, most_bytes: float = math.inf
) -> Message | None:
    """The next message, or None if the stream ends first.

    One that claims more than `most_bytes` is refused before anything is allocated for it.
    """
    tensors: dict[Key, Tensor] = {}
    open_key, filled = None, 0  # The tensor that more chunks are due for.
    claimed = 0
    for frame in frames:
        header, offset = _header(frame)
        for chunk in header.chunks:
            key, dtype, count = (chunk.name, chunk.part), _DTYPES.get(chunk.dtype), chunk.count
            if dtype is None or count * dtype.itemsize > len(frame) - offset:
                raise ProtocolError(f"a chunk of {key[0]!r} has an unknown dtype or is cut short")
            data = np.frombuffer(frame, dtype, count, offset)
            offset += _aligned(data.nbytes)
            if open_key is None:
                claimed += chunk.total * dtype.itemsize
                if key in tensors or claimed > most_bytes or len(tensors) >= MOST_TENSORS:
                    raise ProtocolError(
                        f"{key[0]!r:.200} comes twice, or takes the message past its limit of "
                        f"{most_bytes:,} bytes and {MOST_TENSORS:,} tensors"
                    )
                target = destination(key, dtype, chunk.total)
                if target is None and count == chunk.total:
                    tensors[key] = data  # It is all here, so it needs no copy.
                    continue
                tensors[key] = np.empty(chunk.total, dtype) if target is None else target
                open_key, filled = key, 0
            if key != open_key or dtype != tensors[key].dtype or filled + count > len(tensors[key]):
                raise ProtocolError(f"a chunk of {key[0]!r} does not continue the tensor before it")
            tensors[key][filled : filled + count] = data
            filled += count
            open_key = None if filled == len(tensors[key]) else key
        if header.WhichOneof("body"):
            if open_key:
                raise ProtocolError(f"the message ends in the middle of {open_key[0]!r}")
            return Message(header, tensors)
    return None


def _header(frame: bytes) -> tuple[Frame, int]:
    end = 4 + int.from_bytes(frame[:4], "little")
    try:
        if _aligned(end) <= len(frame):
            return Frame.FromString(frame[4:end]), _aligned(end)
    except DecodeError:
        pass
    raise ProtocolError("a frame does not begin with a header")


def _aligned(size: int) -> int:
    return size + -size % 8
