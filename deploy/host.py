"""One host's launcher: it starts, watches and kills its own children as ordered, and no more."""

import os
import queue
import secrets
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version

from headrace.core import stacks
from headrace.core.backends.cuda.discovery import visible_gpus
from headrace.core.errors import JobError, PeerLost
from headrace.core.job import GENERATION, JOB_DIR, RANK, RETURNING, ROLE, Control
from headrace.core.notices import say
from headrace.deploy.processes import Family
from headrace.deploy.settings import Settings
from headrace.proto import launch_pb2 as pb
from headrace.proto.endpoints import is_loopback, joined, parsed

_REPORT_SECONDS = 0.25
_GRACE_SECONDS = 3  # For trainers to end by themselves, when the job does.


class Host:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._news: queue.SimpleQueue[None] = queue.SimpleQueue()  # Signal handlers may put.
        self._family: Family | None = None
        self._run = pb.Orders.Run()
        self._unshared_since: float | None = None
        self._lease = settings.lease_seconds
        self._turned = time.monotonic()  # When the loop last did.
        self._alone = False  # Node 0 does not answer.
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        self._report = pb.HostReport(
            node=settings.node,
            nodes=settings.nodes,
            launcher=secrets.token_hex(8),
            host=socket.gethostname(),
            version=version("headrace"),
            trainers=settings.trainers,
            pservers=settings.pservers,
            threads=max(cores // max(settings.trainers, 1), 1),
        )

    def wake(self) -> None:
        self._news.put(None)

    def health(self) -> pb.Health:
        stuck = time.monotonic() - self._turned > 3 * self._lease
        return pb.Health(stuck=stuck, running=bool(self._family))

    def run(self, report_to: Callable[[pb.HostReport], pb.Orders]) -> int:
        """Follow orders until the job ends. Returns its exit code."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number == signal.SIGINT or signal.getsignal(number) is not signal.SIG_IGN:  # nohup
                signal.signal(number, self._on_signal)
        try:
            end = self._follow(report_to)
        finally:
            self._stop(_GRACE_SECONDS)
        if end.cause and self._settings.node:
            say(end.cause)
        if end.message:
            say(end.message)
        self._report.ended = True
        if not self._alone:
            with suppress(JobError):
                report_to(self._current_report())
        return end.exit_code

    def _follow(self, report_to: Callable[[pb.HostReport], pb.Orders]) -> pb.Orders.End:
        heard, told = time.monotonic(), False
        while True:
            self._turned = time.monotonic()
            try:
                orders = report_to(self._current_report())
            except PeerLost:
                silence, self._alone = time.monotonic() - heard, True
                if end := self._without_master(silence):
                    return end
                if not told and silence > self._lease / 2:
                    say(f"waiting for node 0 at {self._settings.master}")
                    told = True
            else:
                heard, told, self._alone = time.monotonic(), False, False
                self._lease = orders.lease_seconds or self._lease
                if orders.HasField("end"):
                    return orders.end
                self._obey(orders.run)
            with suppress(queue.Empty):
                self._news.get(timeout=_REPORT_SECONDS)

    def _without_master(self, silence: float) -> pb.Orders.End | None:
        if silence > self._lease and self._family:
            say("this host has lost node 0, so it stops its processes and waits to start again")
            self._stop(0)  # The job has gone on, or will, without these.
        if self._report.signal and not self._family:
            return pb.Orders.End(exit_code=128 + self._report.signal)
        if silence > self._settings.join_seconds:
            waited = f"has not answered at {self._settings.master} for {silence:.0f} seconds"
            return pb.Orders.End(exit_code=1, message=f"node 0 {waited}")
        return None

    def _obey(self, run: pb.Orders.Run) -> None:
        if (run.launch, run.generation) != (self._run.launch, self._run.generation):
            self._stop(0)
            if run.launch:
                control, address = self._control_for(run), self._address()
                if not (control and address):
                    return
                self._start(run, control, address)
            self._run = run
            self.wake()
        elif family := self._family:
            for child in list(family.children):
                if child.role == "trainer" and run.replace.get(child.rank) == child.process.pid:
                    family.replace(child, {RETURNING: "1"})
                elif run.stacks != self._run.stacks:
                    child.process.send_signal(stacks.SIGNAL)
            self._run = run

    def _control_for(self, run: pb.Orders.Run) -> Control | None:
        """None while a shared file system may only be slow to show it."""
        folder = self._settings.folder
        with suppress(JobError):
            control = folder.control()
            if (control.launch, control.generation) == (run.launch, run.generation):
                self._unshared_since = None
                return control
        self._unshared_since = self._unshared_since or time.monotonic()
        if time.monotonic() - self._unshared_since > self._lease / 2:
            self._report.problem = f"does not share the job folder {folder.path} with node 0"
        return None

    def _start(self, run: pb.Orders.Run, control: Control, address: str) -> None:
        settings, folder, gpus = self._settings, self._settings.folder, visible_gpus()
        self._family = family = Family(self.wake)

        def start(role: str, rank: int, command: list[str], threads: int, gpu: str) -> None:
            own = {ROLE: role, RANK: rank, JOB_DIR: folder.path, GENERATION: control.generation}
            own |= {"CUDA_VISIBLE_DEVICES": gpu} if gpus else {}
            env = _defaults(role, threads) | dict(os.environ) | {k: str(v) for k, v in own.items()}
            echo = (role, rank) == ("trainer", 0)
            family.start(
                role, rank, [sys.executable, *command], env, folder.log_file(role, rank), echo
            )

        for rank in range(run.first_pserver, run.first_pserver + settings.pservers):
            where = ["--job-dir", str(folder.path), "--listen", joined(address, 0)]
            start(
                "pserver",
                rank,
                ["-P", "-m", "headrace", "pserver", *where, f"--rank={rank}"],
                1,
                "",
            )
        for k in range(settings.trainers):
            gpu = gpus[k % len(gpus)] if gpus else ""
            start("trainer", run.first_trainer + k, [*settings.script], control.threads, gpu)
        if settings.node:
            names = ", ".join(f"{child.role} {child.rank}" for child in family.children)
            say(f"node {settings.node} has started {names}")

    def _address(self) -> str | None:
        """By default, this host's address on the way to node 0. None if there is no way."""
        settings = self._settings
        if settings.host or not settings.master or not settings.node:
            return settings.host or settings.master_host
        try:
            with socket.create_connection(parsed(settings.master), self._lease / 2) as way:
                address = str(way.getsockname()[0])
        except OSError:
            return None
        return settings.master_host if is_loopback(address) else address  # Node 0's own machine.

    def _stop(self, grace: float) -> None:
        family, self._family = self._family, None
        if family:
            family.stop(grace)

    def _current_report(self) -> pb.HostReport:
        report = pb.HostReport(generation=self._run.generation if self._run.launch else None)
        report.MergeFrom(self._report)
        for child in self._family.children if self._family else ():
            report.processes.add(
                role=child.role,
                rank=child.rank,
                pid=child.process.pid,
                exit_code=child.process.returncode,
                stopped_seconds=child.stopped_seconds(),
                memory=child.memory(),
                log_start=child.log_start,
            )
        return report

    def _on_signal(self, number: int, frame: object) -> None:
        """A second Ctrl-C does not wait for the checkpoint."""
        if self._report.signal == number == signal.SIGINT:
            raise SystemExit(128 + number)
        self._report.signal = number
        self.wake()


def _defaults(role: str, threads: int) -> dict[str, str]:
    return {
        "OMP_NUM_THREADS": str(threads),
        "PYTHONUNBUFFERED": "1",
        "PYTHONHASHSEED": "0",  # So that a set of strings has one order on all ranks, every time.
        # Keep freed frames in the heap. Otherwise each one is unmapped and faulted in again.
        "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
        # In one heap, or each of a server's threads that ever took a checkpoint would keep as much.
        **({"MALLOC_ARENA_MAX": "1"} if role == "pserver" else {}),
    }
