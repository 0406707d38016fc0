"""Data means what it means in NumPy, pandas and SciPy, or the error says how to convert it."""

from decimal import Decimal

import numpy as np
import pytest

import puzzle
from puzzle import modules as m
from puzzle.autodiff import Function
from puzzle.containers import toGraph
from puzzle.cost import MSE, Abs, CrossEntropy, KLDivergence, Multi, SmoothL1
from puzzle.errors import CostError, PuzzleError
from puzzle.handlers import Calculator, Validator
from tests.helpers import chain, gain, side
from tests.mistakes.support import ONE, column, stepByHand, toldOnce, trainerOf, weighing

pd, sparse = pytest.importorskip("pandas"), pytest.importorskip("scipy.sparse")

RUNS = {
    "module": lambda net, x: net(x).get(),
    "container": lambda net, x: chain(net)(x).get(),
    "handler": lambda net, x: Calculator(net).calcFromHost(x),
    "batches": lambda net, x: Calculator(net).calc(iter([x])).get(),
}
everyRun = pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)


@everyRun
@pytest.mark.parametrize(
    "form",
    [
        lambda x: x,
        lambda x: x.values,
        lambda x: x.convert_dtypes(),
        lambda x: x.astype({"size": "category"}),
        lambda x: x.assign(size=[Decimal("0.5"), Decimal("1.5")]).values,
        lambda x: np.ma.array(x.to_numpy(float), mask=False),
        lambda x: x.to_numpy(float).view(np.matrix),
    ],
)
def test_floats_beside_dummies_are_numbers(form, run):
    frame = pd.get_dummies(pd.DataFrame({"size": [0.5, 1.5], "kind": ["x", "y"]}))

    assert run(weighing(1, 10, 100), form(frame)).ravel().tolist() == [10.5, 101.5]


def test_nullable_integers_stay_indices():
    layer, frame = m.Embedder(3, 2, 1), pd.DataFrame({"a": pd.array([2], "Int64"), "b": [0]})

    assert layer(frame).get().ravel().tolist() == layer.W.get().ravel()[[2, 0]].tolist()


UNFIT = {
    "filled": np.ma.array([[1.0], [9]], mask=[[0], [1]]),
    "masked": [[1.0], np.ma.array([9], mask=True)],
    "structured_to_unstructured": np.zeros((2, 1), [("a", float)]),
    "real": np.ones((2, 1), complex),
    "timedelta64": np.zeros((2, 1), "datetime64[D]"),
    "astype": np.array([["1"], ["2"]]),
    "fill or drop": np.array([[1.0], [None]]),
    "'town'.*cat.codes": pd.DataFrame({"town": ["a", "b"]}),
    "'day'.*times": pd.DataFrame({"day": pd.to_datetime(["2020-01-01", "2020-01-02"])}),
    "np.stack": pd.Series([np.ones(1), np.ones(1)]),
}
USES = {
    **{name: lambda x, run=run: run(gain(1), x) for name, run in RUNS.items()},
    "target": lambda x: MSE()(np.ones((2, 1)), x),
    "labels": lambda x: trainerOf(gain(1), batchsize=1).train(np.ones((2, 1)), x, random=False),
    "weight": lambda x: weighing(1, 1).W.set(x),
    "class weights": lambda x: CrossEntropy(weights=x),
    "to_gpu": puzzle.gpuarray.to_gpu,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize("cure", UNFIT)
def test_what_cannot_be_honoured_is_refused_with_its_conversion(cure, use):
    with pytest.raises(PuzzleError, match=cure):
        use(UNFIT[cure])


@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.coo_array, sparse.lil_matrix])
def test_handlers_take_sparse_data_and_modules_say_how_to_make_it_dense(kind, monkeypatch):
    identity, net = kind(np.eye(2)), weighing(1, 2)
    with pytest.raises(PuzzleError, match=r"toarray\(\)"):
        net(identity)
    assert Calculator(net).calcFromHost(identity).ravel().tolist() == [1, 2]

    monkeypatch.setattr("puzzle.training.streams.MOST_LOADED_BYTES", 0)  # As if it were too large to be dense.
    trainerOf(net, rate=2).train(identity, kind(column(5, 7)))
    assert net.W.get().ravel().tolist() == [5, 7]


FRAME, TARGETS = pd.DataFrame({"a": [1, 2], "b": [3, 4]}), column(31, 42)


def fitted(net):
    trainerOf(net).fit(FRAME, TARGETS)
    return net


def streamed(net):
    trainerOf(net).train([(FRAME, TARGETS)])
    return net


def byHand(net):
    stepByHand(net, FRAME, TARGETS)
    return net


def filled(net):
    (twin := chain(weighing(0, 0))).load(fitted(net).save())
    return twin


