"""The batch script, and a launcher's place in a job step. The long test runs a real Slurm."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

from headrace.deploy import slurm

from support.hosts import AWKWARD, Launcher, Network, environment, needs_root_and, reported, train
from support.jobs import headrace, until
from support.training_cases import assert_same_parameters

CONFIGURATION = """
    ClusterName=test
    SlurmctldHost=node01
    SlurmUser=root
    AuthInfo=socket={folder}/munge.socket
    StateSaveLocation={folder}/state
    SlurmdSpoolDir={folder}/spool-%n
    SlurmctldPidFile={folder}/slurmctld.pid
    SlurmdPidFile={folder}/slurmd-%n.pid
    SlurmdParameters=config_overrides
    ProctrackType=proctrack/linuxproc
    TaskPlugin=task/none
    MpiDefault=none
    MailProg=/bin/true
    SelectType=select/cons_tres
    SchedulerParameters=sched_interval=1
    MessageTimeout=60
    NodeName=node[01-02] CPUs=2 RealMemory=2000
    PartitionName=all Nodes=ALL Default=YES
"""
SCRIPT = """
    import os, socket, sys
    from support.hosts import train
    from support.jobs import report

    print("attempt", os.environ.get("SLURM_RESTART_COUNT", 0))
    report((train(["middle"]), socket.gethostname(), sys.argv[1:]))
"""


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("a,b,c", "a"),
        ("gpu[007-009,012],cpu1", "gpu007"),
        ("login,gpu[1-2]", "login"),
        ("rack[2,4]-n[10-11].lab", "rack2-n10.lab"),
    ],
)
def test_a_task_finds_node_0_in_the_list_of_its_step(monkeypatch, nodes, first):
    variables = {"STEP_NUM_TASKS": "3", "PROCID": "2", "STEP_NODELIST": nodes, "STEP_ID": "0"}
    for name, value in (variables | {"JOB_ID": "67108863"}).items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert slurm.place() == (3, 2, f"{first}:28863")


def test_a_launcher_in_the_batch_script_itself_is_alone(monkeypatch):
    monkeypatch.delenv("SLURM_STEP_NUM_TASKS", raising=False)
    for name in ("SLURM_NNODES", "SLURM_NTASKS", "SLURM_JOB_ID"):
        monkeypatch.setenv(name, "4")
    assert slurm.place() == (1, 0, None)


def test_the_users_text_stays_text_in_the_batch_script(tmp_path):
    (folder := tmp_path / "it's $(here)\n#SBATCH --nodes=9").mkdir()
    options = ["--nnodes=2", "--gpus=4", "--memory=16G", "--trainers=4", "--job-dir", AWKWARD[0]]
    options += ["--insecure", "--checkpoint-seconds=60"]
    script = headrace(
        "deploy", "slurm", *options, "--", "-my train.py", *AWKWARD, cwd=folder
    ).stdout
    assert script.partition("\n\n")[0].splitlines() == [
        "#!/bin/bash",
        "#SBATCH --job-name=headrace",
        "#SBATCH --nodes=2",
        "#SBATCH --ntasks-per-node=1",
        "#SBATCH --cpus-per-task=5",
        "#SBATCH --gres=gpu:4",
        "#SBATCH --mem=16G",
        "#SBATCH --requeue",
        "#SBATCH --open-mode=append",
    ]

    srun = tmp_path / "srun"
    srun.write_text(f"#!{sys.executable}\nimport json, sys; print(json.dumps(sys.argv))")
    srun.chmod(0o700)
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = json.loads(subprocess.check_output(["bash"], input=script, env=env, text=True))
    assert command[command.index("launch") + 1 :] == [
        f"--job-dir={AWKWARD[0]}",
        "--trainers=4",
        "--checkpoint-seconds=60.0",
        "--insecure",
        "--",
        "-my train.py",
        *AWKWARD,
    ]
    assert not list(folder.iterdir())


@pytest.mark.long
@pytest.mark.parametrize("option", ["--name=a\n#SBATCH --nodes=9", "--memory=1G --exclusive"])
def test_text_that_would_stand_in_a_directive_is_refused(option):
    done = headrace("deploy", "slurm", option, "train.py")
    assert (done.returncode, done.stdout) == (2, "")
    assert option.partition("=")[0] in done.stderr


@pytest.fixture
def submit_host(tmp_path_factory):
    """Runs a command on the first node of a cluster of two, in the folder `.folder`."""
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(textwrap.dedent(CONFIGURATION).format(folder=folder))
    (folder / "munge.key").write_bytes(os.urandom(64))
    env = environment(folder) | {"SLURM_CONF": str(folder / "slurm.conf")}
    with Network(folder) as network:
        nodes = [network.add(name, contained=True) for name in ("node01", "node02")]

        def daemon(node, *command):
            network.enter_context(Launcher(folder, [*node.enter, *command], env=env))

        def run(*command, **options):
            return nodes[0].run(*command, env=env, **options)

        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        daemon(nodes[0], "munged", "-F", "--force", f"--socket={folder}/munge.socket", *files)
        until((folder / "munge.socket").exists)
        daemon(nodes[0], "slurmctld", "-D")
        for node in nodes:
            daemon(node, "slurmd", "-D")
        until(lambda: run("sinfo", "--noheader", "--format=%D %T").split() == ["2", "idle"])
        run.folder = folder
        yield run


class TestOnSlurm:
    pytestmark = needs_root_and("munged", "slurmctld", "slurmd", "sbatch")

    def test_a_job_saves_when_it_is_requeued_and_goes_on_from_there(self, submit_host):
        folder, expected = submit_host.folder, train()
        (folder / "train.py").write_text(textwrap.dedent(SCRIPT))
        options = ["--nnodes=2", "--memory=1G", "--checkpoint-seconds=1e5", "train.py", *AWKWARD]
        script = submit_host(sys.executable, "-m", "headrace", "deploy", "slurm", *options)
        job = submit_host("sbatch", "--parsable", input=script).strip()
        output = folder / f"slurm-{job}.out"

        def state():
            return submit_host("squeue", "--noheader", "--states=all", "--format=%T").strip()

        until(lambda: (folder / "middle.reached").exists() or state() == "FAILED")
        assert state() == "RUNNING", output.read_text()
        submit_host("scontrol", "requeue", job)
        until(lambda: state() == "PENDING")
        assert "step 3 is saved" in output.read_text(), output.read_text()

        (folder / "middle.resumed").touch()
        submit_host("scontrol", "update", f"JobId={job}", "StartTime=now")
        until(lambda: state() in ("COMPLETED", "FAILED"))
        assert state() == "COMPLETED", output.read_text()
        assert "resuming at step 3" in output.read_text().partition("attempt 1")[2]
        for rank, (parameters, host, args) in enumerate(reported(folder)):
            assert_same_parameters(parameters, expected)
            assert (host, args) == (f"node0{rank + 1}", AWKWARD)
        assert len(reported(folder)) == 2
