"""Metrics over the whole set, beside scikit-learn."""

import functools
import math

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from puzzle import modules as m
from puzzle.cost import BCE, MSE, CrossEntropy, KLDivergence, Multi
from puzzle.datasets import PaddedSequences
from puzzle.errors import CheckpointError, HandlerError
from puzzle.gpuarray import to_gpu
from puzzle.handlers import Trainer
from puzzle.metrics import AUC, F1, MAE, R2, Accuracy, IoU, Perplexity, Precision, Recall, TopK, WholeSet
from puzzle.optimizers import SGD
from tests.handlers import long_run
from tests.helpers import generators, side

sk = pytest.importorskip("sklearn.metrics")
special = pytest.importorskip("scipy.special")

COUNTED = {Precision: sk.precision_score, Recall: sk.recall_score, F1: sk.f1_score, IoU: sk.jaccard_score}
FLOATS = st.sampled_from([np.float16, np.float32, np.float64])
AVERAGES = st.sampled_from(["auto", "macro", "micro", "weighted"])
close = functools.partial(pytest.approx, rel=1e-9)


def identity():
    (layer := m.PRelu(1, sharedMaps=True)).slopes.fill(1)
    return layer


def passing(cost, batchsize, net=None):
    """A trainer whose net gives its input, and all but stands still."""
    (optimizer := SGD(1e-30)).setupOn(net := net or identity())
    return Trainer(net, cost, optimizer, batchsize=batchsize)


@given(generators, st.integers(2, 5), st.sampled_from([(), (3,), (2, 3)]), st.booleans(), FLOATS, AVERAGES)
def test_one_class_for_each_sample_pixel_or_token(rng, classes, extent, areLast, dtype, average):
    labels = rng.integers(-1, classes, (20, *extent))
    labels.flat[:classes] = range(classes)
    scores, weights = (3 * rng.normal(size=(*labels.shape, classes))).astype(dtype), rng.random(20) + 0.1
    counts = labels >= 0
    rows, truth = scores[counts].astype(float), labels[counts]
    weighted = {"sample_weight": (labels.T * 0 + weights).T[counts]}
    chances, theirs = special.softmax(rows, axis=1), average.replace("auto", "binary" if classes == 2 else "macro")

    def ours(kind, *options):
        metric = kind(*options, ignore=-1, axis=-1 if areLast else None)
        return metric(scores if areLast else np.moveaxis(scores, -1, 1), labels, weights)

    for kind, score in COUNTED.items():
        expected = score(truth, rows.argmax(axis=1), average=theirs, zero_division=0, **weighted)
        assert ours(kind, average) == close(expected)
        assert kind(average, ignore=-1)(scores.argmax(axis=-1), labels, weights) == close(expected)
    assert ours(Accuracy) == close(sk.accuracy_score(truth, rows.argmax(axis=1), **weighted))
    assert ours(Perplexity) == pytest.approx(math.exp(sk.log_loss(truth, chances, **weighted)))
    if classes == 2:
        assert ours(AUC) == close(sk.roc_auc_score(truth, rows[:, 1] - rows[:, 0], **weighted), abs=1e-3)
    else:
        assert ours(TopK, 2) == close(sk.top_k_accuracy_score(truth, rows, k=2, **weighted))
        expected = sk.roc_auc_score(np.eye(classes)[truth], chances, average=theirs, **weighted)
        assert ours(AUC, average) == close(expected)


@given(generators, st.integers(1, 4), st.sampled_from([(), (2, 3)]), FLOATS, AVERAGES)
def test_yes_or_no_for_each_column(rng, columns, extent, dtype, average):
    labels = rng.integers(2, size=(12, columns, *extent))
    labels[:2] = np.arange(2).reshape(2, *[1] * (labels.ndim - 1))
    scores = rng.integers(-3, 4, labels.shape).astype(dtype)  # With many ties.
    rows, truth = (np.moveaxis(x, 1, -1).reshape(-1, columns).squeeze().astype(float) for x in (scores, labels))
    chances, theirs = special.expit(scores.astype(float)), average.replace("auto", "macro" if columns > 1 else "binary")

    for kind, score in COUNTED.items():
        expected = score(truth, rows > 0, average=theirs, zero_division=0)
        assert kind(average)(to_gpu(scores), labels) == close(expected)
        assert kind(average, logits=False)(chances, labels) == kind(average)(scores > 0, labels) == close(expected)
    assert AUC(average)(scores, labels) == close(
        sk.roc_auc_score(truth, rows, average=theirs.replace("binary", "macro"))
    )
    assert Accuracy()(scores, labels) == close(1 - sk.hamming_loss(truth, rows > 0))
    assert Accuracy(subset=True)(scores, labels) == close(sk.accuracy_score(truth, rows > 0))
    expected = math.exp(sk.log_loss(labels.ravel(), chances.ravel()))
    assert Perplexity()(scores, labels) == close(expected) == Perplexity(logits=False)(chances, labels)


