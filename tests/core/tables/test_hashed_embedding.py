import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import headrace as hr
from headrace import initializer, optimizer
from headrace import layers as L

from support.hashed import EXTREMES, POOL
from support.threaded import train_alone, train_in_threads

KEYS = np.array(EXTREMES)
BATCHES = [[3, 3, 5], [3]], [[0, 1, 2]], [[], []], [], [[5], [2, 6, 0]], [[4, 1]]
FROM_ARRAY = hr.ParamAttr(initializer=initializer.NumpyArrayInitializer([[1, 2]]))
RULES = {
    "SGD": lambda **lazy: optimizer.SGD(0.1, **lazy),
    "Momentum": lambda **lazy: optimizer.Momentum(0.1, 0.9, **lazy),
    "Adagrad": lambda **lazy: optimizer.Adagrad(0.1, initial_accumulator_value=0.1, **lazy),
    "DecayedAdagrad": lambda **lazy: optimizer.DecayedAdagrad(0.1, **lazy),
    "Adam": lambda **lazy: optimizer.Adam(0.1, **lazy),
    "AdamW": lambda **lazy: optimizer.AdamW(0.1, **lazy),
    "Adamax": lambda **lazy: optimizer.Adamax(0.1, **lazy),
    "RMSProp": lambda **lazy: optimizer.RMSProp(0.1, momentum=0.5, centered=True, **lazy),
    "Adadelta": lambda **lazy: optimizer.Adadelta(**lazy),
    "Ftrl": lambda **lazy: optimizer.Ftrl(0.1, 0.01, **lazy),
    "GradientMerge": lambda **lazy: optimizer.GradientMerge(optimizer.Adam(0.1, **lazy), 3),
    "clipped and decayed": lambda **lazy: optimizer.SGD(
        0.1,
        regularization=hr.regularizer.L2Decay(0.1),
        grad_clip=hr.clip.GradientClipByGlobalNorm(0.1),
        **lazy,
    ),
}


def pooled(words, embed):
    return L.sequence_pool(embed(words), "sum")


def in_a_scan(words, embed):
    rnn = L.DynamicRNN()
    with rnn.block():
        word, h = rnn.step_input(words), rnn.memory(shape=[2])
        rnn.update_memory(h, h := L.tanh(h + embed(word)))
        rnn.output(h)
    return rnn() * embed(words)


def in_a_while(words, embed):
    total, step = L.assign(embed(words)), L.fill_constant([1], "int64", 0)
    running = step < 2
    with L.While(running).block():
        L.assign(L.tanh(total * embed(words)), total)
        L.assign(L.increment(step) < 2, running)
    return total


def regathered(words, embed):
    return L.sequence_last_step(embed(words)) + L.sequence_first_step(embed(words))


def trained(rule, model, hashed, padding=None, optimise=True):
    """Each step's loss, and the seven rows. A hash table has them under `KEYS`."""
    keys = KEYS if hashed else np.arange(7)
    with hr.program_guard(hr.Program(), hr.Program()), hr.scope_guard(hr.Scope()):
        words = L.data("words", [1], dtype="int64", lod_level=1)
        attr = hr.ParamAttr("table", initializer.Constant(0.5))
        options = [None if hashed else 7, 2], True, False, padding and int(keys[padding]), attr
        loss = L.mean(L.exp(model(words, lambda ids: L.embedding(ids, *options))))
        rule.minimize(loss)
        executor, feed = hr.Executor(optimise=optimise), hr.DataFeeder([words]).feed
        executor.run(hr.default_startup_program())
        feeds = (feed([(keys[ids].tolist(),) for ids in batch]) for batch in BATCHES)
        losses = [executor.run(feed=one, fetch_list=loss)[0] for one in feeds]
        return losses, np.delete(hr.Parameters()["table"][keys], padding or [], 0)


def assert_like_a_matrix(rule, model, **options):
    found = trained(rule(), model, True, **options)
    expected = trained(rule(lazy_mode=True), model, False, **options)
    assert np.abs(expected[1] - 0.5).max() > 1e-4
    for one, other in zip(found, expected, strict=True):
        assert_allclose(one, other, rtol=1e-5)


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_every_optimizer_moves_the_rows_as_it_does_those_of_a_lazy_matrix(rule, interpreted):
    assert_like_a_matrix(rule, pooled)


@pytest.mark.parametrize("optimise", [True, False])
@pytest.mark.parametrize("padding", [None, 2, 5])
@pytest.mark.parametrize("model", [pooled, in_a_scan, in_a_while, regathered])
def test_any_model_gets_what_a_matrix_would_give(model, padding, optimise, interpreted):
    assert_like_a_matrix(RULES["SGD"], model, padding=padding, optimise=optimise)


