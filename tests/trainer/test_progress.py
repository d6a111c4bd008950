"""The progress line while an epoch runs, on a clock that the test moves."""

import sys
from types import SimpleNamespace

import pytest

from headrace.trainer import progress


def shown(monkeypatch, capsys, seconds_a_step):
    now = [0.0]
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now[0]))
    line = progress.Progress("epoch 1/2", 1200, 1200, True)
    for step in range(4):
        now[0] += seconds_a_step
        line.reach(300 * (step + 1), 1 / (step + 1))
    line.finish(1200, 0.125)
    return capsys.readouterr().err


def test_a_log_gets_a_whole_line_now_and_then(monkeypatch, capsys):
    assert shown(monkeypatch, capsys, 6).split("\n") == [
        "epoch 1/2 [############            ]  50%  loss 0.5000  50 samples/s  0:00:36 left",
        "epoch 1/2 [########################] 100%  loss 0.1250  50 samples/s  0:00:24 left",
        "",
    ]


@pytest.mark.parametrize(("seconds_a_step", "draws"), [(1, 4), (0.01, 1)])
def test_a_terminal_gets_one_line_that_is_redrawn(monkeypatch, capsys, seconds_a_step, draws):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    text = shown(monkeypatch, capsys, seconds_a_step)
    assert (text.count("\r"), text.count("\n")) == (draws, 1)
