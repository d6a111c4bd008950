"""What the optimising passes are there to achieve, as seen in the generated source."""

import re

import pytest

import headrace as hr
from headrace import layers as L

from conformance.models import MODELS

pytestmark = pytest.mark.usefixtures("interpreted")


def calls(fetches=(), optimise=True):
    """The kernels and matmuls that the run's function calls, and those of each compiled loop."""
    source = hr.Executor(optimise=optimise).compile(hr.default_main_program(), fetches).source
    functions = re.findall(r"^def (?:run|loop)\(.*\n((?: .*\n)*)", source, re.MULTILINE)
    return [re.findall(r"^ +([a-z_]+[a-z])\d+\(", body, re.MULTILINE) for body in functions]


def test_an_elementwise_chain_is_one_kernel():
    x = L.data("x", [4])
    y = L.tanh(x * L.create_parameter([4], "float32") + 1) * L.sigmoid(x)
    assert calls(y) == [["fused"]]
    assert len(calls(y, optimise=False)[0]) > 4


def test_one_kernel_serves_all_states_that_start_as_a_constant():
    for size in (2, 2, 2, 3):
        L.create_global_var([size], 0, "float32")
    assert hr.Executor().compile(hr.default_startup_program()).source.count("def fused") == 1


def test_a_sum_pool_reads_the_table_without_a_copy_of_its_rows():
    words = L.data("words", [1], dtype="int64", lod_level=1)
    assert calls(L.sequence_pool(L.embedding(words, [9, 4]), "sum")) == [["sum_segments"]]


def test_each_step_of_an_lstm_is_one_matmul_forwards_and_one_backwards():
    _, loss, optimizer, _ = MODELS["dynamic_rnn_lstm"](hr)
    optimizer.minimize(loss)
    _, forwards, backwards = calls(loss)
    assert forwards.count("gemm") == backwards.count("gemm") == 1
    assert len(forwards) + len(backwards) <= 7
