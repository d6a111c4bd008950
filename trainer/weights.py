"""A Trainer's weights a stretch at a time, so that no table is ever whole in a trainer."""

import json
import tempfile
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from headrace.core.errors import ProgramError
from headrace.core.ir.program import Program
from headrace.core.ir.slicing import pruned
from headrace.core.ir.variable import Parameter, Variable
from headrace.core.saving.saved import Stretch, TensorType
from headrace.core.saving.weights import open_weights, write_tensors
from headrace.core.scope import Stored
from headrace.core.tables.slots import NOTHING
from headrace.core.tables.stored import Keyed
from headrace.core.transpiler.plan import written_state
from headrace.trainer.forwarded import forwarded
from headrace.trainer.group import Group
from headrace.trainer.peers import Peers
from headrace.trainer.task import Task


def trained(task: Task, group: Group) -> dict[str, Stored]:
    """The parameters and the state that the model writes, without the optimizer's."""
    variables = [*task.program.all_parameters(), *written_state(task.program)]
    return {x.name: forwarded(x, group.read, group.assign) for x in variables}


def stored(
    variables: Iterable[Variable], source: Program, task: Task, group: Group
) -> list[Stored]:
    """Where each is kept. A constant that the loss does not need is made here."""
    known, found = trained(task, group), []
    for x in variables:
        if x.name not in known and isinstance(x, Parameter):
            raise ProgramError(
                f"{x.name!r} is needed, but not by the loss, so it was never trained; if the "
                "model has been built again, make a new Trainer"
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
        self._peers.once(lambda: write_tensors(self._path, self._tensors.values()))

    def restore(self) -> None:
        """An assignment takes rank 0's values, so the others need only know how many there are."""
        counts = self._peers.gather(bytes if self._peers.rank else self._count_stretches)[0]
        for tensor in self._tensors.values():
            if isinstance(tensor, Keyed):
                tensor.clear()
        if self._peers.rank:
            for name, count in json.loads(counts).items():
                rows = NOTHING if self._types[name].is_hashed else range(0)
                for _ in range(count):
                    Stretch(name, rows, NOTHING).write_to(self._tensors[name])
            return
        with open_weights(self._path) as file:
            for stretch in file.stretches(self._types):
                stretch.write_to(self._tensors[stretch.name])

    def _count_stretches(self) -> bytes:
        """This verifies them too."""
        with open_weights(self._path) as file:
            file.check_fits(self._types)
            return json.dumps(Counter(x.name for x in file.stretches(self._types))).encode()
