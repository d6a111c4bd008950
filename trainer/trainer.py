"""`Trainer`: the same script trains alone or under `headrace launch`."""

import math
import sys
import weakref
from collections.abc import Mapping
from types import TracebackType
from typing import Any, Self

import numpy as np

from headrace.core.backends import Place, choose_place
from headrace.core.errors import ProgramError
from headrace.core.executor import Compiled, Executor, Feed
from headrace.core.ir import unique_name
from headrace.core.ir.program import Program
from headrace.core.ir.slicing import pruned
from headrace.core.ir.variable import Variable
from headrace.core.optimizer import Optimizer
from headrace.core.parameters import Parameters
from headrace.core.scope import Scope
from headrace.trainer.group import join_group
from headrace.trainer.metrics import Mean, Metric
from headrace.trainer.progress import Progress
from headrace.trainer.samples import Samples


class Trainer:
    """Trains the parameters that `loss` depends on. The loss's program is left as it is.

    Under a launch every rank must make the same calls of `step`, `fit` and `evaluate`, and the
    same assignments to `parameters`, in the same order. Reading a parameter is free for all.
    """

    def __init__(
        self,
        loss: Variable,
        optimizer: Optimizer,
        *,
        seed: int = 0,
        device: str | Place | None = None,
    ) -> None:
        if not isinstance(loss, Variable) or not isinstance(optimizer, Optimizer):
            raise TypeError(
                "Trainer takes the loss, a Variable, and then an optimizer such as optimizer.Adam()"
            )
        if not 0 <= seed < 1 << 63:
            raise ValueError(f"the seed must be from 0 to 2**63 - 1, not {seed}")
        self._loss, self._seed = loss, seed
        self._executor, self._scope = Executor(choose_place(device)), Scope()
        self._program = _training_program(loss, optimizer, seed)
        self._group = join_group(self._program, self._scope)
        self._leave = weakref.finalize(self, self._group.leave)
        self._executor.run(self._group.program.startup, scope=self._scope)
        self._step = self._executor.compile(self._group.program, loss)
        self._evaluators: dict[tuple[object, ...], tuple[Program, Compiled]] = {}

        self.parameters = Parameters(self._program, self._scope)
        self.rank, self.world_size = self._group.rank, self._group.size
        self.global_step = 0
        if self.rank == 0:
            count = sum(math.prod(self.parameters.get_shape(name)) for name in self.parameters)
            print(
                f"headrace: training {count:,} weights on {self._executor.place}", file=sys.stderr
            )

    def step(self, feed: Feed) -> float:
        """One update, from this trainer's share of a batch. Returns the loss of that share."""
        self._check_open()
        with self._group.call("step"):
            return self._run_step(feed)

    def fit(
        self,
        samples: Any,
        epochs: int = 1,
        batch_size: int = 32,
        *,
        shuffle: bool = True,
        progress: bool = True,
    ) -> list[dict[str, float]]:
        """Train on `samples`, all of which every rank passes. `batch_size` is that of all together.

        Returns each epoch's mean loss. The order of an epoch depends only on the seed and on the
        step that it starts at, so two fits of one epoch equal one fit of two.
        """
        self._check_open()
        _check_positive(epochs=epochs, batch_size=batch_size)
        data = Samples(samples, self._program, [self._loss.name])
        history = []
        described = (
            f"fit({len(data)} samples, epochs={epochs}, batch_size={batch_size}, shuffle={shuffle})"
        )
        with self._group.call(described, needs_all=True):
            for epoch in range(1, epochs + 1):
                order = np.arange(len(data))
                if shuffle:
                    np.random.default_rng([self._seed, self.global_step]).shuffle(order)
                later = (epochs - epoch) * len(data)
                shown = Progress(
                    f"epoch {epoch}/{epochs}", len(data), later, progress and self.rank == 0
                )
                sums = np.zeros(2)  # Of this trainer's losses and samples.
                for size, share, feed in data.shares(order, batch_size, self.rank, self.world_size):
                    sums += self._run_step(feed) * share, share
                    shown.advance(size, sums[0] / max(sums[1], 1))
                loss = float(self._group.all_sum(sums)[0]) / len(data)
                shown.finish(loss)
                history.append({"epoch": epoch, "step": self.global_step, "loss": loss})
        return history

    def evaluate(
        self,
        samples: Any,
        metrics: Mapping[str, Metric | Variable] | None = None,
        batch_size: int = 256,
    ) -> dict[str, float]:
        """Each metric over `samples`, every one counted once. The default is the mean loss."""
        self._check_open()
        _check_positive(batch_size=batch_size)
        asked = (metrics or {"loss": self._loss}).items()
        chosen = {
            name: metric if isinstance(metric, Metric) else Mean(metric) for name, metric in asked
        }
        names = list(dict.fromkeys(x.name for metric in chosen.values() for x in metric.inputs))
        program, compiled = self._evaluator(names)
        data = Samples(samples, program, names)

        sums: dict[str, Any] = dict.fromkeys(chosen, 0.0)
        with self._group.call(
            f"evaluate({len(data)} samples, {', '.join(chosen)})", needs_all=True
        ):
            for _, share, feed in data.shares(
                np.arange(len(data)), batch_size, self.rank, self.world_size
            ):
                fetched = compiled.run(feed, self._scope, self.global_step, self._group.link)
                values = dict(zip(names, map(np.asarray, fetched), strict=True))
                for name, metric in chosen.items():
                    sums[name] += metric.measure(share, *(values[x.name] for x in metric.inputs))
            return {
                name: metric.result(self._group.all_sum(sums[name]))
                for name, metric in chosen.items()
            }

    def close(self) -> None:
        """Stop training; other trainers go on without this one. Parameters can still be read."""
        self._leave()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        if error is not None and not (isinstance(error, SystemExit) and not error.code):
            self._group.abandon(f"this trainer stopped on {error!r}")
        self.close()

    def _run_step(self, feed: Feed) -> float:
        [loss] = self._step.run(feed, self._scope, self.global_step, self._group.link)
        self.global_step += 1
        return float(np.asarray(loss).item())

    def _evaluator(self, names: list[str]) -> tuple[Program, Compiled]:
        source = self._loss.block.program
        key = source.version, *names
        if key not in self._evaluators:
            program = pruned(source, names).clone(for_test=True)
            program.random_seed = self._seed
            if unknown := [
                p.name for p in program.all_parameters() if p.name not in self.parameters
            ]:
                raise ProgramError(
                    f"a metric needs {unknown[0]!r}, but the loss does not, so it was never trained"
                )
            self._evaluators[key] = (
                program,
                self._executor.compile(self._group.reader(program), names),
            )
        return self._evaluators[key]

    def _check_open(self) -> None:
        if not self._leave.alive:
            raise RuntimeError("this Trainer is closed; keep the call inside its `with` block")


def _training_program(loss: Variable, optimizer: Optimizer, seed: int) -> Program:
    """Only what the loss needs, so that a notebook's cell can build its model more than once."""
    rate = [optimizer.learning_rate.name] if isinstance(optimizer.learning_rate, Variable) else []
    program = pruned(loss.block.program, [loss.name, *rate])
    program.random_seed = program.startup.random_seed = seed
    for stream, op in enumerate(
        op for op in program.startup.global_block().ops if op.has_attr("stream")
    ):
        op.set_attr("stream", stream + 1)
    with unique_name.guard("optimizer/"):
        optimizer.minimize(program.global_block().var(loss.name))
    return program


def _check_positive(**counts: int) -> None:
    for name, count in counts.items():
        if not isinstance(count, int | np.integer) or count < 1:
            raise ValueError(f"{name} must be a whole number from 1 up, not {count!r}")
