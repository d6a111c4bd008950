"""Predict clicks with DeepFM (Guo et al., 2017). The last line of output is JSON.

    python examples/ctr.py
    python examples/ctr.py --train train.txt --test test.txt
    python examples/ctr.py --train 'logs/*.parquet' --label clicked --ignore request_id
    headrace launch --trainers 2 --pservers 2 examples/ctr.py --train train.txt

Without --label the files are Criteo's raw logs: a label, 13 counts and 26 categories, with no
header. With it they are any table, and every other column is a feature. Without --test a fifth
of the rows is held back, and without --train the rows are generated.
"""

import argparse
import json
import math
import sys

import numpy as np

import headrace as hr
from headrace import data, layers

COUNTS, CATEGORIES = [f"I{k}" for k in range(1, 14)], [f"C{k}" for k in range(1, 27)]
WIDTH, HIDDEN, RATE, WARM_UP = 8, (128, 64), 0.015, 20
LEAST_STEPS = 75  # A small table gets as many epochs as it takes to make these.


def embedded(name, field, table):
    """A row of the table for each of the field's columns. A sequence gets the mean of its rows."""
    is_sequence = isinstance(field, data.IdList | data.Tokens)
    ids = layers.data(name, [len(field.columns)], dtype="int64", lod_level=int(is_sequence))
    rows = layers.embedding(ids, [None, 1 + WIDTH], param_attr=table)
    rows = layers.sequence_pool(rows, "average") if is_sequence else rows
    return layers.reshape(rows, [-1, len(field.columns), 1 + WIDTH])


def deep_fm(features):
    """The logit of a click. A row of the table is a feature's own weight, then its vector."""
    sparse = {name: field for name, field in features.items() if name != "numbers"}
    # The logit moves by the sum of all columns' steps, so the more they are, the smaller each.
    pace = min(20, 120 / sum(len(field.columns) for field in sparse.values()))
    table = hr.ParamAttr("features", hr.initializer.Normal(scale=0.01), learning_rate=pace)
    slots = [embedded(name, field, table) for name, field in sparse.items()]
    weights, vectors = layers.split(layers.concat(slots, 1), [1, WIDTH], 2)
    # The sum of the dot products of all pairs, in linear time.
    pairs = layers.square(layers.reduce_sum(vectors, 1)) - layers.reduce_sum(vectors * vectors, 1)
    deep = [vectors]
    if "numbers" in features:
        deep.append(layers.data("numbers", [len(features["numbers"].columns)]))
    for size in HIDDEN:
        deep = layers.fc(deep, size, act="relu")
    shallow = layers.reduce_sum(weights, 1) + layers.reduce_sum(pairs, 1, keep_dim=True) / 2
    return shallow + layers.fc(deep, 1)


def two_classes(table, label):
    """A few rows of other classes are mistakes, which reading the label will name."""
    sizes = data.classes(table, label)
    main = sorted(sizes, key=sizes.get)[-2:]
    if len(main) < 2 or sum(map(sizes.get, main)) < 0.9 * sum(sizes.values()):
        sys.exit(f"{label!r} must have two classes, but has {len(sizes):,}: {list(sizes)!r:.200}")
    return [name for name in sizes if name in main]


def generated(rows=20_000):
    """Some sites get more clicks, dear items get fewer, and each user likes one kind of item."""
    random = np.random.default_rng(0)
    user, item, site = (random.integers(count, size=rows) for count in (100, 200, 20))
    price = random.lognormal(size=rows).round(2)
    logit = 2 * (user % 4 == item % 4) + random.normal(size=20)[site] - np.log(price + 0.1) - 1
    named = {"user": user, "item": item, "site": site}
    columns = {name: [f"{name}{k}" for k in ids] for name, ids in named.items()}
    return columns | {"price": price, "label": random.logistic(size=rows) < logit}


