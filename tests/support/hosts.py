"""Jobs on several hosts, which are launchers on loopback or machines in network namespaces.

with Network(tmp_path) as network, Cluster(tmp_path, TRAIN, nodes=2, master="a:6174") as job:
    job.start(0, on=network.add("a"))
    job.start(1, trainers=0, on=network.add("b"))
    [result] = job.wait().results()
"""

import json
import os
import pickle
import shutil
import socket
import subprocess
import sys
import tempfile
import textwrap
from contextlib import ExitStack, suppress
from pathlib import Path
from subprocess import PIPE

import psutil
import pytest

from support.jobs import _FOLDER, Job, headrace, until

# Its arguments name pauses of trainer 0, after 3 steps and after 5.
TRAIN = """
    import sys
    from support.hosts import train
    from support.jobs import report

    report(train(sys.argv[1:]))
"""
# Arguments that a shell, YAML or Kubernetes would change if they were pasted in.
AWKWARD = ['it\'s $(touch x) `touch y` $HOME; "z" \\', "$(POD_IP) $$", "a\n---\nkind: Pod", "#"]
AWKWARD += [
    "",
    "1e3",
    "y",
    "null",
    "*",
    "--nnodes=9",
    "{a: [b]}",
    "\u00df \U0001f30a\u2028",
]


def reported(folder):
    """What each rank gave to `report`."""
    return [pickle.loads(file.read_bytes()) for file in sorted(folder.glob("result-?"))]


def train(pauses=(), steps=8):
    """The parameters after some steps, which do not depend on the number of trainers."""
    from support import training_cases as cases
    from support.jobs import pause

    trainer, feed = cases.start(cases.mean, cases.OPTIMIZERS["adam"])
    with trainer:
        for step in range(steps):
            trainer.step(feed(cases.samples(20, step)[trainer.rank :: trainer.world_size]))
            # Two steps apart, since the others may have pushed the next one already.
            if trainer.rank == 0 and (name := dict(zip((2, 4), pauses, strict=False)).get(step)):
                dict(trainer.parameters)  # It waits until the step has been applied.
                pause(name)
        return dict(trainer.parameters)


def needs(*programs):
    """Marks for tests that run other programs."""
    missing = [name for name in programs if not shutil.which(name)]
    return [pytest.mark.long, _skip_if(missing, f"needs {', '.join(missing)}")]


def needs_root_and(*programs):
    """Marks for tests that make namespaces."""
    refused = subprocess.run("unshare --net --mount true", shell=True, capture_output=True)
    no_root = _skip_if(refused.returncode, "needs root, to make namespaces")
    return [*needs("unshare", "nsenter", "ip", *programs), no_root]


def _skip_if(lacking, reason):
    """CI installs everything, so there a missing program is a failure."""
    skip = bool(lacking) and not os.environ.get("HEADRACE_TEST_CLUSTERS")
    return pytest.mark.skipif(skip, reason=reason)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


class Launcher(Job):
    """Any command, watched as a `Job` is. All those with one `folder` share pauses and results."""

    def __init__(self, folder, command, job_dir=None, env=None):
        self.folder, self.job_dir = folder, job_dir
        self._output = Path(tempfile.mkdtemp(prefix="output-", dir=folder))
        with (self._output / "out").open("wb") as out, (self._output / "err").open("wb") as err:
            self.launcher = subprocess.Popen(
                list(map(str, command)),
                cwd=folder,
                env=environment(folder) | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )

    @property
    def stdout(self):
        return (self._output / "out").read_text(errors="replace")

    @property
    def stderr(self):
        return (self._output / "err").read_text(errors="replace")

    def says(self, text, times=1):
        until(lambda: self.code is not None or self.stderr.count(text) >= times)
        assert self.stderr.count(text) >= times, self.stderr

    def signal_all(self, number):
        for process in [psutil.Process(self.launcher.pid), *self.processes()]:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)


def environment(folder):
    path = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    inherited = {name: v for name, v in os.environ.items() if not name.startswith("SLURM_")}
    return inherited | {_FOLDER: str(folder), "PYTHONPATH": os.pathsep.join(path)}


