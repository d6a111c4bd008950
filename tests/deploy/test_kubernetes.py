"""The manifests. The long tests hand them to a real control plane; see `support.kubernetes`."""

import base64
import json
import signal
import textwrap
import time
import tomllib
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from support.hosts import AWKWARD, Network, needs_root_and, reported, train
from support.jobs import headrace, until
from support.kubernetes import PROGRAMS, ControlPlane, Kubelet
from support.training_cases import assert_same_parameters

SCRIPT = """
    import os, sys
    from support.hosts import train
    from support.jobs import report

    report((train(["killed", "evicted"]), os.getuid(), sys.argv[1:]))
"""


def manifests(*options):
    done = headrace("deploy", "kubernetes", "--image=my-team/ctr:1", *options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def by_kind(text):
    return {found["kind"]: found for found in yaml.safe_load_all(text)}


def test_the_manifests_ask_for_what_the_options_say_and_keep_secrets_in_the_secret(tmp_path):
    options = ["--name=ctr", "--namespace=ads", "--nnodes=3", "--trainers=2", "--pservers=4"]
    options += ["--gpus=2", "--memory=16G", "--claim=shared", f"--credentials={tmp_path}/kept"]
    text = manifests(*options, "train.py")
    objects = by_kind(text)
    assert list(objects) == ["Secret", "Service", "Job"]
    assert {found["metadata"]["namespace"] for found in objects.values()} == {"ads"}
    job = objects["Job"]["spec"]
    assert (job["completions"], job["parallelism"]) == (3, 3)
    [container] = job["template"]["spec"]["containers"]
    assert container["resources"] == {
        "requests": {"cpu": 6, "memory": "16Gi", "nvidia.com/gpu": 2},
        "limits": {"nvidia.com/gpu": 2},
    }
    assert container["args"][-4:] == ["--trainers=2", "--pservers=4", "--", "train.py"]

    token = (tmp_path / "kept" / "token").read_text()
    assert base64.b64decode(objects["Secret"]["data"]["token"]).decode() == token
    assert token not in text
    assert by_kind(manifests("train.py"))["Secret"]["data"] != objects["Secret"]["data"]


@pytest.mark.long
@pytest.mark.parametrize("option", ["--name=My_Job", "--namespace=a: b", "--trainers=0"])
def test_what_kubernetes_would_refuse_is_refused_first(option):
    done = headrace("deploy", "kubernetes", "--image=ctr", option, "train.py")
    assert (done.returncode, done.stdout) == (2, "")


def test_the_image_has_the_pods_user_and_is_built_from_every_package():
    root = Path(__file__).parents[2]
    pod = by_kind(manifests("train.py"))["Job"]["spec"]["template"]["spec"]
    user = "USER {runAsUser}:{runAsGroup}".format(**pod["securityContext"])
    assert user in (root / "Dockerfile").read_text().splitlines()
    build = tomllib.loads((root / "pyproject.toml").read_text())["tool"]["setuptools"]
    needed = {f"!{Path(folder).parts[0]}" for folder in build["package-dir"].values()}
    assert needed <= set((root / ".dockerignore").read_text().splitlines())


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ExitStack() as stack:
        yield ControlPlane(tmp_path_factory.mktemp("plane"), stack)


@pytest.fixture
def kubelet(plane, tmp_path):
    with Network(tmp_path) as network:
        yield Kubelet(plane, network, tmp_path)
    plane.kubectl("delete", "jobs", "--all", "--wait=false")
    for pod in plane.get("pods")["items"]:  # The garbage collector is not running.
        plane.attempt("delete", "pod", pod["metadata"]["name"], "--wait=false")


def run_until(kubelet, condition):
    def synced():
        kubelet.sync()
        time.sleep(1)
        failures = [pod.stderr for pod in kubelet.pods.values() if pod.code in (1, 2)]
        assert not failures, failures[0]
        return condition()

    until(synced)


def conditions(plane, name):
    status = plane.get("job", name)["status"]
    return {entry["type"]: entry.get("reason") for entry in status.get("conditions", ())}


class TestOnAControlPlane:
    pytestmark = needs_root_and("setpriv", *PROGRAMS)

    def test_every_option_gives_objects_that_the_api_server_accepts(self, plane):
        options = ["--name=y", "--gpus=8", "--memory=1T", "--storage=2T", "--storage-class=1e3"]
        text = manifests(*options, "--namespace=training", "train.py", *AWKWARD)
        accepted = plane.kubectl(
            "apply", "--dry-run=server", "--validate=strict", "-f-", input=text
        )
        assert len(accepted.splitlines()) == 4

    def test_the_job_completes_though_one_pod_is_killed_and_one_is_stopped(self, plane, kubelet):
        shared = kubelet.shared
        (kubelet.image / "train.py").write_text(textwrap.dedent(SCRIPT))
        options = ["--name=ctr", "--nnodes=2", "--lease-seconds=8", "--checkpoint-seconds=0"]
        plane.kubectl("apply", "-f-", input=manifests(*options, "train.py", *AWKWARD))

        run_until(kubelet, (shared / "killed.reached").exists)
        for index in range(2):
            assert kubelet.newest(index).passes("livenessProbe")
            assert kubelet.newest(index).passes("readinessProbe")
        status = ["headrace", "admin", "status", "--json", "--job-dir=/mnt/job/ctr"]
        assert json.loads(kubelet.newest(1).exec(*status).stdout)["step"] == 3
        kubelet.newest(0).signal_all(signal.SIGKILL)
        (shared / "killed.resumed").touch()
        until(lambda: not kubelet.newest(1).passes("readinessProbe"))
        assert kubelet.newest(1).passes("livenessProbe")

        run_until(kubelet, (shared / "evicted.reached").exists)
        stopped = [kubelet.newest(index) for index in range(2)]
        stopped[1].launcher.terminate()
        assert [pod.wait().code for pod in stopped] == [143, 143]
        (shared / "evicted.resumed").touch()

        run_until(kubelet, lambda: "Complete" in conditions(plane, "ctr"))
        assert plane.get("job", "ctr")["status"]["failed"] == 1  # Being stopped costs no retry.
        assert "resuming at step 5" in kubelet.newest(0).stderr
        assert len(reported(shared)) == 2
        for parameters, user, args in reported(shared):
            assert_same_parameters(parameters, train())
            assert (user, args) == (10001, AWKWARD)

    def test_a_result_that_would_vanish_with_its_pod_fails_the_job_at_once(self, plane, kubelet):
        (kubelet.image / "train.py").write_text("open('model', 'w')")
        plane.kubectl("apply", "-f-", input=manifests("--name=broken", "train.py"))
        until(lambda: kubelet.sync() or time.sleep(1) or "Failed" in conditions(plane, "broken"))
        assert conditions(plane, "broken")["Failed"] == "PodFailurePolicy"
        [pod] = [pod for pod in kubelet.pods.values() if pod.hostname == "broken-0"]
        assert "Read-only file system: 'model'" in pod.stderr
