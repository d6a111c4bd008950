"""Classify images with a convolutional network. The last line of output is JSON.

    python examples/images.py
    python examples/images.py --data folder/
    headrace launch --trainers 2 --pservers 2 examples/images.py

The folder holds grey images and their labels in MNIST's four IDX files, gzipped or not. The default
is Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), where Debian's dataset-fashion-mnist puts it.
"""

import argparse
import gzip
import json
import math
import sys
import zlib
from pathlib import Path

import numpy as np

import headrace as hr
from headrace import layers

BATCH_SIZE = 64


def build_model(height, width, classes):
    image = layers.data("image", [1, height, width])
    label = layers.data("label", [1], dtype="int64")
    x = image / 255
    for filters in (32, 64):
        x = hr.nets.simple_img_conv_pool(x, filters, 3, 2, 2, conv_padding=1, act="relu")
    logits = layers.fc(layers.fc(x, 128, act="relu"), classes)
    loss = layers.mean(layers.softmax_with_cross_entropy(logits, label))
    return loss, hr.metrics.Accuracy(logits, label)


def read_idx(folder, part, content, axes):
    """An array of bytes. Its header gives the type, the number of axes, and their sizes."""
    found = sorted(path for path in folder.glob(f"{part}-{content}*") if path.is_file())
    if not found:
        raise ValueError(f"{folder} has no file {part}-{content}-idx{axes}-ubyte; see --help")
    path, start = found[0], 4 + 4 * axes
    raw = path.read_bytes()
    try:
        raw = gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    if raw[:4] != bytes([0, 0, 8, axes]) or len(raw) <= start:
        raise ValueError(f"{path} is not an IDX file of {content}, one byte for each value")
    shape = np.frombuffer(raw, ">u4", axes, 4).tolist()
    if len(raw) - start != math.prod(shape):
        raise ValueError(f"{path} has {len(raw) - start:,} values, but its header says {shape}")
    return np.frombuffer(raw, np.uint8, offset=start).reshape(shape)


def load(folder, part):
    images, labels = read_idx(folder, part, "images", 3), read_idx(folder, part, "labels", 1)
    if len(images) != len(labels):
        raise ValueError(f"{folder} has {len(images)} {part} images, but {len(labels)} labels")
    return {"image": images[:, None], "label": labels[:, None]}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    try:
        train, test = load(args.data, "train"), load(args.data, "t10k")
    except (OSError, ValueError) as error:
        sys.exit(str(error))

    count, _, height, width = train["image"].shape
    loss, accuracy = build_model(height, width, classes=int(train["label"].max()) + 1)
    rate = layers.polynomial_decay(0.002, args.epochs * math.ceil(count / BATCH_SIZE))
    with hr.Trainer(loss, hr.optimizer.Adam(rate), seed=args.seed) as trainer:
        trainer.fit(train, epochs=args.epochs, batch_size=BATCH_SIZE)
        scores = trainer.evaluate(test, {"accuracy": accuracy, "loss": loss})
    print(json.dumps(scores | {"train": count, "test": len(test["label"])}))


if __name__ == "__main__":
    main()
