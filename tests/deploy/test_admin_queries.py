"""What `headrace admin` and `Admin` tell of a job that is blocked, and what it leaves behind."""

import inspect
import json
import pickle
import re
import socket
from collections import Counter
from datetime import datetime

import numpy as np
import pytest
from typer.testing import CliRunner

from headrace import Admin, JobError
from headrace.deploy.admin import queries
from headrace.deploy.cli import app
from headrace.deploy.top import curve

from support.jobs import Job, headrace, until

# The names fall as the parameters are created, and the last two look like markup.
SCRIPT = """
    import pickle
    import headrace as hr
    from headrace import layers
    from support.jobs import pause

    ids = layers.data("ids", [1], dtype="int64")
    x = layers.embedding(ids, [10_001, 16], is_sparse=True, param_attr="z")
    for name, size in [("y", 900), ("x", 700), ("w", 500), ("[red]", 30), ("[bold]", 1)]:
        x = layers.fc(x, size, param_attr=name, bias_attr=False)
    x *= layers.increment(layers.create_global_var([1], 0, "float32"))
    with hr.Trainer(layers.mean(x), hr.optimizer.Momentum(0.001, 0.9)) as trainer:
        for step in range(4):
            if (step, trainer.rank) == (3, 1):
                with open("weights", "wb") as file:
                    pickle.dump(dict(trainer.parameters), file)
                pause("late")
            trainer.step({"ids": [[step], [trainer.rank]]})
"""
BLANK = "\u2800"
NAMES = ["z", "y", "x", "w", "[red]", "[bold]"]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Trainer 0 has made its fourth step, and waits for trainer 1 to make its own."""
    folder = tmp_path_factory.mktemp("admin")
    with Job(folder, SCRIPT, trainers=2, pservers=3, options=["--profile"]) as job:
        job.reach("late")
        until(lambda: is_settled(Admin(job.job_dir).status()))
        yield job


def is_settled(status):
    everyone_is_seen = all(p["split"] for p in status["trainers"] + status["pservers"])
    return everyone_is_seen and (status["stall"] or {}).get("waiting_for") == ["trainer 1"]


@pytest.fixture(scope="module")
def admin(job):
    return Admin(job.job_dir)


@pytest.fixture(scope="module")
def params(admin):
    return admin.params()


@pytest.fixture(scope="module")
def weights(job):
    return pickle.loads((job.folder / "weights").read_bytes())


def printed(job, *args):
    """By the command line, without the cost of another process."""
    arguments = ["admin", *map(str, args), "--job-dir", str(job.job_dir)]
    done = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def test_status_gives_the_step_and_whom_the_job_is_waiting_for(job):
    status = json.loads(headrace("admin", "status", "--job-dir", job.job_dir, "--json").stdout)
    assert (status["state"], status["step"], status["waiting_for"]) == ("training", 3, [1])
    assert (status["learning_rate"], status["restarts"]) == (0.001, 0)
    assert [trainer["state"] for trainer in status["trainers"]] == ["waiting", "working"]
    since = datetime.fromisoformat(status["stall"]["since"]).timestamp()
    assert since <= (job.folder / "late.reached").stat().st_mtime
    text = printed(job, "status")
    assert "step 3" in text
    assert "waiting for trainer 1 since" in text
    assert len(re.findall(r"(?m)^(trainer|pserver) \d .* MB( +\d+%){4}$", text)) == 5


def test_status_gives_each_process_its_host_memory_and_time(job, admin):
    status = admin.status()
    for role in ("trainer", "pserver"):
        for shown in status[f"{role}s"]:
            process = job.process(role, shown["rank"])
            assert (shown["host"], shown["pid"]) == (socket.gethostname(), process.pid)
            assert shown["memory"] == pytest.approx(process.memory_info().rss, rel=0.3)
            assert sum(shown["split"].values()) == pytest.approx(1)
            assert shown["seconds"]["compute"] > 0


def test_top_draws_the_loss_of_every_step(job, admin):
    assert [point["step"] for point in admin.losses()] == [1, 2, 3]
    assert admin.status()["loss"] == admin.losses()[-1]["loss"]
    text = printed(job, "top", "--once")
    assert re.search(r"[\u2801-\u28ff].*\n +step 1 +3\n", text, re.DOTALL)
    assert "pserver 2" in text


def test_a_loss_that_falls_evenly_is_drawn_as_a_diagonal():
    *rows, axis = curve([{"step": k, "loss": 100 - k} for k in range(101)], 22).splitlines()
    assert float(rows[0].split()[0]) > 95 > 5 > float(rows[-1].split()[0])
    assert axis.split() == ["step", "0", "100"]
    for k, row in enumerate(rows):
        assert row[-10:][k] != BLANK
        assert len(row[-10:].strip(BLANK)) <= 2


def test_an_order_does_not_hide_how_long_the_job_has_waited(admin):
    before = admin.status()["idle_seconds"]
    admin.reset_lr()
    assert admin.status()["idle_seconds"] >= before


def test_get_gives_what_the_script_reads_and_params_its_norm(admin, params, weights):
    for p in params[: len(NAMES)]:
        np.testing.assert_array_equal(admin.get(p["name"]), weights[p["name"]], strict=True)
        assert p["norm"] == pytest.approx(np.linalg.norm(weights[p["name"]].astype(float)))


@pytest.mark.parametrize("name", ["z", "x"])
def test_get_gives_rows_in_the_order_asked_for(job, admin, weights, name):
    rows = [899, 0, 7, 7, 500]
    np.testing.assert_array_equal(admin.get(name, np.array(rows)), weights[name][rows])
    answer = json.loads(printed(job, "get", name, "--rows", "9, 2:5", "--json"))
    assert (answer["step"], answer["values"]) == (3, weights[name][[9, 2, 3, 4]].tolist())


def test_get_writes_the_optimizers_state_to_a_file(job, tmp_path):
    printed(job, "get", "optimizer/z.velocity_0", "--output", tmp_path / "v.npy")
    assert np.flatnonzero(np.load(tmp_path / "v.npy").any(axis=1)).tolist() == [0, 1, 2]


def test_program_is_the_trainers_or_a_servers(job, admin):
    assert "lookup_table" in printed(job, "program")
    assert "momentum" not in admin.program()
    holders = [re.search(r"\[bold\]\S*velocity", admin.program(pserver=k)) for k in range(3)]
    assert list(map(bool, holders)) == [False, False, True]


def test_stacks_show_the_line_of_the_script_that_is_stuck(job):
    parts = re.split(r"(?m)^(\w+ \d):$", printed(job, "stacks"))
    stacks = dict(zip(parts[1::2], parts[2::2], strict=True))
    assert len(stacks) == 5
    assert [name for name, text in stacks.items() if " in pause" in text] == ["trainer 1"]


def test_a_blocked_job_can_be_saved(admin):
    saved = admin.checkpoint()
    assert saved["step"] == admin.status()["checkpoint_step"] == 3
    [entry] = json.loads(CliRunner().invoke(app, ["inspect", saved["path"], "--json"]).stdout)
    assert (entry["step"], bool(entry["damage"])) == (3, False)


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        (["get", "[redd]"], r"no tensor '\[redd\]'; did you mean '\[red\]'"),
        (["get", "z", "--rows", "10001"], "no row 10001: its rows are 0 to 10000"),
        (["get", "z", "--rows", "-1"], "no row -1"),
        (["get", "z", "--rows", "1,9:5"], "not '9:5'"),
        (["get", "z", "--rows", "0:99999999999"], "1 to 1,000,000 rows"),
        (["program", "--pserver", "3"], "no server 3"),
        (["set-lr", "-0.1"], "not negative"),
        (["set-lr", "nan"], "finite"),
    ],
)
def test_a_wrong_request_is_named_and_changes_nothing(job, admin, args, complaint):
    with pytest.raises((JobError, ValueError), match=complaint):
        printed(job, *args)
    status = admin.status()
    assert (status["state"], status["learning_rate"]) == ("training", 0.001)


def test_every_query_is_a_command_and_a_method_with_its_help(admin):
    commands = CliRunner().invoke(app, ["admin", "--help"]).stdout
    for name in queries():
        assert f" {name.replace('_', '-')} " in commands
        assert inspect.getdoc(getattr(admin, name))
    with pytest.raises(AttributeError, match="no query 'statue', only status"):
        admin.statue()


def test_an_endpoint_needs_the_jobs_token(job, admin, tmp_path):
    endpoint = admin.status()["endpoint"]
    assert Admin(endpoint=endpoint, token_file=job.job_dir / "token").status()["step"] == 3
    (tmp_path / "token").write_text("another")
    with pytest.raises(JobError, match="refused the token"):
        Admin(endpoint=endpoint, token_file=tmp_path / "token").stop()


@pytest.mark.parametrize("listens", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_wrong_endpoint_gets_one_line(job, listens):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listens:
            silent.listen()
        endpoint = f"127.0.0.1:{silent.getsockname()[1]}"
        done = headrace("admin", "pause", "--endpoint", endpoint, "--job-dir", job.job_dir)
    assert (done.returncode, done.stdout) == (1, "")
    [line] = done.stderr.splitlines()
    assert line.startswith(f"headrace: no server answers at {endpoint}")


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
    text = printed(job, "params")
    assert re.findall(r"(?m)^(\S+) +\[\d+, \d+\]", text) == NAMES
    assert len(re.findall(r"server \d holds 1\.6 MB", text)) == 3


class TestOnceItHasEnded:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def ended(cls, job, params):
        job.resume("late")
        assert job.wait().code == 0, job.stderr

    @pytest.fixture
    def spans(self, job):
        events = json.loads((job.job_dir / "trace.json").read_text())["traceEvents"]
        names = {e["pid"]: e["args"]["name"] for e in events if e["ph"] == "M"}
        return {
            name: [e for e in events if (e["ph"], e["pid"]) == ("X", pid)]
            for pid, name in names.items()
        }

    def test_a_query_says_so(self, job):
        with pytest.raises(JobError, match="has ended"):
            printed(job, "status")
        with pytest.raises(JobError, match="not a job's folder"):
            Admin(job.folder).status()

    def test_the_log_has_a_line_for_each_step(self, job):
        lines = map(json.loads, (job.job_dir / "metrics.jsonl").read_text().splitlines())
        shown = [(line["step"], line["samples"], line["learning_rate"]) for line in lines]
        assert shown == [(step, 4, 0.001) for step in range(1, 5)]

    def test_the_profile_has_the_ops_and_transfers_of_every_process(self, spans):
        assert len(spans) == 5
        for name, own in spans.items():
            counts = Counter(span["name"] for span in own)
            assert counts["step" if name.startswith("trainer") else "update"] == 4
        made_at = [span["args"].get("made_at") or "" for span in spans["trainer 0"]]
        assert any("script.py:" in place for place in made_at)
        assert {"pull", "push"} <= {span["name"] for span in spans["trainer 1"]}

    def test_the_spans_of_a_thread_nest_as_perfetto_requires(self, spans):
        for own in spans.values():
            ends = {span["tid"]: [] for span in own}
            for span in sorted(own, key=lambda span: (span["ts"], -span["dur"])):
                around, end = ends[span["tid"]], span["ts"] + span["dur"]
                around[:] = [*(later for later in around if later > span["ts"]), end]
                assert end == min(around)

    def test_the_plan_is_what_the_job_did(self, job, params, spans):
        done = headrace("plan", "script.py", "--pservers=3", "--json", **job.surroundings)
        plan = json.loads(done.stdout)
        for planned, real in zip(plan["parameters"], params, strict=True):
            assert [s["rows"] for s in planned["shards"]] == [s["rows"] for s in real["shards"]]
        pushes = [span["args"] for span in spans["trainer 0"] if span["name"] == "push"]
        dense = sum(push["bytes"] for push in pushes if push["parameter"] != "z")
        assert plan["step"]["pushed"] * 4 == dense
        assert plan["step"]["per_row"] == {"z": 2 * (16 * 4 + 8)}
        for server in plan["pservers"]:
            assert server["optimizer"] == pytest.approx(server["weights"], abs=100)
