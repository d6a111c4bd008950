"""Node 0, as the launcher of another host sees it."""

import socket
import time

from headrace.core import rpc
from headrace.core.errors import JobError, PeerLost
from headrace.deploy import outcome
from headrace.deploy.settings import Settings
from headrace.proto import launch_pb2 as pb
from headrace.proto.endpoints import parsed

LAUNCHERS = pb.DESCRIPTOR.services_by_name["Launchers"]
_SHARING_SECONDS = 5  # How late a file of node 0's may show on a shared file system.


class Master:
    def __init__(self, settings: Settings) -> None:
        assert settings.master is not None
        self._settings, self._endpoint = settings, settings.master
        self._stub: rpc.Stub | None = None
        self._met, self._lease = False, settings.lease_seconds
        self._shut_out_since: float | None = None

    def report(self, report: pb.HostReport) -> pb.Orders:
        """Raises `PeerLost` for as long as it is worth trying again."""
        try:
            orders = self._send(report)
        except (FileNotFoundError, JobError) as error:
            if end := outcome.recorded(self._settings, report.launcher):
                return pb.Orders(end=end)
            if not self._met:
                self._check_not_shut_out(error)
            raise PeerLost(str(error)) from None
        self._met, self._lease = True, orders.lease_seconds or self._lease
        return orders

    def _send(self, report: pb.HostReport) -> pb.Orders:
        credentials, lease = self._settings.credentials, self._lease
        self._stub = self._stub or rpc.Stub(LAUNCHERS, "node 0", self._endpoint, credentials, lease)
        try:
            orders: pb.Orders = self._stub.send("Report", report, lease / 2)
        except JobError:
            self._stub.close()
            self._stub = None  # Node 0 may come back with other credentials, or elsewhere.
            raise
        return orders

    def _check_not_shut_out(self, error: Exception) -> None:
        """Node 0 writes its credentials before it listens, so a port that is open and keeps
        turning this host away will always do so. One that is only slow is waited for."""
        if "Deadline Exceeded" in str(error) or not self._is_listening():
            self._shut_out_since = None
            return
        self._shut_out_since = self._shut_out_since or time.monotonic()
        if time.monotonic() - self._shut_out_since > _SHARING_SECONDS:
            raise JobError(
                f"node {self._settings.node} ({socket.gethostname()}) {self._why(error)}"
            )

    def _why(self, error: Exception) -> str:
        settings, master = self._settings, f"node 0 at {self._endpoint}"
        folder = settings.credentials.token_file.parent
        unshared = (
            f"does not have the credentials of {master} in {folder}"
            if settings.credentials_dir
            else f"does not share the job folder {folder} with {master}"
        )
        if not settings.credentials.token_file.exists():
            return unshared
        if isinstance(error, rpc.Unauthenticated):
            return f"{unshared}, or that is another job's port"
        return f"{unshared}, or only one of them has --insecure, or that is another program's port"

    def _is_listening(self) -> bool:
        try:
            socket.create_connection(parsed(self._endpoint), timeout=1).close()
        except OSError:
            return False
        return True
