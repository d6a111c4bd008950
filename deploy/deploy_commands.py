"""`headrace deploy`: printing what a scheduler needs in order to run `headrace launch`."""

import inspect
import re
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from headrace.core.credentials import Credentials
from headrace.deploy.deployment import Deployment

# The options of `launch` that are the scheduler's to fill in.
_PLACE = {"node_rank", "master", "host", "job_dir", "job_id", "credentials", "probe_port"}


def _option(help: str, pattern: str = "", example: str = "", **more: Any) -> Any:
    def checked(text: str | None) -> str | None:
        if text is not None and not re.fullmatch(pattern, text, re.ASCII):
            raise typer.BadParameter(f"{text!r} is not {example}")
        return text

    return typer.Option(help=help, callback=checked if pattern else None, **more)


_name = partial(
    _option,
    pattern=r"[a-z]([-a-z0-9]{0,48}[a-z0-9])?",
    example="a name such as ctr-2: up to 50 small letters, digits and hyphens, from a letter on",
)
_object = partial(
    _option, pattern=r"[a-z0-9]([-.a-z0-9]*[a-z0-9])?", example="a name that Kubernetes allows"
)
_size = partial(_option, pattern=r"[1-9]\d*[MGT]", example="a size such as 512M or 16G")


def _resources(
    script: Annotated[str, typer.Argument(help="Its path on the hosts.")],
    name: Annotated[str, _name("The job's name.")] = "headrace",
    nnodes: Annotated[int, _option("How many hosts.", min=1)] = 1,
    cpus: Annotated[
        int | None, _option("For each host. Default: one for each process.", min=1)
    ] = None,
    gpus: Annotated[int, _option("For each host.", min=0)] = 0,
    memory: Annotated[str | None, _size("For each host, such as 16G.")] = None,
) -> None:
    """The options that every scheduler takes, besides those of `launch`."""


def slurm(
    job: Deployment,
    job_dir: Annotated[
        Path | None, _option("On a shared file system. Default: ./headrace-jobs/NAME-JOBID.")
    ] = None,
) -> str:
    """Print a batch script for sbatch."""
    from headrace.deploy.slurm import batch_script

    return batch_script(job, job_dir)


def kubernetes(
    job: Deployment,
    image: Annotated[str, _option("It holds Headrace and the script.", r"\S+", "an image")],
    namespace: Annotated[str | None, _object("Default: that of kubectl.")] = None,
    claim: Annotated[
        str | None, _object("A PersistentVolumeClaim that exists. Default: a new one.")
    ] = None,
    storage: Annotated[str, _size("The size of the new claim.")] = "10G",
    storage_class: Annotated[str | None, _object("The class of the new claim.")] = None,
    credentials: Annotated[
        Path | None, _option("A folder to keep the Secret's files in, and take them from.")
    ] = None,
) -> str:
    """Print manifests for kubectl. They include the job's secrets."""
    from headrace.deploy import kubernetes as k8s

    with tempfile.TemporaryDirectory() as scratch:
        files = Credentials((credentials or Path(scratch)) / "token")
        files.create()
        objects = [k8s.secret(files), k8s.service(job)]
    objects += [] if claim else [k8s.volume_claim(job, storage, storage_class)]
    return k8s.manifests(job, [*objects, k8s.indexed_job(job, image, claim or job.name)], namespace)


def commands(launch: Callable[..., None]) -> typer.Typer:
    app = typer.Typer(help="Print what a scheduler needs to run a job.", no_args_is_help=True)
    for render in (slurm, kubernetes):
        register = app.command(
            render.__name__,
            help=render.__doc__,
            context_settings={"allow_interspersed_args": False},
        )
        register(_command(render, launch))
    return app


def _command(render: Callable[..., str], launch: Callable[..., None]) -> Callable[..., None]:
    """It takes the options of `launch` too, and passes on those that were changed."""
    own, resources = _parameters(render, "job"), _parameters(_resources)
    passed = _parameters(launch, "args", *_PLACE, *resources)

    def command(**given: Any) -> None:
        trainers, pservers = given["trainers"], given["pservers"]
        if not (trainers and pservers):
            raise typer.BadParameter("all hosts are alike, so each needs a trainer and a server")
        job = Deployment(
            name=given["name"],
            nodes=given["nnodes"],
            trainers=trainers,
            cpus=given["cpus"] or trainers + pservers,
            gpus=given["gpus"],
            memory=given["memory"],
            options=[_as_typed(k, given[k]) for k, p in passed.items() if given[k] != p.default],
            script=[given["script"], *(given["args"] or ())],
        )
        print(render(job, **{name: given[name] for name in own}), end="")

    every = [*resources.values(), _parameters(launch)["args"], *own.values(), *passed.values()]
    command.__signature__ = inspect.Signature(every)  # type: ignore[attr-defined]
    return command


def _parameters(function: Callable[..., Any], *but: str) -> dict[str, inspect.Parameter]:
    found = inspect.signature(function, eval_str=True).parameters
    return {k: p.replace(kind=p.KEYWORD_ONLY) for k, p in found.items() if k not in but}


def _as_typed(name: str, value: object) -> str:
    option = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{option}" if value else f"--no-{option}"
    return f"--{option}={value}"
