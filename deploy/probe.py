"""How a scheduler learns whether a launcher is alive, and whether its processes run."""

from collections.abc import Callable

import grpc

from headrace.core import rpc
from headrace.core.credentials import Credentials
from headrace.core.errors import JobError
from headrace.core.job import LEASE_SECONDS
from headrace.proto import launch_pb2 as pb
from headrace.proto import transport
from headrace.proto.endpoints import LOOPBACK, joined

_PROBES = pb.DESCRIPTOR.services_by_name["Probes"]
_PATIENCE_SECONDS = 5


def serve(port: int, credentials: Credentials, health: Callable[[], pb.Health]) -> grpc.Server:
    handlers = [rpc.service(_PROBES, {"Probe": lambda request: health()})]
    plain = Credentials(credentials.token_file)
    return transport.start_server(joined(LOOPBACK, port), plain, LEASE_SECONDS, handlers)[0]


def check(port: int, credentials: Credentials, ready: bool) -> None:
    with rpc.Stub(_PROBES, "the launcher", joined(LOOPBACK, port), credentials) as stub:
        health: pb.Health = stub.call("Probe", _PATIENCE_SECONDS)
    if health.stuck:
        raise JobError("the launcher is stuck, perhaps on the job folder's file system")
    if ready and not health.running:
        raise JobError("the launcher is waiting for the other hosts")
