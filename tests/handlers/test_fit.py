import io
import json
import math
import re
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import puzzle
from puzzle import modules as m
from puzzle.cost import MSE, CrossEntropy, Multi
from puzzle.errors import CostError, DivergenceError, HandlerError, ModuleError
from puzzle.gpuarray import to_gpu
from puzzle.handlers import Calculator, Validator
from puzzle.optimizers import SGD, Adam, StepDecay
from tests.handlers.test_handlers import trainerOf
from tests.helpers import assertClose, chain, gain, generators, normal, side, stateOf


def classifier():
    return chain(m.Linear(4, 16), m.BatchNorm(16), m.Activation(m.relu), m.Dropout(0.1), m.Linear(16, 3))


@pytest.fixture
def blobs(rng):
    labels = rng.integers(3, size=150)
    return normal(rng, 150, 4) + 3 * np.eye(4, dtype=np.float32)[labels], labels


def test_fit_takes_the_steps_that_train_does(blobs):
    def run(drive):
        puzzle.seed(1)
        drive(trainer := trainerOf(classifier(), optimizer=Adam(0.01), batchsize=32))
        return stateOf(trainer.module)

    assert run(lambda x: x.fit(*blobs, 3, validation=blobs)) == run(lambda x: [x.train(*blobs) for _ in range(3)])


def test_the_history_has_each_measure_of_each_epoch(blobs, capfd):
    def margin(scores, labels):
        return (scores[np.arange(len(labels)), labels] - scores.mean(axis=1)).mean()

    trainer, held = trainerOf(net := classifier(), batchsize=32), (blobs[0][:70], blobs[1][:70])
    history = trainer.fit(*blobs, epochs=4, validation=held, metrics=["accuracy", margin])
    scores = Calculator(net).calcFromHost(held[0])

    names = "loss accuracy margin valLoss valAccuracy valMargin learnRate seconds".split()  # noqa: SIM905
    assert (list(history), history.epochs, history is trainer.history, net.train) == (names, 4, True, False)
    assert history["valLoss"][-1] == pytest.approx(CrossEntropy()(scores, held[1])[0], rel=1e-4)
    assert history["valAccuracy"][-1] == pytest.approx((scores.argmax(axis=1) == held[1]).mean())
    assert history["valMargin"][-1] == pytest.approx(margin(scores, held[1]), rel=1e-4)
    assert history["loss"][0] > history["loss"][-1]
    assert history["accuracy"][-1] > 0.85
    assert re.search(rf"^{history.bestEpoch} \(best\) ", repr(history), re.MULTILINE)
    assert capfd.readouterr() == ("", "")


