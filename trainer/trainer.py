"""`Trainer`: the same script trains alone or under `headrace launch`."""

import math
import os
import threading
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np

from headrace.core.backends import Place, choose_place
from headrace.core.errors import ProgramError
from headrace.core.executor import Compiled, Executor, Feed
from headrace.core.ir.program import Program
from headrace.core.ir.slicing import pruned
from headrace.core.ir.variable import Variable
from headrace.core.job import KEEP_CHECKPOINTS, ROLE
from headrace.core.notices import say
from headrace.core.optimizer import Optimizer
from headrace.core.optimizer.notices import costly_tables
from headrace.core.parameters import Parameters
from headrace.core.scope import Scope
from headrace.core.transpiler.trainer_side import leaving_state_alone
from headrace.proto.journal_pb2 import Share
from headrace.trainer.calls import Calls
from headrace.trainer.forwarded import Forwarded
from headrace.trainer.group import Group
from headrace.trainer.local import LocalGroup
from headrace.trainer.metrics import Mean, Metric
from headrace.trainer.progress import Progress
from headrace.trainer.samples import Samples
from headrace.trainer.start import WarmStart
from headrace.trainer.task import Task, training_program

History = list[dict[str, float]]
AnyPath = str | os.PathLike[str]


class Trainer:
    """Trains the parameters that `loss` depends on. The loss's program is left as it is.

    Under a launch every rank must make the same calls of `step`, `fit` and `evaluate`, and the
    same assignments to `parameters`, in the same order. Reading a parameter is free for all.

    Alone, it keeps checkpoints in `job_dir` and resumes from them. Under a launch, that folder and
    the two options after it are the launcher's.

    `init_from` is another job's folder or checkpoint, to take the weights, the optimizer's state
    and the step from. What does not match must be listed in `skip` (names or patterns), `rename`
    (from old names to new) or `grow` (parameters that have gained rows).
    """

    def __init__(
        self,
        loss: Variable,
        optimizer: Optimizer,
        *,
        seed: int = 0,
        device: str | Place | None = None,
        job_dir: AnyPath | None = None,
        checkpoint_seconds: float | None = None,
        keep_checkpoints: int = KEEP_CHECKPOINTS,
        init_from: AnyPath | None = None,
        skip: Iterable[str] = (),
        rename: Mapping[str, str] | None = None,
        grow: Iterable[str] = (),
    ) -> None:
        if not isinstance(loss, Variable) or not isinstance(optimizer, Optimizer):
            raise TypeError(
                "Trainer takes the loss, a Variable, and then an optimizer such as optimizer.Adam()"
            )
        if not 0 <= seed < 1 << 63:
            raise ValueError(f"the seed must be from 0 to 2**63 - 1, not {seed}")
        if keep_checkpoints < 0 or not (checkpoint_seconds or 0) >= 0:
            raise ValueError("keep_checkpoints and checkpoint_seconds cannot be negative")
        warm = None
        if init_from is not None:
            warm = WarmStart(_path(init_from), _listed(skip), rename or {}, _listed(grow))
        program, executor = training_program(loss, optimizer, seed), Executor(choose_place(device))
        self._loss, self._seed = loss, seed
        self._task = Task(program, loss.name, executor, warm, checkpoint_seconds, keep_checkpoints)
        self._group = _join(self._task, None if job_dir is None else _path(job_dir))
        self._calls = Calls(self._group)
        self._open = weakref.finalize(self, _finalise, self._group)
        self._evaluators: dict[tuple[object, ...], tuple[Program, Compiled]] = {}
        self.rank, self.world_size = self._group.rank, self._group.size

        scope = Scope()
        for parameter in program.all_parameters():
            scope.tensors[parameter.name] = Forwarded(
                parameter, self._calls.read, self._calls.assign
            )
        self.parameters = Parameters(program, scope)
        if self.rank == 0:
            count = sum(math.prod(self.parameters.get_shape(name)) for name in self.parameters)
            for line in (
                f"training {count:,} weights on {executor.place}",
                *self._group.start.news,
                *costly_tables(program),
            ):
                say(line)

    @property
    def global_step(self) -> int:
        """The steps taken so far. In a script that has started again, so far in the script."""
        return self._calls.step

    @property
    def skipped_steps(self) -> int:
        """Those of the job's steps that changed nothing, because a gradient was not finite."""
        return self._calls.skipped

    def step(self, feed: Feed) -> float:
        """One update, from this trainer's share of a batch. Returns the loss of that share."""
        self._check_open()
        return self._calls.take_step(feed)

    def fit(
        self,
        samples: Any,
        epochs: int = 1,
        batch_size: int = 32,
        *,
        shuffle: bool = True,
        progress: bool = True,
    ) -> History:
        """Train on `samples`, all of which every rank passes. `batch_size` is that of all together.

        Returns each epoch's mean loss. The order of an epoch depends only on the seed and on the
        step that it starts at, so two fits of one epoch equal one fit of two.
        """
        self._check_open()
        _check_positive(epochs=epochs, batch_size=batch_size)
        data = Samples(samples, self._task.program, [self._loss.name])

        def train(earlier: History | None, steps_done: int) -> History:
            history = earlier or []
            for epoch in range(len(history) + 1, epochs + 1):
                order = np.arange(len(data))
                if shuffle:
                    first_step = self.global_step - steps_done
                    np.random.default_rng([self._seed, first_step]).shuffle(order)
                order, steps_done = order[steps_done * batch_size :], 0
                later, visible = (epochs - epoch) * len(data), progress and self.rank == 0
                shown = Progress(f"epoch {epoch}/{epochs}", len(order), later, visible)
                for size, share, feed in data.shares(order, batch_size, self.rank, self.world_size):
                    self._calls.run_step(feed, Share(samples=share, epoch=epoch))
                    shown.advance(size, self._mean_loss(exact=False))
                loss = self._mean_loss(exact=True)
                if len(order):
                    shown.finish(loss)
                history.append({"epoch": epoch, "step": self.global_step, "loss": loss})
                self._calls.note(history)
            return history

        arguments = {"epochs": epochs, "batch_size": batch_size, "shuffle": bool(shuffle)}
        result: History = self._calls.make("fit", self._identity(data) | arguments, train)
        return result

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
        data, group = Samples(samples, program, names), self._group

        def measure(earlier: object, steps_done: int) -> dict[str, float]:
            sums: dict[str, Any] = dict.fromkeys(chosen, 0.0)
            order = np.arange(len(data))
            for _, share, feed in data.shares(order, batch_size, self.rank, self.world_size):
                fetched = compiled.run(feed, self._task.scope, self.global_step, group.link)
                values = dict(zip(names, map(np.asarray, fetched), strict=True))
                for name, metric in chosen.items():
                    sums[name] += metric.measure(share, *(values[x.name] for x in metric.inputs))
            joined = {name: np.frombuffer(group.joined(sums[name].tobytes())) for name in chosen}
            totals = {name: x.reshape(group.size, -1).sum(0) for name, x in joined.items()}
            return {name: float(m.result(totals[name])) for name, m in chosen.items()}

        listed = ", ".join(f"{name}: {type(metric).__name__}" for name, metric in chosen.items())
        arguments = self._identity(data) | {"metrics": listed, "of": ", ".join(names)}
        result: dict[str, float] = self._calls.make("evaluate", arguments, measure)
        return result

    def close(self) -> None:
        """Stop training; other trainers go on without this one. Parameters can still be read."""
        self._close(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self._close(None if isinstance(error, SystemExit) and not error.code else error)

    def _close(self, error: BaseException | None) -> None:
        if self._open.detach():
            self._calls.stop()
            self._group.close(error)

    def _mean_loss(self, exact: bool) -> float:
        tally = self._group.tally(exact)
        return tally.loss / tally.samples if tally.samples else math.nan

    def _identity(self, data: Samples) -> dict[str, object]:
        """What shows other ranks, and a later run, that the data is the same."""
        compared = self._group.store or self.world_size > 1
        return {"samples": len(data), "data": f"{data.checksum():08x}" if compared else ""}

    def _evaluator(self, names: list[str]) -> tuple[Program, Compiled]:
        source = self._loss.block.program
        key = source.version, *names
        if key not in self._evaluators:
            program = leaving_state_alone(pruned(source, names).clone(for_test=True))
            program.random_seed = self._seed
            if unknown := [
                p.name for p in program.all_parameters() if p.name not in self.parameters
            ]:
                raise ProgramError(
                    f"a metric needs {unknown[0]!r}, but the loss does not, so it was never trained"
                )
            compiled = self._task.executor.compile(self._group.reader(program), names)
            self._evaluators[key] = program, compiled
        return self._evaluators[key]

    def _check_open(self) -> None:
        if not self._open.alive:
            raise RuntimeError("this Trainer is closed; keep the call inside its `with` block")


def _join(task: Task, job_dir: Path | None) -> Group:
    if os.environ.get(ROLE) != "trainer":
        return LocalGroup(task, job_dir)
    from headrace.trainer.launched import LaunchedGroup  # Local mode never imports gRPC.

    group = LaunchedGroup(task)
    if group.rank == 0 and job_dir and job_dir.resolve() != group.job_dir:
        say(f"the checkpoints are the launcher's, in {group.job_dir}, and not in {job_dir}")
    return group


def _finalise(group: Group) -> None:
    """For a Trainer that nobody has closed. During `atexit`, the main thread counts as dead."""
    if threading.main_thread().is_alive():
        group.close()
    else:
        group.exit()


def _path(path: AnyPath) -> Path:
    return Path(path).expanduser().absolute()


def _listed(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _check_positive(**counts: int) -> None:
    for name, count in counts.items():
        if not isinstance(count, int | np.integer) or count < 1:
            raise ValueError(f"{name} must be a whole number from 1 up, not {count!r}")
