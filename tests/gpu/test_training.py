"""Whole models on a GPU."""

import numpy as np
import pytest

import headrace as hr
from headrace import layers
from headrace.core.backends.cuda import transfers

from conformance.check import check
from conformance.models import MODELS, QUICK, batches
from support import training_cases
from support.marks import mostly_long


@pytest.mark.parametrize("name", mostly_long(MODELS, QUICK))
def test_training_gives_the_losses_and_weights_that_fluid_gave(name, place):
    check(name, place)


def trained(model, rule, place, count=8):
    with hr.program_guard(hr.Program(), hr.Program()), hr.unique_name.guard():
        data = training_cases.inputs()
        loss, rule = (model(*data), rule) if rule else model(*data)
    with hr.Trainer(loss, rule, device=place) as trainer:
        for step, size in enumerate([count, 0, 3]):
            trainer.step(hr.DataFeeder(data).feed(training_cases.samples(size, step)))
        return dict(trainer.parameters)


CASES = ["momentum_sparse", "lazy_adam", "padding", "counting", "table_read_twice", "lstm"]


@pytest.mark.parametrize("case", mostly_long(CASES, quick=["lazy_adam"]))
def test_the_gpu_ends_with_the_cpus_weights(case, place):
    found, expected = (trained(*training_cases.CASES[case], p) for p in (place, hr.CPUPlace()))
    training_cases.assert_same_parameters(found, expected)


def test_results_have_the_same_bits_in_whatever_order_the_threads_run(place):
    """The batch is large enough for sums of several chunks, and every id repeats."""
    first, second = (trained(*training_cases.CASES["adam_sparse"], place, 300) for _ in range(2))
    assert all(first[name].tobytes() == second[name].tobytes() for name in first)


@pytest.mark.parametrize("width", [130, 260], ids=["one kernel", "cuBLAS at each step"])
def test_a_cell_that_is_wider_than_a_block_matches_numpy(width, place):
    x = layers.data("x", [width], lod_level=1)
    rnn = layers.DynamicRNN()
    with rnn.block():
        step, memory = rnn.step_input(x), rnn.memory(shape=[width])
        state = layers.softmax(step + layers.fc(memory, width, param_attr="w", bias_attr=False))
        rnn.update_memory(memory, state)
        rnn.output(state)
    last = layers.sequence_last_step(rnn())
    executor = hr.Executor(place)
    executor.run(hr.default_startup_program())
    assert ("gemm" in executor.compile(hr.default_main_program(), last).source) == (width == 260)

    rows = np.random.default_rng(0).normal(size=(3, width)).astype("float32")
    [found] = executor.run(feed={"x": hr.create_lod_tensor(rows, [[1, 2]])}, fetch_list=last)
    first, second = np.exp(rows[:2]) / np.exp(rows[:2]).sum(1, keepdims=True)
    third = np.exp(rows[2] + second @ hr.Parameters()["w"])
    np.testing.assert_allclose(found, [first, third / third.sum()], 1e-4)


def counted_step(name, place, machine, repeats=1):
    """What one step of a conformance model does, with each of its sequences `repeats` as long."""
    with hr.program_guard(hr.Program(), startup := hr.Program()):
        inputs, loss, optimizer, sample = MODELS[name](hr)
        optimizer.minimize(loss)
    executor, scope = hr.Executor(place), hr.Scope()
    executor.run(startup, scope=scope)
    batch = [(x * repeats, *rest) for x, *rest in batches(sample)[0]]
    machine.counts.clear()
    executor.run(loss.block.program, hr.DataFeeder(inputs).feed(batch), loss, scope=scope)
    return machine.counts.copy()


@pytest.mark.parametrize("name", mostly_long(MODELS, QUICK))
def test_a_step_waits_only_to_fetch_the_loss_and_to_choose_a_branch(name, place, machine):
    counts = counted_step(name, place, machine)
    branches = 2 if name == "branch_on_the_batch" else 0
    assert (counts["waits"], counts["downloads"]) == (1 + branches, 1)


def test_an_lstm_takes_no_more_launches_for_longer_sequences(place, machine):
    short, long = (counted_step("dynamic_rnn_lstm", place, machine, n) for n in (1, 3))
    assert short == long
    assert short["launches"] + short["matmuls"] + short["uploads"] <= 80


def bag_trainer(place, **options):
    with hr.program_guard(hr.Program(), hr.Program()), hr.unique_name.guard():
        loss = training_cases.mean(*training_cases.inputs())
    return hr.Trainer(loss, training_cases.OPTIMIZERS["adam"], device=place, **options)


def test_fit_does_not_wait_for_each_step(place, machine, monkeypatch):
    monkeypatch.setattr(transfers, "_RUNS_AHEAD", 100)  # The stand-in never catches up by itself.
    seen, end_run = [], transfers.Transfers.end_run

    def counting(self):
        end_run(self)
        seen.append(machine.counts["waits"])

    with bag_trainer(place) as trainer:
        monkeypatch.setattr(transfers.Transfers, "end_run", counting)
        trainer.fit(training_cases.samples(24), batch_size=4)
    assert seen == seen[:1] * 6


def test_a_step_with_a_gradient_that_is_not_finite_changes_nothing(place):
    loss = layers.mean(layers.square(layers.fc(layers.data("x", [2]), 1)))
    with hr.Trainer(loss, hr.optimizer.Adam(), device=place) as trainer:
        before = dict(trainer.parameters)
        trainer.step({"x": [[1.0, 1e30]]})
        assert trainer.skipped_steps == 1
        np.testing.assert_equal(dict(trainer.parameters), before)


def test_a_job_that_resumes_from_a_checkpoint_ends_with_the_same_bits(place, tmp_path, capsys):
    data, ends = training_cases.samples(8), []
    for fits, job_dir in [(2, None), (1, tmp_path), (2, tmp_path)]:
        with bag_trainer(place, job_dir=job_dir) as trainer:
            for _ in range(fits):
                trainer.fit(data, batch_size=4)
            ends.append([x.tobytes() for x in trainer.parameters.values()])
    assert ends[0] == ends[2] != ends[1]
    assert "resum" in capsys.readouterr().err.lower()