@given(generators, st.integers(1, 3), st.integers(1, 9), st.sampled_from([0, 1e6]))
def test_regression_far_from_zero_in_any_batches(rng, outputs, batchsize, offset):
    x, y = (offset + rng.normal(size=(2, 11, outputs))).astype(np.float32)
    y[:, 1:2] = 0.1  # A constant output.
    history = passing(MSE(), batchsize).fit(x, y, validation=(x, y), metrics=["r2", "mae"])
    x, y = x.astype(float), y.astype(float)

    for name, metric, expected in [("R2", R2(), sk.r2_score(y, x)), ("Mae", MAE(), sk.mean_absolute_error(y, x))]:
        assert [*history[name.lower()], *history[f"val{name}"], metric(x, y)] == pytest.approx([expected] * 3)
    assert R2()(x[:, :1], y[:, 0], abs(x[:, 0])) == close(sk.r2_score(y[:, 0], x[:, 0], sample_weight=abs(x[:, 0])))


@pytest.mark.parametrize("batchsize", [1, 3, 4, 8])
def test_fit_measures_the_whole_set_at_any_batch_size(batchsize):
    x, y = np.float32([3, 2, 1, 4, -4, -3, -2, -1])[:, None], np.array([1, 1, 1, 0, 0, 0, 0, 1])
    own = WholeSet(lambda scores, labels: sk.average_precision_score(labels, scores))
    history = passing(BCE(), batchsize).fit(x, y, validation=(x, y), metrics={"f1": "f1", "auc": "auc", "own": own})

    assert [history[name] for name in ("f1", "auc", "valF1", "valAuc")] == [[0.75]] * 4
    assert history["own"] == history["valOwn"] == [sk.average_precision_score(y, x)]


def test_batches_of_different_lengths_count_by_their_labels(rng):
    batches = [(rng.normal(size=(2, 3, n)).astype(np.float32), rng.integers(3, size=(2, n))) for n in (1, 9)]
    x, y = (np.concatenate(parts, axis=-1) for parts in zip(*batches, strict=True))

    assert passing(CrossEntropy(), 2).fit(batches)["accuracy"] == [close((x.argmax(axis=1) == y).mean())]
    with pytest.raises(HandlerError, match="the batches differ in shape"):
        passing(CrossEntropy(), 2).fit(batches, metrics=WholeSet(max))


@pytest.mark.parametrize("batchsize", [1, 4])
def test_padded_tokens_do_not_count(batchsize, rng):
    sequences = [rng.normal(size=(length, 3)).astype(np.float32) for length in (4, 1, 7, 2, 5)]
    tags = [rng.integers(3, size=len(sequence)) for sequence in sequences]
    data, x, y = PaddedSequences(sequences, tags, withLengths=False), np.concatenate(sequences), np.concatenate(tags)
    own = WholeSet(lambda scores, labels: sk.cohen_kappa_score(labels, scores.argmax(axis=1)))
    metrics = {name: name for name in ("accuracy", "f1", "auc", "perplexity")} | {"kappa": own}
    history = passing(CrossEntropy(ignore=-100, axis=-1), batchsize).fit(data, validation=data, metrics=metrics)

    chances = special.softmax(x.astype(float), axis=1)
    loss, answers = sk.log_loss(y, chances), x.argmax(axis=1)
    expected = [loss, sk.accuracy_score(y, answers), sk.f1_score(y, answers, average="macro")]
    expected += [sk.roc_auc_score(y, chances, multi_class="ovr"), math.exp(loss), sk.cohen_kappa_score(y, answers)]
    assert [values[0] for values in history.values()][:12] == pytest.approx(2 * expected, rel=1e-5)


def test_fit_follows_the_weights_in_a_target(rng):
    x, y, weights = rng.normal(size=(20, 2)).astype(np.float32), rng.integers(2, size=20), rng.random(20)
    history = passing(CrossEntropy(), 3).fit(x, [y, weights], metrics=["accuracy", "recall"])

    assert history["accuracy"] == [close(sk.accuracy_score(y, x.argmax(axis=1), sample_weight=weights))]
    assert history["recall"] == [close(sk.recall_score(y, x.argmax(axis=1), sample_weight=weights))]


