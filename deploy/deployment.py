"""A job as it is handed to a scheduler: what each host gets, and what each runs."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Deployment:
    name: str
    nodes: int
    trainers: int  # This and what follows are for each host.
    cpus: int
    gpus: int
    memory: str | None  # Such as 512M or 16G, in powers of two.
    options: Sequence[str]  # Of `headrace launch`.
    script: Sequence[str]

    def launch(self, *options: str) -> list[str]:
        """The arguments of `headrace` on every host."""
        return ["launch", *options, *self.options, "--", *self.script]
