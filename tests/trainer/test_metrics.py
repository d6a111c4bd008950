"""`Trainer.evaluate` against formulas written out in NumPy."""

import math

import numpy as np
import pytest
from scipy import stats

import headrace as hr
from headrace import layers
from headrace.metrics import AUC, RMSE, Accuracy, Calibration, LogLoss, Mean
from headrace.trainer.metrics import auc

RNG = np.random.default_rng(0)
LABELS = RNG.integers(2, size=101)
P = (RNG.random(101) * 0.8 + LABELS * 0.2).round(1)  # With many ties, and both 0 and 1.
TOKENS = [RNG.random(RNG.integers(7)) + k / 50 for k in range(101)]
WEIGHTS, USERS = RNG.integers(4, size=101), RNG.integers(30, size=101) + 2**62
COLUMNS = {"p": P, "label": LABELS, "tokens": TOKENS, "weight": WEIGHTS, "user": USERS}


class Model:
    def __init__(self):
        self.p, self.label = layers.data("p", [1]), layers.data("label", [1], dtype="int64")
        self.tokens = layers.data("tokens", [1], lod_level=1)
        self.weight, self.user = layers.data("weight", [1]), layers.data("user", [1], dtype="int64")
        self.w = layers.create_parameter([1], "float32", "w")
        self.trainer = hr.Trainer(layers.mean(self.p * self.w), hr.optimizer.SGD(0.1))
        self.trainer.parameters["w"] = [3]

    def score(self, metric, batch_size=16, **columns):
        return self.trainer.evaluate(COLUMNS | columns, {"it": metric}, batch_size)["it"]

    def both_classes(self):
        return layers.concat([1.0 - self.p, self.p], 1)


@pytest.fixture
def model(interpreted):
    return Model()


def test_the_default_is_the_loss_and_evaluating_changes_nothing(model):
    assert model.trainer.evaluate(COLUMNS) == {"loss": pytest.approx(3 * P.mean())}
    assert (model.trainer.parameters["w"], model.trainer.global_step) == (3, 0)


ALL_TOKENS = np.concatenate(TOKENS)
MEANS = {
    "rows": (lambda m: m.p, P.mean()),
    "tokens": (lambda m: m.tokens, ALL_TOKENS.mean()),
    "mean of tokens": (lambda m: layers.mean(m.tokens), ALL_TOKENS.mean()),
    "sum": (lambda m: layers.reduce_sum(m.p), P.sum()),
    "perplexity": (lambda m: layers.exp(layers.mean(m.tokens)), np.exp(ALL_TOKENS.mean())),
    "ratio": (
        lambda m: layers.reduce_sum(m.tokens) / layers.reduce_sum(m.p),
        ALL_TOKENS.sum() / P.sum(),
    ),
    "with a penalty": (lambda m: layers.mean(m.p) + m.w * m.w, P.mean() + 9),
    "accuracy op": (
        lambda m: layers.accuracy(layers.concat([0.9 - m.p, m.p], 1), m.label),
        ((P > 0.45) == LABELS).mean(),
    ),
}


@pytest.mark.parametrize("name", MEANS)
def test_a_mean_is_that_of_all_the_samples_as_one_batch(model, name):
    build, expected = MEANS[name]
    x = build(model)
    scores = [model.score(x, 1), model.score(Mean(x), 16), model.score(x, 200)]
    assert scores == pytest.approx([expected] * 3, 1e-5)


def test_accuracy_takes_scores_or_one_probability(model):
    expected = ((P > 0.5) == LABELS).mean()
    assert model.score(Accuracy(model.p, model.label)) == expected
    assert model.score(Accuracy(model.both_classes(), model.label)) == expected


def test_a_score_that_is_not_a_number_is_never_right(model):
    assert model.score(Accuracy(model.p, model.label), p=P * math.nan) == 0


@pytest.mark.parametrize("scale", [1, 1e-5])
def test_auc_is_the_share_of_pairs_in_order_with_ties_as_half(model, scale):
    gaps = P[LABELS == 1, None] - P[LABELS == 0]
    expected = pytest.approx((np.sign(gaps).mean() + 1) / 2)
    assert model.score(AUC(model.p, model.label), p=P * scale) == expected
    assert model.score(AUC(model.both_classes(), model.label), p=P * scale) == expected


def pairs_in_order(scores, labels):
    ranks = stats.rankdata(scores)[labels == 1]
    return (ranks.mean() - (len(ranks) + 1) / 2) / (len(labels) - len(ranks))


