"""Admin answers as text for people."""

from collections import Counter
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text


def status(answer: dict[str, Any]) -> str:
    lines = [f"{answer['state']}, step {answer['step']}, generation {answer['generation']}"]
    if answer["failure"]:
        lines.append(answer["failure"])
    elif answer["waiting_for"]:
        awaited = ", ".join(map(str, answer["waiting_for"]))
        lines.append(f"waiting for trainer {awaited} in {answer['call'] or 'its script'}")
    return "\n".join(
        [
            *lines,
            _table(["trainer", "state"], [[t["rank"], t["state"]] for t in answer["trainers"]]),
        ]
    )


def params(answer: list[dict[str, Any]]) -> str:
    if not answer:
        return "no trainer has brought a model yet"
    rows, held = [], Counter[int]()
    for parameter in answer:
        for k, shard in enumerate(parameter["shards"]):
            start, stop, step = shard["rows"]
            span = f"{start}:{stop}" + (f":{step}" if step > 1 else "")
            named = ["", ""] if k else [parameter["name"], parameter["shape"]]
            rows.append([*named, shard["server"], span, decimal(shard["bytes"])])
            held[shard["server"]] += shard["bytes"]
    totals = ", ".join(
        f"server {server} holds {decimal(size)}" for server, size in sorted(held.items())
    )
    return f"{_table(['parameter', 'shape', 'server', 'rows', 'size'], rows)}\n{totals}"


def checkpoints(entries: list[dict[str, Any]]) -> str:
    """All of them, and the tensors of the newest sound one."""
    sound = [entry for entry in entries if not entry["damage"]]
    rows = [
        [
            *(entry[field] for field in ("path", "step", "time")),
            decimal(entry["bytes"]),
            "verified",
            f"{'after' if entry['call_finished'] else 'in'} {entry['last_call']}",
        ]
        for entry in sound
    ]
    parts = [entry["damage"] for entry in entries if entry["damage"]]
    if sound:
        tensors = [[t["name"], t["dtype"], t["shape"]] for t in sound[-1]["tensors"]]
        parts += [_table(["checkpoint", "step", "time", "size", "state", "script"], rows)]
        parts += [_table(["tensor", "dtype", "shape"], tensors)]
    return "\n\n".join(parts)


def _table(headings: list[str], rows: list[list[Any]]) -> str:
    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))  # Text, so that a name is never markup.
    console = Console(width=1000)
    with console.capture() as captured:
        console.print(table)
    return captured.get().rstrip()