class Cluster(ExitStack):
    """One job, whose launchers the test starts one by one."""

    def __init__(self, parent, script, *args, nodes, master=None, options=(), env=None):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp(prefix="run-", dir=parent))
        self.job_dir, self.nodes = self.folder / "job", {}
        self.master = master or f"127.0.0.1:{free_port()}"
        self._options = ["--nnodes", nodes, "--master", self.master, "--job-dir", self.job_dir]
        self._options += options
        self._script, self._env = [self.folder / "script.py", *args], env or {}
        self._script[0].write_text(textwrap.dedent(script))

    def start(self, node, *options, trainers=1, pservers=1, on=None, env=None):
        """`options` override those of the cluster."""
        command = [*(on.enter if on else ()), sys.executable, "-m", "headrace", "launch"]
        command += [*self._options, "--node-rank", node, "--trainers", trainers]
        command += ["--pservers", pservers, *options, *self._script]
        launcher = Launcher(self.folder, command, self.job_dir, self._env | (env or {}))
        self.nodes[node] = self.enter_context(launcher)
        return launcher

    def wait(self):
        for launcher in self.nodes.values():
            launcher.wait()
        return self

    @property
    def codes(self):
        return [self.nodes[node].code for node in sorted(self.nodes)]

    def results(self):
        assert set(self.codes) == {0}, [node.stderr for node in self.nodes.values()]
        return self.nodes[0].results()

    def reach(self, name):
        self.nodes[0].reach(name)

    def has_saved(self, step):
        listed = headrace("inspect", self.job_dir, "--json").stdout
        return step in [entry["step"] for entry in json.loads(listed or "[]")]

    def resume(self, name):
        self.nodes[0].resume(name)


class Machine:
    """Namespaces for the network, mounts and host name, which nothing but processes holds.

    With `contained`, every process in it ends when it does, even one that has detached itself.
    """

    def __init__(self, name, folder, contained=False):
        self.name = name
        own = ["--pid", "--fork", "--kill-child", "--mount-proc"] if contained else []
        holder = ["unshare", "--net", "--mount", "--uts", *own, "bash", "-c", "echo; cat; true"]
        self._holder = subprocess.Popen(holder, cwd=folder, stdin=PIPE, stdout=PIPE)
        assert self._holder.stdout.readline()
        process = psutil.Process(self._holder.pid)
        self.pid = (process.children()[0] if contained else process).pid
        self.enter = ["nsenter", f"--target={self.pid}", "--net", "--mount", "--uts"]
        self.enter += ["--pid"] * contained + ["--wd"]
        self.shell('hostname "$1" && ip link set lo up', name)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._holder.communicate()

    def run(self, *command, **options):
        command = [*self.enter, *map(str, command)]
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def shell(self, script, *args):
        return self.run("sh", "-ec", script, "sh", *args)

    def cut_off(self):
        """Packets vanish in both directions, and nobody is told."""
        rules = """table inet partition {
            chain back { type filter hook input priority 0; iifname "eth0" drop; }
            chain forth { type filter hook output priority 0; oifname "eth0" drop; }
        }"""
        self.run("nft", "-f", "-", input=rules)

    def reconnect(self):
        self.run("nft", "delete", "table", "inet", "partition")


class Network(ExitStack):
    """Machines on one switch, with no way out. They know each other's names."""

    def __init__(self, folder):
        super().__init__()
        self._folder, self._names, self._count = folder, {}, 0
        self._switch = self.enter_context(Machine("switch", folder))
        self._switch.shell("ip link add name switch up type bridge")
        (folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        (folder / "hosts").touch()

    def add(self, name, *aliases, ipv6=False, contained=False):
        """A name that is used again moves to the new machine's address."""
        machine = self.enter_context(Machine(name, self._folder, contained))
        self._count += 1
        machine.address = f"fd00::{self._count}" if ipv6 else f"10.77.0.{self._count}"
        self._switch.shell(
            'ip link add name "$1" up master switch type veth peer name eth0 netns "$2"',
            f"port{self._count}",
            machine.pid,
        )
        machine.shell(
            "ip address add $1 dev eth0; ip link set eth0 up;"
            'mount --bind "$2/hosts" /etc/hosts; mount --bind "$2/resolv.conf" /etc/resolv.conf',
            f"{machine.address}/64 nodad" if ipv6 else f"{machine.address}/24",
            self._folder,
        )
        self._names |= dict.fromkeys([name, *aliases], machine.address)
        lines = [f"{address} {known}\n" for known, address in self._names.items()]
        with (self._folder / "hosts").open("r+") as hosts:  # In place, since it is mounted.
            hosts.write("".join(["127.0.0.1 localhost\n", *lines]))
            hosts.truncate()
        return machine
