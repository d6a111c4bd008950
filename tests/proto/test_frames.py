"""Tensors to frames and back."""

import random
import tracemalloc

import numpy as np
import pytest

from headrace.proto import frames
from headrace.proto.frames import Encoder, ProtocolError, read_message
from headrace.proto.service_pb2 import Frame, Reply

from support.mutation import mutated


def encoded(tensors):
    encoder = Encoder(1, 2, 3)
    filled = [frame for key, tensor in tensors.items() for frame in encoder.add(key, tensor)]
    return [*filled, encoder.finish(Frame(reply=Reply()))]


def random_tensors(rng):
    dtypes = ["float32", "float64", "int64", "bool"]
    return {
        (f"t{k}", k % 2): np.arange(rng.choice([0, 1, 7, 100])).astype(rng.choice(dtypes))
        for k in range(rng.randint(1, 6))
    }


@pytest.fixture(autouse=True)
def small_frames(monkeypatch):
    monkeypatch.setattr(frames, "FRAME_BYTES", 256)


def test_tensors_of_any_size_come_back_as_they_were():
    for seed in range(100):
        tensors = random_tensors(random.Random(seed))
        message = read_message(iter(encoded(tensors)), lambda *_: None)
        np.testing.assert_equal(message.tensors, tensors)
        assert [x.dtype for x in message.tensors.values()] == [x.dtype for x in tensors.values()]


def test_mutated_frames_are_read_or_cleanly_refused():
    rng, refused = random.Random(0), 0
    for _ in range(3000):
        stream = encoded(random_tensors(rng))
        k = rng.randrange(len(stream))
        stream[k : k + 1] = rng.choice([[mutated(stream[k], rng, 60)], [], [stream[k]] * 2])
        try:
            read_message(iter(stream), lambda *_: None, most_bytes=1 << 20)
        except ProtocolError:
            refused += 1
    assert refused > 500


def test_a_claim_past_the_limit_is_refused_before_anything_is_allocated():
    header = Frame(chunks=[{"name": "t", "dtype": "float32", "total": 1 << 30}]).SerializeToString()
    frame = (len(header).to_bytes(4, "little") + header).ljust(64, b"\0")
    tracemalloc.start()
    with pytest.raises(ProtocolError, match="limit of 1,048,576 bytes"):
        read_message(iter([frame]), lambda *_: None, most_bytes=1 << 20)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20
