"""What node 0's launcher does for those who watch a job, if it is asked to."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from headrace.core import tracing
from headrace.core.job import JobFolder
from headrace.core.notices import say
from headrace.deploy.admin import Admin
from headrace.deploy.settings import Settings


@contextmanager
def watched(settings: Settings) -> Iterator[None]:
    folder = settings.folder
    with ExitStack() as stack:
        if settings.metrics_port is not None:
            from headrace.deploy.prometheus import serving_metrics

            address = settings.host or settings.master_host, settings.metrics_port
            stack.enter_context(serving_metrics(Admin(folder.path), *address, settings.credentials))
        if settings.profile:
            shutil.rmtree(folder.traces, ignore_errors=True)
            stack.callback(_write_trace, folder)
        yield


def _write_trace(folder: JobFolder) -> None:
    tracing.merge(folder.traces, folder.path / "trace.json")
    say(f"the profile is {folder.path / 'trace.json'}; open it in Perfetto")
