"""Long sequences that are pooled travel as sums, and give what one process gives."""

import numpy as np
import pytest

from headrace.core.errors import RuleError
from headrace.core.primitives.pooling import Pooling

from support.jobs import run

SCRIPT = """
    import os, sys
    import numpy as np
    import headrace as hr
    from headrace import layers
    from support.jobs import report

    words = layers.data("words", [1], dtype="int64", lod_level=1)
    label = layers.data("label", [1], dtype="int64")
    fixed = layers.embedding(words, [5000, 32], is_sparse=True, padding_idx=3, param_attr="fixed")
    hashed = layers.embedding(words, [None, 32], param_attr="hashed")
    pools = [layers.sequence_pool(fixed, "sqrt"), layers.sequence_pool(hashed, "sum")]
    loss = layers.mean(layers.softmax_with_cross_entropy(layers.fc(pools, 2), label))

    sent = []
    if "HEADRACE_RANK" in os.environ:
        from headrace.proto.frames import Encoder
        from headrace.trainer import connection

        add, read = Encoder.add, connection.read_message
        Encoder.add = lambda self, key, x: sent.append(x.nbytes) or add(self, key, x)

        def counted(*args):
            message = read(*args)
            sent.extend(x.nbytes for x in message.tensors.values())
            return message

        connection.read_message = counted

    rng = np.random.default_rng(0)
    def samples(lengths):
        return [(np.append(rng.integers(5000, size=n), [3] * (n > 0)), n % 2) for n in lengths]

    with hr.Trainer(loss, hr.optimizer.SGD(0.05)) as trainer:
        trainer.fit(samples([0, 1, 2] * 3), batch_size=4)  # These are too short to gain.
        sent.clear()
        trainer.fit(samples([400, 0, 301, 500] * 4 + [333]), batch_size=8)
        moved, scores = sum(sent), trainer.evaluate(samples([300, 0, 451]))
        tables = trainer.parameters["fixed"], trainer.parameters["hashed"][np.arange(5000)]
        report((tables, scores, moved))
"""


@pytest.mark.parametrize("servers", [3, pytest.param(1, marks=pytest.mark.long)])
def test_it_equals_local_and_moves_far_less_than_the_rows(tmp_path, servers):
    [(tables, scores, _)] = run(tmp_path, SCRIPT).results()
    results = run(tmp_path, SCRIPT, trainers=2, pservers=servers).results()
    for found, measured, _ in results:
        np.testing.assert_allclose(found, tables, atol=1e-5)
        assert measured == pytest.approx(scores, rel=1e-4)
    rows_both_ways = 2 * 2 * 4000 * 32 * 4  # Of two tables. There are more distinct ids than that.
    assert sum(moved for *_, moved in results) < rows_both_ways / 3


@pytest.mark.parametrize(
    ("bounds", "picks", "width"),
    [
        ([], [], 2),
        ([0, 3], [0, 1], 2),
        ([-1, 1], [0, 1], 2),
        ([0, 2, 1], [0, 1], 2),
        ([0, 2], [0, 3], 2),
        ([0, 2], [0, -2], 2),
        ([0] * 100, [], 1 << 20),
    ],
)
def test_a_recipe_that_reaches_outside_its_rows_or_is_too_large_is_refused(bounds, picks, width):
    with pytest.raises(RuleError):
        Pooling(np.array(bounds, "int64"), np.array(picks, "int64")).check(3, 4 * width)
