"""Keeping a restarted script from assigning weights that it has made of the wrong values.

A read that was not kept is answered with later weights. That does no harm to a script that only
logs them, but one that averages them, or comes back to the best, would end with a wrong model.
"""

from hashlib import sha256

import numpy as np

from headrace.core.backends.base import HostArray


class LostReads:
    def __init__(self) -> None:
        self._steps: dict[str, int] = {}  # For each parameter, that of its first such read,
        self._sound: set[bytes] = set()  # and the digests of the right values that it got later.

    def lose(self, name: str, step: int) -> None:
        self._steps.setdefault(name, step)

    def got(self, name: str, value: HostArray) -> None:
        if name in self._steps:
            self._sound.add(_digest(value))

    def spend(self, name: str, step: int) -> None:
        """A covered assignment at the step of the read, as in clipping, is taken to be its use."""
        if self._steps.get(name) == step:
            del self._steps[name]

    def behind(self, name: str, value: HostArray) -> int | None:
        """The step of a lost read that this value of the parameter may come from."""
        step = self._steps.get(name)
        return None if step is None or _digest(value) in self._sound else step


def _digest(value: HostArray) -> bytes:
    return sha256(np.ascontiguousarray(value).data).digest()
