"""Measure reading Criteo's raw text, with the model of examples/ctr.py. It prints one JSON line.

    python benchmarks/reading.py speed       fit from the file, against fit from memory
    python benchmarks/reading.py memory      peak memory of fit, on the file and on one 10x larger
    python benchmarks/reading.py recovery    seconds to a batch late in a large compressed file

The rows are those of --sample, repeated, or else generated ones of the same form.
"""

import argparse
import gzip
import json
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa

import headrace as hr
from headrace import data

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import ctr

NAMES = ["label", *ctr.COUNTS, *ctr.CATEGORIES]
SAMPLE_ROWS = 20_000


def generated():
    random = np.random.default_rng(0)
    counts = random.lognormal(2, 2, (SAMPLE_ROWS, 13)).astype(int).astype(str)
    hashes = random.zipf(1.3, (SAMPLE_ROWS, 26)) * 0x9E3779B1 % 2**32
    cells = np.hstack([counts, np.char.mod("%08x", hashes)])
    cells[random.random(cells.shape) < 0.15] = ""
    rows = np.hstack([random.integers(2, size=(SAMPLE_ROWS, 1)).astype(str), cells])
    return "".join("\t".join(row) + "\n" for row in rows.tolist()).encode()


def write(path, text, rows, pack=bytes):
    """Compressed streams can be joined, so the text is packed only once."""
    packed = pack(text)
    with path.open("wb") as file:
        for _ in range(round(rows / text.count(b"\n"))):
            file.write(packed)
    return path


def prepare(path):
    table = data.read(path, names=NAMES)
    features = data.features(
        table, ignore=["label"], numeric=ctr.COUNTS, categorical=ctr.CATEGORIES
    )
    loss, optimizer, _ = ctr.build_model(features, len(table))
    fields = features | {"label": data.Label("label", 2)}
    inputs = [hr.default_main_program().global_block().var(name) for name in fields]
    return data.Dataset(table, fields), inputs, hr.Trainer(loss, optimizer, device="cpu")


def speed(folder, text, args):
    path = write(folder / "logs", text, args.rows or 200_000)
    dataset, inputs, trainer = prepare(path)
    [whole] = dataset.bind(inputs).epoch(len(dataset.table))
    columns = {name: tensor.data for name, tensor in whole.feed.items()}
    sources = {
        "text": lambda: data.Dataset(data.read(path, names=NAMES), dataset.fields),
        "memory": lambda: columns,
    }
    seconds = {name: [] for name in sources}
    for _ in range(1 + args.rounds):
        for name, source in sources.items():
            start = time.perf_counter()
            trainer.fit(source(), batch_size=args.batch_size, progress=False)
            seconds[name].append(time.perf_counter() - start)
    rates = {name: whole.size / statistics.median(each[1:]) for name, each in seconds.items()}
    return {"samples_per_second": rates, "ratio": rates["text"] / rates["memory"]}


def memory(folder, text, args):
    rows = args.rows or 400_000
    paths = [write(folder / str(count), text, count) for count in (rows, 10 * rows)]
    return {path.name: in_new_process(peak_megabytes, path, args.batch_size) for path in paths}


def peak_megabytes(path, batch_size):
    dataset, _, trainer = prepare(path)
    trainer.fit(dataset, batch_size=batch_size, progress=False)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def recovery(folder, text, args):
    """The first process finds no index in the cache, as on a new host. The others find one."""
    os.environ["HEADRACE_CACHE_DIR"] = str(folder / "cache")
    in_new_process(seconds_to_late_batch, write(folder / "warm", text, SAMPLE_ROWS), None)
    packs = {"plain": bytes, "gzip": gzip.compress, "zstd": lambda x: pa.compress(x, "zstd")}
    cases, found = {"no index": None, "in order": None, "shuffled": [0]}, {}
    for name, pack in packs.items():
        path = write(folder / name, text, args.rows or 2_000_000, pack)
        found[name] = {k: in_new_process(seconds_to_late_batch, path, x) for k, x in cases.items()}
        path.unlink()
    return found


def seconds_to_late_batch(path, seed):
    ids = hr.layers.data("ids", [26], dtype="int64")
    next(data.Dataset({"C1": ["warm"]}, {"ids": data.Ids("C1")}).bind([ids]).epoch(1))
    start = time.perf_counter()
    table = data.read(path, names=NAMES)
    feeds = data.Dataset(table, {"ids": data.Ids(ctr.CATEGORIES)}).bind([ids])
    next(batches := feeds.epoch(256, seed=seed, skip=int(0.95 * len(table) / 256)))
    seconds = time.perf_counter() - start
    batches.close()
    return round(seconds, 2)


def in_new_process(function, *arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def main():
    measures = {measure.__name__: measure for measure in (speed, memory, recovery)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--sample", help="a small file of Criteo's rows")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    text = pa.input_stream(args.sample).read() if args.sample else generated()
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(measures[args.measure](Path(folder), text, args)))


if __name__ == "__main__":
    main()
