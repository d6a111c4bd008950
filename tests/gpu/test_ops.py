import pytest

from support.marks import mostly_long
from support.op_cases import CASES
from support.random_programs import compare_with_plain


@pytest.mark.parametrize("dtype", mostly_long(["float32", "float64"], quick=["float32"]))
@pytest.mark.parametrize("case", CASES, ids=str)
def test_value_matches_numpy_and_gradient_matches_finite_differences(case, dtype, place):
    case.check(place=place, dtype=dtype)


@pytest.mark.long
@pytest.mark.parametrize("seed", range(10, 14))
def test_a_random_model_trains_the_same_with_and_without_the_optimising_passes(seed, place):
    compare_with_plain(seed, place)
