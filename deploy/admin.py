"""Asking a running job's servers about it."""

from typing import Any

import grpc

from headrace.core.errors import JobError
from headrace.core.job import JobFolder
from headrace.proto import service_pb2 as pb
from headrace.proto import transport

_SERVICE = pb.DESCRIPTOR.services_by_name["Admin"]
_PATIENCE_SECONDS = 5


class Admin:
    """Queries to one server. Server 0 knows the most."""

    def __init__(self, endpoint: str, token: str) -> None:
        self._endpoint, self._token = endpoint, token

    @staticmethod
    def of_job(folder: JobFolder, server: int = 0) -> "Admin":
        folder.topology()
        endpoint = folder.endpoint(server)
        if endpoint is None:
            raise JobError(
                f"the job in {folder.path} is not running: it has ended, or is still starting"
            )
        return Admin(endpoint, folder.token())

    def status(self) -> dict[str, Any]:
        reply = self._call("Status")
        return {
            "state": reply.state,
            "step": reply.step,
            "generation": reply.generation,
            "trainers": [
                {"rank": rank, "state": state} for rank, state in enumerate(reply.trainers)
            ],
            "call": reply.call or None,
            "waiting_for": list(reply.waiting_for),
            "failure": reply.failure or None,
            "culprit": reply.culprit if reply.HasField("culprit") else None,
        }

    def params(self) -> list[dict[str, Any]]:
        """In the order of creation. A shard's rows are `range(*rows)`."""
        return [
            {
                "name": p.name,
                "shape": list(p.shape),
                "dtype": p.dtype,
                "table": p.table,
                "shards": [
                    {"server": s.server, "rows": [s.start, s.stop, s.step], "bytes": s.bytes}
                    for s in p.shards
                ],
            }
            for p in self._call("Params").parameters
        ]

    def trainer_exited(self, rank: int) -> None:
        self._call("TrainerExited", trainer=rank)

    def _call(self, name: str, **fields: Any) -> Any:
        method = _SERVICE.methods_by_name[name]
        request, reply = (
            getattr(pb, kind.name) for kind in (method.input_type, method.output_type)
        )
        with transport.open_channel(self._endpoint) as channel:
            call = channel.unary_unary(
                f"/{_SERVICE.full_name}/{name}", request.SerializeToString, reply.FromString
            )
            try:
                return call(
                    request(**fields), _PATIENCE_SECONDS, transport.credentials(self._token)
                )
            except grpc.RpcError as error:
                if error.code() is grpc.StatusCode.UNAUTHENTICATED:
                    raise JobError(
                        f"{self._endpoint} refused the token; "
                        "give its job's with --job-dir or --token-file"
                    ) from None
                raise JobError(
                    f"no server answers at {self._endpoint}; the job may have ended"
                ) from None
