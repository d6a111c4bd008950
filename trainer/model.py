"""Scoring with an exported model, in a process that has none of the code that built it."""

from collections.abc import Callable, Sequence
from typing import Any

from headrace.core.backends import Place, choose_place
from headrace.core.executor import Executor, Feed
from headrace.core.parameters import Parameters
from headrace.core.saving.folder import open_model
from headrace.core.saving.saved import AnyPath, as_path
from headrace.core.scope import Scope
from headrace.core.tensors import LoDTensor
from headrace.core.transpiler.trainer_side import leaving_state_alone
from headrace.trainer import scoring
from headrace.trainer.peers import Peers
from headrace.trainer.samples import Reading, check_positive

MOST_TABLE_BYTES = 1 << 30  # Hash tables that take more than this stay in their files.


class Model:
    """An exported model, as `load` returns it. Several threads may use one."""

    def __init__(self, path: AnyPath, device: str | Place | None = None) -> None:
        executor, self._scope = Executor(choose_place(device)), Scope()
        with open_model(as_path(path)) as folder:
            model = folder.model()
            tables = [x.name for x in model.weights if x.is_hashed]
            mapped_tables = tables if sum(map(folder.bytes_of, tables)) > MOST_TABLE_BYTES else []
            loaded = [x for x in model.weights if x.name not in mapped_tables]
            folder.load(loaded, self._scope, executor.backend)
            self._scope.tensors |= {name: folder.mapped(name) for name in mapped_tables}
        self.program, self.inputs, self.outputs = model.program, model.inputs, model.outputs
        self.mapping = folder.mapping
        self.parameters = Parameters(self.program, self._scope)
        self._compiled = executor.compile(leaving_state_alone(self.program), self.outputs)

    def predict(
        self,
        samples: Any,
        batch_size: int = 256,
        *,
        to: AnyPath | None = None,
        keep: Sequence[str] = (),
        transform: Callable[..., Any] | None = None,
    ) -> Any:
        """The output for each sample, as `Trainer.predict` gives it; a list if there are several.

        `transform` is the function that the training rows went through, if any. No code is saved.
        """
        check_positive(batch_size=batch_size)
        if transform and not (self.mapping and self.mapping["transform"]):
            raise ValueError("this model's training rows went through no transform")
        data = Reading(self.mapping, transform).batches(samples, self.program, self.inputs)
        path = None if to is None else as_path(to)
        values = scoring.predict(self._run, data, batch_size, Peers(), path, keep)
        return scoring.as_returned(values, self.outputs, len(self.outputs) == 1)

    def _run(self, feed: Feed) -> dict[str, LoDTensor]:
        return scoring.named(self.outputs, self._compiled.run(feed, self._scope))

    def __repr__(self) -> str:
        return f"Model(inputs={self.inputs}, outputs={self.outputs})"


def load(path: AnyPath, device: str | Place | None = None) -> Model:
    """The model that `Trainer.export` or `io.save_inference_model` wrote to a folder."""
    return Model(path, device)
