"""The `headrace` command. Each subcommand imports what it needs, so that `--help` is quick."""

from __future__ import annotations

import json
import logging
import signal
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from headrace.core.errors import JobError
from headrace.core.job import MOST_TRAINERS, JobFolder, own_token

if TYPE_CHECKING:
    from headrace.deploy.admin import Admin

app = typer.Typer(
    help="Distributed training with parameter servers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
admin = typer.Typer(help="Ask a running job about itself.", no_args_is_help=True)
app.add_typer(admin, name="admin")

JobDir = Annotated[Path | None, typer.Option(help="The folder of the job.")]
Endpoint = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="One of its servers.")]
TokenFile = Annotated[
    Path | None, typer.Option(help="For --endpoint: the file `token` in the job's folder.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]


class Mode(StrEnum):
    SYNC = "sync"


@app.command(context_settings={"allow_interspersed_args": False})
def launch(
    script: Annotated[
        Path, typer.Argument(exists=True, dir_okay=False, help="Each trainer runs it.")
    ],
    args: Annotated[list[str] | None, typer.Argument(help="Passed on to the script.")] = None,
    trainers: Annotated[int, typer.Option(min=1, max=MOST_TRAINERS)] = 1,
    pservers: Annotated[int, typer.Option(min=1, max=MOST_TRAINERS)] = 1,
    mode: Mode = Mode.SYNC,
    job_dir: Annotated[
        Path | None,
        typer.Option(help="For logs and credentials. Default: a new folder in ./headrace-jobs."),
    ] = None,
) -> None:
    """Run a training script on trainers and parameter servers on this host."""
    from headrace.deploy import launcher

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if (
            number == signal.SIGINT or signal.getsignal(number) is not signal.SIG_IGN
        ):  # As by nohup.
            signal.signal(number, _exit_on_signal)
    raise typer.Exit(launcher.launch([str(script), *(args or ())], trainers, pservers, job_dir))


@app.command()
def pserver(
    job_dir: Annotated[Path, typer.Option(help="The folder of the job.")],
    rank: Annotated[int, typer.Option(min=0)] = 0,
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Port 0 takes a free one.")
    ] = "127.0.0.1:0",
) -> None:
    """Run one parameter server of a job. Its program arrives from the trainers."""
    from headrace.pserver.server import Server

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    folder = JobFolder(job_dir)
    topology = folder.topology()
    server = Server(rank, topology.trainers, topology.generation)
    folder.announce(rank, server.start(listen, folder.token()))
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    while True:
        signal.pause()


@admin.command()
def status(
    job_dir: JobDir = None,
    endpoint: Endpoint = None,
    token_file: TokenFile = None,
    as_json: AsJson = False,
) -> None:
    """The job's step, each trainer's state, and whom it is waiting for."""
    from headrace.deploy import tables

    answer = _connect(job_dir, endpoint, token_file).status()
    print(json.dumps(answer) if as_json else tables.status(answer))


@admin.command()
def params(
    job_dir: JobDir = None,
    endpoint: Endpoint = None,
    token_file: TokenFile = None,
    as_json: AsJson = False,
) -> None:
    """The parameters in the order of their creation, and which server holds which rows."""
    from headrace.deploy import tables

    answer = _connect(job_dir, endpoint, token_file).params()
    print(json.dumps(answer) if as_json else tables.params(answer))


def main() -> None:
    try:
        app(prog_name="headrace")
    except (JobError, OSError, ValueError) as error:
        sys.exit(f"headrace: {error}")


def _connect(job_dir: Path | None, endpoint: str | None, token_file: Path | None) -> Admin:
    from headrace.deploy.admin import Admin

    if endpoint is not None:
        source = token_file or (job_dir and JobFolder(job_dir).token_file)
        return Admin(endpoint, source.read_text().strip() if source else own_token())
    if job_dir is None:
        raise typer.BadParameter("give --job-dir or --endpoint")
    return Admin.of_job(JobFolder(job_dir))


def _exit_on_signal(number: int, frame: object) -> NoReturn:
    print(f"headrace: stopping the job on {signal.Signals(number).name}", file=sys.stderr)
    raise SystemExit(128 + number)
