"""Seeded random models, and a comparison of their optimised and plain compilations."""

from functools import partial

import numpy as np
from numpy.testing import assert_allclose

import headrace as hr
from headrace import layers as L

VOCABULARY = 6
POOL_TYPES = "average", "sum", "sqrt", "max", "last", "first"
OPTIMIZERS = [
    hr.optimizer.SGD(0.05),
    hr.optimizer.Momentum(0.05, 0.9, use_nesterov=True),
    hr.optimizer.Adagrad(0.05, 1e-2),
    hr.optimizer.Adam(0.05, epsilon=1e-2),
    hr.optimizer.Adam(0.05, epsilon=1e-2, lazy_mode=True),
]


class Rows:
    """Matrices that have the same rows, ids for those rows, and sequences for each of them."""

    def __init__(self, values, ids=(), finer=None):
        self.values, self.ids, self.finer = list(values), list(ids), finer


class RandomModel:
    """Builds itself into the default programs. Larger `size` gives more layers."""

    def __init__(self, seed, size=6):
        self.rng, self.size = np.random.default_rng(seed), size
        self.levels = self.choose([1, 1, 2])
        batch = None
        for level in reversed(range(self.levels + 1)):
            x = L.data(f"x{level}", [2], dtype="float64", lod_level=level)
            ids = L.data(f"ids{level}", [1], dtype="int64", lod_level=level)
            batch = Rows([x], [ids], batch)
        self.weights = []
        self.grow(batch, size, depth=0)
        terms = batch.values[-1], self.value(batch), self.weight(2)
        self.loss = L.sums([L.mean(L.square(x)) for x in terms])
        self.fetches = [self.loss, self.value(batch), self.value(batch.finer)]
        self.gradients = self.choose(OPTIMIZERS).minimize(self.loss)[1]

    def choose(self, options):
        return options[self.rng.integers(len(options))]

    def value(self, rows, width=None):
        """Recent values are likelier, so that chains grow long."""
        x = rows.values[-min(self.rng.geometric(0.5), len(rows.values))]
        return x if width in (None, x.shape[1]) else L.mul(x, self.weight(x.shape[1], width))

    def weight(self, *shape):
        """A new parameter, or half of the time one that exists."""
        if (fitting := [w for w in self.weights if w.shape == shape]) and self.rng.random() < 0.5:
            return self.choose(fitting)
        uniform = hr.initializer.Uniform(-0.7, 0.7)
        self.weights.append(L.create_parameter(shape, "float64", default_initializer=uniform))
        return self.weights[-1]

    def grow(self, rows, count, depth):
        steps = [self.unary, self.binary, self.binary, self.broadcast, self.dense, self.rearrange]
        steps += [self.lookup] * bool(rows.ids) + [self.repeat] * (depth < 2)
        if rows.finer:
            steps += [self.pool] * 2 + [self.scan] * 3 * (depth < 3)
        for _ in range(count):
            rows.values.append(self.choose(steps)(rows, depth))

    def unary(self, rows, depth):
        functions = [L.tanh, L.sigmoid, L.softplus, L.softmax, L.square, L.assign, L.leaky_relu]
        return self.choose([*functions, lambda x: 1 - 0.5 * x])(self.value(rows))

    def binary(self, rows, depth):
        x = self.value(rows)
        functions = [L.elementwise_add, L.elementwise_sub, L.elementwise_mul, L.elementwise_max]
        return self.choose(functions)(x, self.value(rows, self.choose([x.shape[1]] * 3 + [1])))

    def broadcast(self, rows, depth):
        x, combine = self.value(rows), self.choose([L.elementwise_add, L.elementwise_mul])
        others = [
            lambda: self.weight(x.shape[1]),
            lambda: L.tanh(self.weight(1, x.shape[1])),
            lambda: L.reduce_mean(x, 1, keep_dim=True),
            lambda: L.reduce_mean(x, 0),
        ]
        return combine(x, self.choose(others)())

    def dense(self, rows, depth):
        width = self.choose([1, 2, 3])
        inputs = [self.value(rows) for _ in range(self.choose([1, 2]))]
        products = [L.mul(x, self.weight(x.shape[1], width)) for x in inputs]
        return L.tanh(L.sums(products) + self.weight(width))

    def rearrange(self, rows, depth):
        x = self.value(rows)
        if x.shape[1] > 2:
            left, right = L.split(x, [1, x.shape[1] - 1])
            rows.values.append(left)
            return right
        return L.concat([x, self.value(rows)], 1)

    def lookup(self, rows, depth):
        table, sparse = self.weight(VOCABULARY, 2), self.choose([True, True, False])
        embed = partial(L.embedding, size=table.shape, param_attr=table.name, dtype="float64")
        return embed(self.choose(rows.ids), is_sparse=sparse, padding_idx=self.choose([None, 0]))

    def pool(self, rows, depth):
        self.grow(rows.finer, self.choose([1, 2]), depth + 1)
        return L.sequence_pool(self.value(rows.finer), self.choose(POOL_TYPES))

    def repeat(self, rows, depth):
        """A While of up to three steps."""
        h, t = L.assign(self.value(rows)), L.fill_constant([1], "int64", 0)
        count = L.fill_constant([1], "int64", self.choose(range(4)))
        running = t < count
        with L.While(running).block():
            body = Rows([*rows.values, h], rows.ids)
            self.grow(body, 2, depth + 1)
            L.assign(L.tanh(self.value(body, h.shape[1])), h)
            L.less_than(L.increment(t), count, cond=running)
        return h

    def scan(self, rows, depth):
        """A DynamicRNN over the outermost level, whose outputs are pooled down to `rows`."""
        if rows.values[0].lod_level:
            return self.pool(rows, depth)
        self.grow(rows.finer, self.choose([0, 1]), depth + 1)
        chain = [rows.finer, *filter(None, [rows.finer.finer])]
        entering = [([self.value(r), self.value(r)], r.ids) for r in chain]
        initial, static, whole = self.value(rows), self.value(rows), self.value(rows.finer)
        rnn = L.DynamicRNN()
        with rnn.block():
            body = None
            for values, ids in reversed(entering):
                body = Rows(map(rnn.step_input, values), map(rnn.step_input, ids), body)
            memories = [rnn.memory(initial), rnn.memory(shape=[2], value=0.5, dtype="float64")]
            if self.rng.random() < 0.3:
                pooled = L.sequence_pool(rnn.static_input(whole), self.choose(POOL_TYPES))
                body.values += [pooled, rnn.static_input(static)]
            body.values += memories
            self.rng.shuffle(body.values)
            self.grow(body, self.size // 2 + 1, depth + 1)
            for memory in memories:
                rnn.update_memory(memory, self.value(body, memory.shape[1]))
            rnn.output(self.value(body), body.values[-1])
            if body.finer:
                rnn.output(self.value(body.finer))
        for output in rnn():
            chain[output.lod_level - 1].values.append(output)
        return L.sequence_pool(rows.finer.values[-1], self.choose(POOL_TYPES))

    def feed(self, samples, longest=3):
        feed, lengths, count = {}, [], samples
        for level in range(self.levels + 1):
            ids = self.rng.integers(VOCABULARY, size=(count, 1))
            feed[f"x{level}"] = hr.create_lod_tensor(self.rng.normal(size=(count, 2)), lengths)
            feed[f"ids{level}"] = hr.create_lod_tensor(ids, lengths)
            lengths = [*lengths, self.rng.integers(longest + 1, size=count)]
            count = lengths[-1].sum()
        return feed


def state(scope):
    return {name: np.array(tensor) for name, tensor in scope.tensors.items()}


def started(executor):
    scope = hr.Scope()
    executor.run(hr.default_startup_program(), scope=scope)
    return scope


def compare_with_plain(seed, place=None, size=6):
    """Train one model with and without the optimising passes, on batches of changing shapes."""
    model = RandomModel(seed, size)
    executors = hr.Executor(place), hr.Executor(place, optimise=False)
    scopes = list(map(started, executors))
    fetches = [*model.fetches, *model.choose(model.gradients)]
    for feed in [model.feed(3), model.feed(0), model.feed(2, longest=0), model.feed(5)]:
        optimised, plain = (
            [*executor.run(feed=feed, fetch_list=fetches, scope=scope), *state(scope).values()]
            for executor, scope in zip(executors, scopes, strict=True)
        )
        for found, expected in zip(optimised, plain, strict=True):
            assert_allclose(np.asarray(found), np.asarray(expected), 1e-8, 1e-10, equal_nan=False)
