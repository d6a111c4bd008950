"""Validating, predicting and exporting on a GPU."""

import numpy as np
import pytest

import headrace as hr

from support.shipping import HELD_OUT, Model, files, ship


def test_a_gpu_ships_what_the_cpu_does_and_either_loads_the_others_model(place, tmp_path):
    seen = {}
    for name, device in {"cpu": "cpu", "gpu": place}.items():
        model = Model(device=device)
        with model.trainer:
            model.trainer.export(tmp_path / name / "untrained", model.p)
            seen[name] = ship(model, tmp_path / name)
    cpu, gpu = seen.values()
    assert files(tmp_path / "gpu/untrained") == files(tmp_path / "cpu/untrained")
    assert gpu["history"] == [pytest.approx(entry, 1e-4) for entry in cpu["history"]]
    np.testing.assert_allclose(gpu["final"], cpu["final"], 1e-4)
    for name, device in {"gpu": "cpu", "cpu": place}.items():
        found = hr.load(tmp_path / name / "final", device).predict(HELD_OUT)
        np.testing.assert_allclose(found, seen[name]["final"], 1e-5)
