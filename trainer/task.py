"""What a `Trainer` is to train, as its group needs to know it."""

import os
from dataclasses import dataclass, field
from functools import cached_property

from headrace.core.checkpoint.model import describe, environment
from headrace.core.executor import Executor
from headrace.core.ir import unique_name
from headrace.core.ir.program import Program
from headrace.core.ir.serde import digest
from headrace.core.ir.slicing import pruned
from headrace.core.ir.variable import Variable
from headrace.core.optimizer import Optimizer
from headrace.core.scope import Scope
from headrace.proto.checkpoint_pb2 import Manifest, Model
from headrace.trainer.start import WarmStart

PLANNER = "planner"  # The role in which `headrace plan` runs a script.


class Planned(BaseException):
    """It ends the script of `headrace plan` at its first Trainer."""

    def __init__(self, program: Program) -> None:
        self.program = program


@dataclass(frozen=True)
class Task:
    program: Program
    loss: str
    executor: Executor
    warm_start: WarmStart | None
    checkpoint_seconds: float | None
    keep_checkpoints: int
    scope: Scope = field(default_factory=Scope)

    @cached_property
    def model(self) -> Model:
        forward = pruned(self.program, [self.loss])
        return describe(self.program, digest(forward, forward.startup))

    def manifest(self, trainers: int, pservers: int) -> Manifest:
        """What all of its checkpoints have in common."""
        threads = os.environ.get("OMP_NUM_THREADS", os.cpu_count())
        job = environment(
            trainers=trainers, pservers=pservers, threads=threads, device=self.executor.place
        )
        return Manifest(model=self.model, environment=job)


def training_program(loss: Variable, optimizer: Optimizer, seed: int) -> Program:
    """Only what the loss needs, so that a notebook's cell can build its model more than once."""
    rates = [m.learning_rate for m in optimizer.methods if isinstance(m.learning_rate, Variable)]
    kept = [loss.name, *(rate.name for rate in rates), *(optimizer.parameter_list or ())]
    program = pruned(loss.block.program, kept)
    program.random_seed = program.startup.random_seed = seed
    random_ops = [op for op in program.startup.global_block().ops if op.has_attr("stream")]
    for stream, op in enumerate(random_ops, 1):
        op.set_attr("stream", stream)
    with unique_name.guard("optimizer/"):
        optimizer.minimize(program.global_block().var(loss.name))
    return program
