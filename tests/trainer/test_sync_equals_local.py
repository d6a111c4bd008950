"""Any number of trainers and servers gives the weights of one process on the joined batch."""

from functools import cache

import numpy as np
import pytest

from support.jobs import run
from support.training_cases import CASES, OPTIMIZERS, assert_same_parameters, train

SCRIPT = """
    import sys
    from support.jobs import report
    from support.training_cases import train

    report({case: train(case) for case in sys.argv[1:]})
"""
TOPOLOGIES = {
    (2, 3): list(CASES),
    (2, 1): ["adam_sparse", "sliced", "lstm"],
    (3, 2): ["sgd_sparse", "sliced", "total", "token_mean", "counting", "two_terms_and_a_penalty"],
}
MARKS = {topology: () if topology == (2, 3) else pytest.mark.long for topology in TOPOLOGIES}
RUNS = [
    pytest.param(topology, case, id=f"{topology[0]}+{topology[1]}-{case}", marks=MARKS[topology])
    for topology, cases in TOPOLOGIES.items()
    for case in cases
]
local = cache(train)
pytestmark = pytest.mark.filterwarnings("ignore:'table' has is_sparse=True")


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    @cache
    def launch(trainers, pservers):
        cases = TOPOLOGIES[trainers, pservers]
        for case in cases:
            local(case)  # First, so that the trainers do not all compile the same kernels.
        folder = tmp_path_factory.mktemp("sync")
        return run(folder, SCRIPT, *cases, trainers=trainers, pservers=pservers)

    return launch


@pytest.mark.parametrize(("topology", "case"), RUNS)
def test_training_gives_the_weights_of_one_process(launched, topology, case):
    before, after = local(case)
    assert max(np.abs(after[name] - before[name]).max() for name in before) > 0.01
    results = launched(*topology).results()
    assert len(results) == topology[0]
    for result in results:
        assert_same_parameters(result[case][1], after)


@pytest.mark.parametrize("topology", [pytest.param(t, marks=marks) for t, marks in MARKS.items()])
def test_initial_values_do_not_depend_on_the_topology(launched, topology):
    for result in launched(*topology).results():
        for case, (before, _) in result.items():
            np.testing.assert_equal(before, local(case)[0])
    wide = local("sliced")[0]["wide"]
    assert len(np.unique(wide, axis=0)) == len(wide)  # No slice is a copy of another.


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_sparse_table_ends_as_a_dense_one_does(optimizer):
    assert_same_parameters(local(f"{optimizer}_sparse")[1], local(f"{optimizer}_dense")[1])


def test_a_sparse_table_that_is_also_read_whole_is_reported(launched):
    assert launched(2, 3).stderr.count("'table' has is_sparse=True") == 1