@pytest.mark.parametrize("train", [fitted, streamed, byHand, filled, lambda net: puzzle.load(fitted(net).save())])
def test_columns_are_matched_by_name(train):
    net, swapped = train(chain(weighing(1, 10))), FRAME[["b", "a"]]

    for run in (RUNS["module"], RUNS["handler"], RUNS["batches"]):
        assert run(net, swapped).tolist() == run(net[:1], swapped).tolist() == TARGETS.tolist()
    assert float(net(swapped.iloc[0])) == 31
    assert Validator(net, MSE()).validate(swapped, TARGETS) == 0
    assert trainerOf(net).fit(swapped, TARGETS, validation=(FRAME, TARGETS))["valLoss"] == [0]


@pytest.mark.parametrize("derive", [chain, toGraph, lambda net: net[0], Function])
def test_the_names_go_with_a_net_that_is_wrapped_converted_or_taken_apart(derive):
    derived = derive(fitted(chain(weighing(1, 10), m.Identity())))

    assert np.asarray(derived(FRAME[["b", "a"]])).tolist() == TARGETS.tolist()


def test_a_series_as_a_weight_goes_by_the_names_of_the_columns():
    layer = fitted(weighing(1, 10))
    layer.W = pd.Series({"b": 20, "a": 2})

    assert layer.W.get().ravel().tolist() == [2, 20]


def test_the_columns_of_each_input_and_of_the_targets_are_matched():
    net, other = chain(side(m.Identity(), m.MulAddConst(10)), m.Add(), m.Linear(2, 2)), FRAME.add_prefix("x")
    net[2].W, targets = np.eye(2), (11 * FRAME).add_prefix("y")
    history = trainerOf(net).fit(
        [FRAME, other], targets, validation=([FRAME, other.iloc[:, ::-1]], targets.iloc[:, ::-1])
    )

    assert history["valLoss"] == [0]


def test_other_names_are_told_and_no_names_go_by_position(caplog):
    net = fitted(weighing(1, 10))
    for unnamed in (FRAME.values, pd.DataFrame(FRAME.values)):
        assert net(unnamed).get().tolist() == TARGETS.tolist()
    assert not caplog.messages
    net(FRAME.rename(columns={"b": "c"}))

    assert toldOnce(caplog, "column 1 was 'b'", "'c'")


def test_a_prediction_teaches_a_net_no_names():
    net = weighing(1, 10)
    net(FRAME[["b", "a"]]), Calculator(net).calcFromHost(FRAME[["b", "a"]])

    assert net(FRAME).get().tolist() == TARGETS.tolist()


def test_labels_whose_index_is_in_another_order_are_told(caplog):
    labels, validator = pd.DataFrame(TARGETS), Validator(weighing(1, 10), MSE())
    validator.validate(FRAME[::-1], labels[::-1])
    assert not caplog.messages
    validator.validate(FRAME[::-1], labels)

    assert toldOnce(caplog, "index", "second.loc[first.index]")


def test_class_weights_follow_their_index():
    assert CrossEntropy(weights=1 / pd.Series([1, 1, 1, 1, 0]).value_counts()).weights.get().tolist() == [1, 0.25]


@pytest.mark.parametrize("cost", [MSE, Abs, SmoothL1, lambda: KLDivergence(normTarget=True)])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("method", ["train", "fit", "trainFromHost"])
@pytest.mark.parametrize("batchsize", [2, 4])
def test_a_missing_target_is_refused_before_any_update(cost, bad, method, batchsize):
    trainer = trainerOf(net := gain(0), cost=cost(), batchsize=batchsize)
    with pytest.raises(PuzzleError, match=r"(NaN|an infinity) in the (batch's )?labels"), np.errstate(all="ignore"):
        getattr(trainer, method)(np.ones((4, 1)), column(1, 1, 1, bad), random=False)

    assert float(net.W) == 0


def test_a_missing_target_in_a_batch_from_an_iterable_is_refused_before_its_update():
    with pytest.raises(CostError, match="NaN in the labels"):
        trainerOf(net := gain(0)).train([(ONE, ONE), (ONE, np.nan * ONE)])

    assert float(net.W) == pytest.approx(0.1)


def test_a_missing_target_is_refused_in_any_of_several_costs():
    trainer = trainerOf(chain(gain(0), m.Replicate(2)), cost=Multi().append(MSE()).append(MSE()), batchsize=1)
    with pytest.raises(CostError, match="NaN"):
        trainer.train(np.ones((2, 1)), [column(1, 1), pd.DataFrame({"y": pd.array([1, None])})], random=False)

    assert float(trainer.module[0].W) == 0


@pytest.mark.cpuOnly
def test_missing_values_that_cannot_be_refused_in_advance_are_told(caplog):
    MSE()(ONE, np.nan * ONE)
    assert toldOnce(caplog, "NaN in the labels")

    trainerOf(gain(1)).train(pd.DataFrame({"x": [1, None]}), column(1, 1))
    assert toldOnce(caplog, "NaN in the data")


def test_a_cost_of_the_users_own_may_have_a_meaning_for_missing_targets():
    class Masked(MSE):
        def __call__(self, pred, target, queryError=True):
            return super().__call__(pred, np.where(np.isnan(target), pred.get(), target), queryError)

    trainerOf(net := gain(0), cost=Masked(), batchsize=1).train(np.ones((2, 1)), column(1, np.nan))

    assert float(net.W) == pytest.approx(0.1)
