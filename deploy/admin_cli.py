"""`headrace admin`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from headrace.core.credentials import Credentials
from headrace.core.job import JobFolder, own_credentials

if TYPE_CHECKING:
    from headrace.deploy.admin import Admin

admin = typer.Typer(help="Ask a running job about itself.", no_args_is_help=True)

JobDir = Annotated[Path | None, typer.Option(help="The folder of the job.")]
Endpoint = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="One of its servers.")]
TokenFile = Annotated[
    Path | None, typer.Option(help="For --endpoint: the file `token` in the job's folder.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]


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


def _connect(job_dir: Path | None, endpoint: str | None, token_file: Path | None) -> Admin:
    from headrace.deploy.admin import Admin

    if endpoint is not None:
        if token_file:
            return Admin(endpoint, Credentials(token_file))
        return Admin(endpoint, JobFolder(job_dir).credentials if job_dir else own_credentials())
    if job_dir is None:
        raise typer.BadParameter("give --job-dir or --endpoint")
    return Admin.of_job(JobFolder(job_dir))
