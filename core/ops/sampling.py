"""Ops that draw random numbers as the model runs."""

from headrace.core.errors import RuleError
from headrace.core.graph.values import Value
from headrace.core.ops.registry import op
from headrace.core.ops.traced import RandomKey, sharing_lod
from headrace.core.primitives.basic import floats
from headrace.core.primitives.elementwise import apply, less, where
from headrace.core.primitives.pointwise import serial
from headrace.core.primitives.shares import on_share

_DROPOUTS = ("downgrade_in_infer", "upscale_in_train")


def _source(key: RandomKey, stream: int, seed: int) -> Value:
    """What one op hashes its numbers from at this step. Its own seed replaces the program's."""
    if seed:
        return apply("mix", key.moment, seed)
    return apply("mix", apply("mix", key.moment, key.seed), stream)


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
    source = on_share(apply("mix", _source(key, stream, seed), key.trainer))
    dropped = less(apply("unit", apply("mix", source, serial(*x.dims))), dropout_prob)
    return sharing_lod(where(dropped, 0, x * (1 / kept) if upscale and kept else x), x)
