"""Asking a running job's servers about it."""

from typing import Any

from headrace.core.credentials import Credentials
from headrace.core.errors import JobError, PeerLost
from headrace.core.job import JobFolder
from headrace.core.rpc import Stub, Unauthenticated
from headrace.proto import admin_pb2 as pb

_SERVICE = pb.DESCRIPTOR.services_by_name["Supervision"]
_PATIENCE_SECONDS = 5


class Admin:
    """Queries to one server. Server 0 knows the most."""

    def __init__(self, endpoint: str, credentials: Credentials) -> None:
        self._endpoint, self._credentials = endpoint, credentials

    @staticmethod
    def of_job(folder: JobFolder, server: int = 0) -> "Admin":
        endpoint = folder.endpoint(server, folder.control().generation)
        if endpoint is None:
            raise JobError(
                f"the job in {folder.path} is not running: it has ended, or is still starting"
            )
        return Admin(endpoint, folder.credentials)

    def status(self) -> dict[str, Any]:
        reply = self._call("Status")
        return {
            "state": reply.state,
            "step": reply.step,
            "generation": reply.generation,
            "restarts": reply.restarts,
            "skipped_steps": reply.skipped_steps,
            "checkpoint_step": reply.checkpoint_step if reply.HasField("checkpoint_step") else None,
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

    def _call(self, name: str, **fields: Any) -> Any:
        try:
            with Stub(_SERVICE, "the server", self._endpoint, self._credentials) as stub:
                return stub.call(name, _PATIENCE_SECONDS, **fields)
        except Unauthenticated as error:
            raise JobError(f"{error}; give that job's with --job-dir or --token-file") from None
        except PeerLost:
            raise JobError(
                f"no server answers at {self._endpoint}; the job may have ended"
            ) from None
