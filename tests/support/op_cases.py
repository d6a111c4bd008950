"""The op table: for each op, a use of it, a NumPy reference, and inputs. A new op adds a row."""

from functools import partial

import numpy as np
from scipy import special

import headrace as hr
from headrace import layers as L
from headrace.core.layers.helper import temporary
from headrace.core.ops.registry import OPS

from support.checking import Fixed, check, items, normal, sequences, with_lod


class Case:
    def __init__(self, name, build, reference, *inputs):
        """`name` is the op's type and, after a space, what is special about this use of it."""
        self.name, self.op = name, name.split()[0]
        self._arguments = build, reference, *inputs

    def __str__(self):
        return self.name.replace(" ", "-")

    def check(self, **options):
        """The options are those of `checking.check`: place, dtype and optimise."""
        program = check(*self._arguments, **options)
        assert self.op in {op.type for block in program.blocks for op in block.ops}


X, Y, CUBE = normal(3, 4), normal(3, 4, seed=1), normal(2, 3, 4)
POSITIVE, PROBABILITIES = abs(Y) + 0.1, special.softmax(Y, 1)
LABELS, SKIPPED = np.array([[3], [0], [2]]), np.array([[3], [-100], [2]])
SMALL, OTHER = np.array([[1, 2, 3]]), np.array([[3, 2, 1]])
P, Q = np.array([[True, True, False, False]]), np.array([[True, False, True, False]])
RAGGED, NESTED = sequences([2, 0, 3, 1]), sequences([1, 3, 0, 2], [2, 1, 0, 3, 1, 2])
RANKED = [2, 0, 3, 1]  # RAGGED's sequences by falling length.
IDS, TABLE = hr.create_lod_tensor([[4, 1, 4], [0]], [[3, 1]]), Fixed(normal(5, 3))
W, RATE = Fixed(X), Fixed(np.array([0.3]))
STATE = [Fixed(Y), Fixed(X / 2), Fixed(POSITIVE)]  # A gradient and two moments.


def raw(op_type, **attrs):
    """An op that has no layer, given its inputs in the order of its slots."""

    def build(*inputs):
        outputs = {slot: temporary(op_type) for slot in OPS[op_type].outputs}
        slots = dict(zip(OPS[op_type].inputs, inputs, strict=True))
        hr.default_main_program().current_block().append_op(op_type, slots, outputs, attrs)
        return list(outputs.values())

    return build


def index(value):
    return L.fill_constant([1], "int64", value)


def picked(log_p, labels):
    return np.where(labels < 0, 0, -np.take_along_axis(log_p, np.maximum(labels, 0), 1))


def pool(kind, formula, x=RAGGED, pad_value=0.0):
    def reference(x):
        innermost = items(hr.LoDTensor(x.data, x.levels[-1:]))
        rows = [formula(s) if len(s) else np.full(3, pad_value) for s in innermost]
        return with_lod(rows, x.levels[:-1])

    build = partial(L.sequence_pool, pool_type=kind, pad_value=pad_value)
    return Case(f"sequence_pool {kind} {len(x.levels)}-level", build, reference, x)


def hashed(key, item):
    """SplitMix64. The first run's key for an op with a seed is hashed(hashed(0, 0), seed)."""
    z = np.atleast_1d(key).astype("u8") + np.atleast_1d(item + 1).astype("u8") * 0x9E3779B97F4A7C15
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9
    z = (z ^ z >> 27) * 0x94D049BB133111EB
    return z ^ z >> 31


def unit(hashes):
    return (hashes >> 40) / 2**24


HASHES = hashed(hashed(hashed(0, 0), 7), np.arange(12).reshape(3, 4))


def momentum(p, g, v, rate, nesterov=False):
    v = 0.9 * v + g
    return p - rate * (g + 0.9 * v if nesterov else v), v


def adam(p, g, m, v, rate, power1, power2):
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    return p - rate * np.sqrt(1 - power2) / (1 - power1) * m / (np.sqrt(v) + 1e-3), m, v


def overwritten(x, y):
    array = L.array_write(x, index(1))
    before = L.array_read(array, index(1))
    return before, L.array_read(L.array_write(y, index(1), array), index(1))


