"""Ops from user code. The examples are those of the manual."""

import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import special

import headrace as hr
from headrace import custom
from headrace import layers as L
from headrace.core.ops.registry import OPS

from support.checking import check, normal, sequences, with_lod

MANUAL = Path(__file__).parents[2] / "docs" / "custom-ops.md"
X = normal(3, 4)


@pytest.fixture(autouse=True)
def manual(tmp_path):
    script = tmp_path / "ops.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.S)))
    return SimpleNamespace(**runpy.run_path(script))


def test_a_composed_op_has_a_gradient_and_keeps_sequences(manual, interpreted):
    def reference(x):
        return with_lod([2 * np.tanh(x.data / 2)], x.levels)

    check(lambda x: manual.soft_cap(x, limit=2), reference, sequences([2, 1]))


def test_a_kernel_is_compiled(manual):
    check(manual.delta, lambda x: np.diff(x, prepend=0), X)


def test_numpy_code_runs_at_each_step(manual, interpreted):
    check(manual.log_gamma, special.gammaln, abs(X) + 1)


def test_a_given_gradient_replaces_the_derived_one_inside_a_loop_too(manual, interpreted):
    x, rnn = L.data("x", [3], lod_level=1, stop_gradient=False), L.DynamicRNN()
    with rnn.block():
        rnn.output(manual.reverse_gradient(rnn.step_input(x), strength=3))
    grads = hr.gradients(rnn() + manual.reverse_gradient(x), x)
    [found] = hr.Executor().run(feed={"x": sequences([2, 1])}, fetch_list=grads)
    np.testing.assert_array_equal(found, np.full((3, 3), -4))


def test_a_missing_or_misshapen_gradient_is_an_error_that_names_the_op():
    @custom.op
    def ranks(x):
        return custom.numpy(np.argsort, x, dims=x.dims, dtype=x.dtype)

    x = L.data("x", [3], stop_gradient=False)
    with pytest.raises(hr.ProgramError, match=r"custom.ranks\(x\): it has no gradient"):
        hr.gradients(ranks(x), x)
    ranks.gradient(lambda dy, y, x: custom.ops.reduce_sum(dy))
    with pytest.raises(hr.ProgramError, match=r"ranks\(x\).*\[1\] where \[-1, 3\] is needed"):
        hr.gradients(ranks(x), x)


def test_a_numpy_result_of_another_shape_than_declared_is_an_error(interpreted):
    @custom.op
    def flipped(x):
        return custom.numpy(np.transpose, x, dims=x.dims, dtype=x.dtype)

    with pytest.raises(hr.ProgramError, match=r"flipped\(x\).*shape \[4, 3\], not \[3, 4\]"):
        hr.Executor().run(feed={"x": X}, fetch_list=[flipped(L.data("x", [4]))])


def test_two_different_ops_cannot_share_a_name():
    with pytest.raises(ValueError, match="has an op delta already"):

        @custom.op
        def delta(x):
            return x


def test_a_program_whose_op_is_not_defined_says_what_to_import(manual):
    manual.soft_cap(L.data("x", [3]))
    saved = hr.default_main_program().serialize_to_string()
    del OPS["custom.soft_cap"]
    with pytest.raises(hr.ProgramError, match=r"custom\.soft_cap.*import the module"):
        hr.Executor().run(hr.Program.parse_from_string(saved), {"x": X[:, :3]})


def test_numpy_scalars_serve_as_numbers_and_sizes(interpreted):
    @custom.op
    def scaled(x):
        copy = custom.numpy(np.copy, x, dims=[x.dims[0], np.prod(x.shape[1:])], dtype=x.dtype)
        return np.float32(0.5) * copy * np.sqrt(4) + np.int64(1)

    y = scaled(L.data("x", [4]))
    assert y.shape == (-1, 4)
    np.testing.assert_allclose(hr.Executor().run(feed={"x": X}, fetch_list=y)[0], X + 1, 1e-5)


def _fill(i, lane, lanes, out):
    out[i] = 1


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        (lambda x: custom.launch(_fill, x.dims[0], dims=x.shape, dtype=x.dtype), "not its shape"),
        (lambda x: custom.launch(_fill, x.shape[0], dims=x.dims, dtype=x.dtype), "not its shape"),
        (lambda x: x * np.ones(4), "a tensor or one number here, not ndarray"),
    ],
)
def test_a_size_or_an_operand_that_no_kernel_can_take_is_refused(body, problem):
    @custom.op
    def mistaken(x):
        return body(x)

    with pytest.raises(hr.ProgramError, match=rf"mistaken\(x\).*{problem}"):
        mistaken(L.data("x", [4]))
