"""A job on two hosts, each with GPUs of its own."""

import pytest

from support.hosts import Cluster
from support.jobs import run
from support.training_cases import assert_same_parameters

SCRIPT = """
    import sys
    from support.hosts import train
    from support.jobs import report

    report((train(), "cupy" in sys.modules))
"""


@pytest.mark.long
def test_two_hosts_with_gpu_trainers_equal_one_process_on_the_cpu(tmp_path, child_environment):
    with Cluster(tmp_path, SCRIPT, nodes=2, env=child_environment) as job:
        job.start(1), job.start(0)
        results = job.wait().results()
    assert [on_gpu for _, on_gpu in results] == [True, True]
    assert "on cuda:0" in job.nodes[0].stderr
    [(expected, _)] = run(tmp_path, SCRIPT, env={"CUDA_VISIBLE_DEVICES": ""}).results()
    for parameters, _ in results:
        assert_same_parameters(parameters, expected)
