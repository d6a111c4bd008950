"""The `headrace` command. Each subcommand imports what it needs, so that `--help` is quick."""

from __future__ import annotations

import json
import logging
import sys
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from headrace.core.credentials import Credentials
from headrace.core.errors import JobError
from headrace.core.job import (
    KEEP_CHECKPOINTS,
    LEASE_SECONDS,
    MOST_TRAINERS,
    STALENESS_PER_TRAINER,
    JobFolder,
)
from headrace.core.notices import say
from headrace.deploy import deploy_commands
from headrace.deploy.admin_cli import AsJson, JobDir, admin
from headrace.deploy.settings import JOIN_SECONDS, MAX_RESTARTS, Settings

app = typer.Typer(
    help="Distributed training with parameter servers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(admin, name="admin")


class Mode(StrEnum):
    SYNC = "sync"
    ASYNC = "async"


def _option(panel: str, help: str, **limits: Any) -> Any:
    return typer.Option(help=help, rich_help_panel=panel, **limits)


_recovery, _hosts = partial(_option, "Recovery"), partial(_option, "Several hosts")
_watching = partial(_option, "Watching")
_LAUNCHERS_OWN = ("--trainers", "--pservers", "--nnodes")  # Scripts have no use for these.


@app.command(context_settings={"allow_interspersed_args": False})
def launch(
    script: Annotated[
        Path, typer.Argument(exists=True, dir_okay=False, help="Each trainer runs it.")
    ],
    args: Annotated[list[str] | None, typer.Argument(help="Passed on to the script.")] = None,
    trainers: Annotated[int, typer.Option(min=0, max=MOST_TRAINERS, help="On this host.")] = 1,
    pservers: Annotated[int, typer.Option(min=0, max=MOST_TRAINERS, help="On this host.")] = 1,
    mode: Annotated[
        Mode, typer.Option(help="In async mode, each trainer's batch is a step of its own.")
    ] = Mode.SYNC,
    max_staleness: Annotated[
        int | None,
        typer.Option(
            min=0,
            help="How many steps may overtake an async one. "
            f"Default: {STALENESS_PER_TRAINER} for each trainer.",
        ),
    ] = None,
    job_dir: Annotated[
        Path | None,
        typer.Option(
            help="For checkpoints, logs and credentials. A job that has run there is resumed. "
            "Default: a new folder in ./headrace-jobs."
        ),
    ] = None,
    checkpoint_seconds: Annotated[
        float | None, _recovery("Default: 50 times what a save takes, and at least 10.", min=0)
    ] = None,
    keep_checkpoints: Annotated[
        int, _recovery("How many stay. With 0, none is made.", min=0)
    ] = KEEP_CHECKPOINTS,
    max_restarts: Annotated[int, _recovery("After lost processes or hosts.", min=0)] = MAX_RESTARTS,
    lease_seconds: Annotated[
        float, _recovery("A process that is frozen or cut off for so long is lost.", min=1, max=1e6)
    ] = LEASE_SECONDS,
    stall_timeout: Annotated[
        float | None, _recovery("Restart after so many seconds with no step.", min=1)
    ] = None,
    metrics_port: Annotated[
        int | None, _watching("Serve Prometheus on node 0. 0 takes a free port.", min=0, max=65535)
    ] = None,
    profile: Annotated[
        bool,
        typer.Option(
            "--profile", help="Write trace.json, for Perfetto.", rich_help_panel="Watching"
        ),
    ] = False,
    nnodes: Annotated[
        int | None, _hosts("How many hosts run this command. Default: 1, or srun's tasks.", min=1)
    ] = None,
    node_rank: Annotated[int | None, _hosts("Which of them this is, from 0.", min=0)] = None,
    master: Annotated[str | None, _hosts("Where node 0 listens.", metavar="HOST:PORT")] = None,
    host: Annotated[
        str | None, _hosts("This host's name or address. Default: that on the way to node 0.")
    ] = None,
    join_seconds: Annotated[float, _hosts("How long to wait for a host.", min=1)] = JOIN_SECONDS,
    credentials: Annotated[
        Path | None, _hosts("The folder of token, tls.key and tls.crt. Default: the job's.")
    ] = None,
    job_id: Annotated[
        str | None, _hosts("A scheduler's id for this run. Once it has finished, nothing starts.")
    ] = None,
    probe_port: Annotated[
        int | None, _hosts("Answer `headrace probe` there, on loopback.", min=1, max=65535)
    ] = None,
    insecure: Annotated[
        bool,
        typer.Option("--insecure", help="Do not encrypt.", rich_help_panel="Several hosts"),
    ] = False,
) -> None:
    """Run a training script on trainers and parameter servers."""
    from headrace.deploy import launcher, slurm

    if nnodes != 1 and (place := slurm.place()).nodes > 1:
        nnodes, master = nnodes or place.nodes, master or place.master
        node_rank = place.node if node_rank is None else node_rank
    nnodes, node_rank = nnodes or 1, node_rank or 0
    if probe_port and not credentials:
        raise typer.BadParameter("--probe-port needs --credentials")
    if node_rank >= nnodes:
        raise typer.BadParameter(f"--node-rank counts from 0, so it must be below {nnodes}")
    if nnodes > 1 and not (master and job_dir):
        raise typer.BadParameter("several hosts need --master, and a --job-dir that all share")
    if not (trainers or pservers) or (nnodes == 1 and not (trainers and pservers)):
        raise typer.BadParameter("--trainers or --pservers can be 0 only on one of several hosts")
    if late := [x for x in args or () if x.partition("=")[0] in _LAUNCHERS_OWN]:
        say(f"WARNING: {late[0]} goes to the script; put the launcher's options before its name")
    settings = Settings(
        script=[str(script), *(args or ())],
        folder=JobFolder((job_dir or launcher.fresh_folder()).resolve()),
        trainers=trainers,
        pservers=pservers,
        is_async=mode is Mode.ASYNC,
        max_staleness=max_staleness,
        nodes=nnodes,
        node=node_rank,
        master=master,
        host=host and host.strip("[]"),
        insecure=insecure,
        credentials_dir=credentials and credentials.absolute(),
        checkpoint_seconds=checkpoint_seconds,
        keep_checkpoints=keep_checkpoints,
        max_restarts=max_restarts,
        lease_seconds=lease_seconds,
        stall_timeout=stall_timeout,
        join_seconds=join_seconds,
        metrics_port=metrics_port,
        profile=profile,
        job_id=job_id,
        probe_port=probe_port,
    )
    raise typer.Exit(launcher.launch(settings))


app.add_typer(deploy_commands.commands(launch), name="deploy")


@app.command(context_settings={"ignore_unknown_options": True})
def plan(
    script: Annotated[
        Path, typer.Argument(exists=True, dir_okay=False, help="It runs until it makes a Trainer.")
    ],
    args: Annotated[list[str] | None, typer.Argument(help="Passed on to the script.")] = None,
    pservers: Annotated[int, typer.Option(min=1, max=MOST_TRAINERS, help="In all.")] = 1,
    trainers: Annotated[int, typer.Option(min=1, max=MOST_TRAINERS, help="In all.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Show the placement, each server's memory and the bytes of a step, without starting a job."""
    from headrace.deploy import tables
    from headrace.deploy.planning import estimate, program_of

    answer = estimate(program_of(script, args or []), pservers, trainers)
    print(json.dumps(answer) if as_json else tables.plan(answer))


@app.command()
def probe(
    port: Annotated[int, typer.Option(min=1, max=65535, help="The launcher's --probe-port.")],
    credentials: Annotated[Path, typer.Option(help="The launcher's --credentials.")],
    ready: Annotated[bool, typer.Option("--ready", help="Its processes must run, too.")] = False,
) -> None:
    """Exit with 0 if this host's launcher is alive."""
    from headrace.deploy.probe import check

    check(port, Credentials(credentials / "token"), ready)


@app.command()
def pserver(
    job_dir: Annotated[Path, typer.Option(help="The folder of the job.")],
    rank: Annotated[int, typer.Option(min=0)] = 0,
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Port 0 takes a free one.")
    ] = "127.0.0.1:0",
) -> None:
    """Run one parameter server of a job. Its program arrives from the trainers."""
    from headrace.pserver.server import serve_job

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    serve_job(JobFolder(job_dir), rank, listen)


@app.command()
def inspect(
    path: Annotated[Path | None, typer.Argument(help="A job's folder, or a checkpoint.")] = None,
    job_dir: JobDir = None,
    as_json: AsJson = False,
) -> None:
    """List checkpoints, and verify every byte of them. It fails if one is damaged."""
    from headrace.deploy import inspection, tables

    if not (where := path or job_dir):
        raise typer.BadParameter("give a job's folder or a checkpoint")
    entries = inspection.inspect(where)
    print(json.dumps(entries) if as_json else tables.checkpoints(entries))
    raise typer.Exit(any(entry["damage"] for entry in entries))


def main() -> None:
    try:
        app(prog_name="headrace")
    except (JobError, OSError, ValueError) as error:
        sys.exit(f"headrace: {error}")
