"""The admin service. Queries take no session's lock, so a step never holds them up."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import grpc

from headrace.core import rpc
from headrace.core.errors import JobError
from headrace.proto import admin_pb2 as pb
from headrace.pserver.models import Model
from headrace.pserver.rounds import Failure

if TYPE_CHECKING:
    from headrace.pserver.server import Server


def admin_service(server: Server) -> grpc.GenericRpcHandler:
    answers: dict[str, Callable[[Server, Any], Any]] = {
        "Status": _status,
        "Params": _params,
        "TrainerExited": _trainer_exited,
        "Abandon": _abandon,
        "Checkpoint": _checkpoint,
    }
    return rpc.service(
        pb.DESCRIPTOR.services_by_name["Supervision"],
        {name: partial(answer, server) for name, answer in answers.items()},
    )


def _current(server: Server) -> Model | None:
    """The model that matters most: one that has lost a process, or else the one in training."""

    def urgency(model: Model) -> tuple[bool, bool, float]:
        session = model.session
        failure = session.rounds.failure
        return bool(failure and failure.recoverable), not session.has_ended, session.last_round

    return max(server.models.values(), key=urgency, default=None)


def _status(server: Server, request: object = None) -> pb.StatusReply:
    control, model = server.control, _current(server)
    reply = pb.StatusReply(
        generation=control.generation, restarts=control.restarts, server=server.index
    )
    if model is None:
        reply.state, reply.idle_seconds = "starting", time.monotonic() - server.started
        for trainer in range(control.trainers):
            reply.trainers.append("finished" if trainer in server.exited else "starting")
            reply.waiting_for.extend([] if trainer in server.exited else [trainer])
        return reply

    session, rounds = model.session, model.session.rounds
    reply.state = "finished" if rounds.finished else "training"
    reply.step, reply.call = session.shard.step, str(rounds.call or "")
    reply.trainers.extend(map(rounds.state_of, range(rounds.trainers)))
    reply.waiting_for.extend(rounds.waiting_for())
    reply.idle_seconds = time.monotonic() - session.last_round
    reply.skipped_steps = session.journal.tally.skipped if session.journal else 0
    if model.keeper and model.keeper.saved_step is not None:
        reply.checkpoint_step = model.keeper.saved_step
    if failure := rounds.failure:
        reply.state, reply.failure, reply.recoverable = (
            "failed",
            failure.reason,
            failure.recoverable,
        )
        if failure.culprit is not None:
            reply.culprit = failure.culprit
    return reply


def _params(server: Server, request: object) -> pb.ParamsReply:
    reply, model = pb.ParamsReply(), _current(server)
    placements = model.session.shard.plan.placements.values() if model else ()
    for p in (placement for placement in placements if placement.is_parameter):
        entry = reply.parameters.add(name=p.name, shape=p.shape, dtype=p.dtype, table=p.is_table)
        for holder, rows in p.rows.items():
            size = len(rows) * p.row_bytes
            entry.shards.add(
                server=holder, start=rows.start, stop=rows.stop, step=rows.step, bytes=size
            )
    return reply


def _trainer_exited(server: Server, request: pb.TrainerExitedRequest) -> pb.StatusReply:
    if request.trainer < server.control.trainers:
        server.trainer_exited(request.trainer)
    return _status(server)


def _abandon(server: Server, request: pb.AbandonRequest) -> pb.StatusReply:
    model = server.models.get(request.model)
    if model and request.generation == server.control.generation:
        reason = f"trainer {request.trainer} stopped: {request.reason:.1000}"
        model.session.fail(Failure(reason, request.trainer))
    return _status(server)


def _checkpoint(server: Server, request: pb.CheckpointRequest) -> pb.CheckpointReply:
    if server.coordinator is None:
        raise JobError("only server 0 of a launched job makes checkpoints")
    server.coordinator.checkpoint(request.halt)
    model = _current(server)
    return pb.CheckpointReply(step=model.keeper.saved_step if model and model.keeper else None)
