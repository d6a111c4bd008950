"""Small models, each trained the same way alone and under a launch."""

from functools import partial

import numpy as np

import headrace as hr
from headrace import layers, optimizer

ROWS = 12
# Where each step's batch of eight is cut between trainers: even, uneven and empty shares.
CUTS = {
    1: [[]] * 6,
    2: [[4], [1], [7], [0], [8], [3]],
    3: [[3, 6], [1, 2], [0, 7], [8, 8], [0, 0], [4, 4]],
}


def inputs():
    return (
        layers.data("words", [1], dtype="int64", lod_level=1),
        layers.data("x", [3]),
        layers.data("label", [1], dtype="int64"),
    )


def samples(count, seed=0, ids=range(ROWS)):
    """Some sequences are empty, and ids repeat within a sample and between samples."""
    rng = np.random.default_rng(seed)
    return [
        (rng.choice(ids, rng.integers(6)).tolist(), rng.normal(size=3), int(rng.integers(2)))
        for _ in range(count)
    ]


def embed(words, sparse=True, rows=ROWS, **options):
    return layers.embedding(words, [rows, 4], is_sparse=sparse, param_attr="table", **options)


def logits_of(pooled, x):
    return layers.fc(layers.concat([pooled, x], 1), 2)


def bag(words, x, label, **options):
    """The cost of each sample."""
    pooled = layers.sequence_pool(embed(words, **options), "sum")
    return layers.softmax_with_cross_entropy(logits_of(pooled, x), label)


def mean(*data, share=None, **options):
    costs = bag(*data, **options)
    return layers.mean(costs if share is None else costs * share)


def total(*data):
    return layers.reduce_sum(bag(*data)) * 0.125


def token_mean(words, x, label):
    return layers.mean(layers.square(layers.fc(embed(words), 1) - 1.0))


def ratio(words, x, label):
    """A weighted mean, whose denominator is neither samples nor tokens."""
    weight = layers.cast(label, "float32") + 0.25
    return layers.reduce_sum(bag(words, x, label) * weight) / layers.reduce_sum(weight)


def two_terms_and_a_penalty(*data):
    means = mean(*data) + token_mean(*data)
    weights = hr.default_main_program().global_block().var("fc_0.w_0")
    return means + layers.reduce_sum(layers.square(weights)) * 0.25


def variance(*data):
    """A mean over the batch goes back into every sample."""
    costs = bag(*data)
    return layers.mean(layers.square(costs - layers.mean(costs)))


def sliced(words, x, label):
    """Its hidden layer is large enough to be cut between servers."""
    hidden = layers.fc(layers.fc(x, 150), 131, param_attr="wide")
    return layers.mean(layers.softmax_with_cross_entropy(layers.fc(hidden, 2), label))


def table_read_twice(words, x, label):
    pooled = layers.sequence_pool(embed(words), "sum") + embed(label)
    return layers.mean(layers.softmax_with_cross_entropy(logits_of(pooled, x), label))


def table_tied_to_a_matmul(words, x, label):
    pooled = layers.sequence_pool(embed(words), "sum")
    pooled += layers.fc(layers.fc(x, ROWS), 4, param_attr="table", bias_attr=False)
    return layers.mean(layers.softmax_with_cross_entropy(logits_of(pooled, x), label))


def frozen_and_slowed(words, x, label):
    frozen = hr.ParamAttr("table", trainable=False)
    pooled = layers.sequence_pool(
        layers.embedding(words, [ROWS, 4], True, param_attr=frozen), "sum"
    )
    slowed = hr.ParamAttr(learning_rate=0.25)
    logits = layers.fc(layers.concat([pooled, x], 1), 2, param_attr=slowed)
    return layers.mean(layers.softmax_with_cross_entropy(logits, label))