def test_a_metric_reads_the_predictions_as_their_cost_does(rng):
    x, y = rng.random((40, 3), np.float32), rng.integers(3, size=40)
    oneHot, cost = np.eye(3, dtype=np.float32)[y], Multi().append(KLDivergence()).append(MSE())
    metrics = {"soft": F1(output=0), "plain": F1(output=1), "both": WholeSet(lambda pred, _: len(pred) * len(pred[1]))}
    history = passing(cost, 7, side(identity(), identity())).fit([x, x], [oneHot, oneHot], metrics=metrics)

    assert history["soft"] == [close(sk.f1_score(y, x.argmax(axis=1), average="macro"))]
    assert history["plain"] == [close(sk.f1_score(oneHot, x > 0.5, average="macro"))]
    assert history["both"] == [80]


@pytest.mark.parametrize(("name", "best"), [("mae", min), ("r2", max)])
def test_monitor_knows_which_way_is_better(name, best):
    (optimizer := SGD(0.1)).setupOn(net := m.Linear(1, 1))
    x = np.float32([[0], [1], [2]])
    history = Trainer(net, MSE(), optimizer).fit(x, 5 * x, 3, metrics=[name], monitor=name)

    assert history.bestEpoch == 3 == 1 + history[name].index(best(history[name]))


def test_a_run_that_resumes_within_an_epoch_has_the_same_figures(tmp_path):
    def run(name, stopAt=None):
        trainer = long_run.trainerOf(onBatchFinish=lambda t: t.optimizer.t == stopAt and t.stop())
        metrics = ["accuracy", "top2", "f1", "auc", "perplexity", WholeSet(lambda scores, _: np.median(scores))]
        trainer.fit(*long_run.data(40), 2, validation=0.2, metrics=metrics, checkpoint=tmp_path / name)
        return long_run.outcomeOf(trainer)

    for step in (6, 8):
        run(f"at {step}", stopAt=step)
        assert run(f"at {step}") == run(f"whole {step}")

    run("damaged", stopAt=6)
    with h5py.File(tmp_path / "damaged", "r+") as file:
        file["run/metrics/2/2"][0] = 99
    with pytest.raises(CheckpointError, match="its metrics for the unfinished epoch are damaged"):
        run("damaged")


def test_what_is_not_defined_is_nan():
    scores = np.float32([[1, 0], [np.nan, 0]])

    assert Accuracy()(scores, [0, 0]) == 0.5
    assert Recall(ignore=9, average="macro")(scores, [0, 9]) == 1
    assert np.isnan([F1()(scores, [0, 1]), F1(ignore=9)(scores, [9, 9]), AUC()([0.5, 2.0], [1, 1])]).all()


def test_probabilities_are_not_silently_taken_for_logits(rng, caplog):
    F1()(rng.random(40), rng.integers(2, size=40))
    assert "give logits=False" in caplog.text


@pytest.mark.parametrize(
    ("measure", "message"),
    [
        (lambda: F1("mean"), "average must be one of auto, macro"),
        (lambda: TopK(0), "k must be an integer of at least 1"),
        (lambda: F1()(np.ones((2, 3)), [0, -100]), "classes from 0 to 2, got -100; or give it as ignore"),
        (lambda: F1()(np.ones(2), [0, 2]), "labels of 0 and 1, got 2"),
        (lambda: F1()(np.ones((2, 5, 3)), np.ones((2, 5))), "do not fit with the classes along axis 1"),
        (lambda: F1(axis=2)(np.ones((2, 3)), [0, 1]), "axis 2 cannot hold the classes"),
        (lambda: F1()(np.ones((2, 3)), [0]), "labels for each"),
        (lambda: F1()(np.ones((2, 3)), [0, 1], [1, 1, 1]), "weights of shape"),
        (lambda: F1()([np.ones(2)] * 2, [0, 1]), "choose one with output="),
        (lambda: TopK()(np.ones(2), [0, 1]), "scores for several classes"),
        (lambda: R2()(np.ones((2, 3)), [0, 1]), "a target for each element"),
        (lambda: WholeSet(np.add)(np.ones(2), [0, 1]), "must return one number"),
        (lambda: passing(BCE(), 1).fit(np.ones((1, 1)), [1], metrics=[F1]), r"as F1\(\), not its class"),
    ],
)
def test_a_mistake_is_named(measure, message):
    with pytest.raises(HandlerError, match=message):
        measure()
