"""The admin service. It takes no session's lock, so it answers while a step is being applied."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import grpc

from headrace.proto import service_pb2 as pb

if TYPE_CHECKING:
    from headrace.pserver.server import Server


def admin_service(server: Server) -> grpc.GenericRpcHandler:
    queries: dict[str, Callable[[Server, Any], Any]] = {
        "Status": _status,
        "Params": _params,
        "TrainerExited": _trainer_exited,
    }

    def handler(method: Any) -> Any:
        request, reply = (
            getattr(pb, kind.name) for kind in (method.input_type, method.output_type)
        )
        query = queries[method.name]
        return grpc.unary_unary_rpc_method_handler(
            lambda message, context: query(server, message),
            request.FromString,
            reply.SerializeToString,
        )

    service = pb.DESCRIPTOR.services_by_name["Admin"]
    return grpc.method_handlers_generic_handler(
        service.full_name, {m.name: handler(m) for m in service.methods}
    )


def _status(server: Server, request: object) -> pb.StatusReply:
    session = server.latest
    rounds, shard = session.rounds, session.shard
    failure, call = rounds.failure, rounds.call
    return pb.StatusReply(
        state="failed"
        if failure
        else "finished"
        if rounds.finished
        else "training"
        if shard
        else "starting",
        step=shard.step if shard else 0,
        generation=server.generation,
        server=server.index,
        trainers=[rounds.state_of(trainer) for trainer in range(rounds.trainers)],
        call=str(call or ""),
        waiting_for=rounds.waiting_for(),
        failure=failure.reason if failure else "",
        culprit=failure.culprit if failure else None,
    )


def _params(server: Server, request: object) -> pb.ParamsReply:
    reply, shard = pb.ParamsReply(), server.latest.shard
    for p in shard.plan.placements.values() if shard else ():
        entry = reply.parameters.add(name=p.name, shape=p.shape, dtype=p.dtype, table=p.is_table)
        for holder, rows in p.rows.items():
            size = len(rows) * p.row_bytes
            entry.shards.add(
                server=holder, start=rows.start, stop=rows.stop, step=rows.step, bytes=size
            )
    return reply


def _trainer_exited(server: Server, request: pb.TrainerExitedRequest) -> pb.StatusReply:
    if request.trainer < server.trainers:
        server.trainer_exited(request.trainer)
    return _status(server, request)
