"""Setting up a model on a server: its shard, its first values, and the means to save it."""

from dataclasses import dataclass, field
from functools import partial

from headrace.core.checkpoint.journal import Journal
from headrace.core.checkpoint.keeper import Keeper
from headrace.core.checkpoint.model import held_in
from headrace.core.checkpoint.reading import Checkpoint, Held
from headrace.core.checkpoint.store import Store
from headrace.core.checkpoint.writing import ShardWriter
from headrace.core.executor import Executor
from headrace.core.job import Control, JobFolder
from headrace.core.metrics_log import MetricsLog
from headrace.core.optimizer.rates import rate_in_force
from headrace.core.scope import Scope
from headrace.proto import checkpoint_pb2, journal_pb2
from headrace.proto.checkpoint_pb2 import Manifest
from headrace.proto.frames import Message, ProtocolError
from headrace.pserver.admission import admitted_programs
from headrace.pserver.async_session import AsyncSession
from headrace.pserver.session import Session
from headrace.pserver.shard import Shard


@dataclass(eq=False)
class Model:
    session: Session
    store: Store | None = None
    number: int = 0
    description: checkpoint_pb2.Model = field(default_factory=checkpoint_pb2.Model)
    tensors: dict[str, Held] = field(
        default_factory=dict
    )  # The parts that this server answers for.
    writer: ShardWriter | None = None
    keeper: Keeper | None = None  # On server 0, if the job keeps checkpoints.
    log: MetricsLog | None = None  # On server 0.
    saved_at: float | None = None
    retired: bool = False  # It has ended, and has been saved if it is to be.
    stuck: bool = False  # Saving it has failed, and is tried again only on request.

    @property
    def unsaved(self) -> bool:
        return bool(self.keeper and self.keeper.unsaved)


def set_up(hello: Message, server: int, folder: JobFolder, control: Control) -> Model:
    join, scope = hello.header.join, Scope()
    main, startup = admitted_programs(hello)
    Executor().run(startup, scope=scope)
    shard = Shard(main, scope)
    if (shard.server, shard.trainers) != (server, control.shares):
        raise ProtocolError(f"the program is for server {shard.server} of another job")

    store, held = (
        Store(folder.checkpoints(join.model)),
        held_in(scope, join.description, shard.held),
    )
    past = journal_pb2.Journal(first_step=hello.header.step)
    if join.checkpoint:
        checkpoint = Checkpoint(store.path(join.checkpoint))
        checkpoint.load(held)
        past = checkpoint.journal() if server == 0 else past
    elif join.warm_start:
        Checkpoint(store.starting_point(control.generation)).load(held, join.warm_start)
    shard.step = hello.header.step

    journal = Journal(past) if server == 0 else None
    kind, whose = AsyncSession if control.is_async else Session, f"trainer {hello.header.trainer}"
    model = Model(kind(shard, journal, control, join.description.digest, whose), store)
    # State that belongs to no parameter is the same on every server, so server 0 alone saves it.
    owners = {tensor.name: tensor.rows_of or tensor.name for tensor in join.description.tensors}
    mine = {name: h for name, h in held.items() if server == 0 or owners[name] in shard.held}
    model.writer = ShardWriter(server, mine)
    model.number, model.description, model.tensors = join.model, join.description, mine
    if journal:
        model.log = MetricsLog(folder.path, join.model, journal, partial(rate_in_force, scope))
    if journal and control.keep_checkpoints:
        template = Manifest(model=join.description, environment=join.environment)
        model.keeper = Keeper(
            store, journal, template, control.checkpoint_seconds, control.keep_checkpoints
        )
    return model
