"""Installing the peers, each in an environment of its own, and running any system's processes."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from member import SERVERS, TRAINERS

HERE = Path(__file__).resolve().parent
ENVIRONMENTS = Path(os.environ.get("PEER_VENVS", Path.home() / ".cache" / "peers"))
TITLES = {
    "headrace": "Headrace",
    "fluid": "Fluid 1.8.5",
    "paddle": "Paddle 2.6 Fleet",
    "tf": "TensorFlow 2.21",
    "torch": "PyTorch 2.13",
}
_RELEASES = {  # The version of Python, and what pip installs.
    "fluid": ("3.7", "paddlepaddle==1.8.5", "protobuf<3.21"),
    # Later wheels are built without the parameter server.
    "paddle": ("3.10", "paddlepaddle==2.6.2", "numpy<2", "protobuf==3.20.3", "setuptools"),
    "tf": ("3.11", "tensorflow-cpu==2.21.0"),
    "torch": ("3.11", "torch==2.13.0", "numpy"),
}
_CORES = len(os.sched_getaffinity(0))
_PATIENCE = 900  # Seconds.


def interpreter(system):
    """That of a peer is made on first use."""
    if system == "headrace":
        return sys.executable
    (version, *packages), folder = _RELEASES[system], ENVIRONMENTS / system
    if not (folder / "ready").exists():
        if not shutil.which(f"python{version}"):
            sys.exit(f"{TITLES[system]} needs python{version} on the PATH; or leave it out")
        print(f"installing {TITLES[system]} in {folder}", file=sys.stderr)
        environment = os.environ | {"PYENV_VERSION": version}
        subprocess.run([f"python{version}", "-m", "venv", folder], env=environment, check=True)
        pip = [folder / "bin" / "pip", "install", "--quiet", "--prefer-binary"]
        subprocess.run([*pip, *packages], check=True)
        (folder / "ready").touch()
    return folder / "bin" / "python"


def run(system, script, *arguments, threads=_CORES):
    """The lines of JSON that a script of this folder prints."""
    return _results([[interpreter(system), HERE / script, *arguments]], threads)


def run_job(system, mode, workload, rounds):
    """What trainer 0 has measured. All processes of a job share this machine's cores."""
    arguments = [system, workload, "--device=cpu", f"--rounds={rounds}", f"--mode={mode}"]
    if mode == "local":
        return run(system, "measure.py", *arguments)[0]
    with tempfile.TemporaryDirectory() as folder:
        python, script = (
            interpreter(system),
            [HERE / "measure.py", *arguments, f"--folder={folder}"],
        )
        if system == "headrace":
            counts = [f"--trainers={TRAINERS}", f"--pservers={SERVERS}", f"--mode={mode}"]
            launch = ["-m", "headrace", "launch", *counts, f"--job-dir={folder}/job"]
            commands = [[python, *launch, *script]]
        else:
            commands = [[python, *script, f"--rank={rank}"] for rank in range(TRAINERS)]
            servers = range(0 if system == "torch" else SERVERS)
            commands += [[python, *script, f"--rank={rank}", "--serving"] for rank in servers]
        return _results(commands, max(_CORES // TRAINERS, 1))[0]


def isolate():
    """Start this script again with only loopback: the peers' servers let anybody connect."""
    if "BENCHMARKS_ISOLATED" not in os.environ:
        script = 'ip link set lo up && BENCHMARKS_ISOLATED=1 exec "$@"'
        unshare = ["unshare", "--net", "--map-root-user", "sh", "-c", script, "sh"]
        os.execvp("unshare", [*unshare, *sys.orig_argv])


def _results(commands, threads):
    """Run all the commands until the first has ended, and return what that one has printed."""
    # OPENBLAS_CORETYPE and its like would hold some of the systems to older instructions.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("OPENBLAS_")}
    counts = "OMP_NUM_THREADS", "MKL_NUM_THREADS", "FLAGS_paddle_num_threads"
    environment |= dict.fromkeys(counts, str(threads)) | {"GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
        options = {"env": environment, "stderr": log, "start_new_session": True}
        processes = [
            subprocess.Popen(command, stdout=log if k else output, **options)
            for k, command in enumerate(commands)
        ]
        try:
            failed = processes[0].wait(_PATIENCE)
        finally:
            for process in processes:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        log.seek(0), output.seek(0)
        if failed:
            sys.exit(f"{' '.join(map(str, commands[0]))} failed:\n{log.read()[-4000:]}")
        return [json.loads(line) for line in output if line.startswith("{")]


def table(header, rows):
    """As Markdown. All columns but the first hold numbers."""
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
