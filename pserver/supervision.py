"""A server's services for those who watch over it: the launcher, and the operator."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

import headrace.pserver.admin  # noqa: F401  It registers the queries.
from headrace.core import rpc
from headrace.core.errors import JobError
from headrace.proto import admin_pb2 as pb
from headrace.pserver import queries
from headrace.pserver.rounds import Failure

if TYPE_CHECKING:
    from headrace.pserver.server import Server


def add_services(server: Server, listener: grpc.Server) -> None:
    admin, condition, sound = queries.descriptor(), health.HealthServicer(), True

    def status(request: pb.StatusRequest) -> pb.StatusReply:
        nonlocal sound
        server.monitor.hear(request.sightings)
        reply, states = server.monitor.brief(), health_pb2.HealthCheckResponse
        if sound == bool(reply.failure):
            sound = not sound
            condition.set("", states.SERVING if sound else states.NOT_SERVING)
        return reply

    supervising: dict[str, Callable[[Any], Any]] = {
        "Status": status,
        "TrainerExited": partial(_trainer_exited, server),
        "TrainerLost": lambda lost: pb.TrainerLostReply(
            replaceable=server.may_replace(lost.trainer)
        ),
        "Abandon": partial(_abandon, server),
        "Checkpoint": partial(_checkpoint, server),
    }
    asked = {entry.method: partial(entry.answer, server) for entry in queries.QUERIES.values()}
    supervision = rpc.service(pb.DESCRIPTOR.services_by_name["Supervision"], supervising)
    listener.add_generic_rpc_handlers([supervision, rpc.service(admin, asked)])
    health_pb2_grpc.add_HealthServicer_to_server(condition, listener)
    public = [admin.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(public, listener)


def _trainer_exited(server: Server, request: pb.TrainerExitedRequest) -> pb.StatusReply:
    if request.trainer < server.control.trainers:
        server.trainer_exited(request.trainer)
    return server.monitor.brief()


def _abandon(server: Server, request: pb.AbandonRequest) -> pb.StatusReply:
    model = server.models.get(request.model)
    if model and request.generation == server.control.generation:
        reason = f"trainer {request.trainer} stopped: {request.reason:.1000}"
        model.session.wait_for_step(request.step, request.patience)
        model.session.fail(Failure(reason, request.trainer))
    return server.monitor.brief()


def _checkpoint(server: Server, request: pb.CheckpointRequest) -> pb.CheckpointReply:
    if server.coordinator is None:
        raise JobError("only server 0 of a launched job makes checkpoints")
    server.coordinator.checkpoint(request.halt)
    model = server.current_model()
    journal = model.session.journal if model else None
    return pb.CheckpointReply(
        step=model.keeper.saved_step if model and model.keeper else None,
        staleness=journal.tally.staleness if journal else None,
    )
