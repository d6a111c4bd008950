"""`Trainer`: the same script trains alone or under `headrace launch`."""

import math
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from headrace.core.backends import Place, choose_place
from headrace.core.executor import Executor, Feed
from headrace.core.ir.program import Program
from headrace.core.ir.variable import Variable
from headrace.core.job import KEEP_CHECKPOINTS, ROLE
from headrace.core.notices import say
from headrace.core.optimizer import Optimizer
from headrace.core.optimizer.notices import costly_tables
from headrace.core.parameters import Parameters
from headrace.core.saving.folder import write_model
from headrace.core.saving.inference import (
    Inference,
    Outputs,
    for_inference,
    names_in,
    needed_inputs,
)
from headrace.core.saving.saved import AnyPath, as_path
from headrace.core.scope import Scope
from headrace.core.shares import share_notice
from headrace.core.tensors import LoDTensor
from headrace.core.transpiler.trainer_side import leaving_state_alone
from headrace.trainer import scoring
from headrace.trainer.callbacks import Callback, History, Pause
from headrace.trainer.calls import Calls
from headrace.trainer.fitting import Fit
from headrace.trainer.forwarded import forwarded
from headrace.trainer.group import Group
from headrace.trainer.local import LocalGroup
from headrace.trainer.metrics import Mean, Metric
from headrace.trainer.metrics.base import Goal
from headrace.trainer.peers import Peers
from headrace.trainer.samples import Reading, check_positive
from headrace.trainer.sources import Batches, Source
from headrace.trainer.start import WarmStart
from headrace.trainer.task import PLANNER, Planned, Task, training_program
from headrace.trainer.weights import KeptWeights, stored, trained

Metrics = Mapping[str, Metric | Variable]
_BATCH_SIZE = 256  # Where nothing is trained.


