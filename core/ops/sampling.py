"""Ops that draw random numbers as the model runs."""

from typing import Any

import numpy as np

from headrace.core.backends.base import HostArray
from headrace.core.errors import RuleError
from headrace.core.graph.nodes import record
from headrace.core.graph.values import Value, tensor
from headrace.core.kernels import dialect
from headrace.core.ops.creation import random_source
from headrace.core.ops.registry import op
from headrace.core.ops.shaping import checked_ids
from headrace.core.ops.traced import RandomKey, sharing_lod
from headrace.core.primitives.basic import Host, floats, host, ids
from headrace.core.primitives.elementwise import apply, full, less, where
from headrace.core.primitives.indices import Index
from headrace.core.primitives.pointwise import serial
from headrace.core.primitives.shares import on_share

_SAMPLERS = ("uniform", "log_uniform", "custom_dist")
_DROPOUTS = ("downgrade_in_infer", "upscale_in_train")


@op("X -> Out")
def dropout(
    x: Value,
    *,
    key: RandomKey,
    stream: int,
    dropout_prob: float = 0.5,
    is_test: bool = False,
    seed: int = 0,
    dropout_implementation: str = "downgrade_in_infer",
) -> Value:
    floats(x)
    if not 0 <= dropout_prob <= 1:
        raise RuleError(f"dropout_prob must be from 0 to 1, not {dropout_prob}")
    if dropout_implementation not in _DROPOUTS:
        raise RuleError(f"the implementation is one of {_DROPOUTS}, not {dropout_implementation!r}")
    upscale, kept = dropout_implementation == "upscale_in_train", 1 - dropout_prob
    if is_test or not dropout_prob:
        return x if upscale else sharing_lod(x * kept, x)
    source = on_share(apply("mix", random_source(key, stream, seed), key.trainer))
    dropped = less(apply("unit", apply("mix", source, serial(*x.dims))), dropout_prob)
    return sharing_lod(where(dropped, 0, x * (1 / kept) if upscale and kept else x), x)


@op("Label -> Samples SampleCounts LabelCounts")
def sample_classes(
    label: Value,
    *,
    key: RandomKey,
    stream: int,
    num_classes: int,
    num_samples: int,
    sampler: str = "uniform",
    custom_dist: np.ndarray[Any, Any] | None = None,
    seed: int = 0,
    is_test: bool = False,
) -> tuple[Value, Value, Value]:
    """Classes drawn with replacement, and how often each of them and each label is expected.

    The whole batch gets the same ones, on every trainer. A test takes each class once.
    """
    if min(num_classes, num_samples) < 1:
        raise RuleError(f"it cannot draw {num_samples} samples from {num_classes} classes")
    label = checked_ids("label", label, num_classes, None)
    if is_test:
        everything = host(np.arange, [num_classes], ids(num_classes))
        return everything, full(1, "float64", num_classes), full(1, "float64", *label.dims)
    outputs = [ids(num_samples), tensor("float64", num_samples), tensor("float64", *label.dims)]
    options = _Distribution(sampler, num_classes, custom_dist), num_samples
    samples, *counts = record(
        Host([random_source(key, stream, seed), label], outputs, _draw, options)
    )
    return samples, counts[0], counts[1]


class _Distribution:
    """Log-uniform suits classes that are numbered by falling frequency."""

    def __init__(self, sampler: str, classes: int, custom: HostArray | None) -> None:
        if sampler not in _SAMPLERS:
            raise RuleError(f"the sampler is one of {_SAMPLERS}, not {sampler!r}")
        if (sampler == "custom_dist") != (custom is not None):
            raise RuleError("sampler='custom_dist' and custom_dist must be given together")
        self._sampler, self._classes = sampler, classes
        if custom is not None:
            if custom.shape != (classes,) or custom.min() < 0 or not 0 < custom.sum() < np.inf:
                raise RuleError(f"custom_dist must be {classes} probabilities")
            self._chances = custom / custom.sum()
            self._bounds = np.cumsum(self._chances)

    def quantiles(self, units: HostArray) -> Index:
        if self._sampler == "custom_dist":
            return np.asarray(np.searchsorted(self._bounds, units * self._bounds[-1], "right"))
        spread = units * self._classes
        if self._sampler == "log_uniform":
            spread = np.expm1(units * np.log1p(self._classes))
        return np.asarray(np.minimum(spread, self._classes - 1), np.int64)

    def chances(self, classes: Index) -> HostArray:
        if self._sampler == "custom_dist":
            return np.take(self._chances, classes)
        if self._sampler == "uniform":
            return np.full(len(classes), 1 / self._classes)
        return np.asarray(np.log1p(1 / (classes + 1)) / np.log1p(self._classes))


def _draw(
    distribution: _Distribution, count: int, source: Index, labels: Index
) -> tuple[Index, HostArray, HostArray]:
    hashes = dialect.mix(source, np.arange(count)).view(np.uint64)
    samples = distribution.quantiles((hashes >> 11) / 2**53)
    return samples, count * distribution.chances(samples), count * distribution.chances(labels)