def summing(rate=1.0, seed=0, width=2, **options):
    """A Trainer that lowers each row by `rate` for each use, its table, and the rows of `ids`."""
    with hr.program_guard(hr.Program(), hr.Program()), hr.unique_name.guard():
        ids = L.data("ids", [1], dtype=options.pop("ids", "int64"))
        attr = hr.ParamAttr("table", options.pop("fill", None))
        rows = L.embedding(ids, [None, width], param_attr=attr, **options)
        trainer = hr.Trainer(L.reduce_sum(rows), optimizer.SGD(rate), seed=seed)
    return trainer, trainer.parameters["table"], rows


def step(trainer, *ids):
    return trainer.step({"ids": np.array(ids, np.int64).reshape(-1, 1)})


def test_a_first_row_depends_on_the_seed_and_the_id_alone():
    found = []
    for seed, batches in [(0, [POOL]), (0, np.array_split(POOL[::-1], 3)), (1, [POOL])]:
        trainer, table, _ = summing(0.0, seed)
        for ids in batches:
            step(trainer, *ids)
        found.append(table[POOL])
    assert_array_equal(found[0], found[1])
    assert (found[0] != found[2]).mean() > 0.999
    assert len(np.unique(found[0], axis=0)) == len(table) == len(POOL)


@pytest.mark.parametrize(
    ("fill", "law"),
    [
        (None, stats.uniform(-0.01, 0.02)),
        (initializer.Normal(1, 2), stats.norm(1, 2)),
        (initializer.TruncatedNormal(0, 3), stats.truncnorm(-2, 2, 0, 3)),
        (initializer.Xavier(), stats.uniform(-(2**0.5), 2 * 2**0.5)),
    ],
)
def test_first_rows_follow_the_initializer(fill, law):
    trainer, table, _ = summing(0.0, fill=fill)
    step(trainer, *range(5000))
    assert stats.kstest(table[range(5000)].ravel(), law.cdf).pvalue > 0.01


def test_an_id_reads_zeros_until_the_step_that_admits_it_and_starts_afresh_after_eviction():
    trainer, table, _ = summing(fill=initializer.Constant(5), admit_after=2, evict_after=2)
    assert [step(trainer, 7, 7, 7), len(table)] == [0, 0]
    assert [step(trainer, 7), *table[7]] == [10, 4, 4]
    assert [step(trainer), len(table), step(trainer), len(table)] == [0, 1, 0, 0]
    assert [step(trainer, 7), step(trainer, 7)] == [0, 10]


def test_evaluation_and_prediction_read_zeros_and_change_nothing():
    trainer, table, rows = summing(fill=initializer.Constant(5), admit_after=2, evict_after=2)
    step(trainer, 1)
    step(trainer, 1, 2)
    for _ in range(3):
        assert trainer.predict({"ids": [1, 2, 3]}, rows).tolist() == [[4, 4], [0, 0], [0, 0]]
        assert trainer.evaluate({"ids": [1, 2, 3]}, {"x": rows})["x"] == pytest.approx(4 / 3)
    step(trainer, 3)
    assert table.ids().tolist() == [1]


def test_a_skipped_step_makes_no_rows():
    rows = L.embedding(L.data("ids", [1], dtype="int64"), [None, 1], param_attr="table")
    trainer = hr.Trainer(L.mean(rows * L.data("x", [1])), optimizer.SGD(1.0))
    trainer.step({"ids": [[1]], "x": [[1.0]]})
    trainer.step({"ids": [[2]], "x": [[np.inf]]})
    assert (trainer.skipped_steps, trainer.parameters["table"].ids().tolist()) == (1, [1])


def test_a_frozen_table_has_only_the_rows_that_were_assigned():
    attr = hr.ParamAttr("table", trainable=False)
    rows = L.embedding(L.data("ids", [1], dtype="int64"), [None, 1], param_attr=attr)
    trainer = hr.Trainer(L.reduce_sum(rows + L.fc(rows, 1) * 0.0), optimizer.SGD(1.0))
    trainer.parameters["table"][[-5]] = [[3]]
    assert [step(trainer, -5, 6), step(trainer, -5, 6), len(trainer.parameters["table"])] == [
        3,
        3,
        1,
    ]


def test_ids_may_be_int32_and_rows_float64():
    trainer, table, _ = summing(fill=initializer.Constant(0.1), ids="int32", dtype="float64")
    step(trainer, -1, -1)
    assert table[-1].tolist() == [0.1 - 2] * 2


