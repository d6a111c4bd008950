"""`headrace admin status` and `params`, asked of a running job."""

import re
from collections import Counter

import pytest

from support.jobs import Job, headrace, run, until

# The names fall as the parameters are created, and the last two look like markup.
SCRIPT = """
    import headrace as hr
    from headrace import layers
    from support.jobs import pause

    ids = layers.data("ids", [1], dtype="int64")
    x = layers.embedding(ids, [10_001, 16], is_sparse=True, param_attr="z")
    for name, size in [("y", 900), ("x", 700), ("w", 500), ("[red]", 30), ("[bold]", 1)]:
        x = layers.fc(x, size, param_attr=name, bias_attr=False)
    x *= layers.increment(layers.create_global_var([1], 0, "float32"))
    with hr.Trainer(layers.mean(x), hr.optimizer.SGD(0.001)) as trainer:
        for step in range(4):
            if (step, trainer.rank) == (3, 1):
                pause("late")
            trainer.step({"ids": [[step], [trainer.rank]]})
"""
NAMES = ["z", "y", "x", "w", "[red]", "[bold]"]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Trainer 0 has made its fourth step, and waits for trainer 1 to make its own."""
    with Job(tmp_path_factory.mktemp("admin"), SCRIPT, trainers=2, pservers=3) as job:
        job.reach("late")
        until(lambda: job.step() == 3 and job.admin("status")["stall"])
        yield job
        job.resume("late")
        assert job.wait().code == 0, job.stderr


@pytest.fixture(scope="module")
def params(job):
    return job.admin("params")


def test_status_gives_the_step_and_whom_the_job_is_waiting_for(job):
    status = job.admin("status")
    assert (status["state"], status["step"], status["waiting_for"]) == ("training", 3, [1])
    assert [trainer["state"] for trainer in status["trainers"]] == ["waiting", "working"]
    text = headrace("admin", "status", "--job-dir", job.job_dir).stdout
    assert "step 3" in text
    assert "waiting for trainer 1" in text


def test_shards_follow_the_order_of_creation_and_not_of_names(params):
    assert [p["name"] for p in params][: len(NAMES)] == NAMES
    servers = [[shard["server"] for shard in p["shards"]] for p in params[1 : len(NAMES)]]
    assert servers == [[0], [0, 1], [1, 2], [2], [2]]


def test_every_row_is_on_one_server_and_a_table_is_spread_by_id(params):
    for p in params:
        rows = [row for shard in p["shards"] for row in range(*shard["rows"])]
        assert sorted(rows) == list(range(p["shape"][0]))
    assert params[0]["shape"] == [10_001, 16]
    assert [shard["rows"] for shard in params[0]["shards"]] == [[k, 10_001, 3] for k in range(3)]


def test_servers_hold_equal_bytes_within_five_percent(params):
    held = Counter()
    for p in params[: len(NAMES)]:
        for shard in p["shards"]:
            assert shard["bytes"] == len(range(*shard["rows"])) * p["shape"][1] * 4
            held[shard["server"]] += shard["bytes"]
    assert len(held) == 3
    assert max(held.values()) <= 1.05 * min(held.values())


def test_the_table_of_parameters_shows_names_as_they_are_and_each_servers_total(job):
    text = headrace("admin", "params", "--job-dir", job.job_dir).stdout
    assert re.findall(r"(?m)^(\S+) +\[\d+, \d+\]", text) == NAMES
    assert len(re.findall(r"server \d holds 1\.6 MB", text)) == 3


def test_a_job_that_has_ended_and_a_wrong_folder_get_a_plain_answer(tmp_path):
    ended = run(tmp_path, "pass", trainers=1)
    for folder, complaint in [(ended.job_dir, "ended"), (tmp_path, "not a job's folder")]:
        done = headrace("admin", "status", "--job-dir", folder)
        assert (done.returncode, done.stdout) == (1, "")
        assert complaint in done.stderr
        assert "Traceback" not in done.stderr
