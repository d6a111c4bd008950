"""Real grpcurl and Prometheus, given a job's credentials as docs/operating.md says."""

import base64
import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest
import yaml

from support.hosts import TRAIN, Cluster, Launcher, Network, free_port, needs, needs_root_and
from support.jobs import until

FETCH = """
import http.client, ssl, sys
kind, address, path, token = sys.argv[1:]
trusting = {"context": ssl._create_unverified_context()} if kind == "HTTPS" else {}
connection = getattr(http.client, f"{kind}Connection")(address, **trusting)
connection.request("GET", path, headers={"Authorization": f"Bearer {token}"} if token else {})
reply = connection.getresponse()
print(reply.status, reply.read().decode())
"""


class Watched:
    """A job that is blocked after its third step, on loopback or, with TLS, on a machine."""

    def __init__(self, cluster, machine):
        self.tls, self.enter = bool(machine), machine.enter if machine else []
        self.launcher = cluster.start(0, "--metrics-port", 0, trainers=2, pservers=2, on=machine)
        cluster.reach("blocked")
        self.folder, self.job_dir = cluster.folder, cluster.job_dir
        self.token = (self.job_dir / "token").read_text()
        [self.metrics] = re.findall(r"metrics are at https?://(\S+)/metrics", self.launcher.stderr)
        status = self.run(
            sys.executable, "-m", "headrace", "admin", "status", "--json", "--job-dir", self.job_dir
        )
        self.status = json.loads(status.stdout)

    def run(self, *command):
        env = {name: x for name, x in os.environ.items() if not name.lower().endswith("_proxy")}
        command = [*self.enter, *map(str, command)]
        return subprocess.run(command, capture_output=True, text=True, env=env)

    def grpcurl(self, *words, data=None, token=None):
        trust = ["-cacert", self.job_dir / "tls.crt", "-authority", "headrace"]
        options = ["-H", f"authorization: Bearer {token or self.token}"]
        options += trust if self.tls else ["-plaintext"]
        options += ["-d", json.dumps(data)] if data else []
        return self.run("grpcurl", *options, self.status["endpoint"], *words)

    def fetch(self, address, path, token="", tls=False):
        """The status, or an empty one while nothing listens, and the body."""
        kind = "HTTPS" if tls else "HTTP"
        done = self.run(sys.executable, "-ISc", FETCH, kind, address, path, token)
        return done.stdout.partition(" ")[::2]


@pytest.fixture(scope="module", params=["loopback", pytest.param("tls", marks=needs_root_and())])
def job(request, tmp_path_factory):
    folder, tls = tmp_path_factory.mktemp("watched"), request.param == "tls"
    with ExitStack() as stack:
        machine = stack.enter_context(Network(folder)).add("a") if tls else None
        cluster = Cluster(folder, TRAIN, "blocked", nodes=1, master="a:6174" if tls else None)
        yield Watched(stack.enter_context(cluster), machine)


class TestGrpcurl:
    pytestmark = needs("grpcurl")

    def test_it_finds_the_services_and_their_arguments(self, job):
        assert {"headrace.Admin", "grpc.health.v1.Health"} < set(job.grpcurl("list").stdout.split())
        assert "double rate" in job.grpcurl("describe", "headrace.SetLrArguments").stdout

    def test_it_checks_health(self, job):
        assert json.loads(job.grpcurl("grpc.health.v1.Health/Check").stdout) == {
            "status": "SERVING"
        }

    def test_it_asks_and_gives_orders(self, job):
        assert json.loads(job.grpcurl("headrace.Admin/Status").stdout)["step"] == 3
        changed = job.grpcurl("headrace.Admin/SetLr", data={"rate": 0})
        assert json.loads(changed.stdout) == {"step": 3, "learning_rate": 0}

    def test_it_reads_a_tensor(self, job):
        first, *_ = json.loads(job.grpcurl("headrace.Admin/Params").stdout)
        text = job.grpcurl("headrace.Admin/Get", data={"name": first["name"]}).stdout
        parts = map(base64.b64decode, re.findall(r'"data": "(.*)"', text))
        values = np.frombuffer(b"".join(parts), first["dtype"])
        assert np.linalg.norm(values) == pytest.approx(first["norm"])

    @pytest.mark.parametrize("words", ["list", "grpc.health.v1.Health/Check"])
    def test_it_gets_nothing_without_the_token(self, job, words):
        done = job.grpcurl(words, token="another")
        assert (bool(done.returncode), done.stdout) == (True, "")
        assert "Unauthenticated" in done.stderr


class TestPrometheus:
    pytestmark = needs("prometheus")

    @pytest.mark.parametrize("token", ["", "another"])
    def test_the_metrics_need_the_token(self, job, token):
        code, body = job.fetch(job.metrics, "/metrics", token, job.tls)
        assert (code, "headrace_" in body) == ("401", False)

    def test_it_scrapes_the_job(self, job):
        scrape = {
            "job_name": "headrace",
            "scrape_interval": "2s",
            "authorization": {"credentials_file": str(job.job_dir / "token")},
            "static_configs": [{"targets": [job.metrics]}],
        }
        if job.tls:
            trust = {"ca_file": str(job.job_dir / "tls.crt"), "server_name": "headrace"}
            scrape |= {"scheme": "https", "tls_config": trust}
        (job.folder / "prometheus.yml").write_text(yaml.safe_dump({"scrape_configs": [scrape]}))
        address = f"127.0.0.1:{free_port()}"
        command = [*job.enter, "prometheus", f"--web.listen-address={address}"]
        command += [f"--config.file={job.folder}/prometheus.yml"]
        command += [f"--storage.tsdb.path={job.folder}/series"]

        def ask(query):
            assert prometheus.code is None, prometheus.stderr
            code, body = job.fetch(address, f"/api/v1/query?query={query}")
            return json.loads(body)["data"]["result"] if code == "200" else []

        with Launcher(job.folder, command) as prometheus:
            [awaited] = until(lambda: ask("headrace_awaited==1"))
            assert (awaited["metric"]["role"], awaited["metric"]["rank"]) == ("trainer", "0")
            values = {
                x["metric"]["__name__"]: float(x["value"][1]) for x in ask("{job='headrace'}")
            }
            assert len(ask("headrace_memory_bytes>1e7")) == 4
        assert (values["headrace_step"], values["headrace_loss"]) == (3, job.status["loss"])
        assert (values["headrace_up"], values["headrace_restarts_total"]) == (1, 0)
