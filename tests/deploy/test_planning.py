"""`headrace plan`. The admin queries' tests compare a plan with the job that it describes."""

import json
import textwrap

import pytest

from support.jobs import headrace

HUGE = """
    import sys
    import headrace as hr

    print("building")
    ids = hr.layers.data("ids", [1], dtype="int64")
    rows = hr.layers.embedding(ids, [int(sys.argv[2]), 100], is_sparse=True, param_attr="table")
    loss = hr.layers.mean(hr.layers.fc(rows, 10, param_attr="w", bias_attr=False))
    try:
        hr.Trainer(loss, hr.optimizer.Adagrad(0.1), device="cuda", job_dir="job")
    except Exception:
        pass
    open("went on", "w")
"""


def plan(folder, script, *args):
    (folder / "script.py").write_text(textwrap.dedent(script))
    return headrace("plan", "script.py", *args, cwd=folder)


def test_a_model_too_large_for_this_host_is_planned_and_nothing_is_made(tmp_path):
    done = plan(tmp_path, HUGE, "--pservers", 4, "--rows", 10**10, "--json")
    answer = json.loads(done.stdout)
    for server in answer["pservers"]:
        assert server["weights"] == pytest.approx(10**12, abs=4000)
        assert server["bytes"] == pytest.approx(2 * 10**12, abs=20_000)
    assert answer["step"] == {"pulled": 4000, "pushed": 4000, "per_row": {"table": 816}}
    assert [path.name for path in tmp_path.iterdir()] == ["script.py"]


@pytest.mark.long
def test_it_prints_tables_for_people(tmp_path):
    text = plan(tmp_path, HUGE, "--pservers", 2, "--rows", 10**6).stdout
    assert ["table", "[1000000,", "100]", "0", "0:1000000:2", "200.0", "MB"] in map(
        str.split, text.splitlines()
    )
    assert "pulls 4.0 kB and pushes 4.0 kB" in text


@pytest.mark.long
@pytest.mark.parametrize(
    ("script", "complaint"),
    [("pass", "ended without making a Trainer"), ("int('x')", "failed before it made a Trainer")],
)
def test_a_script_that_makes_no_trainer_is_named(tmp_path, script, complaint):
    done = plan(tmp_path, script)
    assert (done.returncode, done.stdout) == (1, "")
    assert f"script.py {complaint}" in done.stderr.splitlines()[-1]
