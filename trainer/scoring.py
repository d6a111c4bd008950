"""Running a model over a data set without training it: metrics, and predictions."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError

from headrace.core.backends.base import HostArray
from headrace.core.errors import CheckpointError, ProgramError
from headrace.core.executor import Feed
from headrace.core.primitives.indices import lengths, offsets_of
from headrace.core.saving.saved import blaming, replacing
from headrace.core.tensors import LoDTensor
from headrace.trainer.batches import from_bytes, to_bytes
from headrace.trainer.metrics import Metric
from headrace.trainer.peers import Peers
from headrace.trainer.sources import Batch, Batches

Values = dict[str, LoDTensor]
Run = Callable[[Feed], Values]
_BATCHES_PER_EXCHANGE = 32
_LEAST_UNMERGED_BYTES = 1 << 20


def evaluate(
    run: Run, metrics: Mapping[str, Metric], data: Batches, batch_size: int, peers: Peers
) -> dict[str, float]:
    summaries = {name: _Summary(metric) for name, metric in metrics.items()}

    def measure() -> None:
        for _, share, feed in data.epoch(batch_size, peers.rank, peers.size):
            values = run(feed)
            for name, metric in metrics.items():
                inputs = (values[x.name].data for x in metric.inputs)
                summaries[name].add(np.asarray(metric.measure(share, *inputs)))

    peers.gather(measure)
    return {name: summary.result(peers) for name, summary in summaries.items()}


class _Summary:
    """It merges each time that it has doubled, so one that grows with the data is not quadratic."""

    def __init__(self, metric: Metric) -> None:
        self._metric, self._parts, self._unmerged = metric, list[HostArray](), 0

    def add(self, part: HostArray) -> None:
        self._parts.append(part)
        self._unmerged += max(part.nbytes, 256)
        if self._unmerged > max(self._parts[0].nbytes, _LEAST_UNMERGED_BYTES):
            self._parts, self._unmerged = [self._metric.merge(self._parts)], 0

    def result(self, peers: Peers) -> float:
        own = np.asarray(self._metric.merge(self._parts))
        shape = (-1, *own.shape[1:]) if own.ndim else ()
        parts = [np.frombuffer(x, own.dtype).reshape(shape) for x in peers.gather(own.tobytes)]
        return float(self._metric.result(self._metric.merge(parts)))


def predict(
    run: Run,
    data: Batches,
    batch_size: int,
    peers: Peers,
    to: Path | None = None,
    keep: Sequence[str] = (),
) -> Values:
    """Each output for all of the samples; or nothing, if they are written `to` a file."""
    batches = _predictions(run, data, batch_size, peers)
    if to is None:
        if keep:
            raise ValueError("keep lists the columns to copy into the file `to`, but there is none")
        found = list(batches)
        return {name: _joined(name, [batch[name] for batch in found]) for name in found[0]}

    def write() -> None:
        if peers.rank == 0:
            with blaming(to, "write"):
                data.write_predictions(to, [keep] if isinstance(keep, str) else keep, batches)
        deque(batches, 0)

    peers.gather(write)
    return {}


def remember(values: Values, path: Path) -> None:
    """For a script that starts again when the weights have moved on."""
    with replacing(path) as file:
        file.write(to_bytes(values))


def recall(path: Path) -> Values:
    try:
        return from_bytes(path.read_bytes())
    except (OSError, SafetensorError) as error:
        raise CheckpointError(
            f"cannot resume: the predictions of an earlier call, in {path}, are lost ({error})"
        ) from None


def named(names: Sequence[str], fetched: Sequence[object]) -> Values:
    return {n: x for n, x in zip(names, fetched, strict=True) if isinstance(x, LoDTensor)}


def as_returned(values: Values, names: Sequence[str], single: bool) -> Any:
    """Arrays, and LoDTensors for sequences."""
    if not values:
        return None
    arrays = [x if x.levels else x.data for x in map(values.__getitem__, names)]
    return arrays[0] if single else arrays


def _predictions(run: Run, data: Batches, batch_size: int, peers: Peers) -> Iterator[Values]:
    """Whole batches are dealt out in turn, so the numbers are those that one process gets."""
    count = -(-data.size // batch_size)
    numbers = range(peers.rank, count, peers.size)
    mine = map(partial(_per_sample, run), data.pick(batch_size, numbers))
    if peers.size == 1:
        yield from mine
        return
    for _ in range(0, count, _BATCHES_PER_EXCHANGE * peers.size):
        sent = peers.gather(lambda: _packed(islice(mine, _BATCHES_PER_EXCHANGE)))
        yield from filter(None, chain.from_iterable(zip_longest(*map(_unpacked, sent))))


def _per_sample(run: Run, batch: Batch) -> Values:
    values = run(batch.feed)
    for name, value in values.items():
        if len(value) != batch.size:
            raise ProgramError(
                f"predict gives a row or a sequence for each sample, but {name!r} has "
                f"{len(value)} for {batch.size} samples; for a figure of them all, use evaluate"
            )
    return values


def _packed(batches: Iterable[Values]) -> bytes:
    return to_bytes({f"{k} {name}": x for k, one in enumerate(batches) for name, x in one.items()})


def _unpacked(content: bytes) -> list[Values]:
    batches: dict[int, Values] = {}
    for key, value in sorted(from_bytes(content).items()):
        number, _, name = key.partition(" ")
        batches.setdefault(int(number), {})[name] = value
    return [batches[number] for number in sorted(batches)]


def _joined(name: str, parts: Sequence[LoDTensor]) -> LoDTensor:
    if len(shapes := {part.data.shape[1:] for part in parts}) > 1:
        raise ProgramError(
            f"the rows of {name!r} have shapes {sorted(shapes)[:2]} in different batches, so they "
            "make no one array; give it a fixed width, or predict it as sequences"
        )
    levels = zip(*(part.levels for part in parts), strict=True)
    lod = [offsets_of(np.concatenate(list(map(lengths, level)))) for level in levels]
    return LoDTensor(np.concatenate([part.data for part in parts]), lod)
