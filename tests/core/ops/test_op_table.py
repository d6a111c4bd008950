import pytest

from headrace.core.ops.registry import OPS

from support.op_cases import CASES, NEED_HASH_TABLES, NEED_SERVERS


def test_every_op_has_a_case():
    assert {case.op for case in CASES} == OPS.keys() - NEED_SERVERS - NEED_HASH_TABLES


@pytest.mark.parametrize("case", CASES, ids=str)
def test_value_matches_numpy_and_gradient_matches_finite_differences(case, request):
    if not case.compiled:
        request.getfixturevalue("interpreted")
    case.check()
