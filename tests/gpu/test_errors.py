import subprocess
import sys

import numpy as np
import pytest

import headrace as hr
from headrace import layers
from headrace.core.backends import choose_place
from headrace.core.backends.cuda import discovery
from headrace.core.backends.cuda.device import Gpu


@pytest.mark.parametrize("bad", [-1, 5])
def test_an_id_outside_the_table_is_refused_and_changes_nothing(bad, place):
    loss = layers.mean(layers.embedding(layers.data("ids", [1], dtype="int64"), [5, 2], True))
    with hr.Trainer(loss, hr.optimizer.SGD(1.0), device=place) as trainer:
        [before] = trainer.parameters.values()
        with pytest.raises(hr.ProgramError, match=f"id {bad} is outside the range 0 to 4"):
            trainer.step({"ids": [[0], [bad]]})
        np.testing.assert_array_equal(*trainer.parameters.values(), before)
        assert trainer.step({"ids": [[0]]}) == pytest.approx(before[0].mean())


def test_running_out_of_memory_names_the_op_and_the_size(place):
    x = layers.data("x", [1])
    outer = layers.mul(x, layers.fill_constant([1, 1 << 20], "float32", 1))
    executor = hr.Executor(place)
    with pytest.raises(MemoryError) as caught:
        executor.run(feed={"x": np.ones((1 << 18, 1))}, fetch_list=outer)
    assert str(caught.value).startswith("mul(x, ")
    assert "274,877,906,944 float32 values (1,048,576.0 MiB)" in str(caught.value)
    assert __file__ in str(caught.value)


def test_a_parameter_that_does_not_fit_is_named(place):
    layers.create_parameter([1 << 19, 1 << 19], "float32", attr="huge")
    with pytest.raises(MemoryError, match=r"state\(huge\): .* no room .*1,048,576.0 MiB"):
        hr.Executor(place).run(hr.default_startup_program())


def test_a_parameter_on_the_host_is_not_taken_for_one_on_the_gpu(place):
    out = layers.fc(layers.data("x", [2]), 1)
    hr.Executor().run(hr.default_startup_program())
    with pytest.raises(hr.ProgramError, match="kept on another device"):
        hr.Executor(place).run(feed={"x": [[1, 2]]}, fetch_list=out)


@pytest.mark.parametrize(
    ("device", "gpus", "chosen"),
    [(None, 0, "cpu"), (None, 2, "cuda:0"), ("cpu", 2, "cpu"), ("cuda:1", 2, "cuda:1")],
)
def test_a_gpu_is_taken_if_there_is_one(device, gpus, chosen, machine, monkeypatch):
    monkeypatch.setattr(discovery, "gpu_count", lambda: gpus)
    assert str(choose_place(device)) == chosen


@pytest.mark.parametrize("device", ["gpu", "cuda:", "cuda:-1", 0])
def test_an_unknown_device_is_refused(device):
    with pytest.raises(ValueError, match="use 'cpu', 'cuda' or 'cuda:N'"):
        choose_place(device)


def test_asking_for_a_gpu_that_is_not_there_gives_one_line():
    with pytest.raises(hr.DeviceError, match=r"\Acuda:99 was asked for, but [^\n]* sees [^\n]*\Z"):
        hr.Executor(hr.CUDAPlace(99))


def test_a_gpu_without_cupy_is_an_error_that_names_the_fix(monkeypatch):
    monkeypatch.setattr(discovery, "gpu_count", lambda: 1)
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(hr.DeviceError, match=r'pip install "headrace\[gpu\]".*device="cpu"'):
        choose_place(None)


@pytest.mark.parametrize("kind", [RuntimeError, type("CompileException", (Exception,), {})])
def test_a_cupy_that_cannot_work_is_reported_before_any_program_runs(kind, machine, monkeypatch):
    def no_compiler(*_):
        raise kind("libnvrtc.so.12:\n  no such file")

    monkeypatch.setattr(sys.modules["cupy"].RawKernel, "__call__", no_compiler)
    with pytest.raises(hr.DeviceError, match=r"\(libnvrtc.so.12: no such file\); pip install"):
        Gpu(0, tf32=False)


def test_tf32_is_off_unless_it_is_asked_for(machine):
    product = layers.mul(layers.data("x", [2]), layers.fill_constant([2, 1], "float32", 1))
    for tf32 in (False, True):
        hr.Executor(hr.CUDAPlace(0, tf32=tf32)).run(feed={"x": [[1, 2]]}, fetch_list=product)
        assert (3 in machine.math_modes.values()) == tf32


@pytest.mark.parametrize(
    ("listed", "expected"),
    [(None, "['0', '1']"), ("", "[]"), ("GPU-8932f937, 0", "['GPU-8932f937', '0']")],
)
def test_the_driver_is_asked_which_gpus_are_visible(listed, expected, machine, child_environment):
    del child_environment["CUDA_VISIBLE_DEVICES"]
    if listed is not None:
        child_environment["CUDA_VISIBLE_DEVICES"] = listed
    script = (
        f"from runpy import run_path; print(run_path({discovery.__file__!r})['visible_gpus']())"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", script], env=child_environment, text=True
    )
    assert printed.strip() == expected
