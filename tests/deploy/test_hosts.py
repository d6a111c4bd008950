"""Several launchers make one job. Here they are all on loopback."""

import os
import signal
import socket
from functools import cache

import pytest

from support.hosts import TRAIN, Cluster, free_port, train
from support.jobs import Job, headrace, until
from support.training_cases import assert_same_parameters

WAITS = """
    import os
    from support.jobs import pause, report

    pause("running")
    print("from", os.environ["HEADRACE_RANK"])
    report(os.environ["HEADRACE_GENERATION"])
"""
local = cache(train)
long = pytest.mark.long


def test_hosts_come_in_any_order_with_any_roles_and_ignore_a_proxy(tmp_path):
    expected = local()
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        names = ["http_proxy", "https_proxy", "grpc_proxy", "HTTP_PROXY", "HTTPS_PROXY"]
        env = dict.fromkeys(names, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        env |= {"no_proxy": "", "no_grpc_proxy": ""}
        with Cluster(tmp_path, TRAIN, nodes=3, env=env) as job:
            job.start(2, "--lease-seconds=2", pservers=0).says("waiting for node 0")
            job.start(0, trainers=0)
            job.start(1)
            results = job.wait().results()
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()
    assert len(results) == 2
    for result in results:
        assert_same_parameters(result, expected)
    assert "node 1 has started pserver 1, trainer 0" in job.nodes[1].stderr


@long
def test_a_host_whose_trainer_finishes_early_serves_until_the_last_save(tmp_path):
    script = """
        from support import training_cases as cases
        from support.jobs import pause, report

        trainer, feed = cases.start(cases.mean)
        with trainer:
            for step in range(2 if trainer.rank == 0 else 5):
                if step == 3:
                    pause("alone")
                trainer.step(feed(cases.samples(6, step)))
            report(trainer.global_step)
    """
    with Cluster(tmp_path, script, nodes=2) as job:
        early = job.start(0)
        job.start(1)
        job.reach("alone")
        until(lambda: not any("script.py" in " ".join(p.cmdline()) for p in early.processes()))
        assert early.process("pserver", 0).is_running()
        job.resume("alone")
        assert job.wait().results() == [2, 5]
        until(lambda: not any(node.processes() for node in job.nodes.values()))
    assert job.has_saved(5)


@long
@pytest.mark.timeout(900)
def test_a_job_of_16_trainers_and_8_servers_equals_local(tmp_path):
    expected = local()
    options = ["--lease-seconds=120"]  # They may all be starting on two cores.
    with Job(tmp_path, TRAIN, trainers=16, pservers=8, options=options) as job:
        job.launcher.wait()  # On a busy machine that takes longer than `Job.wait` allows.
    results = job.results()
    assert len(results) == 16
    for result in results:
        assert_same_parameters(result, expected)


def assert_all_refuse(launchers, *words):
    for launcher in launchers:
        assert launcher.wait().code == 1, launcher.stderr
        assert all(word in launcher.stderr.splitlines()[-1] for word in words), launcher.stderr
        assert "Traceback" not in launcher.stderr


def test_two_launchers_with_one_rank_are_refused(tmp_path):
    with Cluster(tmp_path, WAITS, nodes=3) as job:
        assert_all_refuse([job.start(k) for k in (1, 1, 0)], "two launchers", "--node-rank 1")


@long
def test_a_launcher_whose_rank_is_taken_does_not_harm_a_running_job(tmp_path):
    with Cluster(tmp_path, WAITS, nodes=2) as job:
        first, second = job.start(0), job.start(1)
        job.reach("running")
        for node in (0, 1):
            assert_all_refuse([job.start(node)], "two launchers", f"--node-rank {node}")
        job.resume("running")
        assert second.wait().code == 0
        assert first.wait().results() == ["0", "0"]
    assert first.stderr.count("refused a launcher") == 1
    assert (first.stdout, second.stdout) == ("from 0\n", "")


def test_another_version_is_refused(tmp_path):
    (info := tmp_path / "other" / "headrace-99.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: headrace\nVersion: 99\n")
    path = os.pathsep.join([str(info.parent), os.environ.get("PYTHONPATH", "")])
    with Cluster(tmp_path, WAITS, nodes=2) as job:
        launchers = job.start(0), job.start(1, env={"PYTHONPATH": path})
        assert_all_refuse(launchers, "node 1", "has Headrace 99")


@long
def test_another_number_of_nodes_is_refused(tmp_path):
    with Cluster(tmp_path, WAITS, nodes=2) as job:
        assert_all_refuse([job.start(0), job.start(2, "--nnodes=3")], "node 2", "--nnodes 3")


@long
def test_another_model_is_refused(tmp_path):
    script = """
        import os
        from support import training_cases as cases

        model = cases.mean if os.environ["HEADRACE_RANK"] == "0" else cases.sliced
        trainer, feed = cases.start(model)
        trainer.step(feed(cases.samples(4)))
    """
    with Cluster(tmp_path, script, nodes=2) as job:
        for launcher in [job.start(0), job.start(1)]:
            assert launcher.wait().code == 1
            assert "has another model" in launcher.stderr, launcher.stderr


@long
def test_a_job_folder_that_is_not_shared_is_refused(tmp_path):
    with Cluster(tmp_path, WAITS, nodes=2) as job:
        job.start(0)
        stranger = job.start(1, "--job-dir", tmp_path / "own")
        assert_all_refuse([stranger], "node 1", f"does not share the job folder {tmp_path}/own")


@long
def test_with_shared_credentials_every_host_hears_that_the_folder_is_not_shared(tmp_path):
    options = ["--credentials", tmp_path / "secrets", "--lease-seconds=6"]
    with Cluster(tmp_path, WAITS, nodes=2, options=options) as job:
        launchers = job.start(0), job.start(1, "--job-dir", tmp_path / "own")
        assert_all_refuse(launchers, "node 1", f"does not share the job folder {tmp_path}/own")


@long
def test_a_host_without_encryption_is_refused_by_hosts_with_it(tmp_path):
    with Cluster(tmp_path, WAITS, nodes=2) as job:
        first = job.start(0, "--host=node-0.invalid")  # No process starts, so none looks it up.
        second = job.start(1, "--insecure")
        assert_all_refuse([second], "node 1", "only one of them has --insecure")
        assert len(second.stderr.splitlines()) <= 2
        assert all(line.startswith("headrace:") for line in first.stderr.splitlines())


def test_a_host_that_never_comes_is_named(tmp_path):
    for node, words in enumerate(["node 1, node 2 did not come", "node 0 has not answered"]):
        with Cluster(tmp_path, WAITS, nodes=3, options=["--join-seconds=1"]) as job:
            assert_all_refuse([job.start(node)], words)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--master=nowhere"], "HOST:PORT"),
        (["--master=127.0.0.1:0"], "port"),
        (["--master=0.0.0.0:6174"], "no host can be reached at 0.0.0.0"),
        (["--host=two words"], "not a host's name"),
    ],
)
@long
def test_an_address_that_cannot_work_is_refused_at_once(tmp_path, options, complaint):
    with Cluster(tmp_path, WAITS, nodes=2) as job:
        assert_all_refuse([job.start(1, *options)], complaint)


