"""Predict each next word with an LSTM. The last line of output is JSON.

    python examples/language_model.py ptb/
    python examples/language_model.py ptb.train.txt ptb.test.txt
    headrace launch --trainers 2 --pservers 2 examples/language_model.py ptb/

Each file has a sentence on each line, with spaces between its words, and may be gzipped. The Penn
Treebank (Marcus et al., 1993), as Mikolov et al. prepared it in 2010, comes in this form. Each
sentence is scored by itself, its end included.
"""

import argparse
import json
import math
import sys
import unicodedata
from collections import Counter
from pathlib import Path

import headrace as hr
from headrace import layers

VOCABULARY, WIDTH, BATCH_SIZE = 10000, 128, 32
LONGEST = 100  # A longer line is cut into pieces, since each word costs a row of scores.
END, UNKNOWN = "<eos>", "<unk>"


def build_model(vocabulary):
    words = layers.data("words", [1], dtype="int64", lod_level=1)
    following = layers.data("following", [1], dtype="int64", lod_level=1)
    # One table both reads the words and scores them. Scoring uses every row, so it is not sparse.
    tied = hr.ParamAttr("table", hr.initializer.Normal(0, 0.1))
    table = layers.create_parameter([vocabulary, WIDTH], "float32", attr=tied)
    x = layers.embedding(words, [vocabulary, WIDTH], param_attr=tied)
    states, _ = layers.dynamic_lstm(layers.fc(x, 4 * WIDTH), 4 * WIDTH, use_peepholes=False)
    states = layers.dropout(states, 0.1, dropout_implementation="upscale_in_train")
    bias = layers.create_parameter([vocabulary], "float32", is_bias=True)
    logits = layers.matmul(layers.fc(states, WIDTH), table, transpose_y=True) + bias
    return layers.mean(layers.softmax_with_cross_entropy(logits, following))


def read_sentences(path):
    """Each line's words, and then the end of the sentence."""
    lines = hr.data.load(hr.data.read(path, separator=""))["text"].to_pylist()
    return [[*unicodedata.normalize("NFC", line).split(), END] for line in lines if line.strip()]


def find(folder, part):
    files = sorted(file for file in folder.glob(f"*{part}*") if ".char." not in file.name)
    if len(files) != 1:
        raise ValueError(f"{folder} has {len(files)} files named *{part}*; give the two to use")
    return files[0]


def as_samples(sentences, ids):
    """(words, the word after each). A sentence's first word follows the end of another."""
    samples = []
    for sentence in sentences:
        numbers = [ids.get(word, ids[UNKNOWN]) for word in (END, *sentence)]
        pieces = (numbers[k : k + LONGEST + 1] for k in range(0, len(sentence), LONGEST))
        samples += [(piece[:-1], piece[1:]) for piece in pieces]
    return samples


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train", type=Path, help="a text, or a folder with *train* and *test*")
    parser.add_argument("test", type=Path, nargs="?")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if not args.test and not args.train.is_dir():
        parser.error(f"{args.train} is no folder, so give a training text and a test text")
    try:
        parts = ("train", "test")
        paths = [args.train, args.test] if args.test else [find(args.train, p) for p in parts]
        train, test = map(read_sentences, paths)
    except (OSError, ValueError) as error:
        sys.exit(str(error))

    # Ties keep the order of first use, so every trainer gets the same ids.
    common = Counter(word for sentence in train for word in sentence).most_common()
    vocabulary = list(dict.fromkeys([END, UNKNOWN, *(word for word, _ in common)]))[:VOCABULARY]
    ids = {word: k for k, word in enumerate(vocabulary)}
    train, test = as_samples(train, ids), as_samples(test, ids)

    loss = build_model(len(ids))
    steps = args.epochs * math.ceil(len(train) / BATCH_SIZE)
    optimizer = hr.optimizer.Adam(layers.polynomial_decay(0.008, steps))
    with hr.Trainer(loss, optimizer, seed=args.seed) as trainer:
        trainer.fit(train, epochs=args.epochs, batch_size=BATCH_SIZE)
        scores = trainer.evaluate(test, {"loss": loss}, batch_size=BATCH_SIZE)
    sizes = {"vocabulary": len(ids), "test_words": sum(len(words) for words, _ in test)}
    print(json.dumps({"perplexity": math.exp(scores["loss"])} | scores | sizes))


if __name__ == "__main__":
    main()
