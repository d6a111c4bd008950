"""The parameter dict."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from headrace.core.errors import ProgramError
from headrace.core.ir.defaults import default_main_program
from headrace.core.ir.program import Program
from headrace.core.saving.saved import AnyPath, TensorType, as_path
from headrace.core.scope import Scope, Stored, global_scope
from headrace.core.tables.rows_by_id import RowsById
from headrace.core.tables.stored import Keyed


class Parameters(Mapping[str, Any]):
    """A model's parameters by name, in the order of their creation.

    The order matters because sharding depends on it. Each trainer works out which server holds
    which rows by walking this dict, and they all agree only since it is the same everywhere.
    Unlike the order of names, it is not disturbed by renaming a layer or by adding one at the end.

    Values are read-only copies. Change one by assigning to its name. A hash table is never
    whole, so its value is a `RowsById`, which reads and assigns the rows of given ids.
    """

    def __init__(self, program: Program | None = None, scope: Scope | None = None) -> None:
        program = program or default_main_program()
        parameters = program.all_parameters()
        self._types = {parameter.name: TensorType.of(parameter) for parameter in parameters}
        self._state = {x.name for x in program.list_vars() if x.persistable}
        self._shapes = {name: kind.shape for name, kind in self._types.items()}
        self._scope = scope or global_scope()

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)

    def __contains__(self, name: object) -> bool:
        return name in self._shapes

    def __getitem__(self, name: str) -> Any:
        if isinstance(stored := self._stored(name), Keyed):
            return RowsById(stored)
        value = np.asarray(stored)
        value.flags.writeable = False  # Changing the copy would silently change nothing.
        return value

    def __setitem__(self, name: str, value: ArrayLike) -> None:
        self._stored(name).set(value)

    def get(self, name: str) -> Any:  # type: ignore[override]
        """Unlike a dict's, it raises KeyError for an unknown name."""
        return self[name]

    def set(self, name: str, value: ArrayLike) -> None:
        self[name] = value

    def save(self, path: AnyPath) -> None:
        """Write them to a safetensors file, which keeps their order."""
        from headrace.core.saving.weights import write_tensors

        write_tensors(as_path(path), map(self._stored, self))

    def load(self, path: AnyPath, partial: bool = False) -> list[str]:
        """Assign those of a safetensors file or an exported model, and return their names.

        If any is damaged or misshapen, none changes. Names that only one side has are refused
        too, unless `partial`.
        """
        from headrace.core.saving.opening import open_saved

        with open_saved(as_path(path)) as saved:
            shared = {name: kind for name, kind in self._types.items() if name in saved.types}
            wanted = shared if partial and shared else self._types
            saved.check_fits(wanted, others=None if partial else self._state)
            targets = {name: self._stored(name) for name in wanted}
            saved.verify(wanted)
            for name, target in targets.items():
                if isinstance(target, Keyed):
                    target.clear()
                    for stretch in saved.stretches([name]):
                        stretch.write_to(target)
                else:
                    target.set(saved.read(name))
        return list(wanted)

    def get_shape(self, name: str) -> tuple[int, ...]:
        if name not in self._shapes:
            raise KeyError(f"there is no parameter {name!r}; there are {', '.join(self)}")
        return self._shapes[name]

    def _stored(self, name: str) -> Stored:
        self.get_shape(name)
        if stored := self._scope.find_var(name):
            return stored
        raise ProgramError(f"{name!r} has no value yet; run the startup program first")

    def __repr__(self) -> str:
        return f"Parameters({self._shapes})"