def test_a_terminal_gets_a_bar(blobs, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr("sys.stderr", screen := Terminal())
    trainerOf(classifier(), batchsize=50).fit(*blobs, 2, blobs)
    assert re.search(r"Epoch 2/2: 100%.* 3/3 .*valAccuracy=", screen.getvalue())

    monkeypatch.setattr("sys.stderr", screen := Terminal())
    trainerOf(classifier()).fit(*blobs, progress=False)
    assert screen.getvalue() == ""


@pytest.mark.parametrize("where", [True, "best.hdf"])
def test_patience_stops_and_the_best_epoch_is_kept(where, tmp_path):
    """The weight climbs from 0 towards 10, and so passes the 3 that validation wants."""
    x, weights, keep = np.ones((1, 1)), [], where is True or tmp_path / where
    trainer = trainerOf(net := chain(gain(0)), MSE(), SGD(0.1))
    record = lambda trainer: weights.append(float(net[0].W))  # noqa: E731
    history = trainer.fit(x, 10 * x, 50, (x, 3 * x), patience=2, keepBest=keep, callbacks=record)

    best = int(np.argmin(abs(np.array(weights) - 3)))
    assert (history.bestEpoch, history.epochs, float(net[0].W)) == (best + 1, best + 3, weights[best])
    assert where is True or float(puzzle.load(keep)[0].W) == weights[best]


@pytest.mark.warned
def test_a_metric_of_ones_own_can_be_monitored():
    x, values = np.ones((1, 1)), iter([math.nan, 2, 5, 5, 1, 9])
    trainer, metrics = trainerOf(chain(gain(0)), MSE()), {"score": lambda *_: next(values)}
    history = trainer.fit(x, x, 6, metrics=metrics, monitor="score", higherIsBetter=True, patience=2)

    assert (history.bestEpoch, history.epochs) == (3, 5)


def test_callbacks_can_stop_after_an_epoch_or_a_batch(blobs):
    trainer = trainerOf(classifier(), batchsize=10)
    assert trainer.fit(*blobs, 9, callbacks=[lambda x: x.history.epochs == 2 and x.stop()]).epochs == 2

    trainer.onBatchFinish = lambda x: x.optimizer.t == 34 and x.stop()
    assert (trainer.fit(*blobs, 9).epochs, trainer.optimizer.t) == (1, 34)
    trainer.train(*blobs)
    assert trainer.optimizer.t == 49


def test_a_schedule_counts_from_the_start_of_fit_and_is_then_taken_off(blobs):
    trainer, rates = trainerOf(classifier(), optimizer=SGD(0.1), batchsize=75), []
    trainer.train(*blobs)
    assert trainer.fit(*blobs, 3, schedule=StepDecay(2, 0.5))["learnRate"] == [0.1, 0.05, 0.025]
    assert (trainer.optimizer.schedule, trainer.optimizer.learnRate) == (None, 0.1)

    trainer.batchsize, trainer.onBatchFinish = 5, lambda x: rates.append(x.optimizer.currentRate)
    history = trainer.fit(*blobs, 4, schedule="cosine", accumulate=2)
    assert (history["learnRate"][0], max(rates), rates[-1]) == pytest.approx((0.1 / 3, 0.1, 0))


@pytest.mark.parametrize("mixedPrecision", [False, True])
@settings(max_examples=15)
@given(st.integers(1, 30), st.integers(1, 7), st.integers(2, 4), st.booleans(), st.booleans(), generators)
def test_accumulated_batches_step_as_one_large_batch(mixedPrecision, count, size, times, fuse, streamed, rng):
    x, y = normal(rng, count, 3), normal(rng, count, 2)

    def run(size, times):
        puzzle.seed(0)
        net = chain(m.Linear(3, 5), m.Activation(m.relu), m.Linear(5, 2))
        trainer = trainerOf(net, MSE(), SGD(0.2), batchsize=size, fuse=fuse, mixedPrecision=mixedPrecision)
        if mixedPrecision:
            trainer._precision._scaler.scale.fill(64)  # So that no step overflows.
        batches = lambda: ((x[i : i + size], y[i : i + size]) for i in range(0, count, size))  # noqa: E731
        trainer.fit(*((batches, None) if streamed else (x, y)), 2, accumulate=times, random=False)
        return trainer.optimizer.t, np.concatenate([var.data.get().ravel() for var in net.getVarTable()])

    (steps, weights), (wantedSteps, wanted) = run(size, times), run(size * times, 1)
    assert steps == wantedSteps
    assertClose(weights, wanted, 1e-2 if mixedPrecision else 1e-5)


def test_several_inputs_and_outputs_have_one_loss(rng):
    x, y = [normal(rng, 9, 2), normal(rng, 9, 3)], [normal(rng, 9, 1), rng.integers(4, size=9)]
    net, cost = side(m.Linear(2, 1), m.Linear(3, 4)), Multi().append(MSE()).append(CrossEntropy())
    history = trainerOf(net, cost, batchsize=4).fit(x, y, 2, (x, y))

    assert history["valLoss"][-1] == pytest.approx(sum(cost(net(x), y)[0]), rel=1e-5)


class Root(m.Module):
    def updateData(self, data):
        with np.errstate(invalid="ignore"):
            self.data = to_gpu(np.sqrt(data.get()))

    def updateGrad(self, grad):
        self.grad = grad


@pytest.mark.parametrize("onDevice", [False, True])
def test_a_nan_stops_training_before_its_step_and_names_the_first_layer(onDevice):
    x, states = np.arange(8.0, dtype=np.float32)[::-1, None] + 1, []
    inner = chain(Root(name="root"), m.MulAddConst(2, inplace=True), name="inner")
    net = chain(m.MulAddConst(1, -2.5, inplace=True), inner, m.Linear(1, 2), m.BatchNorm(2), m.Activation(m.relu))
    trainer = trainerOf(net, MSE(), batchsize=2, onBatchFinish=lambda _: states.append(stateOf(net)))

    with pytest.raises(DivergenceError, match=r"nan in batch 4 of epoch 1: .* NaN is Module Root .* 'inner.root'"):
        trainer.fit(to_gpu(x) if onDevice else x, x.repeat(2, 1), 3, random=False)
    assert (len(states), stateOf(net)) == (3, states[-1])
    assert all("updateData" not in vars(module) for _, module in net._walk())


def test_a_nan_in_validation_or_in_the_monitored_metric_is_not_silent(blobs, caplog):
    spoilt = blobs[0].copy()
    spoilt[140, 2] = np.nan
    with pytest.raises(DivergenceError, match=r"validation: the loss is nan in batch 2: .* the batch's data"):
        trainerOf(chain(m.Linear(4, 3))).fit(*blobs, 3, (spoilt, blobs[1]))

    trainerOf(classifier()).fit(*blobs, metrics={"odd": lambda *_: math.nan}, monitor="odd", higherIsBetter=True)
    assert "odd is NaN in epoch 1" in caplog.text


@pytest.mark.parametrize("every", [None, 1])
def test_weights_that_a_step_has_spoilt_are_neither_kept_nor_saved(every, blobs, tmp_path):
    def spoil(trainer):
        if trainer.optimizer.t == 4:
            net[0].W.fill(np.nan)

    states, options = [], {"keepBest": True, "checkpoint": tmp_path / "run.hdf", "checkpointEvery": every}
    trainer = trainerOf(net := classifier(), onBatchFinish=spoil)

    with pytest.raises(DivergenceError, match=r"'0.W' holds NaN, as a step has left it(.|\n)*best epoch, number 1"):
        trainer.fit(*blobs, 2, callbacks=lambda _: states.append(stateOf(net)), **options)
    assert [stateOf(net)] == states
    assert np.isfinite(puzzle.load(tmp_path / "run.hdf")[0].W.get()).all()


def test_the_history_is_a_plain_dict_to_other_libraries(blobs):
    history = trainerOf(classifier()).fit(*blobs, 2, validation=[part.tolist() for part in blobs])

    assert json.loads(json.dumps(history)) == history
    assert pytest.importorskip("pandas").DataFrame(history).shape == (2, 6)


def test_pytorch_tensors_train_as_their_arrays_do(blobs):
    def run(*data):
        puzzle.seed(0)
        (trainer := trainerOf(classifier())).fit(*data, validation=data)
        return stateOf(trainer.module)

    assert run(*map(pytest.importorskip("torch").tensor, blobs)) == run(*blobs)


def test_the_replay_draws_the_same_dropout():
    """Only a dropped input makes the root's argument negative."""
    for seed in range(5):
        puzzle.seed(seed)
        net = chain(m.Dropout(0.1), m.MulAddConst(1, -0.5), Root(), gain(1))
        with pytest.raises(DivergenceError, match="Module Root"):
            trainerOf(net, MSE(), batchsize=1).fit(np.ones((200, 1)), np.ones((200, 1)))


@pytest.mark.warned
@pytest.mark.parametrize(
    ("x", "y", "weights", "message"),
    [
        (math.nan, 1, (1, 1), "there is NaN in the batch's data"),
        (1, math.inf, (1, 1), "there is an infinity in the batch's labels"),
        (1, 1, (1, math.nan), r"NaN is Module Linear \(name: b\), whose W holds NaN already"),
        (1, 1, (1e30, 1e30), r"an infinity is Module Linear \(name: b\), from inputs of up to 1e\+30"),
        (1, 1, (1e15, 1e15), "every layer's output is finite, so it arises in Cost MSE"),
    ],
)
def test_each_cause_of_a_nan_is_told_apart(x, y, weights, message):
    trainer, data = trainerOf(chain(*map(gain, weights, "ab")), MSE()), (np.full((1, 1), x), np.full((1, 1), y))

    with pytest.raises(DivergenceError, match=message):
        trainer.fit(*data)
    assert not math.isfinite(trainer.fit(*data, stopOnNaN=False)["loss"][0])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"epochs": 0}, HandlerError, "epochs must be an integer of at least 1"),
        ({"accumulate": 1.5}, HandlerError, "accumulate must be"),
        ({"patience": 0}, HandlerError, "patience must be"),
        ({"validation": 20}, HandlerError, "a share above 0 and below 1"),
        ({"validation": "half"}, HandlerError, r"expected a share .*\(data, labels\).* got str"),
        ({"validation": (np.ones((3, 4)), [0, 1])}, HandlerError, "same number of samples"),
        ({"validation": (np.ones((3, 5)), [0, 1, 2])}, ModuleError, r"got \(3, 5\)"),
        ({"validation": (np.ones((300, 4)), [0] * 299 + [3])}, CostError, "labels 0 to 2, got 3"),
        ({"validation": iter([]), "epochs": 2}, HandlerError, "an iterator runs only once"),
        ({"metrics": ["f2"]}, HandlerError, "a metric is accuracy, precision, .* or a function"),
        ({"metrics": {"loss": max}}, HandlerError, "needs a name of its own"),
        ({"metrics": {"raw": lambda x, y: x}}, HandlerError, "must return one number, got an array"),
        ({"monitor": "valLoss"}, HandlerError, "monitor must be one of loss, accuracy"),
        ({"metrics": {"mine": max}, "monitor": "mine"}, HandlerError, "give higherIsBetter"),
        ({"schedule": "linear"}, HandlerError, "schedule must be 'cosine'"),
        ({"keepBest": "no/such/best.hdf"}, HandlerError, "a folder that exists"),
        ({"callbacks": [1]}, HandlerError, "callbacks must be functions"),
    ],
)
def test_a_bad_argument_is_named_before_anything_changes(options, error, message, blobs):
    before = stateOf(net := classifier())

    with pytest.raises(error, match=message):
        trainerOf(net).fit(*blobs, **options)
    assert stateOf(net) == before


