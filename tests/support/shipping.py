"""A script that validates, stops early, predicts and exports, in the middle and at the end."""

import headrace as hr
from headrace import layers, metrics
from headrace.callbacks import Callback, EarlyStopping
from headrace.core import executor
from headrace.core.saving import saved

from support import training_cases as cases

TRAIN, HELD_OUT = cases.samples(21), cases.samples(101, seed=1)


class Model:
    """It has a sparse table, and state that it writes itself."""

    def __init__(self, **options):
        self.program = hr.Program()
        with hr.program_guard(self.program, hr.Program()), hr.unique_name.guard():
            words, x, self.label = cases.inputs()
            attr = hr.ParamAttr("centre", hr.initializer.Constant(0), trainable=False)
            centre = layers.create_parameter([3], "float32", attr=attr)
            self.rows = cases.embed(words)
            pooled = layers.sequence_pool(self.rows, "sum")
            self.p = layers.softmax(cases.logits_of(pooled, x - centre))
            self.loss = layers.mean(layers.cross_entropy(self.p, self.label))
            layers.increment(centre, 0.125)
        self.trainer = hr.Trainer(self.loss, hr.optimizer.Adagrad(0.3), **options)
        self.metrics = {"auc": metrics.AUC(self.p, self.label)}

    def fit(self, epochs, **options):
        usual = {"validation": HELD_OUT[:20], "metrics": self.metrics, "progress": False}
        return self.trainer.fit(TRAIN, epochs, 8, **usual | options)


class Counter(Callback):
    def __call__(self, pause):
        self.state = [*(self.state or ()), pause.trainer.global_step]


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def ship(model, folder):
    trainer, counter, seen = model.trainer, Counter(), {}
    stop = EarlyStopping("step", goal="min", restore_best=True)
    model.fit(1)
    seen["early"] = trainer.predict(
        HELD_OUT, model.p, batch_size=1 if trainer.world_size > 1 else 64
    )
    trainer.export(folder / "early", model.p)
    seen["history"] = model.fit(5, callbacks=[counter, stop], pause_every=2)
    seen["final"], seen["counted"] = trainer.predict(HELD_OUT, model.p), counter.state
    trainer.export(folder / "final", model.p)
    return seen


def whole_script(folder, **options):
    model = Model(**options)
    with model.trainer:
        return ship(model, folder)


def interpret():
    """Kernels need no compiling, and every tensor is cut into several stretches."""
    from support.interpreted import backend

    executor.backend_for = lambda place: backend()
    saved.STRETCH_BYTES = 48


def launched_script(folder, pause):
    model = Model()
    with model.trainer as trainer:
        trainer.export(folder / "untrained", model.p)
        seen = ship(model, folder) | {"errors": []}
        words = {"words": [sample[0] for sample in TRAIN]}
        rows = hr.data.Dataset(words, {"words": hr.data.IdList("words", buckets=5)})
        trainer.predict(rows, model.rows, 4, to=folder / "p.parquet", keep=["words"])
        for wrong in (
            lambda: trainer.predict([*TRAIN, ([99], [0, 0, 0], 0)], model.p, batch_size=21),
            lambda: trainer.export(folder / "final" / "headrace.json", model.p),
            lambda: trainer.predict(rows, model.rows, to=folder / "final/headrace.json/p"),
            lambda: trainer.predict(rows, model.rows, to=folder / "p.parquet", keep=["absent"]),
        ):
            try:
                wrong()
            except hr.ProgramError as error:
                seen["errors"].append(repr(error).replace(str(folder), ""))
        model.fit(3, callbacks=lambda at: trainer.rank == trainer.world_size - 1 and at.stop())
        pause("trained on")
        kinds = [metrics.AUC, metrics.Accuracy, metrics.LogLoss, metrics.Calibration]
        chosen = {kind.__name__: kind(model.p, model.label) for kind in kinds}
        return seen | {"scores": trainer.evaluate(HELD_OUT, chosen)}
