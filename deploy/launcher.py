"""`headrace launch`: every launcher runs its host's processes, and that of node 0 also decides."""

import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path

from headrace.core import notices, rpc
from headrace.core.errors import JobError
from headrace.deploy import outcome, probe
from headrace.deploy.host import Host
from headrace.deploy.master import LAUNCHERS, Master
from headrace.deploy.roll import Roll
from headrace.deploy.settings import Settings
from headrace.deploy.supervisor import Supervisor
from headrace.deploy.watching import watched
from headrace.proto import transport


def launch(settings: Settings) -> int:
    """Returns the exit code of the job."""
    if end := outcome.recorded(settings):
        notices.say(end.message)
        return end.exit_code
    host = Host(settings)
    with ExitStack() as stack:
        if settings.credentials_dir and settings.probe_port:
            stack.callback(
                probe.serve(settings.probe_port, settings.credentials, host.health).stop, 0
            )
        if settings.node:
            return host.run(Master(settings).report)
        return _lead(settings, host, stack)


def _lead(settings: Settings, host: Host, stack: ExitStack) -> int:
    folder, roll = settings.folder, Roll(settings, host.wake)
    try:
        stack.enter_context(folder.claimed())
    except JobError as error:
        if settings.nodes > 1 and "another job" in str(error):
            raise JobError(f"two launchers have --node-rank 0, or {error}") from None
        raise
    folder.log_file("launcher", 0).parent.mkdir(exist_ok=True)
    notices.logs.append(folder.log_file("launcher", 0))
    settings.credentials.create()
    stack.enter_context(folder.supervised())
    stack.enter_context(watched(settings))
    if settings.nodes > 1 and settings.master:
        handlers = [rpc.service(LAUNCHERS, {"Report": roll.report})]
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
