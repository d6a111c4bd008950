"""The programs that `DistributeTranspiler` makes, and training with them by hand."""

import socket
from contextlib import ExitStack

import numpy as np
import pytest

import headrace as hr
from headrace import layers
from headrace.core.transpiler.trainer_side import leaving_state_alone

from support import by_hand
from support import training_cases as cases
from support.jobs import Job
from support.op_cases.case import raw

ENDPOINTS = ["127.0.0.1:6174", "127.0.0.1:6175"]  # Only named; nothing listens or connects.


def transpiled(model=cases.sliced, config=None, **options):
    if model:
        hr.optimizer.Adam().minimize(model(*cases.inputs()))
    transpiler = hr.DistributeTranspiler(config)
    transpiler.transpile(**{"trainer_id": 0, "pservers": ",".join(ENDPOINTS)} | options)
    return transpiler


def op_types(program):
    return [op.type for block in program.blocks for op in block.ops]


def state_shapes(program):
    return {v.name: v.shape for v in program.list_vars() if v.persistable}


def test_transpiling_leaves_its_input_alone():
    hr.optimizer.Adam().minimize(cases.counting(*cases.inputs()))
    programs = hr.default_main_program(), hr.default_startup_program()
    before = [program.serialize_to_string() for program in programs]
    transpiled(None, trainers=2)
    assert [program.serialize_to_string() for program in programs] == before


def test_a_trainer_pulls_and_pushes_and_has_no_optimizer_and_nothing_to_initialise():
    program = transpiled(cases.counting).get_trainer_program()
    types = op_types(program)
    assert (types[0], types[-1], "adam" in types) == ("recv", "send", False)
    assert op_types(program.startup) == []
    assert not [name for name in state_shapes(program) if "moment" in name]


def test_a_server_has_the_optimizer_and_its_state_for_its_own_rows_only():
    transpiler = transpiled(trainers=2)
    for server, endpoint in enumerate(ENDPOINTS):
        main, startup = transpiler.get_pserver_programs(endpoint)
        held = transpiler.plan.held_by(server)
        assert op_types(main).count("adam") == len(held)
        assert "mul" not in op_types(main)
        assert state_shapes(startup) == state_shapes(main)
        wide = [shape for name, shape in state_shapes(main).items() if name.startswith("wide")]
        assert wide == [(len(held["wide"]), 131)] * 3
        assert 0 < len(held["wide"]) < 150
        assert str(hr.Program.parse_from_string(main.serialize_to_string())) == str(main)


def test_slicing_can_be_turned_off():
    plan = transpiled(config=hr.DistributeTranspilerConfig(slice_var_up=False)).plan
    assert list(plan.placements["wide"].rows.values()) == [range(150)]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"pservers": "127.0.0.1:1,127.0.0.1:1"}, "distinct"),
        ({"pservers": ""}, "host:port"),
        ({"trainer_id": 2, "trainers": 2}, "trainer_id 2"),
        ({"model": None}, "minimize"),
    ],
)
def test_wrong_arguments_are_refused(options, complaint):
    with pytest.raises(hr.ProgramError, match=complaint):
        transpiled(**options)


def test_programs_exist_only_after_transpiling_and_for_known_endpoints():
    with pytest.raises(hr.ProgramError, match="transpile first"):
        hr.DistributeTranspiler().get_trainer_program()
    with pytest.raises(KeyError, match="6174"):
        transpiled().get_pserver_program("127.0.0.1:1")


def test_a_learning_rate_that_depends_on_the_data_is_refused():
    data = cases.inputs()
    hr.optimizer.SGD(layers.mean(data[1])).minimize(cases.mean(*data))
    with pytest.raises(hr.ProgramError, match=r"(?s)mean\(x\).*never see the data.*test_programs"):
        transpiled(None)


def test_a_reduction_over_the_batch_inside_a_loop_is_refused():
    rnn = layers.DynamicRNN()
    steps = cases.embed(cases.inputs()[0])
    with rnn.block():
        word = rnn.step_input(steps)
        rnn.output(word * layers.mean(word))
    hr.optimizer.SGD(0.1).minimize(layers.mean(rnn()))
    with pytest.raises(hr.ProgramError, match=r"(?s)inside a loop.*test_programs"):
        hr.Executor().compile(transpiled(None, trainers=2).get_trainer_program())


def test_a_program_that_leaves_state_alone_sees_its_own_write_and_stores_nothing():
    counter = layers.increment(layers.create_global_var([1], 5, "int64"))
    executor, reader = hr.Executor(), leaving_state_alone(hr.default_main_program())
    executor.run(hr.default_startup_program())
    programs = [reader, reader, None, reader]
    assert [executor.run(p, fetch_list=[counter])[0].item() for p in programs] == [6, 6, 6, 7]


@pytest.mark.parametrize(
    ("values", "weights", "expected"),
    [
        ([1, 5, np.nan], [0.25, 0.75, 0], 4),
        ([1, 5, 0], [1, 1, 0], 3),  # The weights of a summed loss; the last trainer has left.
        ([0.7, 0.7, 0.7], [1 / 7, 2 / 7, 4 / 7], 0.7),
        ([0, 3, 3], [0, 0, 0], 3),  # The first has left, and the others had no samples.
    ],
)
def test_a_server_stores_the_weighted_mean_of_the_trainers_state(values, weights, expected):
    shares = [layers.assign(np.array([value], np.float32)) for value in values]
    [merged] = raw("merge_states")(shares, layers.assign(np.array(weights, np.float64)))
    assert hr.Executor().run(fetch_list=[merged])[0] == np.float32(expected)


def free_endpoints(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [f"127.0.0.1:{s.getsockname()[1]}" for s in sockets]


def test_processes_started_by_hand_train_as_one_does_and_the_servers_then_exit(tmp_path):
    expected = by_hand.train()
    endpoints, script = ",".join(free_endpoints(2)), "from support import by_hand; by_hand.main()"
    with ExitStack() as stack:
        jobs = [  # The servers start last, and must be waited for.
            stack.enter_context(Job(tmp_path, script, role, rank, endpoints))
            for role in ("trainer", "pserver")
            for rank in range(2)
        ]
        results = [job.wait().results() for job in jobs]
    assert results[2:] == [[], []]
    for [(parameters, held_out_loss)] in results[:2]:
        cases.assert_same_parameters(parameters, expected[0])
        np.testing.assert_allclose(held_out_loss, expected[1], 1e-5)
