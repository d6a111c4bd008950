"""All that an operator can ask of a running job. To add a query, add a function here.

Those that only look take no session's lock, so a step never holds them up.
"""

import math
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from typing import TYPE_CHECKING, Annotated, Any

from headrace.core.errors import JobError
from headrace.core.graph.values import HASHED
from headrace.proto.admin_pb2 import Rectangle, TableCounts
from headrace.pserver.queries import query

if TYPE_CHECKING:
    from headrace.pserver.coordinator import Coordinator
    from headrace.pserver.models import Model
    from headrace.pserver.server import Server

Answer = dict[str, Any]


@query()
def status(server: "Server") -> Answer:
    """How far the job has come, how each process is doing, and for whom it waits."""
    return server.monitor.status()


@query()
def losses(server: "Server") -> list[Answer]:
    """The loss over the whole job, at up to 1,000 of its steps."""
    log = _model(server).log
    return [{"step": step, "loss": loss} for step, loss in (log.curve[:] if log else ())]


@query(slow=True)
def params(
    server: "Server", *, norms: Annotated[bool, "The norms, which read every weight."] = True
) -> list[Answer]:
    """The parameters in the order of their creation: their norms, and who holds which rows."""
    if not (model := server.current_model()):
        return []
    squares = {}
    if norms and server.coordinator:
        described = server.coordinator.describe(model, server.monitor.answering(), squares=True)
        squares = {k: dict(reply.squares) for k, reply in described.items()}
    placements = model.session.shard.plan.placements.values()
    answer = [placement.described() for placement in placements if placement.is_parameter]
    for entry in answer:
        parts = [squares.get(s["server"], {}).get(entry["name"]) for s in entry["shards"]]
        known = [part for part in parts if part is not None]
        entry["norm"] = sum(known) ** 0.5 if known == parts else None
        for shard, part in zip(entry["shards"], parts, strict=True):
            shard["norm"] = part and part**0.5
    return answer


@query(slow=True)
def tables(server: "Server") -> list[Answer]:
    """The hash tables: their rows and memory, and the ids that they have admitted and evicted."""
    if not (model := server.current_model()):
        return []
    described = _coordinator(server).describe(model, server.monitor.answering())
    fields, answer = TableCounts.DESCRIPTOR.fields_by_name, []
    for name, placement in model.session.shard.plan.placements.items():
        if placement.buckets:
            if silent := placement.rows.keys() - described.keys():
                raise JobError(f"server {min(silent)} does not answer, or has no model yet")
            shards = []
            for k in placement.rows:
                counts = {field: getattr(described[k].tables[name], field) for field in fields}
                shards.append(counts | {"admitted": counts["rows"] + counts["evicted"]})
            totals = {field: sum(shard[field] for shard in shards) for field in shards[0]}
            shards = [{"server": k} | x for k, x in zip(placement.rows, shards, strict=True)]
            answer.append({"name": name, "width": placement.width, **totals, "shards": shards})
    return answer


@query(slow=True, streams=Rectangle.DESCRIPTOR)
def get(
    server: "Server",
    name: Annotated[str, "A parameter, or a tensor of the optimizer's state."],
    *,
    rows: Annotated[list[int], "Only these."] = (),  # type: ignore[assignment]
) -> Iterator[Rectangle]:
    """A tensor's values, with every shard at one step."""
    coordinator, model = _coordinator(server), _model(server)
    tensors = {tensor.name: tensor for tensor in model.description.tensors}
    if name not in tensors:
        raise JobError(f"the job has no tensor {name!r:.200}; {_hint(name, list(tensors))}")
    height, *row_shape = tensors[name].shape
    if height == HASHED:
        if not rows:
            raise JobError(f"{name!r} is a hash table; give the ids that are wanted as its rows")
    elif (stray := next((row for row in rows if not 0 <= row < height), None)) is not None:
        raise JobError(f"{name!r} has no row {stray}: its rows are 0 to {height - 1}")
    step, rectangles = coordinator.read(model, name, rows)
    yield Rectangle(dtype=tensors[name].dtype, shape=[len(rows) or height, *row_shape], step=step)
    yield from rectangles


@query()
def program(
    server: "Server", *, pserver: Annotated[int, "That of this server, not the trainers'."] = -1
) -> str:
    """The program that the trainers run, or that a server does."""
    model = _model(server)
    if pserver == server.index:
        return str(model.session.shard.program)
    coordinator, servers = _coordinator(server), server.control.pservers
    if pserver == -1:
        return coordinator.trainer_program(model)
    if not 0 <= pserver < servers:
        raise JobError(f"the job has no server {pserver}: its servers are 0 to {servers - 1}")
    if text := coordinator.describe(model, [pserver], program=True).get(pserver):
        return str(text.program)
    raise JobError(f"server {pserver} does not answer, or has no model yet")


@query(slow=True)
def stacks(server: "Server") -> list[Answer]:
    """The Python stacks of every thread of every process."""
    return server.monitor.stacks(_coordinator(server).folder)


@query(is_order=True)
def checkpoint(server: "Server") -> Answer:
    """Save now. It answers once the checkpoint is whole."""
    coordinator, model = _coordinator(server), _model(server)
    if not model.keeper:
        raise JobError("the job keeps no checkpoints: it was launched with --keep-checkpoints 0")
    coordinator.checkpoint(halt=False)
    if not (saved := model.keeper.store.whole()):
        raise JobError("there is nothing to save: the job has yet to take its first step")
    return {"step": model.keeper.saved_step, "path": str(saved[-1])}


@query(is_order=True)
def pause(server: "Server") -> Answer:
    """Take no more steps until `resume`, not even after a restart."""
    return {"step": _coordinator(server).set_paused(True)}


@query(is_order=True)
def resume(server: "Server") -> Answer:
    """Go on after `pause`."""
    return {"step": _coordinator(server).set_paused(False)}


@query(is_order=True)
def set_lr(server: "Server", rate: Annotated[float, "0 stops the weights."]) -> Answer:
    """Use this learning rate in place of the script's, on every shard from the same step."""
    if not 0 <= rate < math.inf:
        raise JobError(f"the learning rate must be finite and not negative, not {rate}")
    return {"step": _coordinator(server).set_rate(_model(server), rate), "learning_rate": rate}


@query(is_order=True)
def reset_lr(server: "Server") -> Answer:
    """Go back to the script's learning rate, or to where its schedule has come to."""
    return {"step": _coordinator(server).set_rate(_model(server), None)}


@query(is_order=True)
def stop(server: "Server") -> Answer:
    """Save, and end the job with exit code 0. Launching it again goes on from there."""
    step, model = _coordinator(server).stop(), server.current_model()
    saved = model.keeper.saved_step if model and model.keeper else None
    return {"step": step, "checkpoint_step": saved}


def _model(server: "Server") -> "Model":
    if model := server.current_model():
        return model
    raise JobError("the job is still starting: no trainer has brought a model yet")


def _coordinator(server: "Server") -> "Coordinator":
    if server.coordinator:
        return server.coordinator
    raise JobError("only server 0 of a job that `headrace launch` started can do that")


def _hint(name: str, known: Sequence[str]) -> str:
    close = get_close_matches(name[:200], known, 1)
    return f"did you mean {close[0]!r}?" if close else "`params` lists the parameters"