def test_validation_in_batches_agrees_with_arrays(blobs):
    batches = [(blobs[0][:100], blobs[1][:100]), (blobs[0][100:], blobs[1][100:])]
    history = trainerOf(net := classifier()).fit(batches, epochs=2, validation=batches)

    assert history["valAccuracy"][-1] == pytest.approx(1 - Validator(net, CrossEntropy()).validate(*blobs))


def test_the_plot_draws_every_curve_and_keeps_names_as_text(blobs, tmp_path):
    pytest.importorskip("matplotlib")
    history = trainerOf(classifier()).fit(*blobs, 3, blobs, metrics={r"$\bad$": lambda *_: 1})
    figure = history.plot(tmp_path / "run.png")

    assert [axes.get_title() for axes in figure.axes] == ["loss", r"$\bad$"]
    assert [list(line.get_ydata()) for line in figure.axes[0].lines[:2]] == [history["loss"], history["valLoss"]]
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


def test_tensorboard_gets_each_epoch_as_it_ends(blobs, tmp_path):
    events = pytest.importorskip("tensorboardX.proto.event_pb2")

    def lossesIn(folder):
        (file,) = folder.iterdir()
        content, found = file.read_bytes(), {}
        while content:  # Each record is a length, its checksum, an event and its checksum.
            (size,) = struct.unpack("<Q", content[:8])
            event, content = events.Event.FromString(content[12 : 12 + size]), content[16 + size :]
            found.update((event.step, x.simple_value) for x in event.summary.value if x.tag == "valLoss")
        return found

    history = trainerOf(classifier()).fit(*blobs, 3, blobs, logDir=tmp_path / "live")
    history.toTensorBoard(tmp_path / "later")

    wanted = pytest.approx(dict(enumerate(history["valLoss"], 1)))
    assert (lossesIn(tmp_path / "live"), lossesIn(tmp_path / "later")) == (wanted, wanted)
