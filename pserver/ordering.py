"""The stream on which a server of an async job follows the order that server 0 gives the pushes."""

import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

import grpc

from headrace.core import rpc
from headrace.core.errors import JobError, PeerLost
from headrace.proto import ordering_pb2 as pb
from headrace.pserver.async_session import AsyncSession
from headrace.pserver.rounds import Failure

ORDERING = pb.DESCRIPTOR.services_by_name["Ordering"]
_POLL_SECONDS = 0.02


def ordering_service(find: Callable[[pb.Held], AsyncSession | None]) -> grpc.GenericRpcHandler:
    """`find` gives None for a model that server 0 has yet to set up."""

    def lead(reports: Iterator[pb.Held], context: grpc.ServicerContext) -> Iterator[pb.Ordered]:
        hello = next(reports, pb.Held())
        try:
            while (session := find(hello)) is None:
                if not context.is_active():
                    return
                time.sleep(_POLL_SECONDS)
            threading.Thread(target=_listen, args=(session, hello, reports), daemon=True).start()
            for tickets in _batches(session.outboxes[hello.server]):
                yield pb.Ordered(tickets=tickets)
            session.raise_failure()
        except (JobError, ValueError) as error:
            rpc.abort(context, error)

    handler: Any = grpc.stream_stream_rpc_method_handler(
        lead, pb.Held.FromString, pb.Ordered.SerializeToString
    )
    return grpc.method_handlers_generic_handler(ORDERING.full_name, {"Follow": handler})


def follow(session: AsyncSession, hello: pb.Held, connect: Callable[[], rpc.Stub]) -> None:
    """Returns when the model's training has ended on server 0, or that server is lost."""
    failure, outbox = None, session.outboxes[0]
    reports = chain([hello], (pb.Held(tickets=tickets) for tickets in _batches(outbox)))
    try:
        with connect() as leader:
            for ordered in leader.replies("Follow", reports):
                session.follow(ordered.tickets)
    except JobError as error:
        failure = Failure(str(error), recoverable=isinstance(error, PeerLost))
    finally:
        outbox.put(None)
        session.stop_following(failure)


def _listen(session: AsyncSession, hello: pb.Held, reports: Iterator[pb.Held]) -> None:
    with suppress(grpc.RpcError):
        for report in reports:
            session.held(report.tickets, hello.server)
    if not session.has_ended:
        session.fail(Failure(f"server 0 has lost server {hello.server}", recoverable=True))


def _batches(outbox: queue.SimpleQueue[int | None]) -> Iterator[list[int]]:
    """All that has piled up goes in one message, so a busy server sends fewer."""
    while True:
        tickets = [outbox.get()]
        while not outbox.empty():
            tickets.append(outbox.get())
        yield [ticket for ticket in tickets if ticket is not None]
        if None in tickets:
            return
