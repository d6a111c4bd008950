"""The workloads on Headrace, with default settings. The LSTM's cell is written out."""

from contextlib import contextmanager

from workloads import DENSE_FEATURES, PIXELS, SLOTS

import headrace as hr
from headrace import layers


@contextmanager
def training(workload, device):
    """Gives a function that makes a feed of a batch, and one that trains on a feed."""
    with hr.program_guard(hr.Program(), hr.Program()):
        loss, optimizer = model(workload)
    with hr.Trainer(loss, optimizer, device=device) as trainer:
        yield _feed, trainer.step


def model(workload):
    hidden, optimizer = workload.hidden, hr.optimizer.Adagrad(workload.rate)

    def embedded(lod_level):
        ids = layers.data("ids", [1], dtype="int64", lod_level=lod_level)
        return layers.embedding(ids, [workload.rows, workload.width], is_sparse=True)

    if workload.name == "lstm":
        x, depth = layers.sequence_last_step(_lstm(embedded(1), hidden)), 0
        optimizer = hr.optimizer.Adam(workload.rate)
    elif workload.name == "bow":
        x, depth = layers.sequence_pool(embedded(1), "sqrt"), 1
    elif workload.name == "ctr":
        slots = layers.reshape(embedded(0), [-1, SLOTS * workload.width])
        x, depth = layers.concat([slots, layers.data("dense", [DENSE_FEATURES])], 1), 3
    else:
        x, depth = layers.data("dense", [PIXELS]), 2
        optimizer = hr.optimizer.Momentum(workload.rate, 0.9)
    for _ in range(depth):
        x = layers.fc(x, hidden, act="relu")
    logits, label = layers.fc(x, workload.classes), layers.data("label", [1], dtype="int64")
    return layers.mean(layers.softmax_with_cross_entropy(logits, label)), optimizer


def _lstm(inputs, size):
    rnn = layers.DynamicRNN()
    with rnn.block():
        x = rnn.step_input(inputs)
        hidden, cell = rnn.memory(shape=[size]), rnn.memory(shape=[size])
        forget, admit, emit = (layers.fc([x, hidden], size, act="sigmoid") for _ in range(3))
        new_cell = forget * cell + admit * layers.fc([x, hidden], size, act="tanh")
        new_hidden = emit * layers.tanh(new_cell)
        rnn.update_memory(cell, new_cell)
        rnn.update_memory(hidden, new_hidden)
        rnn.output(new_hidden)
    return rnn()


def _feed(batch):
    feed = {name: x.reshape(-1, 1) if x.dtype.kind == "i" else x for name, x in batch.items()}
    if "lengths" in feed:
        feed["ids"] = hr.create_lod_tensor(feed["ids"], [feed.pop("lengths").ravel()])
    return feed