def test_rows_are_read_and_assigned_by_id():
    _, table, _ = summing()
    table[KEYS[:2]] = [[1, 2], [3, 4]]
    table[9] = 5
    assert table[[[KEYS[1], 8], [9, 9]]].tolist() == [[[3, 4], [0, 0]], [[5, 5], [5, 5]]]
    assert (table[9].shape, table[[]].shape, len(table)) == ((2,), (0, 2), 3)
    [(ids, rows)] = table.batches()
    assert_array_equal(table[ids], rows)
    assert sorted(ids) == table.ids().tolist() == [KEYS[0], 9, KEYS[1]]
    table.clear()
    assert (len(table), list(table.batches()), table[9].tolist()) == (0, [], [0, 0])


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda p: np.asarray(p["table"]), "never whole"),
        (lambda p: p.set("table", np.zeros((3, 2))), "never whole"),
        (lambda p: list(p["table"]), r"use its ids\(\)"),
        (lambda p: p["table"][:3], "no slice or mask"),
        (lambda p: p["table"][[True]], "no slice or mask"),
        (lambda p: p["table"][1.5], "cannot hold"),
        (lambda p: p["table"][1 << 63], "cannot hold"),
        (lambda p: p["table"].__setitem__([1, 1], 0), "listed twice"),
        (lambda p: p["table"].__setitem__([1, 2, 3], [1, 2, 3]), r"need rows of \[3, 2\]"),
    ],
)
def test_a_table_that_is_misused_says_how_to_use_it(misuse, message):
    trainer, table, _ = summing()
    with pytest.raises((hr.ProgramError, TypeError), match=message):
        misuse(trainer.parameters)
    assert len(table) == 0


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda ids: L.embedding(ids, [9, 2], max_rows=5), "only one takes max_rows"),
        (lambda ids: L.embedding(ids, [None, 2, 2]), r"size is \[None, width\]"),
        (lambda ids: L.embedding(ids, [None, 0]), "must be known and not empty"),
        (lambda ids: L.embedding(ids, [None, 2], evict_after=0), "evict_after must be a whole"),
        (lambda ids: L.embedding(ids, [None, 2], max_rows=1.5), "max_rows must be a whole"),
        (lambda ids: L.embedding(ids, [None, 2], max_pending=9), "wait for admit_after"),
        (lambda ids: L.embedding(ids, [None, 2], padding_idx=1 << 63), "is no int64"),
        (lambda ids: L.embedding(L.cast(ids, "float32"), [None, 2]), "must be int64 or int32"),
        (lambda ids: L.embedding(ids, [None, 2], param_attr="t", max_rows=6), "has max_rows=5"),
        (lambda ids: L.embedding(ids, [9, 2], param_attr="t"), "cannot also have"),
        (lambda ids: L.embedding(ids, [None, 2], param_attr=FROM_ARRAY), "assign its rows with"),
        (lambda ids: L.mean(ids.block.var("t")), "only embedding can use"),
        (lambda ids: hr.Executor().run(fetch_list="t"), "only be looked up by id"),
    ],
)
def test_a_model_that_misuses_a_table_is_refused(build, message):
    ids = L.data("ids", [1], dtype="int64")
    L.embedding(ids, [None, 2], param_attr="t", max_rows=5)
    with pytest.raises(hr.ProgramError, match=message):
        build(ids)


@pytest.mark.parametrize("rule", ["Adam", "GradientMerge", "clipped and decayed"])
def test_three_servers_end_with_the_rows_and_state_of_one_process(rule, interpreted):
    ids = L.data("ids", [1], dtype="int64")
    rows = L.embedding(ids, [None, 2], param_attr="table", admit_after=2, evict_after=3)
    RULES[rule]().minimize(L.mean(L.exp(rows)))
    batches = np.random.default_rng(0).choice(POOL[:20], (7, 9, 1))
    shares = [[{"ids": ids} for ids in part] for part in np.split(batches, [2], 1)]
    expected, found = train_alone({"ids": ids} for ids in batches), train_in_threads(shares, 3)
    assert 3 < len(expected["table"]) < 20
    for name in (
        x.name for x in hr.default_main_program().list_vars() if x.is_hashed and x.persistable
    ):
        assert found[name].keys() == expected[name].keys()
        for key, row in expected[name].items():
            assert_allclose(np.float64(found[name][key]), row, 1e-4, 1e-7)


def test_the_later_form_of_embedding_takes_a_tables_limits():
    assert hr.embedding(hr.layers.data("ids", [1], dtype="int64"), [None, 2], max_rows=9).shape == (
        -1,
        1,
        2,
    )
    [creation] = hr.default_startup_program().global_block().ops
    assert creation.attr("max_rows") == 9
