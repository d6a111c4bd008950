"""`headrace launch`: every launcher runs its host's processes, and that of node 0 also decides."""

import socket
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path

from headrace.core import notices, rpc
from headrace.core.errors import JobError, PeerLost
from headrace.deploy.host import Host
from headrace.deploy.roll import Roll
from headrace.deploy.settings import Settings
from headrace.deploy.supervisor import Supervisor
from headrace.proto import launch_pb2 as pb
from headrace.proto import transport
from headrace.proto.endpoints import parsed

_LAUNCHERS = pb.DESCRIPTOR.services_by_name["Launchers"]
_SHARING_SECONDS = 5  # How late a file of node 0's may show on a shared file system.


def launch(settings: Settings) -> int:
    """Returns the exit code of the job."""
    if settings.node:
        return Host(settings).run(_Master(settings).report)

    folder, host = settings.folder, Host(settings)
    roll = Roll(settings.nodes, settings.lease_seconds, host.wake)
    with folder.claimed(), ExitStack() as stack:
        folder.log_file("launcher", 0).parent.mkdir(exist_ok=True)
        notices.logs.append(folder.log_file("launcher", 0))
        settings.credentials.create()
        stack.callback(folder.forget_servers)
        if settings.nodes > 1 and settings.master:
            handlers = [rpc.service(_LAUNCHERS, {"Report": roll.report})]
            server, _ = transport.start_server(
                settings.master, settings.credentials, settings.lease_seconds, handlers
            )
            stack.callback(lambda: server.stop(grace=1).wait())
        threading.Thread(target=Supervisor(settings, roll).run, daemon=True).start()
        code = host.run(roll.report)
        roll.see_out()
        return code


def fresh_folder() -> Path:
    parent = Path("headrace-jobs")
    parent.mkdir(exist_ok=True)
    return Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=parent))


class _Master:
    """Node 0, as another node sees it. Its credentials come through the job's folder."""

    def __init__(self, settings: Settings) -> None:
        assert settings.master is not None
        self._settings, self._endpoint = settings, settings.master
        self._stub: rpc.Stub | None = None
        self._met = False
        self._shut_out_since: float | None = None

    def report(self, report: pb.HostReport) -> pb.Orders:
        settings = self._settings
        try:
            self._stub = self._stub or rpc.Stub(
                _LAUNCHERS, "node 0", self._endpoint, settings.credentials, settings.lease_seconds
            )
            orders: pb.Orders = self._stub.send("Report", report, settings.lease_seconds / 2)
        except (FileNotFoundError, JobError) as error:
            if self._stub:
                self._stub.close()
            self._stub = None  # Node 0 may be about to make new credentials.
            if not self._met:
                self._check_not_shut_out()
            raise PeerLost(str(error)) from None
        self._met = True
        return orders

    def _check_not_shut_out(self) -> None:
        """Node 0 writes its credentials before it listens."""
        try:
            socket.create_connection(parsed(self._endpoint), timeout=1).close()
        except OSError:
            self._shut_out_since = None
            return
        self._shut_out_since = self._shut_out_since or time.monotonic()
        if time.monotonic() - self._shut_out_since > _SHARING_SECONDS:
            folder = self._settings.credentials.token_file.parent
            raise JobError(
                f"{self._endpoint} is listening, but {folder} on {socket.gethostname()} does not "
                "hold its credentials: the hosts do not share the job folder, or only some have "
                "--insecure, or that port is another program's"
            )
