"""gRPC channels and servers, set up so that they fail fast and serve only the job's own."""

import hmac
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message_factory import GetMessageClass

from headrace.proto.endpoints import is_loopback, is_numeric, joined, parsed
from headrace.proto.frames import FRAME_BYTES

EXCHANGE = "/headrace.ParameterServer/Exchange"
MOST_MESSAGE_BYTES = 16 * FRAME_BYTES  # A frame with its header, or a list of a checkpoint's parts.

# Names must mean what they mean to the host's other programs. gRPC's own resolver ignores NSS.
os.environ.setdefault("GRPC_DNS_RESOLVER", "native")
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # Or each stranger at a port makes a line.

_CHANNEL = [
    ("grpc.enable_http_proxy", 0),  # A proxy variable would otherwise capture even loopback.
    ("grpc.enable_retries", 0),  # Retrying keeps a copy of everything that was sent.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.min_reconnect_backoff_ms", 5_000),  # In fact the time that one attempt may take.
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.dns_min_time_between_resolutions_ms", 500),  # A pod comes back at a new address.
    ("grpc.use_local_subchannel_pool", 1),
]
_SERVER = [("grpc.so_reuseport", 0)]  # Or a second server would share the port.
_HANDLERS: dict[bool, Callable[..., Any]] = {  # By whether the answer is a stream.
    False: grpc.unary_unary_rpc_method_handler,
    True: grpc.unary_stream_rpc_method_handler,
}


class Credentials(Protocol):
    @property
    def token(self) -> str: ...

    @property
    def tls(self) -> bool | None:
        """None means wherever the endpoint is not on loopback."""

    @property
    def key(self) -> bytes: ...

    @property
    def certificate(self) -> bytes: ...

    @property
    def server_name(self) -> str: ...


def open_channel(endpoint: str, credentials: Credentials, lease: float) -> grpc.Channel:
    target, options = f"dns:///{joined(*parsed(endpoint))}", [*_common(lease), *_CHANNEL]
    if not _encrypts(endpoint, credentials):
        return grpc.insecure_channel(target, options)
    trust = grpc.ssl_channel_credentials(credentials.certificate)
    name = ("grpc.ssl_target_name_override", credentials.server_name)
    return grpc.secure_channel(target, trust, [*options, name])


def metadata(credentials: Credentials) -> tuple[tuple[str, str]]:
    """What every call carries."""
    return (("authorization", f"Bearer {credentials.token}"),)


def start_server(
    endpoint: str,
    credentials: Credentials,
    lease: float,
    handlers: Iterable[grpc.GenericRpcHandler],
    add_services: Callable[[grpc.Server], None] = lambda server: None,
) -> tuple[grpc.Server, str]:
    """The running server, and its endpoint with the port that it got if it asked for 0."""
    # Each trainer's stream holds a thread for life. Threads are made only as they are needed.
    threads, options = ThreadPoolExecutor(1 << 16), [*_common(lease), *_SERVER]
    server = grpc.server(threads, list(handlers), [_RequireToken(credentials)], options)
    add_services(server)
    host, port = parsed(endpoint)
    # A host's name often means loopback to the host itself, so a name gets every interface.
    address = joined(host if is_numeric(host) else "::", port)
    try:
        if _encrypts(endpoint, credentials):
            identity = grpc.ssl_server_credentials([(credentials.key, credentials.certificate)])
            port = server.add_secure_port(address, identity)
        else:
            port = server.add_insecure_port(address)
    except RuntimeError:
        raise OSError(
            f"cannot listen on {endpoint}: the port is in use, or the address is not this host's"
        ) from None
    server.start()
    return server, joined(host, port)


def unary_service(
    service: ServiceDescriptor, answers: Mapping[str, Callable[[Any, grpc.ServicerContext], Any]]
) -> grpc.GenericRpcHandler:
    handlers: dict[str, Any] = {
        method.name: _HANDLERS[method.server_streaming](
            answers[method.name],
            GetMessageClass(method.input_type).FromString,
            GetMessageClass(method.output_type).SerializeToString,
        )
        for method in service.methods
    }
    return grpc.method_handlers_generic_handler(service.full_name, handlers)


def unary_method(channel: grpc.Channel, service: ServiceDescriptor, name: str) -> Any:
    method = service.methods_by_name[name]
    streaming = channel.stream_stream if method.client_streaming else channel.unary_stream
    return (streaming if method.server_streaming else channel.unary_unary)(
        f"/{service.full_name}/{name}",
        GetMessageClass(method.input_type).SerializeToString,
        GetMessageClass(method.output_type).FromString,
    )


def _common(lease: float) -> list[tuple[str, Any]]:
    """Pings are the lease. gRPC answers them outside the interpreter, so a process that is only
    busy keeps its connections, and one that is frozen or cut off loses them."""
    period, patience = round(lease * 250), round(lease * 750)
    return [
        ("grpc.max_receive_message_length", MOST_MESSAGE_BYTES),
        ("grpc.http2.max_frame_size", 2 * FRAME_BYTES),
        ("grpc.keepalive_time_ms", period),
        ("grpc.keepalive_timeout_ms", patience),
        ("grpc.http2.ping_timeout_ms", patience),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.max_ping_strikes", 0),
    ]


def _encrypts(endpoint: str, credentials: Credentials) -> bool:
    return not is_loopback(parsed(endpoint)[0]) if credentials.tls is None else credentials.tls


class _RequireToken(grpc.ServerInterceptor):
    def __init__(self, credentials: Credentials) -> None:
        [(self._key, value)] = metadata(credentials)
        self._expected = value.encode()

    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        offered = str(dict(details.invocation_metadata).get(self._key, "")).encode()
        if hmac.compare_digest(offered, self._expected):
            return continuation(details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


def _refuse(requests: object, context: grpc.ServicerContext) -> Any:
    context.abort(grpc.StatusCode.UNAUTHENTICATED, "the call does not carry this job's token")
