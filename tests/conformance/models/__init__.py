"""Small models that run unchanged on PaddlePaddle Fluid and on Headrace, and how each is trained.

A model takes the library as `fl` and returns (inputs, loss, optimizer, sample), where sample(rng)
is one training sample. Fluid's interpreter imports these files, so they keep to Python 3.7.
The models of NAME.py have their records in records/NAME.json.
"""

import importlib
import pkgutil
from pathlib import Path

import numpy as np

RECORDS = Path(__file__).parent.with_name("records")
VOCABULARY = 23
MODELS = {}
QUICK = ["line", "dynamic_rnn_lstm"]  # Those that a default run of the tests compiles.


def batches(sample):
    """Six batches of seven, which no usual number of trainers divides."""
    rng = np.random.RandomState(1)
    return [[sample(rng) for _ in range(7)] for _ in range(6)]


def initial_value(position, shape):
    return np.random.RandomState(position).uniform(-0.6, 0.6, shape).astype(np.float32)


def model(build):
    MODELS[build.__name__] = build
    return build


def ids(fl, name, lod_level=0):
    return fl.layers.data(name, [1], dtype="int64", lod_level=lod_level)


def sparse_embedding(fl, words):
    """Fluid is recorded with dense gradients, since its sparse Adam is one step ahead."""
    return fl.layers.embedding(words, [VOCABULARY, 4], is_sparse=fl.__name__ == "headrace")


def classify(fl, features, label):
    return fl.layers.mean(fl.layers.cross_entropy(fl.layers.fc(features, 2, act="softmax"), label))


def review(rng, shortest=1):
    return rng.randint(0, VOCABULARY, rng.randint(shortest, 7)).tolist(), [rng.randint(2)]


def family_of(build):
    return build.__module__.rpartition(".")[2]


for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