def second_step(x):
    return L.array_read(L.lod_tensor_to_array(x, L.lod_rank_table(x)), index(1))


def there_and_back(x, level=0):
    table = L.lod_rank_table(x, level)
    return L.array_to_lod_tensor(L.lod_tensor_to_array(x, table), table)


def squared_twice(x):
    t, h = index(0), L.assign(x)
    running = t < 2
    with L.While(running).block():
        L.assign(h * h, h)
        L.less_than(L.increment(t), index(2), cond=running)
    return h


def running_sum(x):
    rnn = L.DynamicRNN()
    with rnn.block():
        row, total = rnn.step_input(x), rnn.memory(shape=[3], dtype=x.dtype)
        rnn.update_memory(total, total := total + row)
        rnn.output(total)
    return rnn()


def finite(*grads):
    block = hr.default_main_program().global_block()
    result = block.create_var("finite", [len(grads)], "bool")
    block.append_op("check_gradients", {"X": grads}, {"Finite": result})
    return result


# fmt: off
CASES = [
    # Elementwise.
    Case("relu", L.relu, lambda x: np.maximum(x, 0), X),
    Case("leaky_relu", partial(L.leaky_relu, alpha=0.1), lambda x: np.maximum(x, 0.1 * x), X),
    Case("sigmoid", L.sigmoid, special.expit, X),
    Case("tanh", L.tanh, lambda x: with_lod([np.tanh(x.data)], x.levels), NESTED),
    Case("softplus", L.softplus, lambda x: np.logaddexp(x, 0), X),
    Case("exp", L.exp, np.exp, X),
    Case("log", L.log, np.log, POSITIVE),
    Case("sqrt", L.sqrt, np.sqrt, POSITIVE),
    Case("abs", L.abs, np.abs, X),
    Case("square", L.square, np.square, X),
    Case("scale", lambda x: L.scale(x, 2, 0.5), lambda x: 2 * x + 0.5, X),
    Case("scale bias first", lambda x: L.scale(x, 2, 0.5, False), lambda x: 2 * x + 1, X),
    Case("increment", lambda x: L.increment(x, 2, False), lambda x: x + 2, SMALL),
    Case("cast", lambda x: L.cast(x, "int32"), lambda x: x.astype("int32"), 3 * X),
    Case("sum", lambda x, y: L.sums([x, y, x]), lambda x, y: 2 * x + y, X, Y),
    Case("elementwise_add", L.elementwise_add, np.add, X, Fixed(Y[0])),
    Case("elementwise_add axis", partial(L.elementwise_add, axis=1),
         lambda x, y: x + y[:, None], CUBE, Fixed(Y[:, 0])),
    Case("elementwise_sub", L.elementwise_sub, np.subtract, X[:, :1], Y),
    Case("elementwise_mul", L.elementwise_mul, np.multiply, CUBE[:, :1], Fixed(Y[:, :1])),
    Case("elementwise_div", L.elementwise_div, np.divide, X, POSITIVE),
    Case("elementwise_max", L.elementwise_max, np.maximum, X, Y),
    Case("elementwise_min", L.elementwise_min, np.minimum, X, Y),
    Case("less_than", L.less_than, np.less, SMALL, OTHER),
    Case("less_equal", L.less_equal, np.less_equal, SMALL, OTHER),
    Case("greater_than", L.greater_than, np.greater, SMALL, OTHER),
    Case("greater_equal", L.greater_equal, np.greater_equal, SMALL, OTHER),
    Case("equal", L.equal, np.equal, SMALL, OTHER),
    Case("not_equal", L.not_equal, np.not_equal, SMALL, OTHER),
    Case("logical_and", L.logical_and, np.logical_and, P, Q),
    Case("logical_or", L.logical_or, np.logical_or, P, Q),
    Case("logical_not", L.logical_not, np.logical_not, P),
    # Products and reductions.
    Case("mul", L.mul, np.matmul, X, Fixed(normal(4, 2))),
    Case("mul flattened", partial(L.mul, x_num_col_dims=2), np.matmul, CUBE, Fixed(normal(4, 2))),
    Case("softmax", L.softmax, partial(special.softmax, axis=-1), CUBE),
    Case("log_softmax", L.log_softmax, partial(special.log_softmax, axis=-1), X + 500),
    Case("mean", L.mean, lambda x: x.mean().reshape(1), X),
    Case("reduce_mean", lambda x: L.reduce_mean(x, 1, True), lambda x: x.mean(1)[:, None], CUBE),
    Case("reduce_sum", lambda x: L.reduce_sum(x, [0, -1]), lambda x: x.sum((0, 2)), CUBE),
    # Losses.
    Case("cross_entropy", L.cross_entropy, lambda p, y: picked(np.log(p), y), POSITIVE, SKIPPED),
    Case("cross_entropy soft", partial(L.cross_entropy, soft_label=True),
         lambda p, y: -(y * np.log(p)).sum(1, keepdims=True), POSITIVE, PROBABILITIES),
    Case("cross_entropy of softmax", lambda x, y: L.cross_entropy(L.softmax(x), y),
         lambda x, y: picked(special.log_softmax(x, 1), y), X, LABELS),
    Case("softmax_with_cross_entropy", L.softmax_with_cross_entropy,
         lambda x, y: picked(special.log_softmax(x, 1), y), X, SKIPPED),
    Case("sigmoid_cross_entropy_with_logits", L.sigmoid_cross_entropy_with_logits,
         lambda x, y: np.logaddexp(x, 0) - x * y, X, PROBABILITIES),
    Case("square_error_cost", L.square_error_cost, lambda x, y: (x - y) ** 2, X, Y),
    Case("accuracy", partial(L.accuracy, k=2), lambda x, y: np.array([0.75]),
         np.array([[1.0, 2, 3]] * 4), np.array([[0], [1], [2], [1]])),
    # Making and rearranging tensors.
    Case("fill_constant", lambda: L.fill_constant([2], "int64", 2**60 + 1) - 2**60,
         lambda: np.array([1, 1])),
    Case("fill_constant_batch_size_like",
         lambda x: L.fill_constant_batch_size_like(x, [2, -1], x.dtype, 1.5, 0, 1),
         lambda x: np.full((2, 3), 1.5), X),
    Case("fill_any_like", L.ones_like, np.ones_like, X),
    Case("assign", L.assign, np.copy, X),
    Case("assign_value", lambda: L.assign(X.T), lambda: X.T),
    Case("uniform_random", lambda: L.uniform_random([3, 4], "float64", 2, 5, seed=7),
         lambda: 2 + 3 * unit(HASHES)),
    Case("gaussian_random", lambda: L.gaussian_random([3, 4], 2, 5, 7, "float64"), lambda: 2 + 5
         * np.sqrt(-2 * np.log(1 - unit(HASHES))) * np.cos(2 * np.pi * unit(hashed(HASHES, 0)))),
    Case("concat", lambda *xs: L.concat(xs, -1), lambda *xs: np.hstack(xs), X, Y[:, :2]),
    Case("concat batches", lambda *xs: L.concat(xs), lambda *xs: np.vstack(xs), X, Y[:2]),
    Case("concat sequences", lambda x: L.concat([x, x]),
         lambda x: x.take(np.tile(range(4), 2)), NESTED),
    Case("split", lambda x: L.split(x, [1, -1], 1), lambda x: np.split(x, [1], 1), CUBE),
    Case("reshape", lambda x: L.reshape(x, [-1, 0, 8]), lambda x: x.reshape(1, 3, 8), CUBE),
    Case("lookup_table", raw("lookup_table"),
         lambda w, ids: with_lod([w[ids.data[:, 0]]], ids.levels), TABLE, IDS),
    Case("lookup_table sparse padded", raw("lookup_table", is_sparse=True, padding_idx=1),
         lambda w, ids: w[ids] * (ids != 1)[..., None], TABLE, np.array([[4, 1], [0, 4]])),
    # Sequences.
    pool("average", lambda s: s.mean(0)),
    pool("sum", lambda s: s.sum(0)),
    pool("sum", lambda s: s.sum(0), NESTED, pad_value=7.0),
    pool("sqrt", lambda s: s.sum(0) / np.sqrt(len(s))),
    pool("max", lambda s: s.max(0)),
    pool("last", lambda s: s[-1]),
    pool("first", lambda s: s[0], NESTED),
    Case("lod_rank_table", lambda x, y: L.reorder_lod_tensor_by_rank(y, L.lod_rank_table(x)),
         lambda x, y: y[[1, 0, 2]], sequences([2, 3, 2]), X),
    Case("reorder_lod_tensor_by_rank",
         lambda x: L.reorder_lod_tensor_by_rank(x, L.lod_rank_table(x)),
         lambda x: x.take(np.array(RANKED)), RAGGED),
    Case("max_sequence_len", lambda x: L.max_sequence_len(L.lod_rank_table(x)),
         lambda x: np.array([3]), RAGGED),
    Case("shrink_rnn_memory", lambda x, h: L.shrink_memory(h, index(1), L.lod_rank_table(x)),
         lambda x, h: h[:2], RAGGED, X),
    Case("lod_tensor_to_array", second_step, lambda x: x.data[[3, 1]], RAGGED),
    Case("lod_tensor_to_array nested", second_step,
         lambda x: with_lod([x.data[7:]], [[0, 0, 2]]), NESTED),
    Case("array_to_lod_tensor", there_and_back, lambda x: x, RAGGED),
    Case("array_to_lod_tensor nested", there_and_back, lambda x: x, NESTED),
    Case("array_to_lod_tensor inner level", partial(there_and_back, level=1), lambda x: x, NESTED),
    # Arrays and loops.
    Case("create_array", lambda: L.array_length(L.create_array("float32")), lambda: np.array([0])),
    Case("lod_array_length", lambda x: L.array_length(L.array_write(x, index(4))),
         lambda x: np.array([5]), X),
    Case("write_to_array", overwritten, lambda x, y: (x, y), X, Y[:2]),
    Case("read_from_array", lambda x: L.array_read(L.array_write(x, index(0)), index(0)),
         lambda x: x, NESTED),
    Case("while", squared_twice, lambda x: x**4, X),
    Case("recurrent", running_sum,
         lambda x: with_lod([s.cumsum(0) for s in items(x)], x.levels), RAGGED),
    # Training.
    Case("backward", lambda n: hr.gradients(L.square(x := L.cast(n, "float64")), x),
         lambda n: 2.0 * n, SMALL),
    Case("check_gradients", finite, lambda *grads: np.array([np.isfinite(g).all() for g in grads]),
         X, np.where(X > 0, X, np.inf), np.where(X > 0, X, np.nan)),
    Case("merge_gradients", lambda x, y, w: raw("merge_gradients")([x, y], w),
         lambda x, y, w: w[0] * x + w[1] * y, W, Fixed(Y), Fixed(np.array([0.25, 0.75]))),
    Case("merge_states", lambda x, y: raw("merge_states")([x, y], L.assign(np.array([0.0, 1.0]))),
         lambda x, y: y, Fixed(SMALL), Fixed(OTHER)),
    Case("sgd", raw("sgd"), lambda p, g, rate: p - rate * g, W, Fixed(Y), RATE),
    Case("momentum", raw("momentum", mu=0.9), momentum, W, *STATE[:2], RATE),
    Case("momentum nesterov", raw("momentum", mu=0.9, use_nesterov=True),
         partial(momentum, nesterov=True), W, *STATE[:2], RATE),
    Case("adagrad", raw("adagrad", epsilon=1e-3),
         lambda p, g, m, rate: (p - rate * g / (np.sqrt(m + g * g) + 1e-3), m + g * g),
         W, *STATE[::2], RATE),
    Case("adam", raw("adam", epsilon=1e-3), adam, W, *STATE, RATE, RATE, Fixed(np.array([0.8]))),
]
# fmt: on

# These only move values between processes, or hold them back. The transpiler's tests run them.
NEED_SERVERS = {"send", "recv", "listen_and_serv", "keep_state"}
