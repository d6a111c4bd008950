"""One call of `fit`: its epochs, and the pauses at which it validates and calls back.

All that it needs in order to go on is a `_State`, which it leaves in the journal after each pause.
A pause changes no weights, so one that a crash cuts short is simply made again.
"""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from headrace.core.notices import say
from headrace.proto.journal_pb2 import Share, Tally
from headrace.trainer.callbacks import Callback, History, Pause
from headrace.trainer.calls import Calls
from headrace.trainer.dealing import Dealing, InShares, InTurns
from headrace.trainer.group import Group
from headrace.trainer.peers import Peers
from headrace.trainer.progress import Progress
from headrace.trainer.sources import Batch, Batches
from headrace.trainer.weights import KeptWeights


@dataclass
class _State:
    epoch: int = 1
    batches: int = 0  # Those of this epoch before the last pause.
    history: History = field(default_factory=list)
    callbacks: list[list[Any]] = field(default_factory=list)  # Each rank's callbacks' states.
    stopped: bool = False
    kept_step: int | None = None


@dataclass
class Fit:
    data: Batches
    epochs: int
    batch_size: int
    seed: int | None  # None keeps the samples' own order.
    pause_every: int | None
    validate: Callable[[], dict[str, float]]
    callbacks: Sequence[Callable[[Pause], object]]
    pause: Callable[[History], Pause]
    kept: KeptWeights
    visible: bool
    calls: Calls
    group: Group
    peers: Peers

    def make(self, arguments: dict[str, object]) -> History:
        with self.kept:
            state = _State(**self.calls.make("fit", arguments, self._run))
        self._restore_callbacks(state)
        return state.history

    def _run(self, note: dict[str, Any] | None, taken: Tally) -> dict[str, Any]:
        state = _State(**note or {})
        self._restore_callbacks(state)
        while state.epoch <= self.epochs and not state.stopped:
            self._finish_epoch(state, taken)
            taken = Tally()
        if state.kept_step not in (None, self.calls.step):
            self.kept.restore()
            self._say(f"the weights are those of step {state.kept_step} again")
        return asdict(state)

    def _finish_epoch(self, state: _State, taken: Tally) -> None:
        """`taken` has the steps since the last pause, of an earlier run."""
        total, done = -(-self.data.size // self.batch_size), state.batches + taken.steps
        first = self.calls.step - done
        seed = None if self.seed is None else (self.seed, first)
        batches: Dealing
        if self.group.is_async:
            batches = InTurns(self.data, self.batch_size, seed, self.calls)
        else:
            batches = InShares(self.data, self.batch_size, seed, self.peers, state.batches, taken)
        size, epoch = self.data.size, state.epoch
        title, later = f"epoch {epoch}/{self.epochs}", (self.epochs - epoch) * size
        shown = Progress(title, size, later, self.visible, min(done * self.batch_size, size))
        while state.epoch == epoch and not state.stopped:
            end = min(state.batches + (self.pause_every or total), total)
            self._train(batches.among(range(state.batches, end)), epoch, first, shown)
            loss = self._mean_loss(exact=True)
            if end > done:
                shown.finish(min(end * self.batch_size, size), loss)
            if not math.isfinite(loss) and self.group.tally(True).samples and self.peers.rank == 0:
                say(
                    f"WARNING: the loss is {loss}, though its gradients are finite; look for the "
                    "log of a number that is not positive, as when cross_entropy is given logits"
                )
            done = end
            state.epoch, state.batches = (epoch + 1, 0) if end == total else (epoch, end)
            state.history.append({"epoch": epoch, "step": self.calls.step, "loss": loss})
            self._pause(state, shown)
            self.calls.note(asdict(state))

    def _train(self, batches: Iterable[Batch], epoch: int, first: int, shown: Progress) -> None:
        """`first` is the step at which the epoch began."""
        for _, share, feed in batches:
            self.calls.run_step(feed, Share(samples=share, epoch=epoch))
            shown.reach((self.calls.step - first) * self.batch_size, self._mean_loss(exact=False))

    def _pause(self, state: _State, shown: Progress) -> None:
        pause = self.pause(state.history)
        with self.calls.pausing():
            scores = {f"val_{name}": value for name, value in self.validate().items()}
            state.history[-1] |= scores
            shown.report(scores)
            if not self.callbacks:
                return
            outcomes = list(map(json.loads, self.peers.gather(lambda: self._call_back(pause))))
        state.history[-1] = outcomes[0]["entry"]
        state.callbacks = [outcome["states"] for outcome in outcomes]
        self._restore_callbacks(state)  # As a restart would find them: a tuple becomes a list.
        if any(outcome["keep"] for outcome in outcomes):
            self.kept.keep()
            state.kept_step = self.calls.step
        if any(outcome["stop"] for outcome in outcomes):
            state.stopped = True
            self._say(f"stopping early, at step {self.calls.step}")

    def _call_back(self, pause: Pause) -> bytes:
        for callback in self.callbacks:
            callback(pause)
        outcome = {"stop": pause.stopping, "keep": pause.keeping, "entry": pause.history[-1]}
        states = [x.state if isinstance(x, Callback) else None for x in self.callbacks]
        return json.dumps(outcome | {"states": states}, default=_as_json).encode()

    def _restore_callbacks(self, state: _State) -> None:
        """A rank that is new to the job starts from rank 0's."""
        if saved := state.callbacks:
            mine = saved[self.peers.rank if self.peers.rank < len(saved) else 0]
            for callback, own in zip(self.callbacks, json.loads(json.dumps(mine)), strict=True):
                if isinstance(callback, Callback):
                    callback.state = own

    def _mean_loss(self, exact: bool) -> float:
        tally = self.group.tally(exact)
        return tally.loss / tally.samples if tally.samples else math.nan

    def _say(self, text: str) -> None:
        if self.visible:
            say(text)


def _as_json(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(
            f"a callback's state and the history must be JSON data, not a {type(value).__name__}"
        )
    return value.tolist()
