"""Things that scripts do with a `Trainer`. Each runs alone or as any rank of a launch."""

import resource
import sys

import numpy as np

import headrace as hr
from headrace import layers

from support import training_cases as cases
from support.training_cases import OPTIMIZERS, samples, start


def share_of(trainer, batch):
    return batch[trainer.rank :: trainer.world_size]


def fit_and_evaluate():
    """The last batch of each has fewer samples than there are trainers."""
    with hr.program_guard(hr.Program(), hr.Program()), hr.unique_name.guard():
        words, x, label = cases.inputs()
        logits = cases.logits_of(layers.sequence_pool(cases.embed(words), "sum"), x)
        loss = layers.mean(layers.softmax_with_cross_entropy(logits, label))
        metrics = {
            "loss": loss,
            "accuracy": hr.metrics.Accuracy(logits, label),
            "auc": hr.metrics.AUC(layers.softmax(logits), label),
            "mean id": layers.mean(layers.cast(words, "float32")),
        }
    with hr.Trainer(loss, OPTIMIZERS["sgd"], seed=3) as trainer:
        history = trainer.fit(samples(33), epochs=2, batch_size=8)
        scores = trainer.evaluate(samples(101, seed=1), metrics, batch_size=20)
        return [entry["loss"] for entry in history], scores, dict(trainer.parameters)


def losses_of_other_kinds():
    """What fit and evaluate report for a sum, a mean over tokens, and a loss with a counter."""
    found = []
    for model in (cases.total, cases.token_mean, cases.counting):
        trainer, _ = start(model)
        with trainer:
            found += [entry["loss"] for entry in trainer.fit(samples(17), batch_size=8)]
            found += [trainer.evaluate(samples(9, seed=1))["loss"] for _ in range(2)]
    return found


def unequal_numbers_of_batches():
    """Only trainer 0 has data for the last two steps."""
    trainer, feed = start(cases.mean)
    with trainer:
        for step in range(5 if trainer.rank == 0 else 3):
            batch = samples(6, step)
            trainer.step(feed(share_of(trainer, batch) if step < 3 else batch))
    return dict(trainer.parameters)


def rows_of_one_server_only():
    """After the first step, the other server gets no rows, yet Adam must go on moving them."""
    trainer, feed = start(cases.mean, OPTIMIZERS["adam"])
    with trainer:
        for ids in (range(12), [0, 6], [0, 6], [6]):
            trainer.step(feed(share_of(trainer, samples(6, ids=ids))))
        return dict(trainer.parameters)


def repeated_rows():
    trainer, feed = start(cases.mean, OPTIMIZERS["adagrad"])
    with trainer:
        for _ in range(3):
            trainer.step(feed(share_of(trainer, [([3, 3, 5], [1, 0, 0], 0), ([3], [0, 1, 0], 1)])))
        return dict(trainer.parameters)


def assignments():
    """Each rank offers other values, to a table and to a dense parameter."""
    trainer, feed = start(cases.mean)
    with trainer:
        for name, value in dict(trainer.parameters).items():
            trainer.parameters[name] = (
                np.arange(value.size).reshape(value.shape) / 99 + trainer.rank
            )
        trainer.step(feed(share_of(trainer, samples(6))))
        return dict(trainer.parameters)


def bad_batches(model=cases.mean):
    """The last rank tries each, and then steps on its real share. Returns the errors too."""
    trainer, feed = start(model)
    good, errors = share_of(trainer, samples(6)), []
    bad = [
        feed([([12], [0, 0, 0], 0)]),
        feed([([-1], [0, 0, 0], 0)]),
        feed([([1], [0, 0, 0], 2)]),
        feed(good) | {"x": np.zeros((len(good), 4))},
        feed(good) | {"words": np.zeros((2, 1), np.int64)},
        feed(good) | {"wrods": 1},
    ]
    with trainer:
        for batch in bad:
            try:
                if trainer.rank == trainer.world_size - 1:
                    trainer.step(batch)
            except hr.ProgramError as error:
                errors.append(str(error))
            trainer.step(feed(good))
        return errors, dict(trainer.parameters)


def bad_batches_with_state():
    return bad_batches(cases.counting)


def bad_batches_with_a_joint_loss():
    return bad_batches(cases.two_terms_and_a_penalty)


def memory_for_a_large_table():
    """By how many bytes a table of 256 MiB raises this process's peak, over a small one."""
    peaks = []
    for rows in (cases.ROWS, 1 << 24):
        trainer, _ = start(lambda *data, rows=rows: cases.mean(*data, rows=rows))
        with trainer:
            data = samples(32, ids=[0, rows // 2, rows - 1])
            trainer.fit(data, batch_size=8)
            trainer.evaluate(data)
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    return (peaks[1] - peaks[0]) * (1 if sys.platform == "darwin" else 1024)
