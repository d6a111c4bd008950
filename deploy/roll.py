"""The roll of a job's hosts: what each last reported, and the orders that it gets in return."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from headrace.core.notices import say
from headrace.deploy import outcome
from headrace.deploy.settings import Settings
from headrace.proto import launch_pb2 as pb


@dataclass(frozen=True)
class _Entry:
    report: pb.HostReport
    heard: float


class Roll:
    def __init__(self, settings: Settings, on_orders: Callable[[], None]) -> None:
        self._settings, self._on_orders = settings, on_orders
        self._nodes, self._lease = settings.nodes, settings.lease_seconds
        self._entries: dict[int, _Entry] = {}
        self._rivals: dict[str, float] = {}  # When each claimed a rank that was taken.
        self._orders: dict[int, pb.Orders] = {}
        self._end: pb.Orders | None = None
        self._started = False
        self.cause = ""  # For the other hosts, if the job ends in failure.
        self._changed = threading.Condition()

    def report(self, report: pb.HostReport) -> pb.Orders:
        with self._changed:
            now, before = time.monotonic(), self._entries.get(report.node)
            known = before and before.report.launcher == report.launcher
            if report.ended and not known:  # It was refused, and says goodbye.
                return pb.Orders()
            if self._end and not known:
                return self._end
            if report.node and 0 not in self._entries:
                return pb.Orders()
            if reason := self._objection(report, now):
                return self._refuse(reason)
            if before and not known:
                if now - before.heard < self._lease / 2:  # It may only just have died.
                    return pb.Orders()
                self._orders.pop(report.node, None)
            self._entries[report.node] = _Entry(report, now)
            if not before or before.report != report:
                self._changed.notify_all()
            return self._end or self._orders.get(report.node, pb.Orders())

    def present(self) -> dict[int, pb.HostReport]:
        """Node 0 is this process, so it has no lease to lose."""
        with self._changed:
            limit = time.monotonic() - self._lease
            entries = sorted(self._entries.items())
            return {k: entry.report for k, entry in entries if k == 0 or entry.heard > limit}

    def name_of(self, node: int) -> str:
        entry = self._entries.get(node)
        return f"node {node} ({entry.report.host})" if entry else f"node {node}"

    def has_servers(self, node: int) -> bool:
        return bool(self._entries[node].report.pservers)

    def wait(self, seconds: float) -> None:
        """Until some host has news, at the most."""
        with self._changed:
            self._changed.wait(seconds)

    def order(self, runs: dict[int, pb.Orders.Run]) -> None:
        with self._changed:
            self._orders = {
                node: pb.Orders(run=run, lease_seconds=self._lease) for node, run in runs.items()
            }
            self._started |= bool(runs)
        self._on_orders()

    def end(self, code: int, message: str = "") -> None:
        with self._changed:
            if not self._end:
                end = pb.Orders.End(exit_code=code, message=message, cause=self.cause)
                if self._nodes > 1 or self._settings.job_id:  # Before any host can act on it.
                    launchers = (entry.report.launcher for entry in self._entries.values())
                    outcome.record(self._settings, launchers, end)
                self._end = pb.Orders(end=end)
        self._on_orders()

    def see_out(self) -> None:
        """Stay until every host that can still be reached has heard of the end."""
        while any(node and not report.ended for node, report in self.present().items()):
            self.wait(0.2)

    def _objection(self, report: pb.HostReport, now: float) -> str:
        who, first = f"node {report.node} ({report.host})", self._entries.get(0)
        if first and report.version != first.report.version:
            return f"{who} has Headrace {report.version}, but node 0 has {first.report.version}"
        if report.nodes != self._nodes or report.node >= self._nodes:
            return f"{who} has --nnodes {report.nodes}, but node 0 has {self._nodes}"
        holder = self._entries.get(report.node)
        if not holder or holder.report.launcher == report.launcher:
            return ""
        if holder.heard > self._rivals.setdefault(report.launcher, now):  # So both are alive.
            hosts = f"{holder.report.host} and {report.host}"
            return f"two launchers, on {hosts}, have --node-rank {report.node}"
        return ""

    def _refuse(self, reason: str) -> pb.Orders:
        """A mistake ends a job that has not begun, and cannot harm one that has."""
        if self._started:
            say(f"refused a launcher: {reason}")
        else:
            self.end(1, reason)
        return pb.Orders(end=pb.Orders.End(exit_code=1, message=reason))
