"""gRPC channels and servers, set up so that they fail fast and serve only the job's own."""

import hmac
import ipaddress
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from headrace.proto.frames import FRAME_BYTES

EXCHANGE = "/headrace.ParameterServer/Exchange"

_COMMON = [
    ("grpc.max_receive_message_length", 4 * FRAME_BYTES),
    ("grpc.http2.max_frame_size", 2 * FRAME_BYTES),
    # Pings find a dead peer during a long wait, so they must be allowed when no data flows.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 40_000),
    ("grpc.http2.ping_timeout_ms", 40_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
]
_CHANNEL = [
    *_COMMON,
    ("grpc.enable_http_proxy", 0),  # A proxy variable would otherwise capture even loopback.
    ("grpc.enable_retries", 0),  # Retrying keeps a copy of everything that was sent.
    ("grpc.initial_reconnect_backoff_ms", 50),
    ("grpc.min_reconnect_backoff_ms", 1_000),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    ("grpc.use_local_subchannel_pool", 1),
]
_SERVER = [*_COMMON, ("grpc.so_reuseport", 0)]  # Or a second server would share the port.


def open_channel(endpoint: str) -> grpc.Channel:
    return grpc.insecure_channel(_on_loopback(endpoint), _CHANNEL)


def credentials(token: str) -> tuple[tuple[str, str]]:
    """The metadata that every call carries."""
    return (("authorization", f"Bearer {token}"),)


def start_server(
    endpoint: str, token: str, handlers: Iterable[grpc.GenericRpcHandler]
) -> tuple[grpc.Server, str]:
    """The running server, and its endpoint with the port that it got if it asked for 0."""
    # Each trainer's stream holds a thread for life. Threads are made only as they are needed.
    threads = ThreadPoolExecutor(1 << 16)
    server = grpc.server(threads, list(handlers), [_RequireToken(token)], _SERVER)
    address = _on_loopback(endpoint)
    try:
        port = server.add_insecure_port(address)
    except RuntimeError:
        raise OSError(f"cannot listen on {endpoint}; is another server using that port?") from None
    server.start()
    return server, f"{address.rpartition(':')[0]}:{port}"


def _on_loopback(endpoint: str) -> str:
    """Traffic is not encrypted, so it must not leave the host."""
    host, _, port = endpoint.rpartition(":")
    host = "127.0.0.1" if host == "localhost" else host
    try:
        if ipaddress.ip_address(host.strip("[]")).is_loopback and 0 <= int(port) < 1 << 16:
            return f"{host}:{port}"
    except ValueError:
        pass
    raise ValueError(f"{endpoint!r} is not a loopback HOST:PORT, such as 127.0.0.1:6174")


class _RequireToken(grpc.ServerInterceptor):
    def __init__(self, token: str) -> None:
        [(self._key, value)] = credentials(token)
        self._expected = value.encode()

    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        offered = str(dict(details.invocation_metadata).get(self._key, "")).encode()
        if hmac.compare_digest(offered, self._expected):
            return continuation(details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


def _refuse(requests: object, context: grpc.ServicerContext) -> Any:
    context.abort(grpc.StatusCode.UNAUTHENTICATED, "the call does not carry this job's token")
