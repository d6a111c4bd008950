"""What every server does at the word of server 0's coordinator."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import psutil

from headrace.core.backends.base import HostArray
from headrace.core.checkpoint.reading import Held
from headrace.core.errors import JobError, PeerLost
from headrace.core.tables.slots import are_in
from headrace.core.tables.stored import Column
from headrace.proto import admin_pb2 as pb
from headrace.pserver.models import Model

if TYPE_CHECKING:
    from headrace.pserver.server import Server

SHARDS = pb.DESCRIPTOR.services_by_name["Shards"]
_RECTANGLE_BYTES = 2 << 20  # Other gRPC clients refuse messages of more than 4 MiB.


def shard_answers(server: Server) -> dict[str, Any]:
    def check_generation(generation: int) -> None:
        if generation != server.control.generation:
            raise PeerLost(f"server {server.index} belongs to another generation")

    def model_of(request: pb.HoldRequest) -> Model:
        check_generation(request.generation)
        if (model := server.models.get(request.model)) is None:
            raise PeerLost(f"server {server.index} has no such model in this generation")
        return model

    def held(model: Model) -> pb.Position:
        version, step = model.session.hold()
        if version < 0:
            raise PeerLost(f"server {server.index} failed in the middle of a step")
        return pb.Position(version=version, step=step)

    def act(request: pb.ActRequest) -> pb.ActReply:
        model, written = model_of(request.of), None
        with model.session.at(request.version, request.keep_holding):
            if request.save and model.writer and model.store:
                journal = model.session.journal
                past = journal.message.SerializeToString() if journal else None
                written = model.writer.snapshot(model.store.draft(request.save), past)
            model.retired |= request.retire
            if model.log:
                model.log.end_line()
        if model.log and request.retire:
            model.log.close()
        elif model.log:
            model.log.write()  # Before the checkpoint is whole, and before the job can end.
        return pb.ActReply(parts=written() if written else [])

    def read(request: pb.ReadRequest) -> Iterator[pb.Rectangle]:
        model = model_of(request.at.of)
        with model.session.at(request.at.version, request.at.keep_holding):
            mine = model.tensors.get(request.name)
            copy = _copy(mine, request.rows) if mine else None
        yield pb.Rectangle()
        yield from _rectangles(*copy) if copy else ()

    def obey(request: pb.ObeyRequest) -> pb.ObeyReply:
        check_generation(request.generation)
        models = server.obey(request.orders)
        return pb.ObeyReply(held={m.number: held(m) for m in models if request.orders.paused})

    def describe(request: pb.DescribeRequest) -> pb.Description:
        check_generation(request.of.generation)
        if (model := server.models.get(request.of.model)) is None:
            return pb.Description()
        shard = model.session.shard
        counts = {name: held.column.table.counts() for name, held in shard.tables.items()}
        return pb.Description(
            has_model=True,
            squares={name: shard.squares(name) for name in shard.held if request.squares},
            tables={name: pb.TableCounts(**found) for name, found in counts.items()},
            program=str(shard.program) if request.program else "",
        )

    return {
        "Hold": lambda request: held(model_of(request)),
        "Act": act,
        "Read": read,
        "Obey": obey,
        "Describe": describe,
    }


def _copy(held: Held, wanted: Sequence[int]) -> tuple[range | HostArray, HostArray]:
    """Where in the answer this server's rows go, and those rows. With none wanted, all are."""
    if isinstance(held.tensor, Column):
        keys = np.array(wanted, np.int64)
        places = np.flatnonzero(are_in(keys, held.rows, held.tensor.table.limits.buckets))
        return places, held.tensor.look(keys[places]).reshape(-1, held.tensor.dims[1])
    matrix, own = held.tensor.array.reshape(len(held.rows), -1), held.rows
    local, rest = np.divmod(np.array(wanted, np.int64) - own.start, own.step)
    places = np.flatnonzero((rest == 0) & (local >= 0) & (local < len(own)))
    size = (len(places) if wanted else len(own)) * matrix[0].nbytes
    if size > _RECTANGLE_BYTES and size > psutil.virtual_memory().available / 2:
        raise JobError(
            f"a server has no room for a copy of its {size / 1e9:,.1f} GB of "
            f"{held.tensor.name!r}; ask for fewer rows"
        )
    return (places, matrix[local[places]]) if wanted else (own, matrix.copy())


def _rectangles(places: range | HostArray, matrix: HostArray) -> Iterator[pb.Rectangle]:
    width = _RECTANGLE_BYTES // matrix.itemsize
    height = max(_RECTANGLE_BYTES // (matrix.shape[1] * matrix.itemsize + 8), 1)
    for top in range(0, len(matrix), height):
        for left in range(0, matrix.shape[1], width):
            data = matrix[top : top + height, left : left + width].tobytes()
            yield pb.Rectangle(places=places[top : top + height], first_column=left, data=data)
