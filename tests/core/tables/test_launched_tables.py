"""Hash tables on servers."""

import json
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import headrace as hr

from support import table_scenarios as scenarios
from support.hashed import LIMITS, assert_close, contents, samples, start, take_steps
from support.jobs import Job, headrace, run

SCRIPT = """
    import sys
    from support import table_scenarios
    from support.jobs import report

    report({name: getattr(table_scenarios, name)() for name in sys.argv[1:]})
"""
pytestmark = pytest.mark.long
ALIKE = ["limits", "assignments", "best_weights", "ids_of_one_server", "large_tensors"]


@cache
def alone(name):
    return getattr(scenarios, name)()


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    for name in ALIKE:
        alone(name)  # First, so that the trainers do not all compile the same kernels.
    names = [*ALIKE, "operating", "traffic", "bad_ids"]
    return run(tmp_path_factory.mktemp("tables"), SCRIPT, *names, trainers=2, pservers=2)


@pytest.mark.parametrize("name", ALIKE)
def test_every_rank_ends_with_the_rows_of_one_process(job, name):
    for result in job.results():
        assert_close(result[name], alone(name))


def test_the_limits_were_at_work_in_that():
    rows = {name: len(alone("limits")[name]) for name in LIMITS}
    assert 0 < rows["choosy"] < rows["capped"] == 3100 < rows["free"]


def test_restoring_the_best_weights_drops_the_later_rows():
    found = alone("best_weights")
    assert_array_equal(found["free@ids"], found["first ids"])
    assert found["most rows"] > len(found["first ids"])


def test_an_operator_sees_rows_memory_and_what_has_come_and_gone(job):
    seen = job.results()[0]["operating"]
    tables, rows = {x["name"]: x for x in seen["tables"]}, seen["contents"]
    assert list(tables) == list(LIMITS)
    for name, table in tables.items():
        assert table["rows"] == len(rows[name]) == sum(x["rows"] for x in table["shards"])
        assert table["rows"] * 48 < table["bytes"]
        assert table["admitted"] - table["evicted"] == table["rows"]
    assert tables["free"]["evicted"] == 0 < tables["capped"]["evicted"]
    assert tables["free"]["pending"] == 0 < tables["choosy"]["pending"] <= 2048
    assert f"{tables['free']['rows']:,}" in seen["shown"]["tables"]
    assert "by hash" in seen["shown"]["params"]
    assert "see `headrace admin tables`" in seen["shown"]["params"]
    [free] = [x for x in seen["params"] if x["name"] == "free"]
    assert (free["shape"], free["norm"]) == ([None, 4], pytest.approx(np.linalg.norm(rows["free"])))
    assert_array_equal(*seen["rows"])


def test_an_export_from_servers_scores_as_they_do_and_has_one_processs_layout(job, tmp_path):
    seen, folder = job.results()[0]["operating"], job.folder / "model"
    loaded = hr.load(folder)
    assert_equal(contents(loaded.parameters), seen["contents"])
    assert_allclose(loaded.predict([x[:2] for x in samples(30, 99)]), seen["scores"], atol=1e-6)
    trainer, _, score = start()
    trainer.parameters.load(folder)
    trainer.export(tmp_path, score)
    assert (tmp_path / "headrace.json").read_text() == (folder / "headrace.json").read_text()


@pytest.mark.parametrize("kind", ["hashed", "matrix"])
def test_a_steps_bytes_follow_its_distinct_ids_and_not_the_size_of_the_table(job, kind):
    found = job.results()[0]["traffic"][kind]
    assert found["large", 1000]["bytes"] == pytest.approx(found["small", 1000]["bytes"], rel=0.005)
    per_id = (found["large", 1000]["bytes"] - found["large", 10]["bytes"]) / 990
    assert per_id == pytest.approx(2 * (8 + 4 * 4), rel=0.01)  # An id and a row, each way.


def test_twenty_six_tables_take_one_round_trip(job):
    assert job.results()[0]["traffic"]["slots"]["replies"] == 2  # One from each server.


