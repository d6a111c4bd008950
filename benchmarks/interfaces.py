"""Time each call that users make, on a small and a large model, beside PyTorch. Prints a table.

    python benchmarks/interfaces.py

PyTorch trains, scores and predicts through a DataLoader with default settings, and keeps its
weights with torch.save and torch.load.
"""

import json
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import systems
from workloads import WORKLOADS

CASES = {
    "small": replace(WORKLOADS["mlp"], hidden=32, batch=32, shape=(20,), steps=100),
    "large": replace(WORKLOADS["bow"], rows=500_000, width=48, batch=256, length=60, steps=20),
}


def samples_of(workload):
    """An epoch, as (input, label) tuples."""
    [batch] = replace(workload, batch=workload.batch * workload.steps).batches(1)
    inputs = np.split(batch["ids"], batch["lengths"].cumsum()[:-1]) if workload.length else None
    return list(zip(inputs or batch["dense"], batch["label"].tolist(), strict=True))


def on_headrace(workload, folder):
    import fluid_models
    import pyarrow as pa
    import pyarrow.parquet

    import headrace as hr

    samples, size, scope = samples_of(workload), workload.batch, hr.Scope()
    with hr.program_guard(hr.Program(), hr.Program()):
        trainer = hr.Trainer(*fluid_models.model(hr, workload), device="cpu")
        [logits] = hr.default_main_program().global_block().ops[-2].input_variables("Logits")
    with hr.program_guard(program := hr.Program(), startup := hr.Program()):
        loss, optimizer = fluid_models.model(hr, workload)
        optimizer.minimize(loss)
    (executor := hr.Executor()).run(startup, scope=scope)
    batches = workload.batches(workload.steps)
    feeds = [fluid_models.feed(workload, hr.create_lod_tensor, None, batch) for batch in batches]
    inputs, labels = zip(*samples, strict=True)
    if workload.length:
        columns, fields = {"ids": inputs}, {"ids": hr.data.IdList("ids", buckets=workload.rows)}
    else:
        columns = {f"x{k}": column for k, column in enumerate(np.transpose(inputs))}
        fields = {"dense": hr.data.Numbers(list(columns))}
    pyarrow.parquet.write_table(pa.table(columns | {"label": labels}), folder / "samples.parquet")
    fields["label"], inputs = hr.data.Label("label", workload.classes), [(x,) for x in inputs]
    dataset = hr.data.Dataset(hr.data.read(folder / "samples.parquet"), fields)
    return {
        "Executor.run": lambda: [executor.run(program, x, loss, scope=scope) for x in feeds],
        "Trainer.step": lambda: list(map(trainer.step, feeds)),
        "fit, from a list": lambda: trainer.fit(samples, batch_size=size, progress=False),
        "fit, from Parquet": lambda: trainer.fit(dataset, batch_size=size, progress=False),
        "evaluate": lambda: trainer.evaluate(samples, batch_size=size),
        "predict": lambda: trainer.predict(inputs, logits, size),
        "export": lambda: trainer.export(folder / "model", logits),
        "load, and predict one sample": lambda: hr.load(folder / "model").predict(inputs[:1]),
    }


def on_torch(workload, folder):
    import torch
    import with_torch
    from member import Member
    from torch.utils.data import DataLoader, default_collate

    samples, model = samples_of(workload), with_torch.MODELS[workload.model](workload)
    with with_torch.training(workload, "cpu", Member()) as (to_feed, step):
        feeds = list(map(to_feed, workload.batches(workload.steps)))

    def collate(batch):
        if not workload.length:
            return dict(zip(("dense", "label"), default_collate(batch), strict=True))
        texts, labels = zip(*batch, strict=True)
        lengths = np.array([len(text) for text in texts])
        return to_feed(
            {"ids": np.concatenate(texts), "lengths": lengths, "label": np.array(labels)}
        )

    def loader(samples, shuffle=False):
        return DataLoader(samples, workload.batch, shuffle, collate_fn=collate)

    @torch.no_grad()
    def scores(model, samples):
        return [(feed.pop("label"), model(**feed)) for feed in loader(samples)]

    def load():
        with torch.device("meta"):
            loaded = with_torch.MODELS[workload.model](workload)
        loaded.load_state_dict(torch.load(folder / "model.pt"), assign=True)
        scores(loaded, samples[:1])

    loss = torch.nn.functional.cross_entropy
    return {
        **dict.fromkeys(["Executor.run", "Trainer.step"], lambda: list(map(step, feeds))),
        "fit, from a list": lambda: list(map(step, loader(samples, shuffle=True))),
        "evaluate": lambda: sum(loss(y, label).item() for label, y in scores(model, samples)),
        "predict": lambda: torch.cat([y for _, y in scores(model, samples)]),
        "export": lambda: torch.save(model.state_dict(), folder / "model.pt"),
        "load, and predict one sample": load,
    }


def milliseconds(call):
    """The median of five calls, after a first."""
    times = []
    for _ in range(6):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[1:])


def main():
    if len(sys.argv) > 1:
        for workload in CASES.values():
            with tempfile.TemporaryDirectory() as folder:
                calls = {"headrace": on_headrace, "torch": on_torch}[sys.argv[1]](
                    workload, Path(folder)
                )
                print(json.dumps({name: milliseconds(call) for name, call in calls.items()}))
        return
    ours, theirs = (
        systems.run(system, "interfaces.py", system) for system in ("headrace", "torch")
    )
    columns = [times for pair in zip(ours, theirs, strict=True) for times in pair]
    rows = [[call, *(f"{x[call]:.1f}" if call in x else "" for x in columns)] for call in ours[0]]
    header = [f"{system}, {size}" for size in CASES for system in ("Headrace", "PyTorch")]
    print(systems.table(["Milliseconds", *header], rows))


if __name__ == "__main__":
    main()
