"""Hosts in network namespaces: encryption, names, IPv6, partitions and lost machines."""

import signal
import sys
from contextlib import contextmanager
from functools import cache, partial

import numpy as np
import pytest

from support.hosts import TRAIN, Cluster, Launcher, Network, needs_root_and, train
from support.jobs import until
from support.training_cases import assert_same_parameters

pytestmark = needs_root_and("nft")
local = cache(train)
SHORT = ["--lease-seconds=5", "--checkpoint-seconds=0"]
LISTENER = """
import socket, sys
wire = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
wire.bind(("eth0", 0))
print("listening", file=sys.stderr, flush=True)
with open("capture", "wb", buffering=0) as capture:
    while True:
        capture.write(wire.recv(1 << 17))
"""


@pytest.fixture
def network(tmp_path):
    local()  # So that the trainers do not all compile the same kernels.
    with Network(tmp_path) as network:
        yield network


def start_three(job, machines, *nodes):
    """One host has both roles, one only servers, and one only a trainer."""
    roles = [{}, {"trainers": 0, "pservers": 2}, {"pservers": 0}]
    return [job.start(node, on=machines[node], **roles[node]) for node in nodes]


@contextmanager
def overheard(folder, machine):
    """A file of what passes through that machine's interface."""
    with Launcher(folder, [*machine.enter, sys.executable, "-c", LISTENER]) as listener:
        listener.says("listening")
        yield folder / "capture"


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """Three hosts that know node 0 by name. Returns the job and node 1's traffic."""
    folder = tmp_path_factory.mktemp("undisturbed")
    local()
    with Network(folder) as network, Cluster(folder, TRAIN, nodes=3, master="a:6174") as job:
        machines = [network.add(name) for name in "abc"]
        with overheard(folder, machines[1]) as capture:
            start_three(job, machines, 2, 1, 0)
            job.wait()
    return job, capture.read_bytes()


def assert_undisturbed(job, undisturbed):
    np.testing.assert_equal(job.wait().results(), undisturbed[0].results())


def telltales(job):
    return [(job.job_dir / "token").read_bytes(), b"PRI * HTTP/2.0", b"fc_0.w_0"]


def test_three_hosts_equal_local(undisturbed):
    results = undisturbed[0].results()
    assert len(results) == 2
    for result in results:
        assert_same_parameters(result, local())


def test_traffic_between_hosts_is_encrypted(undisturbed):
    job, wire = undisturbed
    assert len(wire) > 10_000
    assert b"\x16\x03\x01" in wire  # A TLS handshake.
    assert not [text for text in telltales(job) if text in wire]


def test_insecure_traffic_can_be_read_and_ipv6_works(tmp_path, network):
    a, b = network.add("a", ipv6=True), network.add("b", ipv6=True)
    master = f"[{a.address}]:6174"
    job = Cluster(tmp_path, TRAIN, nodes=2, master=master, options=["--insecure"])
    with job, overheard(tmp_path, b) as capture:
        job.start(0, on=a)
        job.start(1, on=b)
        job.wait()
    assert_same_parameters(job.results()[1], local())
    assert all(text in capture.read_bytes() for text in telltales(job))
    assert f"[{b.address}]:" in job.nodes[0].log("pserver", 1)


def test_servers_are_reached_by_names_that_mean_ipv6_addresses(tmp_path, network):
    a, b = network.add("a", ipv6=True), network.add("b", "b.fast", ipv6=True)
    with Cluster(tmp_path, TRAIN, nodes=2, master="a:6174") as job:
        job.start(0, pservers=0, on=a)
        job.start(1, "--host=b.fast", trainers=0, on=b)
        assert_same_parameters(job.wait().results()[0], local())
    assert "b.fast:" in job.nodes[0].log("pserver", 0)


def test_a_partition_that_heals_costs_only_time(tmp_path, network, undisturbed):
    machines = [network.add(name) for name in "abc"]
    with Cluster(tmp_path, TRAIN, "one", "two", nodes=3, master="a:6174", options=SHORT) as job:
        first, second, third = start_three(job, machines, 0, 1, 2)
        for pause, cut, cut_off in [("one", 1, [second]), ("two", 0, [second, third])]:
            job.reach(pause)
            restarts = first.stderr.count("; restart ")
            machines[cut].cut_off()
            job.resume(pause)
            first.says("; restart ", restarts + 1)
            until(lambda hosts=cut_off: not any(host.processes() for host in hosts))
            machines[cut].reconnect()
        assert_undisturbed(job, undisturbed)
    assert "this host has lost node 0" in second.stderr


def test_any_host_can_be_lost_and_come_back_at_another_address(tmp_path, network, undisturbed):
    machines = [network.add(name) for name in "abc"]
    with Cluster(tmp_path, TRAIN, "b", "a", nodes=3, master="a:6174", options=SHORT) as job:
        start_three(job, machines, 0, 1, 2)
        for node, name, step in [(1, "b", 3), (0, "a", 5)]:
            job.reach(name)
            until(partial(job.has_saved, step))
            machines[node].cut_off()  # So that not even a reset leaves it.
            job.nodes[node].signal_all(signal.SIGKILL)
            job.nodes[node].wait()
            job.resume(name)
            machines[node] = network.add(name)
            start_three(job, machines, node)
        assert_undisturbed(job, undisturbed)
    assert "resuming at step" in job.nodes[0].stderr


def test_a_host_that_was_replaced_is_shut_out_when_it_comes_back(tmp_path, network, undisturbed):
    machines = [network.add(name) for name in "abc"]
    with Cluster(tmp_path, TRAIN, "one", "two", nodes=3, master="a:6174", options=SHORT) as job:
        first, _, old = start_three(job, machines, 0, 1, 2)
        job.reach("one")
        machines[2].cut_off()
        old.launcher.send_signal(signal.SIGSTOP)  # Or it would end its trainer by itself.
        trainer = old.process("trainer", 1)
        trainer.suspend()
        job.resume("one")
        first.says("; restart ")
        start_three(job, [*machines[:2], network.add("d")], 2)
        job.reach("two")

        machines[2].reconnect()
        trainer.resume()
        until(lambda: trainer.status() == "zombie")
        assert "this trainer must start again" in first.log("trainer", 1)
        old.launcher.send_signal(signal.SIGCONT)
        assert old.wait().code == 1
        assert "two launchers, on d and c, have --node-rank 2" in old.stderr
        job.resume("two")
        assert_undisturbed(job, undisturbed)


def test_a_host_that_is_cut_off_as_the_job_stops_learns_of_it_from_the_folder(tmp_path, network):
    a, b = network.add("a"), network.add("b")
    script = "from support.jobs import pause; pause('running')"
    with Cluster(tmp_path, script, nodes=2, master="a:6174", options=SHORT) as job:
        first, second = job.start(0, on=a), job.start(1, on=b)
        second.says("has started")
        b.cut_off()
        first.launcher.terminate()
        assert job.wait().codes == [143, 143]
    assert "stopped on SIGTERM" in second.stderr
