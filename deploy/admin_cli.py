"""`headrace admin`: a command for each query, and `top`."""

import inspect
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, get_args

import numpy as np
import typer

from headrace.deploy.admin import Admin, queries

admin = typer.Typer(help="See into a running job, and give it orders.", no_args_is_help=True)

JobDir = Annotated[Path | None, typer.Option(help="The folder of the job.")]
Endpoint = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="That of its server 0.")]
TokenFile = Annotated[
    Path | None, typer.Option(help="For --endpoint: the file `token` in the job's folder.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
_NUMBERS_MAY_BE_NEGATIVE = {"ignore_unknown_options": True}


def _command(name: str, signature: inspect.Signature) -> Callable[..., None]:
    def run(
        *,
        job_dir: JobDir = None,
        endpoint: Endpoint = None,
        token_file: TokenFile = None,
        as_json: AsJson = False,
        **arguments: Any,
    ) -> None:
        answer = getattr(Admin(job_dir, endpoint=endpoint, token_file=token_file), name)(
            **arguments
        )
        if as_json:
            print(json.dumps(answer))
        else:
            from headrace.deploy import tables

            print(tables.shown(name, answer))

    own = map(_for_typer, signature.parameters.values())
    *shared, _ = inspect.signature(run).parameters.values()
    run.__signature__ = inspect.Signature([*own, *shared])  # type: ignore[attr-defined]
    run.__annotations__ = {}
    return run


def _for_typer(parameter: inspect.Parameter) -> inspect.Parameter:
    kind, text = get_args(parameter.annotation)
    form = typer.Option if parameter.kind is parameter.KEYWORD_ONLY else typer.Argument
    return parameter.replace(annotation=Annotated[kind, form(help=text, show_default=False)])


for _name, _query in queries().items():
    if not _query.streams:
        admin.command(
            _name.replace("_", "-"),
            help=_query.function.__doc__,
            context_settings=_NUMBERS_MAY_BE_NEGATIVE,
        )(_command(_name, _query.signature))


@admin.command()
def get(
    name: Annotated[str, typer.Argument(help="A parameter, or a tensor of the optimizer's state.")],
    rows: Annotated[str | None, typer.Option(help="Only these, as in 3,5,10:20.")] = None,
    output: Annotated[Path | None, typer.Option(help="Write them to this .npy file.")] = None,
    job_dir: JobDir = None,
    endpoint: Endpoint = None,
    token_file: TokenFile = None,
    as_json: AsJson = False,
) -> None:
    """A tensor's values, with every shard at one step."""
    job = Admin(job_dir, endpoint=endpoint, token_file=token_file)
    values, step = job.get_with_step(name, None if rows is None else _rows(rows))
    if output:
        with output.open("wb") as file:
            np.save(file, values)
    if as_json:
        about = {"name": name, "step": step, "dtype": values.dtype.name, "shape": values.shape}
        print(json.dumps(about if output else about | {"values": _plain(values)}))
    else:
        print(f"{name}: {values.dtype}{list(values.shape)} at step {step}")
        print(f"written to {output}" if output else values)


@admin.command()
def top(
    once: Annotated[bool, typer.Option("--once", help="Print one view, and end.")] = False,
    job_dir: JobDir = None,
    endpoint: Endpoint = None,
    token_file: TokenFile = None,
) -> None:
    """A live view of the status, with the loss curve. Ctrl-C leaves it."""
    from headrace.deploy.top import watch

    watch(Admin(job_dir, endpoint=endpoint, token_file=token_file), once)


def _rows(text: str) -> Iterator[int]:
    for part in text.split(","):
        found = re.fullmatch(r"\s*(-?\d+)(?::(\d+))?\s*", part)
        if not (found and (rows := range(int(found[1]), int(found[2] or int(found[1]) + 1)))):
            raise ValueError(f"--rows takes numbers and ranges, as in 3,5,10:20, not {part!r}")
        yield from rows


def _plain(values: Any) -> Any:
    """JSON has no NaN, so what is not finite becomes text, as it does in every other answer."""
    plain, odd = values.astype(object), ~np.isfinite(values)
    plain[odd] = values[odd].astype(str)
    return plain.tolist()
