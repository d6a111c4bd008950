"""Calls between a job's processes, which carry Headrace's errors across."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NoReturn, Self

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message_factory import GetMessageClass

from headrace.core.credentials import Credentials
from headrace.core.errors import CheckpointError, JobError, PeerLost
from headrace.core.job import LEASE_SECONDS
from headrace.proto import transport

_CODES: dict[type[Exception], grpc.StatusCode] = {
    PeerLost: grpc.StatusCode.FAILED_PRECONDITION,
    CheckpointError: grpc.StatusCode.DATA_LOSS,
    JobError: grpc.StatusCode.ABORTED,
}
_REFUSALS = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED)
_LONGEST_DETAILS = 2000  # They travel as metadata, which is limited to 8 kB.


class Unauthenticated(JobError):
    """The other side has another token."""


class Stub:
    """One service of one process, on a channel of its own."""

    def __init__(
        self,
        service: ServiceDescriptor,
        name: str,
        endpoint: str,
        credentials: Credentials,
        lease: float = LEASE_SECONDS,
    ) -> None:
        self._service, self._name = service, f"{name} at {endpoint}"
        self._channel = transport.open_channel(endpoint, credentials, lease)
        self._metadata = transport.metadata(credentials)

    def call(self, method: str, timeout: float | None = None, /, **fields: Any) -> Any:
        return self.send(method, self._request(method, fields), timeout)

    def stream(self, method: str, /, **fields: Any) -> Iterator[Any]:
        return self.replies(method, self._request(method, fields))

    def replies(self, method: str, request: Any) -> Iterator[Any]:
        """The call begins with the first `next`, and is cancelled if the iterator is dropped."""
        replies = self.send(method, request, None)
        try:
            yield from replies
        except grpc.RpcError as error:
            raise as_job_error(error, self._name) from None
        finally:
            replies.cancel()

    def greet(self, timeout: float) -> None:
        """Raises unless the other side answers gRPC's health check, well or not."""
        check: Any = self._channel.unary_unary("/grpc.health.v1.Health/Check")
        try:
            check(b"", timeout, self._metadata)
        except grpc.RpcError as error:
            raise as_job_error(error, self._name) from None

    def send(self, method: str, request: Any, timeout: float | None) -> Any:
        """With no timeout, it ends when the other side answers or its lease runs out."""
        try:
            call = transport.unary_method(self._channel, self._service, method)
            return call(request, timeout, self._metadata)
        except grpc.RpcError as error:
            raise as_job_error(error, self._name) from None

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _request(self, method: str, fields: Mapping[str, Any]) -> Any:
        return GetMessageClass(self._service.methods_by_name[method].input_type)(**fields)


def service(
    descriptor: ServiceDescriptor, answers: Mapping[str, Callable[[Any], Any]]
) -> grpc.GenericRpcHandler:
    def guarded(answer: Callable[[Any], Any], request: Any, context: grpc.ServicerContext) -> Any:
        try:
            return answer(request)
        except (JobError, ValueError) as error:
            abort(context, error)

    def streamed(answer: Callable[[Any], Any], request: Any, context: grpc.ServicerContext) -> Any:
        try:
            yield from answer(request)
        except (JobError, ValueError) as error:
            abort(context, error)

    handlers = {
        method.name: partial(streamed if method.server_streaming else guarded, answers[method.name])
        for method in descriptor.methods
    }
    return transport.unary_service(descriptor, handlers)


def abort(context: grpc.ServicerContext, error: Exception) -> NoReturn:
    codes = (code for kind, code in _CODES.items() if isinstance(error, kind))
    details = str(error).encode(errors="replace")[:_LONGEST_DETAILS].decode(errors="ignore")
    context.abort(next(codes, grpc.StatusCode.INVALID_ARGUMENT), details)


def as_job_error(error: grpc.RpcError, peer: str) -> Exception:
    code, details = error.code(), error.details()
    if kind := next((kind for kind in _CODES if _CODES[kind] is code), None):
        return kind(details)
    if code is grpc.StatusCode.UNAUTHENTICATED:
        return Unauthenticated(f"{peer} refused the token, so it belongs to another job")
    if code in _REFUSALS:
        return JobError(f"{peer} refused a message: {details}")
    return PeerLost(f"{peer} does not answer: {details}")
