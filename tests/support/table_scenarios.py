"""Things that scripts do with tables. Each runs alone or as any rank of a launch, unless it asks
the servers."""

from collections import Counter
from unittest.mock import patch

import numpy as np

import headrace as hr
from headrace import layers, optimizer
from headrace.core.tables.limits import MOST_BUCKETS
from headrace.core.tables.slots import buckets_of
from headrace.deploy.tables import shown
from headrace.trainer.connection import Connection

from support.hashed import POOL, admin, contents, samples, start, take_steps
from support.scenarios import share_of


def limits():
    """In the middle, a step has no samples, and another has none for one trainer."""
    trainer, feed, score = start()
    with trainer:
        for step, size in enumerate([64, 64, 64, 0, 1, 64, 64]):
            take_steps(trainer, feed, [step], size)
            scores = trainer.predict(samples(9, 50 + step), score)
        return contents(trainer.parameters) | {"scores": scores}


def assignments():
    """Each rank offers other values."""
    trainer, feed, _ = start()
    with trainer:
        take_steps(trainer, feed, [0])
        trainer.parameters["free"].clear()
        for name in ("free", "capped", "choosy"):
            trainer.parameters[name][POOL[:4000]] = 0.01 + trainer.rank
        take_steps(trainer, feed, [1])
        return contents(trainer.parameters)


def best_weights():
    """Those of the first pause."""
    trainer, _, _ = start()
    table, seen = trainer.parameters["free"], []

    def keep_the_first(pause):
        seen.append(table.ids())
        if len(seen) == 1:
            pause.keep_weights()

    with trainer:
        trainer.fit(samples(96), callbacks=[keep_the_first], pause_every=1, progress=False)
        extra = {"first ids": seen[0], "most rows": np.array(len(seen[-1]))}
        return contents(trainer.parameters) | extra


def built(size, rule, tables=1, **options):
    """A Trainer whose loss is the mean square of the rows of `ids` in some tables."""
    with hr.program_guard(hr.Program(), hr.Program()), hr.unique_name.guard():
        ids = layers.data("ids", [1], dtype="int64")
        names = ["table", *(f"table {k}" for k in range(1, tables))]
        rows = [layers.embedding(ids, size, True, param_attr=name, **options) for name in names]
        return hr.Trainer(layers.mean(layers.square(layers.concat(rows, 1))), rule)


def column(ids):
    return {"ids": np.array(ids, np.int64).reshape(-1, 1)}


def ids_of_one_server():
    """The other gets no rows, with a regularizer on. Its own must still decay, or go idle."""
    rule = optimizer.SGD(0.5, regularization=hr.regularizer.L2Decay(0.5))
    owners = buckets_of(POOL, MOST_BUCKETS) % 2
    with built([None, 4], rule, evict_after=2) as trainer:
        for ids in (POOL[:20], POOL[owners == 0][:4], POOL[owners == 0][:4]):
            trainer.step(column(share_of(trainer, ids)))
        found = contents(trainer.parameters)
    assert len(found["table"]) == 4
    with built([6, 4], rule) as trainer:
        for _ in range(2):
            trainer.step(column(share_of(trainer, [0, 2, 4])))
        return found | {"matrix": trainer.parameters["table"]}


def large_tensors():
    """Each server's share is past gRPC's limit for a message, in a push, a pull, a checkpoint and
    an operator's read."""
    found, ids = {}, np.arange(5000)
    for height in (len(ids), None):
        with built([height, 512], optimizer.SGD(1e5)) as trainer:
            trainer.step(column(ids))
            found[str(height)] = rows = trainer.parameters["table"][ids]
            if trainer.world_size > 1 and trainer.rank == 0:
                assert admin().checkpoint()["step"] == 1
                np.testing.assert_array_equal(admin().get("table", rows=ids.tolist()), rows)
            trainer.step(column([]))
    return found


def bad_ids():
    """Trainer 0's errors for a matrix of four rows, with no padding id and with one."""
    errors = []
    for padding in (None, -1):
        with built([4, 4], optimizer.SGD(0.5), padding_idx=padding) as trainer:
            for bad in (4, -1):
                try:
                    if trainer.rank == 0:
                        trainer.step(column([0, bad]))
                except hr.ProgramError as error:
                    errors.append(str(error))
                trainer.step(column([0, 1]))
    return errors


def operating():
    trainer, feed, score = start()
    with trainer:
        take_steps(trainer, feed, range(6))
        found = {"contents": contents(trainer.parameters)}
        if trainer.rank == 0:
            found |= {query: getattr(admin(), query)() for query in ("tables", "params")}
            found["shown"] = {query: shown(query, found[query]) for query in ("tables", "params")}
            ids = POOL[::500].tolist()
            found["rows"] = admin().get("free", rows=ids), trainer.parameters["free"][ids]
        trainer.export("model", score)
        return found | {"scores": trainer.predict(samples(30, 99), score)}


def traffic():
    """What crosses this trainer's streams in one step on 4,000 ids, of which some are distinct."""
    counts, connect = Counter(), Connection.__init__

    def counted(frames):
        for frame in frames:
            counts.update(replies=1, bytes=len(frame))
            yield frame

    class Outbox:
        def __init__(self, inner):
            self.inner = inner

        def put(self, frame):
            counts.update(bytes=len(frame or b""))
            self.inner.put(frame)

    def listening(self, *args):
        connect(self, *args)
        self._replies, self._outbox = counted(self._replies), Outbox(self._outbox)

    def measure(trainer, distinct):
        counts.clear()
        trainer.step(column(np.arange(4000) % distinct))
        return dict(counts)

    found = {"hashed": {}, "matrix": {}}
    with patch.object(Connection, "__init__", listening):
        for kind, sizes in found.items():
            for size, rows in (("small", 1000), ("large", 200_000)):
                with built([None if kind == "hashed" else rows, 4], optimizer.SGD(0.5)) as trainer:
                    trainer.step(column(range(rows)))
                    sizes |= {(size, count): measure(trainer, count) for count in (10, 1000)}
        with built([None, 4], optimizer.SGD(0.5), tables=26) as trainer:
            return found | {"slots": measure(trainer, 10)}
