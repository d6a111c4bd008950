"""Each row goes to the server that holds it, in whatever order the rows come."""

import numpy as np
import pytest

from headrace.core.transpiler.plan import Placement
from headrace.trainer.routing import by_server, split

LAYOUTS = {
    "dealt": {k: range(k, 50, 3) for k in range(3)},
    "stretches": {1: range(20), 3: range(20, 50)},
    "whole": {2: range(50)},
}


@pytest.mark.parametrize("held", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("count", [0, 1, 30])
def test_rows_that_come_server_by_server_are_sliced_and_others_are_picked(held, count):
    rng, placement = np.random.default_rng(count), Placement("w", (50, 2), "float32", True, held)
    rows, places = rng.permutation(50)[:count], np.append(rng.permutation(count), -1)
    ordered, moved = by_server(placement, rows, places)
    assert (ordered[moved[:-1]].tolist(), moved[-1]) == (rows[places[:-1]].tolist(), -1)

    for listed in (rows, ordered):
        parts = split(placement, listed)
        for server, (local, where) in parts.items():
            assert [held[server][k] for k in local] == listed[where].tolist()
        assert sum(len(local) for local, _ in parts.values()) == count
    assert all(isinstance(where, slice) for _, where in parts.values())