def lstm(words, x, label):
    """It looks its words up inside the loop."""
    rnn = layers.DynamicRNN()
    with rnn.block():
        word = embed(rnn.step_input(words))
        h, c = rnn.memory(shape=[4]), rnn.memory(shape=[4])
        f, i, o, g = (layers.fc([word, h], 4, act=act) for act in ["sigmoid"] * 3 + ["tanh"])
        new_c = f * c + i * g
        new_h = o * layers.tanh(new_c)
        rnn.update_memory(c, new_c)
        rnn.update_memory(h, new_h)
        rnn.output(new_h)
    logits = logits_of(layers.sequence_pool(rnn(), "sum"), x)
    return layers.mean(layers.softmax_with_cross_entropy(logits, label))


def scheduled(*data):
    """A counter that both the loss and the learning rate read."""
    counter = layers.increment(layers.create_global_var([1], 0, "int64"))
    share = 1.0 / layers.cast(counter, "float32")
    return mean(*data, share=share), optimizer.SGD(share * 0.5)


def counting(*data):
    """State that the loss reads and the optimizer does not."""
    whole, part = (layers.create_global_var([1], 1, dtype) for dtype in ("int64", "float32"))
    loss = mean(*data, share=part / layers.cast(whole, "float32"))
    layers.increment(whole)
    layers.increment(part, 0.3)
    return loss


def running_mean(words, x, label):
    attr = hr.ParamAttr("centre", hr.initializer.Constant(0), trainable=False)
    centre = layers.create_parameter([3], "float32", attr=attr)
    loss = mean(words, x - centre, label)
    layers.assign(centre * 0.5 + layers.reduce_mean(x, 0) * 0.5, centre)
    return loss


# Adam's default epsilon would blow a gradient that is only rounding error up to a full step.
OPTIMIZERS = {
    "sgd": optimizer.SGD(0.3),
    "momentum": optimizer.Momentum(0.2, 0.9, use_nesterov=True),
    "adagrad": optimizer.Adagrad(0.2),
    "adam": optimizer.Adam(0.05, epsilon=1e-4),
}
CASES = {
    **{f"{name}_sparse": (mean, o) for name, o in OPTIMIZERS.items()},
    **{f"{name}_dense": (partial(mean, sparse=False), o) for name, o in OPTIMIZERS.items()},
    "lazy_adam": (mean, optimizer.Adam(0.05, epsilon=1e-4, lazy_mode=True)),
    "padding": (partial(mean, padding_idx=3), OPTIMIZERS["sgd"]),
    "scheduled": (scheduled, None),
    "counting": (counting, OPTIMIZERS["sgd"]),
    "running_mean": (running_mean, OPTIMIZERS["sgd"]),
    "sliced": (sliced, OPTIMIZERS["adam"]),
    **{
        model.__name__: (model, OPTIMIZERS["sgd"])
        for model in (total, token_mean, ratio, two_terms_and_a_penalty, variance, lstm)
    },
    **{
        model.__name__: (model, OPTIMIZERS["adagrad"])
        for model in (table_read_twice, table_tied_to_a_matmul, frozen_and_slowed)
    },
}


def start(model, rule=OPTIMIZERS["sgd"], **options):
    """A Trainer for a model that is built afresh, and a function from samples to a feed.

    Without a `rule` the model returns its optimizer as well.
    """
    with hr.program_guard(hr.Program(), hr.Program()), hr.unique_name.guard():
        data = inputs()
        loss, rule = (model(*data), rule) if rule else model(*data)
        return hr.Trainer(loss, rule, **options), hr.DataFeeder(data).feed


def train(case):
    """The parameters before and after six steps."""
    trainer, feed = start(*CASES[case])
    with trainer:
        before = dict(trainer.parameters)
        for step, cuts in enumerate(CUTS[trainer.world_size]):
            bounds = [0, *cuts, 8][trainer.rank :]
            trainer.step(feed(samples(8, step)[bounds[0] : bounds[1]]))
        return before, dict(trainer.parameters)


def assert_same_parameters(found, expected):
    assert list(found) == list(expected)
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=1e-4, atol=5e-6, err_msg=name)