class Trainer:
    """Trains the parameters that `loss` depends on. The loss's program is left as it is.

    Under a launch every rank must make the same calls of its methods, and the same assignments to
    `parameters`, in the same order. Reading a parameter is free for all.

    Alone, it keeps checkpoints in `job_dir` and resumes from them. Under a launch, that folder and
    the two options after it are the launcher's.

    `init_from` is another job's folder or checkpoint, to take the weights, the optimizer's state
    and the step from. What does not match must be listed in `skip` (names or patterns), `rename`
    (from old names to new), `grow` (parameters that have gained rows) or `redefine` (fields of
    `headrace.data` that now read their columns differently).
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
        redefine: Iterable[str] = (),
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
            warm = WarmStart(as_path(init_from), _listed(skip), rename or {}, _listed(grow))
        program = training_program(loss, optimizer, seed)
        if os.environ.get(ROLE) == PLANNER:  # Before the device, which this host may lack.
            raise Planned(program)
        executor = Executor(choose_place(device))
        self._loss, self._seed, self._redefine = loss, seed, _listed(redefine)
        self._task = Task(program, loss.name, executor, warm, checkpoint_seconds, keep_checkpoints)
        self._group = _join(self._task, None if job_dir is None else as_path(job_dir))
        self._calls = Calls(self._group)
        self._open = weakref.finalize(self, _finalise, self._group)
        self._scorers: dict[tuple[object, ...], tuple[Inference, scoring.Run]] = {}
        self._reading = Reading()  # That of the last source that was fitted.
        self.rank, self.world_size = self._group.rank, self._group.size
        self._peers = Peers(self.rank, self.world_size, self._group.joined)

        scope = Scope()
        for parameter in program.all_parameters():
            scope.tensors[parameter.name] = forwarded(
                parameter, self._calls.read, self._calls.assign
            )
        self.parameters = Parameters(program, scope)
        if self.rank == 0:
            for line in (
                f"training {_size_of(program)} on {executor.place}",
                *self._group.start.news,
                *costly_tables(program),
                *(share_notice(loss) if self.world_size > 1 else ()),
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
        validation: Any = None,
        metrics: Metrics | None = None,
        callbacks: Iterable[Callable[[Pause], object]] = (),
        pause_every: int | None = None,
        shuffle: bool = True,
        progress: bool = True,
    ) -> History:
        """Train on `samples`, which every rank passes whole. `batch_size` is that of all together.

        It pauses after each epoch, and after each `pause_every` of its steps, to take `metrics` on
        `validation` and call `callbacks`. The history has an entry for each pause. The order of an
        epoch depends only on the seed and on the step that it starts at, so two fits of one epoch
        equal one fit of two.
        """
        self._check_open()
        check_positive(epochs=epochs, batch_size=batch_size)
        program = self._task.program
        reading = self._reading.of(samples)
        data = reading.batches(samples, program, needed_inputs(program, [self._loss.name]))
        arguments = self._identity(data)
        arguments |= {"epochs": epochs, "batch_size": batch_size, "shuffle": bool(shuffle)}
        if pause_every is not None:
            check_positive(pause_every=pause_every)
            arguments["pause_every"] = pause_every

        goals: dict[str, Goal | None] = {"loss": "min"}
        validate: Callable[[], dict[str, float]] = dict
        if isinstance(validation, float):
            raise TypeError("validation is samples, not a share; hold some back, as split does")
        if validation is not None:
            chosen = self._metrics(metrics)
            identity, validate = self._evaluation(
                validation, reading, chosen, max(batch_size, _BATCH_SIZE)
            )
            arguments |= {f"validation {key}": value for key, value in identity.items()}
            goals |= {f"val_{name}": metric.goal for name, metric in chosen.items()}
        elif metrics:
            raise ValueError("fit takes its metrics on validation samples, but was given none")
        if listed := [callbacks] if callable(callbacks) else list(callbacks):
            arguments["callbacks"] = ", ".join(type(callback).__name__ for callback in listed)
        for callback in listed:
            if isinstance(callback, type) or not callable(callback):
                raise TypeError(f"a callback is a Callback or a function, not {callback!r}")
            if isinstance(callback, Callback):
                callback.start(goals)

        if self.global_step == self._group.start.step:
            self._group.start.check_fields(data, self._redefine)
        self._reading = reading
        return Fit(
            data=data,
            epochs=int(epochs),
            batch_size=int(batch_size),
            seed=self._seed if shuffle else None,
            pause_every=pause_every and int(pause_every),
            validate=validate,
            callbacks=listed,
            pause=partial(Pause, self),
            kept=KeptWeights(trained(self._task, self._group), self._calls.file(), self._peers),
            visible=progress and self.rank == 0,
            calls=self._calls,
            group=self._group,
            peers=self._peers,
        ).make(arguments)

    def evaluate(
        self, samples: Any, metrics: Metrics | None = None, batch_size: int = _BATCH_SIZE
    ) -> dict[str, float]:
        """Each metric over `samples`, every one counted once. The default is the mean loss."""
        self._check_open()
        check_positive(batch_size=batch_size)
        arguments, measure = self._evaluation(
            samples, self._reading, self._metrics(metrics), batch_size
        )
        return dict(self._calls.look("evaluate", arguments, measure))

    def predict(
        self,
        samples: Any,
        outputs: Outputs,
        batch_size: int = _BATCH_SIZE,
        *,
        to: AnyPath | None = None,
        keep: Sequence[str] = (),
    ) -> Any:
        """An output for each sample, in their order and on every rank; for a list, a list.

        Each is an array or, if it is sequences, a LoDTensor. Rows from `headrace.data` can go `to`
        a Parquet file instead, beside their columns `keep`.
        """
        self._check_open()
        check_positive(batch_size=batch_size)
        names = names_in(self._loss.block.program, outputs)
        model, run = self._scorer(outputs if isinstance(outputs, Mapping) else names)
        names = model.outputs
        data = self._reading.batches(samples, model.program, model.inputs)
        path = None if to is None else as_path(to)
        file, values = None if path else self._calls.file(), dict[str, LoDTensor]()

        def work() -> None:
            values.update(scoring.predict(run, data, batch_size, self._peers, path, keep))
            if file:
                self._peers.once(lambda: scoring.remember(values, file))

        arguments = self._identity(data) | {"of": ", ".join(names), "to a file": bool(path)}
        self._calls.look("predict", arguments, work, again=True)
        found = scoring.recall(file) if file and not values else values
        single = len(names) == 1 and isinstance(outputs, Variable | str | Mapping)
        return scoring.as_returned(found, names, single)

    def export(self, path: AnyPath, outputs: Outputs, *, dataset: Source | None = None) -> None:
        """Write what computes `outputs`, with its weights, to a folder that `load` reads.

        A dict gives the outputs names, for the columns of predictions and for ONNX.
        Every rank calls it, and rank 0 writes it. It replaces an earlier export at one stroke.
        It carries the fields of `dataset`, which by default is the last one that was fitted.
        """
        self._check_open()
        if dataset is not None and not isinstance(dataset, Source):
            raise TypeError(f"dataset must be a data.Dataset, not {type(dataset).__name__}")
        model, folder = self._inference(outputs), as_path(path)
        tensors = stored(model.weights, self._loss.block.program, self._task, self._group)
        write = partial(write_model, folder, model, tensors, self._reading.of(dataset).mapping)
        arguments: dict[str, object] = {"of": ", ".join(model.outputs)}
        self._calls.look("export", arguments, partial(self._peers.once, write), again=True)
        if self._calls.is_outdated and self.rank == 0 and not folder.exists():
            say(f"WARNING: {folder} is not written: the job has trained on since this export")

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

    def _identity(self, data: Batches) -> dict[str, object]:
        """Alone and with no checkpoints, there is nobody to compare it with."""
        return dict(data.identity()) if self._group.store or self.world_size > 1 else {}

    def _metrics(self, metrics: Metrics | None) -> dict[str, Metric]:
        wrong = TypeError("metrics are a dict, such as {'auc': metrics.AUC(p, label)}")
        if metrics is not None and not isinstance(metrics, Mapping):
            raise wrong
        chosen = {}
        for name, x in (metrics or {"loss": self._loss}).items():
            if not isinstance(x, Metric | Variable):
                raise wrong
            chosen[name] = x if isinstance(x, Metric) else Mean(x)
            if x is self._loss:
                chosen[name].goal = "min"
        return chosen

    def _evaluation(
        self, samples: Any, reading: Reading, metrics: Mapping[str, Metric], batch_size: int
    ) -> tuple[dict[str, object], Callable[[], dict[str, float]]]:
        """What identifies it, and what does it."""
        inputs = [x for metric in metrics.values() for x in metric.inputs]
        names = list(dict.fromkeys(names_in(self._loss.block.program, inputs)))
        model, run = self._scorer(names)
        data = reading.batches(samples, model.program, model.inputs)
        listed = ", ".join(f"{name}: {type(metric).__name__}" for name, metric in metrics.items())
        arguments = self._identity(data) | {"metrics": listed, "of": ", ".join(names)}
        return arguments, partial(scoring.evaluate, run, metrics, data, batch_size, self._peers)

    def _inference(self, outputs: Outputs) -> Inference:
        model = for_inference(self._loss.block.program, outputs)
        model.program.random_seed = self._seed
        return model

    def _scorer(self, outputs: list[str] | Mapping[str, Variable]) -> tuple[Inference, scoring.Run]:
        source, task, group, calls = self._loss.block.program, self._task, self._group, self._calls
        if (key := (source.version, *outputs, *names_in(source, outputs))) not in self._scorers:
            model = self._inference(outputs)
            names = model.outputs
            stored(model.weights, source, task, group)
            compiled = task.executor.compile(
                group.reader(leaving_state_alone(model.program)), names
            )

            def run(feed: Feed) -> scoring.Values:
                return scoring.named(names, compiled.run(feed, task.scope, calls.step, group.link))

            self._scorers[key] = model, run
        return self._scorers[key]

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


def _size_of(program: Program) -> str:
    matrices = [x for x in program.all_parameters() if not x.is_hashed]
    weights = f"{sum(math.prod(x.shape or ()) for x in matrices):,} weights"
    tables = len(program.all_parameters()) - len(matrices)
    return f"{weights} and {tables} hash table{'s' * (tables > 1)}" if tables else weights


def _finalise(group: Group) -> None:
    """For a Trainer that nobody has closed. During `atexit`, the main thread counts as dead."""
    if threading.main_thread().is_alive():
        group.close()
    else:
        group.exit()


def _listed(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
