"""GPUs in child processes: launches, the real CuPy, and the benchmarks."""

import importlib
import json
import runpy
from dataclasses import replace
from pathlib import Path

import pytest

import headrace as hr
from headrace.core.backends.cuda import discovery

from conformance.models import MODELS, QUICK
from gpu.tools import needed
from support.jobs import Job, run

ROOT = Path(__file__).parents[2]
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.mark.parametrize("models", [QUICK, pytest.param(MODELS, marks=pytest.mark.long)])
def test_two_gpu_trainers_and_two_servers_end_with_the_weights_that_fluid_gave(
    tmp_path, child_environment, models
):
    script = """
        import os, sys
        from conformance.check import check
        from support.jobs import pause, report

        for name in sys.argv[1:]:
            check(name, device=None)
        report(("cupy" in sys.modules, os.environ["CUDA_VISIBLE_DEVICES"]))
        pause("trained")
    """
    with Job(tmp_path, script, *models, trainers=2, pservers=2, env=child_environment) as job:
        job.reach("trained")
        for server in (job.process("pserver", rank) for rank in range(2)):
            assert server.environ()["CUDA_VISIBLE_DEVICES"] == ""
            assert not any("libcuda" in region.path for region in server.memory_maps())
        job.resume("trained")
        used_cupy, gpus = zip(*job.wait().results(), strict=True)
    assert used_cupy == (True, True)
    assert len(set(gpus)) == min(discovery.gpu_count(), 2)
    assert "on cuda:0" in job.stderr


def test_the_stand_in_imitates_only_what_the_real_cupy_has(tmp_path):
    needed("cupy")
    job = run(tmp_path, Path(__file__).with_name("against_cupy.py"), env=NO_GPU)
    assert job.code == 0, job.stderr


def test_the_kernels_of_the_sentiment_example_compile(place, machine):
    loss, _ = runpy.run_path(ROOT / "examples" / "sentiment.py")["build_model"](2)
    hr.optimizer.Adam().minimize(loss)
    assert "scan" in hr.Executor(place).compile(hr.default_main_program(), loss).source


@pytest.mark.long
def test_the_click_example_scores_as_it_does_on_the_cpu(tmp_path, child_environment):
    command = tmp_path, ROOT / "examples" / "ctr.py", "--epochs", 1, "--batch-size", 2000
    on_cpu, on_gpu = run(*command, "--device", "cpu"), run(*command, env=child_environment)
    assert on_gpu.code == 0, on_gpu.stderr
    assert "on cuda:0" in on_gpu.stderr
    assert json.loads(on_gpu.stdout) == pytest.approx(json.loads(on_cpu.stdout), abs=1e-3)


@pytest.mark.parametrize("name", ["lstm", "bow", "ctr", "mlp"])
def test_a_benchmark_workload_trains_with_one_wait_a_step(name, place, machine, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    measure = importlib.import_module("measure")
    monkeypatch.setattr(measure, "WARM_UP", 0)
    usual = measure.WORKLOADS[name]
    sizes = {"rows": min(usual.rows, 9), "length": min(usual.length, 3)}
    small = replace(usual, batch=2, hidden=2, width=2, steps=1, **sizes)
    machine.counts.clear()
    assert measure.measure("headrace", small, place)["samples_per_second"] > 0
    assert machine.counts["waits"] == 1 + measure.ROUNDS  # One is for the initialisation.


@pytest.mark.long
def test_the_gpu_command_says_in_one_line_that_there_is_no_gpu(tmp_path):
    job = run(tmp_path, ROOT / "benchmarks" / "on_gpu.py", env=NO_GPU)
    [line] = job.stderr.splitlines()
    assert job.code == 1
    assert "sees no NVIDIA GPU" in line