@long
def test_sigterm_to_every_process_saves_first_and_the_next_launch_goes_on(tmp_path):
    expected = local()
    with Cluster(tmp_path, TRAIN, "middle", nodes=2, options=["--checkpoint-seconds=1e5"]) as job:
        launchers = job.start(0, pservers=0), job.start(1, pservers=2)
        job.reach("middle")
        for launcher in launchers:
            launcher.signal_all(signal.SIGTERM)
        assert job.wait().codes == [143, 143]
        assert "step 3 is saved" in launchers[0].stderr
        job.resume("middle")
        job.start(1, "--lease-seconds=2", pservers=2).says("waiting for node 0")
        job.start(0, pservers=0)
        assert_same_parameters(job.wait().results()[0], expected)
        assert "resuming at step 3" in job.nodes[0].stderr


@long
def test_a_launcher_that_starts_again_after_its_job_has_finished_exits_at_once(tmp_path):
    with Cluster(tmp_path, "print('ran')", nodes=2, options=["--job-id=first"]) as job:
        job.start(0), job.start(1)
        assert job.wait().codes == [0, 0]
        for node in (1, 0):
            late = job.start(node).wait()
            assert (late.code, late.stdout) == (0, "")
            assert "already finished" in late.stderr
        job.start(1, "--job-id=second", "--lease-seconds=2").says("waiting for node 0")
        assert job.start(0, "--job-id=second").wait().stdout == "ran\n"


@long
def test_a_probe_tells_a_waiting_launcher_from_a_running_one_and_needs_the_token(tmp_path):
    port, secrets = free_port(), tmp_path / "secrets"

    def probe(*options, credentials=secrets):
        return headrace("probe", "--port", port, "--credentials", credentials, *options)

    secrets.mkdir()
    (secrets / "token").write_text("right")
    (tmp_path / "token").write_text("wrong")
    with Cluster(tmp_path, WAITS, nodes=2, options=["--credentials", secrets]) as job:
        second = job.start(1, "--probe-port", port)
        until(lambda: probe().returncode == 0)
        assert "waiting for the other hosts" in probe("--ready").stderr
        assert "refused the token" in probe(credentials=tmp_path).stderr
        job.start(0)
        second.says("has started")
        assert probe("--ready").returncode == 0
    assert probe().returncode == 1


def test_a_launcher_loads_no_compiler(tmp_path):
    (tmp_path / "train.py").touch()
    env = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    lines = headrace("launch", "train.py", cwd=tmp_path, env=env).stderr.splitlines()
    loaded = {line.rpartition("|")[2].strip() for line in lines}
    assert "headrace.deploy.supervisor" in loaded
    assert not {"numba", "scipy", "cupy", "yaml"} & loaded