def test_an_id_outside_a_matrix_gets_the_same_error_everywhere_and_harms_no_server(job):
    errors = alone("bad_ids")
    assert len(errors) == 4
    for error, bad in zip(errors, [4, -1, 4, -1], strict=True):
        assert f"id {bad} is outside the range 0 to 3" in error
        assert "table" in error.partition(":")[0]
    assert job.results()[0]["bad_ids"] == errors


def test_a_plan_gives_the_memory_of_a_row(tmp_path):
    (tmp_path / "script.py").write_text(
        "import headrace as hr\n"
        "ids = hr.layers.data('ids', [1], dtype='int64')\n"
        "rows = hr.layers.embedding(ids, [None, 16], param_attr='table')\n"
        "hr.Trainer(hr.layers.mean(rows), hr.optimizer.Adagrad(0.1))\n"
    )
    answer = json.loads(headrace("plan", "--pservers", 2, "--json", tmp_path / "script.py").stdout)
    assert answer["hash_tables"] == {"table": 2 * 64 + 34}
    assert answer["step"] == {"pulled": 0, "pushed": 0, "per_row": {"table": 2 * (64 + 8)}}
    assert all(0 <= server["bytes"] < 100 for server in answer["pservers"])


STEPS = """
    import sys
    from support.hashed import contents, start, take_steps
    from support.jobs import pause, report

    steps, *source = sys.argv[1:]
    trainer, feed, _ = start(init_from=source[0] if source else None)
    with trainer:
        take_steps(trainer, feed, range(trainer.global_step, int(steps)))
        report(contents(trainer.parameters))
"""


def undisturbed(steps):
    trainer, feed, _ = start()
    take_steps(trainer, feed, range(steps))
    return contents(trainer.parameters)


def test_tables_follow_a_job_through_other_topologies_and_into_new_jobs(tmp_path):
    options = {"job_dir": tmp_path / "job", "trainers": 1}
    for steps, servers in ((4, 2), (7, 3), (9, 1)):
        [found] = run(tmp_path, STEPS, steps, pservers=servers, **options).results()
        assert_close(found, undisturbed(steps))
    [found, _] = run(tmp_path, STEPS, 12, tmp_path / "job", trainers=2, pservers=2).results()
    assert_close(found, undisturbed(12))


def test_a_server_that_dies_costs_no_row_and_no_count(tmp_path):
    script = STEPS.replace(
        "take_steps(trainer, feed, range(trainer.global_step, int(steps)))",
        "take_steps(trainer, feed, range(6)); len(trainer.parameters['free']); pause('save')\n"
        "        take_steps(trainer, feed, range(6, 8)); pause('kill')\n"
        "        take_steps(trainer, feed, range(8, int(steps)))",
    )
    ends = []
    for kill in (False, True):
        with Job(tmp_path, script, 12, trainers=1, pservers=2) as job:
            job.reach("save")
            assert job.admin("checkpoint")["step"] == 6
            job.resume("save")
            job.reach("kill")
            if kill:
                job.process("pserver", 1).kill()
            job.resume("kill")
            ends += job.wait().results()
    assert "resuming at step" in job.stderr
    assert_equal(*ends)


def test_in_async_mode_each_batch_counts_as_a_step_of_the_table(tmp_path):
    script = """
        import numpy as np
        import headrace as hr
        from support.hashed import POOL
        from support.jobs import report

        ids = hr.layers.data("ids", [1], dtype="int64")
        attr = hr.ParamAttr("table", hr.initializer.Constant(0))
        rows = hr.layers.embedding(ids, [None, 1], param_attr=attr, admit_after=3)
        with hr.Trainer(hr.layers.reduce_sum(rows), hr.optimizer.SGD(1.0)) as trainer:
            table = trainer.parameters["table"]
            table[POOL[0]] = 100
            trainer.fit({"ids": POOL[:2000]}, epochs=5, batch_size=50)
            report((len(table), table[POOL[:2000]].ravel()))
    """
    job = run(tmp_path, script, trainers=2, pservers=2, options=["--mode", "async"])
    for count, values in job.results():
        assert (count, values.tolist()) == (2000, [95] + [-3] * 1999)