def load(args):
    """The training table, the test table, and the fields that both are read with."""
    is_criteo, label = bool(args.train and not args.label), args.label or "label"
    options = {name: vars(args)[name] for name in ("encoding", "decimal", "skip_bad_rows")}
    options["names"] = [label, *COUNTS, *CATEGORIES] if is_criteo else None
    if not args.train:
        print("no --train was given, so the rows are generated", file=sys.stderr)
    train = data.read(args.train or generated(), **options)
    train, test = (train, data.read(args.test, **options)) if args.test else train.split(0.2)

    classes = ["0", "1"] if is_criteo else two_classes(train, label)
    numeric, categorical = (COUNTS, CATEGORIES) if is_criteo else ([], [])
    features = data.features(
        train,
        ignore=[label, *args.ignore],
        numeric=numeric + args.numeric,
        categorical=categorical + args.categorical,
    )
    for name, field in features.items():
        print(f"{name}: {', '.join(field.columns)}", file=sys.stderr)
    print(f"a click is {label} = {classes[1]}", file=sys.stderr)
    return train, test, features, data.Label(label, classes)


def build_model(features, steps):
    logit, label = deep_fm(features), layers.data("label", [1])
    loss = layers.mean(layers.sigmoid_cross_entropy_with_logits(logit, label))
    # Adagrad's first steps are its longest. In async mode several start from the same weights,
    # and would overshoot together.
    falling = layers.polynomial_decay(RATE, steps, RATE / 10)
    rate = layers.linear_lr_warmup(falling, min(WARM_UP, math.ceil(steps / 4)), RATE / 20, RATE)
    # Starting Adagrad's sums above 0 keeps an id that is seen once from taking a full step.
    optimizer = hr.optimizer.Adagrad(rate, initial_accumulator_value=1e-4)
    return loss, optimizer, hr.metrics.AUC(layers.sigmoid(logit), label)


def train_and_test(args):
    train, test, features, label = load(args)
    training, testing = (data.Dataset(x, features | {"label": label}) for x in (train, test))
    batches = math.ceil(len(train) / args.batch_size)
    epochs = args.epochs or math.ceil(LEAST_STEPS / batches)
    loss, optimizer, auc = build_model(features, epochs * batches)
    with hr.Trainer(loss, optimizer, seed=args.seed, device=args.device) as trainer:
        trainer.fit(training, epochs=epochs, batch_size=args.batch_size)
        scores = trainer.evaluate(testing, {"auc": auc, "log_loss": loss}, batch_size=2048)
    if math.isnan(scores["auc"]):
        sys.exit("the test rows are all of one class, so they have no AUC")
    return scores | {
        "train": len(train) - training.skipped_rows,
        "test": len(test) - testing.skipped_rows,
        "skipped": training.skipped_rows + testing.skipped_rows,
        "generated": not args.train,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--train", nargs="+", help="files, folders or glob patterns")
    parser.add_argument("--test", nargs="+", help="likewise")
    parser.add_argument("--label", help="the column to predict, in files that have a header")
    parser.add_argument("--ignore", nargs="+", default=[], help="columns that are no features")
    parser.add_argument("--numeric", nargs="+", default=[], help="columns that are numbers")
    parser.add_argument("--categorical", nargs="+", default=[], help="columns that are ids")
    parser.add_argument("--skip-bad-rows", type=int, default=0, help="the most rows to skip")
    parser.add_argument("--encoding", help="of the files, if it is not UTF-8")
    parser.add_argument("--decimal", choices=".,", help="the mark before a number's fraction")
    parser.add_argument("--epochs", type=int, help="default: 1, or more for a small table")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--device", help="cpu or cuda; default: a GPU if there is one")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.batch_size < 1 or (args.epochs is not None and args.epochs < 1):
        parser.error("--batch-size and --epochs must be at least 1")
    if not args.train and (args.test or args.label):
        parser.error("--test and --label need --train")
    try:
        print(json.dumps(train_and_test(args)))
    except (OSError, ValueError) as error:
        no_criteo = args.train and not args.label and "there are 40 columns" in str(error)
        sys.exit(f"{error}" + "\nunless these are Criteo's logs, pass --label" * bool(no_criteo))


if __name__ == "__main__":
    main()
