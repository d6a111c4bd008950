"""Predict ratings from a vector for each user and item. The last line of output is JSON.

    python examples/recommender.py ml-100k/u.data
    headrace launch --trainers 2 --pservers 2 examples/recommender.py ml-100k/u.data

The table has a rating in each row: user, item, rating, in that order unless a header names them.
MovieLens (Harper and Konstan, 2015; grouplens.org/datasets/movielens) comes in this form. A fifth
of the ratings are held back to test on.
"""

import argparse
import json
import re
import sys
from functools import partial
from pathlib import Path

import headrace as hr
from headrace import layers

WIDTH, BATCH_SIZE, PENALTY = 32, 256, 0.1
HEADINGS = {"user": "user|customer", "item": "item|movie|product", "rating": "rating|score"}


def build_model(mean, deviation):
    user, item = (layers.data(name, [1], dtype="int64") for name in ("user", "item"))
    rating = layers.data("rating", [1])
    small = hr.ParamAttr(initializer=hr.initializer.Normal(0, 0.02))
    # These are hash tables, so nobody has to count or number the users and the items.
    taste, generosity, traits, quality = rows = [
        layers.embedding(ids, [None, width], param_attr=small)
        for ids in (user, item)
        for width in (WIDTH, 1)
    ]
    score = layers.reduce_sum(taste * traits, 1, keep_dim=True) + generosity + quality
    error = layers.square_error_cost(score, (rating - mean) / deviation)
    # The penalty is on the rows that were looked up, so a step still touches only those.
    size = layers.reduce_sum(layers.square(layers.concat(rows, 1)), 1, keep_dim=True)
    return layers.mean(error + PENALTY * size), hr.metrics.RMSE(score * deviation + mean, rating)


def read_ratings(path, decimal=None):
    """The table, and the names of its columns of users, items and ratings."""
    if path.is_dir():
        found = [file for name in ("u.data", "*.inter", "ratings.*") for file in path.glob(name)]
        path = found[0] if found else path
    read = partial(hr.data.read, path, decimal=decimal)
    table = read()
    named = [
        [name for name in table.columns if re.fullmatch(rf"(?i)({words})[ _]?(id)?(:\w+)?", name)]
        for words in HEADINGS.values()
    ]
    if all(len(names) == 1 for names in named):
        return table, [names[0] for names in named]
    if "::" in table.columns[0]:  # The larger MovieLens sets: user::item::rating::time.
        names = ["user", "", "item", "", "rating", "", "time"]
        return read(names=names, separator=":"), list(HEADINGS)
    others = [f"column {k + 1}" for k in range(3, len(table.columns))]
    return read(names=[*HEADINGS, *others]), list(HEADINGS)


def train_and_test(path, epochs, seed, decimal=None):
    table, (user, item, rating) = read_ratings(path, decimal)
    fields = {"user": hr.data.Ids(user), "item": hr.data.Ids(item), "rating": hr.data.Label(rating)}
    train, test = (hr.data.Dataset(part, fields) for part in table.split(0.2))
    known = hr.data.standardized(train.table, hr.data.Numbers(rating))
    loss, rmse = build_model(*known.mean, *known.deviation)
    with hr.Trainer(loss, hr.optimizer.Adagrad(0.05), seed=seed) as trainer:
        trainer.fit(train, epochs=epochs, batch_size=BATCH_SIZE)
        scores = trainer.evaluate(test, {"rmse": rmse})
    return scores | {"train": len(train.table), "test": len(test.table)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ratings", type=Path, help="a file of ratings, or a MovieLens folder")
    parser.add_argument("--decimal", choices=".,", help="the mark before a number's fraction")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    try:
        print(json.dumps(train_and_test(args.ratings, args.epochs, args.seed, args.decimal)))
    except (OSError, hr.data.DataError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
