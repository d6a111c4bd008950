"""A Trainer's weights a stretch at a time, so that no table is ever whole in a trainer."""

import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from headrace.core.errors import ProgramError
from headrace.core.ir.program import Program
from headrace.core.ir.slicing import pruned
from headrace.core.ir.variable import Parameter, Variable
from headrace.core.saving.saved import TensorType
from headrace.core.saving.weights import open_weights, write_weights
from headrace.core.scope import Stored
from headrace.core.transpiler.plan import written_state
from headrace.trainer.forwarded import Forwarded
from headrace.trainer.group import Group
from headrace.trainer.peers import Peers
from headrace.trainer.task import Task


def trained(task: Task, group: Group) -> dict[str, Stored]:
    """The parameters and the state that the model writes, without the optimizer's."""
    variables = [*task.program.all_parameters(), *written_state(task.program)]
    return {x.name: Forwarded(x, group.read, group.assign) for x in variables}


def stored(
    variables: Iterable[Variable], source: Program, task: Task, group: Group
) -> list[Stored]:
    """Where each is kept. A constant that the loss does not need is made here."""
    known, found = trained(task, group), []
    for x in variables:
        if x.name not in known and isinstance(x, Parameter):
            raise ProgramError(
                f"{x.name!r} is needed, but not by the loss, so it was never trained"
            )
        if x.name not in known and x.name not in task.scope.tensors:
            task.executor.run(pruned(source.startup, [x.name]), scope=task.scope)
        found.append(known.get(x.name) or task.scope.tensors[x.name])
    return found


class KeptWeights(ExitStack):
    """Weights to come back to. With no `path` in the job's folder, they last as long as this."""

    def __init__(self, tensors: dict[str, Stored], path: Path | None, peers: Peers) -> None:
        super().__init__()
        self._tensors, self._given, self._peers = tensors, path, peers
        self._types = {name: TensorType.of(tensor) for name, tensor in tensors.items()}

    @property
    def _path(self) -> Path:
        if self._given is None:
            folder = self.enter_context(tempfile.TemporaryDirectory(prefix="headrace-"))
            self._given = Path(folder, "kept.safetensors")
        return self._given

    def keep(self) -> None:
        def write() -> None:
            write_weights(
                self._path,
                self._types,
                lambda name: map(self._tensors[name].read_rows, self._types[name].stretches()),
            )

        self._peers.once(write)

    def restore(self) -> None:
        """An assignment takes rank 0's values, so the others need none."""
        self._peers.once(self._verify)
        if self._peers.rank:
            for name, kind in self._types.items():
                for rows in kind.stretches():
                    self._tensors[name].write_rows(rows, np.empty(0, kind.dtype))
            return
        with open_weights(self._path) as file:
            for name, rows, values in file.stretches(self._types):
                self._tensors[name].write_rows(rows, values.ravel())

    def _verify(self) -> None:
        with open_weights(self._path) as file:
            file.check_fits(self._types)
            file.verify(self._types)
