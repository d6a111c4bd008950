"""Predict ratings from a vector for each user and item. The last line of output is JSON.

    python examples/recommender.py ml-100k/u.data
    headrace launch --trainers 2 --pservers 2 examples/recommender.py ml-100k/u.data

The file has a rating on each line: user, item, rating, in that order unless a header names them.
MovieLens (Harper and Konstan, 2015; grouplens.org/datasets/movielens) comes in this form. A fifth
of the ratings are held back to test on.
"""

import argparse
import csv
import json
import random
import re
import statistics
import sys
from pathlib import Path

import headrace as hr
from headrace import layers

WIDTH, BATCH_SIZE, PENALTY = 32, 256, 0.1
COLUMNS = "user|customer", "item|movie|product", "rating|score"  # What a header may call them.


def build_model(users, items, mean, deviation):
    user, item = (layers.data(name, [1], dtype="int64") for name in ("user", "item"))
    rating = layers.data("rating", [1])
    small = hr.ParamAttr(initializer=hr.initializer.Normal(0, 0.02))
    taste, generosity, traits, quality = rows = [
        layers.embedding(ids, [count, width], is_sparse=True, param_attr=small)
        for ids, count in ((user, users), (item, items))
        for width in (WIDTH, 1)
    ]
    score = layers.reduce_sum(taste * traits, 1, keep_dim=True) + generosity + quality
    error = layers.square_error_cost(score, (rating - mean) / deviation)
    # The penalty is on the rows that were looked up, so a step still touches only those.
    size = layers.reduce_sum(layers.square(layers.concat(rows, 1)), 1, keep_dim=True)
    return layers.mean(error + PENALTY * size), deviation * layers.sqrt(layers.mean(error))


def read_ratings(path):
    """(user, item, rating) for each line. Fields are split by tabs, `::`, `;`, `,` or spaces."""
    if path.is_dir():
        found = [file for name in ("u.data", "*.inter", "ratings.*") for file in path.glob(name)]
        path = found[0] if found else path / "u.data"
    try:
        lines = path.read_text(encoding="utf-8-sig").replace("::", "\t").split("\n")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as 'CSV UTF-8'") from None
    first = next(filter(str.strip, lines), "")
    delimiter = next((sign for sign in "\t;,|" if sign in first), " ")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = [(reader.line_num, list(map(str.strip, row))) for row in reader if "".join(row).strip()]
    top = rows[0][1] if rows else []
    named, ratings = find_columns(top), []
    for line, row in rows:
        if named and row == top:
            continue
        if len(row) != len(top):
            raise ValueError(f"{path}, line {line}: it has {len(row)} fields, not {len(top)}")
        user, item, rating = [row[k] for k in named] if named else [*row, "", ""][:3]
        if not (user and item and re.fullmatch(r"[-+]?\d*[.,]?\d+", rating)):
            problem = f"{row} is no user, item and rating, nor a header that names each once"
            raise ValueError(f"{path}, line {line}: {problem}")
        ratings.append((user, item, float(rating.replace(",", "."))))
    if len(ratings) < 5:
        raise ValueError(f"{path} has {len(ratings)} ratings, too few to hold back a fifth")
    return ratings


def find_columns(row):
    """The places of the user, the item and the rating, if this is a header."""
    patterns = [re.compile(rf"({names})[ _]?(id)?(:\w+)?", re.IGNORECASE) for names in COLUMNS]
    found = [[k for k, cell in enumerate(row) if pattern.fullmatch(cell)] for pattern in patterns]
    return [places[0] for places in found] if all(len(places) == 1 for places in found) else None


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ratings", type=Path, help="a file of ratings, or a MovieLens folder")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    try:
        ratings = read_ratings(args.ratings)
    except (OSError, ValueError, csv.Error) as error:
        sys.exit(str(error))

    users, items = {}, {}
    samples = [
        (users.setdefault(user, len(users)), items.setdefault(item, len(items)), rating)
        for user, item, rating in ratings
    ]
    random.Random(0).shuffle(samples)  # Every trainer must hold back the same ratings.
    test, train = samples[: len(samples) // 5], samples[len(samples) // 5 :]

    known = [rating for _, _, rating in train]
    scale = statistics.fmean(known), statistics.pstdev(known) or 1.0
    loss, rmse = build_model(len(users), len(items), *scale)
    with hr.Trainer(loss, hr.optimizer.Adagrad(0.05), seed=args.seed) as trainer:
        trainer.fit(train, epochs=args.epochs, batch_size=BATCH_SIZE)
        scores = trainer.evaluate(test, {"rmse": rmse})
    print(json.dumps(scores | {"train": len(train), "test": len(test)}))


if __name__ == "__main__":
    main()
