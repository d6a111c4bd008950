"""How a launch ended, kept in the job's folder for the hosts that did not hear it from node 0."""

from collections.abc import Iterable
from contextlib import suppress

from google.protobuf import json_format

from headrace.core.files import write_whole
from headrace.deploy.settings import Settings
from headrace.proto import launch_pb2 as pb

_FILE = "outcome.json"


def record(settings: Settings, launchers: Iterable[str], end: pb.Orders.End) -> None:
    outcome = pb.Outcome(end=end, launchers=launchers, job_id=settings.job_id or "")
    with suppress(OSError):  # The hosts that can be reached must still be told.
        write_whole(settings.folder.path / _FILE, json_format.MessageToJson(outcome), synced=True)


def recorded(settings: Settings, launcher: str = "") -> pb.Orders.End | None:
    """The end of the launch that this launcher took part in, or of its `--job-id` if that has
    finished. Any other is of an earlier launch, which this one resumes."""
    try:
        outcome = json_format.Parse((settings.folder.path / _FILE).read_bytes(), pb.Outcome())
    except (OSError, ValueError, json_format.ParseError):
        return None
    if launcher in outcome.launchers:
        return outcome.end
    if settings.job_id and outcome.job_id == settings.job_id and not outcome.end.exit_code:
        return pb.Orders.End(message="the job has already finished")
    return None
