"""The state of a job as one of its servers sees it. Nothing here asks another process, so it
answers whatever they are doing. Server 0 knows the most, since the launcher keeps it informed."""

from __future__ import annotations

import time
from collections import defaultdict, deque
from collections.abc import Iterable
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any

from headrace.core.job import JobFolder
from headrace.core.stacks import MOST_LINES, written_after
from headrace.proto import admin_pb2 as pb
from headrace.proto.journal_pb2 import Times

if TYPE_CHECKING:
    from headrace.pserver.server import Server

STALL_SECONDS = 2.0
_HEADINGS = [field.name for field in Times.DESCRIPTOR.fields]
_SPLIT_SAMPLES = 10  # They come once a second.
_STACKS_SECONDS = 5.0
_Who = tuple[str, int]


class Monitor:
    def __init__(self, server: Server) -> None:
        self._server, self._stacks_wanted = server, 0
        self._started, self._cpu_at_start = time.monotonic(), time.process_time()
        self._sightings: dict[_Who, pb.Sighting] = {}
        self._times = defaultdict[_Who, deque[Times]](partial(deque, maxlen=_SPLIT_SAMPLES))

    def hear(self, sightings: Iterable[pb.Sighting]) -> None:
        self._sightings = self._sightings | {(s.process.role, s.process.rank): s for s in sightings}
        for who in self._sightings:
            past, times = self._times[who], self._times_of(who)
            if times and not (past and past[-1] == times):
                if past and _total(times) < _total(past[-1]):  # It has begun on another model.
                    past.clear()
                past.append(times)

    def answering(self) -> list[int]:
        servers = range(self._server.control.pservers)
        return [k for k in servers if not self._trouble(("pserver", k))]

    def brief(self) -> pb.StatusReply:
        """What the launcher needs to know."""
        reply = self._own_state()
        for role, rank in self._awaited(reply):
            reply.awaited.add(role=role, rank=rank)
        return reply

    def status(self) -> dict[str, Any]:
        server, brief, model = self._server, self.brief(), self._server.current_model()
        log, stall = model.log if model else None, self._stall(brief)
        moving = brief.state == "training" and not stall
        return {
            "state": brief.state,
            "endpoint": server.endpoint,
            "model": model.number if model else None,
            "step": brief.step,
            "epoch": log and log.epoch,
            "loss": log and log.loss,
            "learning_rate": model.session.shard.override.next_rate(brief.step) if model else None,
            "samples_per_second": log and log.samples_per_second * moving,
            "skipped_steps": brief.skipped_steps,
            "staleness": self._staleness(),
            "checkpoint_step": brief.checkpoint_step if brief.HasField("checkpoint_step") else None,
            "checkpoint_time": _shown(model.saved_at) if model and model.saved_at else None,
            "generation": brief.generation,
            "restarts": brief.restarts,
            "call": brief.call or None,
            "waiting_for": list(brief.waiting_for),
            "idle_seconds": brief.idle_seconds,
            "stall": stall,
            "failure": brief.failure or None,
            "culprit": brief.culprit if brief.HasField("culprit") else None,
            "trainers": [self._process(("trainer", k), s) for k, s in enumerate(brief.trainers)],
            "pservers": [
                self._process(("pserver", k), "serving") for k in range(server.control.pservers)
            ],
        }

    def stacks(self, folder: JobFolder) -> list[dict[str, Any]]:
        """The launchers signal their processes, each of which then adds to a file of its own."""
        control = self._server.control
        counts = {"trainer": control.trainers, "pserver": control.pservers}
        files = {(r, k): folder.stacks_file(r, k) for r in counts for k in range(counts[r])}
        sizes = {who: path.stat().st_size if path.exists() else 0 for who, path in files.items()}
        self._stacks_wanted += 1
        deadline, texts = time.monotonic() + _STACKS_SECONDS, dict[_Who, str]()
        while time.monotonic() < deadline:
            time.sleep(0.1)
            before, texts = (
                texts,
                {k: written_after(files[k], sizes[k], MOST_LINES) for k in files},
            )
            if texts == before and all(texts[who] or self._trouble(who) for who in files):
                break
        return [
            {"role": who[0], "rank": who[1], "stacks": text or None}
            | {"problem": None if text else self._trouble(who) or "silent"}
            for who, text in texts.items()
        ]

    def _own_state(self) -> pb.StatusReply:
        server, control, model = self._server, self._server.control, self._server.current_model()
        reply = pb.StatusReply(
            generation=control.generation,
            restarts=control.restarts,
            server=server.index,
            times=self._own_times(),
            stacks=self._stacks_wanted,
            state=self._state(),
            busy=server.is_busy,
        )
        if model is None:
            reply.idle_seconds = time.monotonic() - self._started
            for trainer in range(control.trainers):
                reply.trainers.append("finished" if trainer in server.exited else "starting")
                reply.waiting_for.extend([] if trainer in server.exited else [trainer])
            return reply

        session, rounds = model.session, model.session.rounds
        reply.step, reply.call = session.shard.step, str(rounds.call or "")
        reply.trainers.extend(map(rounds.state_of, range(rounds.trainers)))
        reply.waiting_for.extend(session.waiting_for())
        reply.idle_seconds = time.monotonic() - session.last_round
        reply.skipped_steps = session.journal.tally.skipped if session.journal else 0
        if model.keeper and model.keeper.saved_step is not None:
            reply.checkpoint_step = model.keeper.saved_step
        if failure := rounds.failure:
            reply.failure, reply.recoverable = failure.reason, failure.recoverable
            if failure.culprit is not None:
                reply.culprit = failure.culprit
        return reply

    def _state(self) -> str:
        server, model = self._server, self._server.current_model()
        if model and model.session.rounds.failure:
            return "failed"
        if server.coordinator and server.coordinator.has_stopped:
            return "stopping"
        if model and model.session.rounds.finished:
            return "finished"
        if server.coordinator.paused if server.coordinator else server.orders.paused:
            return "paused"
        return "training" if model else "starting"

    def _staleness(self) -> dict[str, float] | None:
        model, limit = self._server.current_model(), self._server.control.most_staleness
        if limit is None or not (model and model.session.journal):
            return None
        seen = model.session.journal.tally.staleness
        return {"mean": seen.total / max(seen.steps, 1), "most": seen.most, "limit": limit}

    def _awaited(self, own: pb.StatusReply) -> list[_Who]:
        """Trainers that wait for a server look as if they were working, so servers come first."""
        server, sightings = self._server, self._sightings
        if own.state in ("paused", "stopping"):
            return []
        if own.state in ("finished", "failed"):  # What is left is the rest of their scripts.
            return [("trainer", k) for k in range(len(own.trainers)) if k not in server.exited]
        servers = [("pserver", k) for k in range(server.control.pservers)]
        reports: dict[_Who, pb.Sighting | pb.StatusReply]
        reports = {who: seen for who, seen in sightings.items() if seen.HasField("times")}
        reports["pserver", server.index] = own
        return (
            [who for who in sightings if self._trouble(who) in ("frozen", "unreachable")]
            or sorted(who for who, seen in reports.items() if seen.busy or seen.step < own.step)
            or [("trainer", rank) for rank in own.waiting_for]
            or servers
        )

    def _stall(self, brief: pb.StatusReply) -> dict[str, Any] | None:
        if not brief.awaited or brief.idle_seconds < STALL_SECONDS:
            return None
        return {
            "waiting_for": [f"{who.role} {who.rank}" for who in brief.awaited],
            "since": _shown(time.time() - brief.idle_seconds),
            "seconds": brief.idle_seconds,
        }

    def _process(self, who: _Who, state: str) -> dict[str, Any]:
        sighting, times = self._sightings.get(who, pb.Sighting()), self._times_of(who)
        seconds = {name: getattr(times, name) for name in _HEADINGS} if times else {}
        past = [old for old in list(self._times.get(who, ())) if times and old != times]
        recent = {k: max(x - (getattr(past[0], k) if past else 0), 0) for k, x in seconds.items()}
        total = sum(recent.values())
        return {
            "rank": who[1],
            "state": state if state == "finished" else self._trouble(who) or state,
            "host": sighting.host or None,
            "pid": sighting.process.pid or None,
            "memory": sighting.process.memory or None,
            "seconds": seconds or None,
            "split": {name: part / total for name, part in recent.items()} if total else None,
        }

    def _trouble(self, who: _Who) -> str | None:
        sighting = self._sightings.get(who, pb.Sighting())
        if sighting.process.HasField("exit_code"):
            return "exited"
        if sighting.process.stopped_seconds:
            return "frozen"
        return "unreachable" if sighting.silent and who != ("pserver", self._server.index) else None

    def _times_of(self, who: _Who) -> Times | None:
        if who == ("pserver", self._server.index):
            return self._own_times()
        if who[0] == "pserver":
            sighting = self._sightings.get(who)
            return sighting.times if sighting and sighting.HasField("times") else None
        model = self._server.current_model()
        share = model.log.shares.get(who[1]) if model and model.log else None
        return share.times if share else None

    def _own_times(self) -> Times:
        """The processor time that a server spends outside its updates goes on moving tensors."""
        model, elapsed = self._server.current_model(), time.monotonic() - self._started
        compute = model.session.shard.compute_seconds if model else 0
        busy = min(max(time.process_time() - self._cpu_at_start, compute), elapsed)
        return Times(compute=compute, network=busy - compute, waiting=elapsed - busy)


def _total(times: Times) -> float:
    return float(sum(getattr(times, name) for name in _HEADINGS))


def _shown(moment: float) -> str:
    return datetime.fromtimestamp(moment).astimezone().isoformat(" ", "seconds")
