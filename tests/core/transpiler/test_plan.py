"""Which server holds which rows."""

import numpy as np
import pytest

import headrace as hr
from headrace import layers
from headrace.core.transpiler.plan import Plan, place

from support import training_cases as cases


def plan_of(shapes, servers, **options):
    with hr.program_guard(program := hr.Program(), hr.Program()):
        for name, shape in shapes.items():
            layers.create_parameter(shape, "float32", name)
    return place(program, servers, **options)


@pytest.mark.parametrize("seed", range(20))
def test_rows_are_dealt_once_each_in_creation_order_and_evenly(seed):
    rng = np.random.default_rng(seed)
    servers = int(rng.integers(1, 9))
    shapes = [rng.integers(1, rng.choice([30, 900]), rng.integers(1, 3)) for _ in range(12)]
    shapes.insert(rng.integers(12), [10_000, 600])
    named = {f"p{k}": shape for k, shape in zip(rng.permutation(13), shapes, strict=True)}
    plan = plan_of(named, servers)

    assert list(plan.placements) == list(named)
    holders = [server for p in plan.placements.values() for server in p.rows]
    assert holders == sorted(holders)
    held = np.zeros(servers)
    for p in plan.placements.values():
        assert [row for rows in p.rows.values() for row in rows] == list(range(p.shape[0]))
        held[list(p.rows)] += [len(rows) * p.row_bytes for rows in p.rows.values()]
    assert held.max() <= 1.05 * held.min()
    assert Plan.from_json(plan.to_json()) == plan


def test_only_a_parameter_of_two_blocks_or_more_is_cut():
    assert len(plan_of({"w": [16383]}, 2).placements["w"].rows) == 1
    assert plan_of({"w": [16384]}, 2).placements["w"].rows == {
        0: range(8192),
        1: range(8192, 16384),
    }


def test_a_table_is_spread_by_id_even_if_it_has_fewer_rows_than_there_are_servers():
    cases.mean(*cases.inputs(), rows=2)
    table = place(hr.default_main_program(), 3).placements["table"]
    assert (table.is_table, table.rows) == (True, {0: range(1), 1: range(1, 2)})


@pytest.mark.parametrize("model", [cases.table_read_twice, cases.lstm])
def test_a_table_stays_sparse_if_it_is_only_looked_up(model):
    model(*cases.inputs())
    assert place(hr.default_main_program(), 2).placements["table"].is_table


def test_a_table_that_is_also_read_whole_is_dense():
    cases.table_tied_to_a_matmul(*cases.inputs())
    assert not place(hr.default_main_program(), 2).placements["table"].is_table


def test_state_that_the_model_writes_follows_the_parameters_on_server_0():
    cases.counting(*cases.inputs())
    layers.create_global_var([1], 0, "float32", name="constant")
    plan = place(hr.default_main_program(), 2)
    assert [p.is_parameter for p in plan.placements.values()] == [True] * 3 + [False] * 2
    assert [p.rows for p in plan.placements.values()][3:] == [{0: range(1)}] * 2
    assert Plan.from_json(plan.to_json()) == plan
