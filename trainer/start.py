"""Where training starts: at its job's last checkpoint, at another job's, or from nothing."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from headrace.core.checkpoint.manifest import Damaged
from headrace.core.checkpoint.model import check_resumable
from headrace.core.checkpoint.reading import Checkpoint
from headrace.core.checkpoint.store import Store, find_checkpoint
from headrace.core.checkpoint.warm_start import match
from headrace.core.errors import CheckpointError
from headrace.proto.checkpoint_pb2 import Manifest
from headrace.proto.journal_pb2 import Journal
from headrace.trainer.sources import FIELD, Batches


@dataclass(frozen=True)
class WarmStart:
    path: Path
    skip: Sequence[str]
    rename: Mapping[str, str]
    grow: Sequence[str]


@dataclass(frozen=True)
class Start:
    past: Journal = field(default_factory=Journal)  # What the script has already done.
    checkpoint: Checkpoint | None = None
    names: dict[str, str] | None = None  # What a warm start loads, and from which names.
    news: Sequence[str] = ()
    under_way: bool = False  # Other trainers of an async job have gone ahead, as far as `past`.

    @property
    def resumed(self) -> Checkpoint | None:
        return self.checkpoint if self.names is None else None

    @property
    def step(self) -> int:
        return self.checkpoint.manifest.step if self.checkpoint else 0

    def check_fields(self, data: Batches, redefine: Sequence[str]) -> None:
        """The weights of a warm start mean something only with the fields they were fitted on."""
        if self.checkpoint is None or self.resumed:
            return
        fits = [x.call for x in self.checkpoint.journal().records if x.call.name == "fit"]
        before = {k: x for fit in fits for k, x in fit.arguments.items() if k.startswith(FIELD)}
        now = data.identity() if before else {}
        differing = {k.removeprefix(FIELD) for k in before if now.get(k, before[k]) != before[k]}
        if names := sorted(differing.difference(redefine)):
            raise CheckpointError(
                f"the fields {names} differ from those that the weights of init_from were trained "
                "on, as with another vocabulary or mean; keep that job's fields, or give Trainer "
                f"redefine={names} if the weights may adapt to the new ones"
            )


def choose_start(
    store: Store | None, now: Manifest, warm: WarmStart | None, link: Path | None = None
) -> Start:
    """`link` is where the first of several trainers puts the warm start that all then take."""
    while store and (saved := store.whole()):
        try:
            return _resuming(Checkpoint(saved[-1]), now)
        except Damaged:
            if saved[-1].exists():  # Or else an async job that is under way has replaced it.
                raise
    if warm is None:
        return Start()

    if link is None:
        checkpoint = find_checkpoint(warm.path)
    else:
        if not link.is_symlink():
            with suppress(FileExistsError):
                link.symlink_to(find_checkpoint(warm.path).path.resolve())
        checkpoint = Checkpoint(link.readlink())
    found = match(checkpoint, now.model, warm.skip, warm.rename, warm.grow)
    past = Journal(first_step=checkpoint.manifest.step)
    return Start(past, checkpoint, found.names, [found.report])


def _resuming(checkpoint: Checkpoint, now: Manifest) -> Start:
    check_resumable(checkpoint, now.model)
    news = [f"resuming at step {checkpoint.manifest.step} from {checkpoint.path}"]
    before = checkpoint.manifest.environment
    if changes := [
        f"{name} {before.get(name)} is now {value}"
        for name, value in sorted(now.environment.items())
        if before.get(name) != value
    ]:
        news.append(f"results may be rounded differently from here on: {', '.join(changes)}")
    return Start(checkpoint.journal(), checkpoint, news=news)
