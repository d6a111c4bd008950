"""Admin answers as text for people."""

import json
from collections import Counter
from collections.abc import Callable
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

Answer = dict[str, Any]
_HEADINGS = "data", "compute", "network", "waiting"


def shown(query: str, answer: Any) -> str:
    """A query with no form of its own gets one that follows from the shape of its answer."""
    if query in _FORMS:
        return _FORMS[query](answer)
    if isinstance(answer, dict):
        return "\n".join(f"{key}: {_cell(value)}" for key, value in answer.items())
    if isinstance(answer, list) and all(isinstance(row, dict) for row in answer):
        keys = list(dict.fromkeys(key for row in answer for key in row))
        return _table(keys, [[row.get(key) for key in keys] for row in answer]) or "none"
    return answer if isinstance(answer, str) else json.dumps(answer)


def summary(status: Answer) -> str:
    figures = {
        "epoch": "epoch {}",
        "loss": "loss {}",
        "learning_rate": "learning rate {}",
        "samples_per_second": "{} samples/s",
    }
    known = [form.format(_cell(status[k])) for k, form in figures.items() if status[k] is not None]
    step, when = status["checkpoint_step"], status["checkpoint_time"]
    saved = "no checkpoint yet" if step is None else f"last checkpoint at step {step:,}"
    lines = [
        ", ".join([status["state"], f"step {status['step']:,}", *known]),
        f"{saved}{f' ({when})' if when else ''}, "
        f"restarts {status['restarts']}, skipped steps {status['skipped_steps']:,}",
    ]
    if staleness := status["staleness"]:
        lines.append("async, staleness {mean:.2f}, at most {most} of {limit}".format(**staleness))
    if status["failure"]:
        lines.append(status["failure"])
    elif stall := status["stall"]:
        awaited, call = ", ".join(stall["waiting_for"]), status["call"]
        lines.append(
            f"waiting for {awaited} since {stall['since']} ({stall['seconds']:,.0f} s)"
            + (f", in {call}" if call else "")
        )
    return "\n".join(lines)


def processes(status: Answer) -> str:
    rows = [
        [
            *(f"{role} {p['rank']}", p["state"], p["host"], str(p["pid"] or "-")),
            p["memory"] and decimal(p["memory"]),
            *(p["split"] and f"{p['split'][heading]:.0%}" for heading in _HEADINGS),
        ]
        for role in ("trainer", "pserver")
        for p in status[f"{role}s"]
    ]
    return _table(["process", "state", "host", "pid", "memory", *_HEADINGS], rows)


def params(answer: list[Answer]) -> str:
    if not answer:
        return "no trainer has brought a model yet"
    held = Counter[int]()
    for shard in (shard for parameter in answer for shard in parameter["shards"]):
        held[shard["server"]] += shard["bytes"]
    totals = ", ".join(
        f"server {server} holds {decimal(size)}" for server, size in sorted(held.items())
    )
    if any(parameter["shape"][0] is None for parameter in answer):
        totals += "; for the memory of hash tables, see `headrace admin tables`"
    return f"{_placement(answer)}\n{totals}"


def hash_tables(answer: list[Answer]) -> str:
    counts, rows = ["rows", "admitted", "evicted", "pending", "forgotten"], []
    for table in answer:
        for part in (table, *(table["shards"] if len(table["shards"]) > 1 else ())):
            named = (
                [table["name"], table["width"], "all"]
                if part is table
                else ["", "", part["server"]]
            )
            rows.append([*named, decimal(part["bytes"]), *(f"{part[key]:,}" for key in counts)])
    headings = ["table", "width", "server", "memory", *counts]
    return _table(headings, rows) if rows else "the job has no hash tables"


def plan(answer: Answer) -> str:
    parts, step = ["weights", "optimizer", "gradients", "bytes"], answer["step"]
    memory = [[s["rank"], *(decimal(s[part]) for part in parts)] for s in answer["pservers"]]
    traffic = [
        f"In each step, each trainer pulls {decimal(step['pulled'])} "
        f"and pushes {decimal(step['pushed'])}",
        *(
            f"  and moves {decimal(size)} for each distinct row of {name} in its batch"
            for name, size in step["per_row"].items()
        ),
        *(
            f"Each row of {name} takes about {decimal(size)} more of a server's memory"
            for name, size in answer["hash_tables"].items()
        ),
    ]
    servers = _table(["server", *parts[:-1], "in all"], memory)
    return "\n\n".join([_placement(answer["parameters"]), servers, "\n".join(traffic)])


def stacks(answer: list[Answer]) -> str:
    return "\n\n".join(
        f"{p['role']} {p['rank']}" + (f":\n{p['stacks']}" if p["stacks"] else f": {p['problem']}")
        for p in answer
    )


def stopped(answer: Answer) -> str:
    if not answer["step"] and answer["checkpoint_step"] is None:
        return "stopping before training has begun or resumed; any earlier checkpoints stay"
    saved = "nothing" if answer["checkpoint_step"] is None else f"step {answer['checkpoint_step']}"
    return f"stopping at step {answer['step']}; {saved} is saved"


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
        tensors = [[t["name"], t["dtype"], _saved_shape(t)] for t in sound[-1]["tensors"]]
        parts += [_table(["checkpoint", "step", "time", "size", "state", "script"], rows)]
        parts += [_table(["tensor", "dtype", "shape"], tensors)]
    return "\n\n".join(parts)


_FORMS: dict[str, Callable[[Any], str]] = {
    "status": lambda answer: f"{summary(answer)}\n\n{processes(answer)}",
    "params": params,
    "tables": hash_tables,
    "stacks": stacks,
    "checkpoint": "step {step} is saved in {path}".format_map,
    "pause": "paused at step {step}".format_map,
    "resume": "going on from step {step}".format_map,
    "set_lr": "from step {step} the learning rate is {learning_rate:g}".format_map,
    "reset_lr": "from step {step} the learning rate is the script's".format_map,
    "stop": stopped,
}


def _placement(parameters: list[Answer]) -> str:
    rows, norms = [], ["norm"] * any(p.get("norm") is not None for p in parameters)
    for parameter in parameters:
        named = [parameter[key] for key in ("name", "shape", *norms)]
        for shard in parameter["shards"]:
            held = ["by hash", "grows"]
            if shard["rows"]:
                start, stop, step = shard["rows"]
                held = [f"{start}:{stop}" + f":{step}" * (step > 1), decimal(shard["bytes"])]
            rows.append([*named, shard["server"], *held])
            named = [""] * len(named)
    return _table(["parameter", "shape", *norms, "server", "rows", "size"], rows)


def _saved_shape(tensor: Answer) -> str:
    return f"{tensor['shape']}" + (f", {tensor['rows']:,} rows" if "rows" in tensor else "")


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"
    return "-" if value is None else str(value)


def _table(headings: list[str], rows: list[list[Any]]) -> str:
    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(_cell(cell)) for cell in row))  # Text, so that a name is never markup.
    console = Console(width=1000)
    with console.capture() as captured:
        console.print(table)
    return "\n".join(line.rstrip() for line in captured.get().splitlines()).rstrip()
