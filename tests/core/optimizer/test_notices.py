import pytest

import headrace as hr
from headrace import layers as L
from headrace.core.clip import GradientClipByGlobalNorm
from headrace.core.optimizer import SGD, Adagrad, Adam, GradientMerge
from headrace.core.optimizer.notices import LARGE_TABLE, costly_tables
from headrace.core.regularizer import L2Decay

from support.toys import lookup


@pytest.mark.parametrize(
    ("chosen", "is_sparse", "rows", "words"),
    [
        (Adam(), True, LARGE_TABLE, ["adam", "lazy_mode=True"]),
        (Adam(), False, LARGE_TABLE, ["adam", "is_sparse=True", "lazy_mode=True"]),
        (SGD(1), False, LARGE_TABLE, ["is_sparse=True"]),
        (SGD(1, regularization=L2Decay(0.1)), True, LARGE_TABLE, ["l2_decay", "lazy_mode=True"]),
        (Adam(), True, 1000, []),
        (Adam(regularization=L2Decay(0.1), lazy_mode=True), True, LARGE_TABLE, []),
        (GradientMerge(Adagrad(1, grad_clip=GradientClipByGlobalNorm(1)), 2), True, 10**7, []),
    ],
)
def test_a_large_table_that_moves_whole_is_named_with_the_remedy(chosen, is_sparse, rows, words):
    chosen.minimize(L.mean(L.fc(lookup(is_sparse, (rows, 1)), LARGE_TABLE)))
    lines = list(costly_tables(hr.default_main_program()))
    assert len(lines) == bool(words)
    known = ["adam", "l2_decay", "is_sparse=True", "lazy_mode=True"]
    assert [word for word in known if word in "".join(lines)] == words


def test_a_trainer_says_so_when_it_starts(capsys):
    with hr.Trainer(L.mean(lookup(shape=(LARGE_TABLE, 1))), Adam()):
        assert "every step updates all 1,000,000 rows of 'table'" in capsys.readouterr().err
