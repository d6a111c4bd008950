"""Watching one generation of a job, from its start until something ends it."""

import signal
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

from headrace.core.errors import JobError, PeerLost
from headrace.core.job import RESTART_ME, Control
from headrace.core.notices import say
from headrace.core.rpc import Stub
from headrace.core.stacks import MOST_LINES, at_work, written_after
from headrace.deploy.roll import Roll
from headrace.deploy.settings import Settings
from headrace.proto import admin_pb2
from headrace.proto import launch_pb2 as pb
from headrace.proto.admin_pb2 import StatusReply

STALL_SECONDS = 60
_SUPERVISION = admin_pb2.DESCRIPTOR.services_by_name["Supervision"]
_POLL_SECONDS = 1.0
_MOST_SHOWN = 8  # Processes whose stacks differ.
_NEWS_SECONDS = 0.6  # How long a process's exit may take to be reported.
_CULPRIT_SECONDS = 5  # How long a trainer that broke the job gets to say why.


@dataclass(frozen=True)
class Ending:
    reason: str = ""
    code: int = 0
    recoverable: bool = False
    servers_are_sound: bool = True
    output: str = ""  # The last words of the process that is the cause.
    lost: pb.Process | None = None  # One that was killed or is frozen.


class Generation:
    def __init__(
        self,
        settings: Settings,
        roll: Roll,
        control: Control,
        runs: dict[int, pb.Orders.Run],
        restarts: int,
    ) -> None:
        self._settings, self._roll, self._control, self._runs = settings, roll, control, runs
        self._folder = settings.folder
        self._launchers = {node: host.launcher for node, host in roll.present().items()}
        self._stubs: dict[int, Stub] = {}
        self._answered: dict[int, float] = {}  # When each server last did.
        self._told: set[tuple[int, int]] = set()  # Which server knows of which trainer's exit.
        self._latest: dict[int, StatusReply | None] = {}  # Each server's answer to the last poll.
        self._stacks_asked = 0  # How often an operator has wanted them.
        self._stall_report = float(STALL_SECONDS)
        self.step = 0  # As last heard.
        self.restarts = restarts  # Those of this launch, which count lone trainers too.

    def __enter__(self) -> Self:
        self._roll.order(self._runs)
        return self

    def __exit__(self, *error: object) -> None:
        for stub in self._stubs.values():
            stub.close()

    def watch(self) -> Ending:
        while self._mends(ending := self._next_ending()):
            pass
        return ending

    def _next_ending(self) -> Ending:
        polled = time.monotonic()
        while not (ending := self._check_hosts() or self._check_processes()):
            self._tell_exits()
            if sum(p.HasField("exit_code") for p in self._trainers()) == self._control.trainers:
                return self._check_processes() or Ending()
            if time.monotonic() - polled > _POLL_SECONDS:
                polled = time.monotonic()
                if ending := self._poll_servers():
                    break
            self._roll.wait(0.2)
        if ending.recoverable:
            self._status(0)  # For `step`, which may be a second old.
        return ending

    def save(self) -> int | None:
        """Halt and make a checkpoint. Returns the step of the newest."""
        self._tell_exits()
        if not (server := self._server(0)):
            return None
        reply = server.call("Checkpoint", halt=True)
        if self._control.is_async and (seen := reply.staleness).steps:
            say(
                f"staleness was {seen.total / seen.steps:.2f} steps on average, and at most "
                f"{seen.most} (--max-staleness {self._control.most_staleness})"
            )
        return int(reply.step) if reply.HasField("step") else None

    def check_servers(self, trouble: PeerLost) -> Ending | None:
        """Whether that trouble is one that a restart would mend."""
        statuses = [self._status(server) for server in range(self._control.pservers)]
        if all(status and not status.recoverable for status in statuses):
            return None
        return Ending(f"the last checkpoint failed: {trouble}", 1, recoverable=True)

    def _mends(self, ending: Ending) -> bool:
        """An async job goes on while one trainer starts again, if every server agrees."""
        lost, control, most = ending.lost, self._control, self._settings.max_restarts
        if not (lost and lost.role == "trainer" and control.is_async and control.keep_checkpoints):
            return False
        if not (ending.servers_are_sound and self.restarts < most and self._may_replace(lost)):
            return False
        self.restarts += 1
        self._control = replace(control, restarts=control.restarts + 1)
        self._folder.write_control(self._control)
        say(f"{ending.reason}; restart {self.restarts} of {most}, while the others go on")
        for run in self._runs.values():
            run.replace[lost.rank] = lost.pid
        self._roll.order(self._runs)
        return True

    def _may_replace(self, lost: pb.Process) -> bool:
        stubs, seconds = map(self._server, range(self._control.pservers)), _CULPRIT_SECONDS
        with suppress(JobError):
            return all(
                s and s.call("TrainerLost", seconds, trainer=lost.rank).replaceable for s in stubs
            )
        return False

    def _check_hosts(self) -> Ending | None:
        hosts = self._roll.present()
        for node, launcher in self._launchers.items():
            host = hosts.get(node)
            if host and host.signal:
                name = signal.Signals(host.signal).name
                say(f"saving and stopping on {name}")
                return Ending(f"stopped on {name}", 128 + host.signal)
            if host and host.problem:
                return Ending(f"{self._roll.name_of(node)} {host.problem}", 1, False, False)
            gave_up = host and self._has_begun(host) and not host.processes
            if not host or host.launcher != launcher or gave_up:
                sound = not self._roll.has_servers(node)
                return Ending(f"{self._roll.name_of(node)} was lost", 1, True, sound)
        return None

    def _check_processes(self) -> Ending | None:
        """A failure spreads faster than news of it, so the first to be seen may be a victim."""
        if any(process.exit_code == RESTART_ME for process in self._trainers()):
            return self._after_loss(self._status(0))
        return self._check_causes()

    def _check_causes(self) -> Ending | None:
        processes = list(self._processes())
        for p in processes:
            stopped = p.role == "pserver" and p.HasField("exit_code") and p.exit_code >= 0
            if stopped or (p.exit_code > 0 and p.exit_code != RESTART_ME):
                return self._failure_of(self._culprit() or p)
        sound = not any(p.exit_code or p.stopped_seconds for p in processes if p.role == "pserver")
        for p in processes:
            if p.exit_code < 0:
                how = f"was killed by {_signal_name(-p.exit_code)}"
                return Ending(f"{p.role} {p.rank} {how}", 128 - p.exit_code, True, sound, lost=p)
            if p.stopped_seconds > self._control.lease_seconds:
                return Ending(f"{p.role} {p.rank} is frozen", 1, True, sound, lost=p)
        return None

    def _after_loss(self, status: StatusReply | None) -> Ending:
        deadline = time.monotonic() + _NEWS_SECONDS
        while not (ending := self._check_hosts() or self._check_causes()):
            if time.monotonic() > deadline:
                break
            self._roll.wait(0.05)
        if ending:
            return ending
        statuses = [status, *map(self._status, range(1, self._control.pservers))]
        if None in statuses:
            return Ending(f"pserver {statuses.index(None)} is frozen or cut off", 1, True, False)
        for s in filter(None, statuses):
            if s.recoverable and s.HasField("culprit"):
                return Ending(f"trainer {s.culprit} is frozen or cut off", 1, True)
        return Ending((status and status.failure) or "a trainer lost a server", 1, True, False)

    def _culprit(self) -> pb.Process | None:
        status, deadline = self._status(0), time.monotonic() + _CULPRIT_SECONDS
        while status and status.HasField("culprit") and time.monotonic() < deadline:
            for p in self._trainers():
                if p.rank == status.culprit and p.HasField("exit_code"):
                    return p if p.exit_code > 0 and p.exit_code != RESTART_ME else None
            self._roll.wait(0.05)
        return None

    def _failure_of(self, process: pb.Process) -> Ending:
        name, log = (
            f"{process.role} {process.rank}",
            self._folder.log_file(process.role, process.rank),
        )
        echoed = name == "trainer 0" and self._settings.trainers
        said = written_after(log, process.log_start)
        self._roll.cause = said and f"{name} said: {said.splitlines()[-1][:1000]}"
        return Ending(
            f"{name} exited with code {process.exit_code}; its log is {log}",
            process.exit_code or 1,
            servers_are_sound=process.role == "trainer",
            output="" if echoed else f"{name} said:\n{said}",
        )

    def _poll_servers(self) -> Ending | None:
        for server in range(self._control.pservers):
            status = self._status(server)
            silence = time.monotonic() - self._answered.get(server, time.monotonic())
            if silence > self._control.lease_seconds and not status:
                return Ending(f"pserver {server} is frozen or cut off", 1, True, False)
            if status and status.recoverable:
                return self._after_loss(self._status(0))
            if status and server == 0 and (ending := self._heed(status)):
                return ending
        return None

    def _heed(self, status: StatusReply) -> Ending | None:
        """An operator's wishes come through server 0. It has saved the job before it stops."""
        if status.state == "stopping":
            return Ending(servers_are_sound=False)
        if status.stacks != self._stacks_asked:
            self._stacks_asked = status.stacks
            self._order_stacks()
        return self._check_stall(status)

    def _check_stall(self, status: StatusReply) -> Ending | None:
        """Slow is not dead, so by default the job only says whom it waits for, ever more rarely."""
        idle = status.idle_seconds if status.awaited else 0
        timeout = self._settings.stall_timeout
        timed_out = timeout is not None and idle > timeout
        if idle < STALL_SECONDS:
            self._stall_report = STALL_SECONDS
        if idle < self._stall_report and not timed_out:
            return None
        self._stall_report *= 2
        awaited = [(who.role, who.rank) for who in status.awaited]
        names = ", ".join(f"{role} {rank}" for role, rank in awaited)
        reason = f"no step for {idle:.0f} seconds, waiting for {names}"
        say("\n".join([reason, *self._stacks(awaited)]))
        return Ending(f"{reason} (--stall-timeout)", 1, True) if timed_out else None

    def _stacks(self, processes: list[tuple[str, int]]) -> list[str]:
        files = {f"{role} {k}": self._folder.stacks_file(role, k) for role, k in processes}
        sizes = {path: path.stat().st_size if path.exists() else 0 for path in files.values()}
        self._order_stacks()
        time.sleep(_NEWS_SECONDS)
        alike = defaultdict(list)
        for name, path in files.items():
            text = at_work(written_after(path, sizes[path], MOST_LINES))
            alike[text or "it is frozen, or has not yet imported headrace"].append(name)
        return [f"{', '.join(names)}:\n{text}" for text, names in alike.items()][:_MOST_SHOWN]

    def _order_stacks(self) -> None:
        for run in self._runs.values():
            run.stacks += 1
        self._roll.order(self._runs)

    def _tell_exits(self) -> None:
        done = [p.rank for p in self._trainers() if p.HasField("exit_code") and not p.exit_code]
        for server in range(self._control.pservers):
            for rank in done:
                if (server, rank) not in self._told and (stub := self._server(server)):
                    with suppress(JobError):
                        stub.call("TrainerExited", _POLL_SECONDS, trainer=rank)
                        self._told.add((server, rank))

    def _status(self, server: int) -> StatusReply | None:
        if stub := self._server(server):
            sightings = [] if server else list(self._sightings())
            self._latest[server] = None
            with suppress(JobError):
                status: StatusReply = stub.call("Status", _POLL_SECONDS, sightings=sightings)
                self._latest[server] = status
                self._answered[server], self.step = time.monotonic(), status.step
                return status
        return None

    def _sightings(self) -> Iterator[admin_pb2.Sighting]:
        for host in self._roll.present().values():
            for p in host.processes if host.generation == self._control.generation else ():
                sighting = admin_pb2.Sighting(process=p, host=host.host)
                if p.role == "pserver" and (status := self._latest.get(p.rank)):
                    sighting.step, sighting.busy = status.step, status.busy
                    sighting.times.CopyFrom(status.times)
                sighting.silent = p.role == "pserver" and self._latest.get(p.rank, 0) is None
                yield sighting

    def _server(self, server: int) -> Stub | None:
        control = self._control
        if server not in self._stubs and (at := self._folder.endpoint(server, control.generation)):
            credentials, name = self._settings.credentials, f"pserver {server}"
            self._stubs[server] = Stub(_SUPERVISION, name, at, credentials, control.lease_seconds)
            self._answered[server] = time.monotonic()
        return self._stubs.get(server)

    def _processes(self) -> Iterator[pb.Process]:
        """Without those that are being replaced."""
        for node, host in self._roll.present().items():
            for p in host.processes if self._has_begun(host) else ():
                if p.role != "trainer" or self._runs[node].replace.get(p.rank) != p.pid:
                    yield p

    def _has_begun(self, host: pb.HostReport) -> bool:
        return host.HasField("generation") and host.generation == self._control.generation

    def _trainers(self) -> list[pb.Process]:
        return [process for process in self._processes() if process.role == "trainer"]


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")