def test_auc_takes_any_scores_and_is_not_a_number_if_one_is_not(model):
    metric = AUC(model.p, model.label)
    assert model.score(metric, p=(P - 0.5) * 1e9) == pytest.approx(pairs_in_order(P, LABELS))
    assert math.isnan(model.score(metric, p=np.where(P > 0.9, math.nan, P)))


def test_auc_by_group_is_the_mean_over_groups_with_both_classes_by_their_size(model):
    groups = [mine for user in set(USERS) if len(set(LABELS[mine := user == USERS])) == 2]
    areas = [pairs_in_order(P[mine], LABELS[mine]) for mine in groups]
    expected = np.average(areas, weights=np.sum(groups, 1))
    assert model.score(AUC(model.p, model.label, group=model.user)) == pytest.approx(expected)


@pytest.mark.parametrize(("most_scores", "tolerance"), [(auc.MOST_SCORES, 1e-12), (4096, 1e-4)])
def test_auc_is_accurate_at_one_click_in_a_thousand_however_it_is_merged(
    model, monkeypatch, most_scores, tolerance
):
    monkeypatch.setattr(auc, "MOST_SCORES", most_scores)
    rng, metric = np.random.default_rng(1), AUC(model.p, model.label)
    p = np.exp(rng.normal(-7, 0.4, 100_000)).astype(np.float32)
    labels = (rng.random(len(p)) < p).astype(np.int64)
    whole = metric.merge([metric.measure(0, p, labels)])
    shares = [metric.merge([metric.measure(0, p[k::3], labels[k::3])]) for k in range(3)]
    assert len(whole) <= most_scores
    np.testing.assert_array_equal(metric.merge(shares), whole)
    assert metric.result(whole) == pytest.approx(pairs_in_order(p, labels), abs=tolerance)


def test_log_loss_calibration_and_rmse_follow_their_formulas(model):
    own = np.maximum(np.where(LABELS, P, 1 - P), np.finfo(np.float32).eps)
    for scores in (model.p, model.both_classes()):
        assert model.score(LogLoss(scores, model.label)) == pytest.approx(-np.log(own).mean())
        assert model.score(Calibration(scores, model.label)) == pytest.approx(P.sum() / sum(LABELS))
    assert model.score(RMSE(model.p, model.label)) == pytest.approx(
        np.mean((P - LABELS) ** 2) ** 0.5
    )


def test_top_k_accuracy_counts_the_k_best(model):
    scores = layers.concat([model.p, model.p * 0.0 + 0.45, model.p * 0.0 + 0.25], 1)
    expected = np.where(LABELS, True, P > 0.25).mean()
    assert model.score(Accuracy(scores, model.label, k=2)) == expected


@pytest.mark.parametrize("kind", [AUC, Accuracy, LogLoss, Calibration, RMSE])
def test_a_weight_counts_as_that_many_copies_of_its_sample(model, kind):
    copies = {"p": P.repeat(WEIGHTS), "label": LABELS.repeat(WEIGHTS)}
    weighted = kind(model.p, model.label, model.weight)
    assert model.score(weighted) == pytest.approx(model.score(kind(model.p, model.label), **copies))
    with pytest.raises(hr.ProgramError, match="not negative, but one is -1"):
        model.score(weighted, weight=WEIGHTS - 1)


def test_auc_of_one_class_is_not_a_number(model):
    assert math.isnan(model.score(AUC(model.p, model.label), label=LABELS * 0))


@pytest.mark.parametrize(
    ("kind", "columns", "complaint"),
    [
        (LogLoss, {"p": P * 2}, "takes probabilities, but 'p' holds 1"),
        (Accuracy, {"p": P - 1}, "takes probabilities"),
        (Calibration, {"p": P * 2}, "takes probabilities"),
        (AUC, {"label": LABELS * 2 - 1}, "label -1 is not a class from 0 to 1"),
        (Accuracy, {"label": LABELS + 1}, "label 2 is not a class from 0 to 1"),
    ],
)
def test_values_that_a_metric_cannot_take_are_refused(model, kind, columns, complaint):
    with pytest.raises(hr.ProgramError, match=complaint):
        model.score(kind(model.p, model.label), **columns)


def test_a_metric_that_needs_an_untrained_parameter_is_refused(model):
    with pytest.raises(hr.ProgramError, match=r"'other'.*never trained"):
        model.score(layers.fc(model.p, 1, param_attr="other"))
