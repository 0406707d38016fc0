import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import puzzle
from puzzle.containers import Parallel, Sequential
from puzzle.cost import MSE
from puzzle.errors import HandlerError, ModuleError
from puzzle.handlers import Trainer
from puzzle.modules import Activation, BatchNorm, BatchNorm2D, Conv2D, Dropout, Linear, Module, relu
from puzzle.optimizers import SGD
from puzzle.plan.replay import Replay


def chain(*layers, cls=Sequential):
    net = cls()
    for layer in layers:
        net.append(layer)
    return net


def mlp():
    return chain(Linear(3, 8), BatchNorm(8), Activation(relu), Dropout(0.5), Linear(8, 2))


def plainOutput(net, x):
    twin = copy.deepcopy(net)
    twin.evalMode()
    return twin(x).get()


def modesOf(net):
    return [module.train for _, module in net._walk()]


def trainerOf(net, **options):
    optimizer = SGD(0.1)
    optimizer.setupOn(net)
    return Trainer(net, MSE(), optimizer, **options)


def test_a_loaded_net_predicts_without_dropout_and_stays_in_train_mode():
    net = puzzle.load(chain(Dropout(0.5)).save())

    result = net.predict(np.ones((4, 5)))

    assert type(result) is np.ndarray
    assert_array_equal(result, np.ones((4, 5)))
    assert modesOf(net) == [True, True]


@given(st.integers(1, 9), st.integers(1, 10), st.sampled_from([np.float16, np.float32, np.float64]), st.booleans())
def test_any_batches_give_the_plain_output_and_change_no_state(count, batchsize, dtype, isStrided):
    net, x = mlp(), np.random.normal(size=(count, 6))[:, slice(0, 6, 2) if isStrided else slice(3)]
    net.calcMode(dtype)

    result = net.predict(x, batchsize)

    assert result.dtype == dtype
    assert_allclose(result, plainOutput(net, x), atol=50 * np.finfo(dtype).eps)
    assert not net[1].mean.get().any()


def test_each_layer_gets_its_own_mode_back_even_after_an_error():
    net = chain(mlp(), Dropout(0.5))
    net[0].evalMode()
    net[0][3].trainMode()
    modes = modesOf(net)

    net.predict(np.ones((2, 3)))
    assert modesOf(net) == modes
    with pytest.raises(ModuleError, match=r"\(2, 4\)"):
        net.predict(np.ones((2, 4)))
    assert modesOf(net) == modes
    with pytest.raises(HandlerError, match="predict: batchsize"):
        net.predict(np.ones((2, 3)), 0)
    assert modesOf(net) == modes


def test_a_users_own_switches_are_called_both_ways():
    class Doubling(Module):
        factor = 2.0

        def forward(self, x):
            return x * self.factor

        def trainMode(self):
            super().trainMode()
            self.factor = 2.0

        def evalMode(self):
            super().evalMode()
            self.factor = 1.0

    net = chain(Doubling())

    assert net.predict(np.ones((1, 1))) == 1
    assert net(np.ones((1, 1))).get() == 2


def test_lists_go_in_and_come_out():
    net, a, b = chain(Linear(3, 2), Linear(1, 4), cls=Parallel), np.random.rand(5, 3), np.random.rand(5, 1)

    first, second = net.predict([a, b], batchsize=2)

    assert_allclose(first, plainOutput(net[0], a), atol=1e-6)
    assert_allclose(second, plainOutput(net[1], b), atol=1e-6)


def test_tables_files_and_streams_are_taken(tmp_path):
    net, x = mlp(), np.random.rand(7, 3)
    table = pd.DataFrame(x, columns=list("abc"))
    trainerOf(net).train(table, np.ones((7, 2)))

    with h5py.File(tmp_path / "x.hdf", "w") as file:
        for data in (table[list("cab")], file.create_dataset("x", data=x), iter([x[:2], x[2:]]), x.tolist()):
            assert_allclose(net.predict(data, 3), plainOutput(net, x), atol=1e-5)


def test_a_stream_may_itself_come_from_predict():
    net, x = Linear(3, 3), np.random.rand(2, 4, 3)

    result = net.predict(net.predict(batch) for batch in x)

    assert_allclose(result, plainOutput(net, plainOutput(net, x.reshape(8, 3))), atol=1e-5)


@pytest.mark.cpuOnly
def test_repeated_calls_are_replayed_and_follow_the_weights(monkeypatch):
    net, x = chain(Conv2D(2, 3, 3), BatchNorm2D(3), Activation(relu)), np.random.rand(5, 1, 2, 4, 4)
    replayed, run = [], Replay.run
    monkeypatch.setattr(Replay, "run", lambda *args: replayed.append(1) or run(*args))

    results = [net.predict(sample) for sample in x]

    assert len(replayed) == 3
    assert_allclose(np.concatenate(results), plainOutput(net, x[:, 0]), atol=1e-5)
    trainerOf(net).train(x[:, 0], np.ones((5, 3, 2, 2)))
    assert_allclose(net.predict(x[0]), plainOutput(net, x[0]), atol=1e-5)


def test_predicting_in_a_callback_leaves_the_run_as_it_was():
    def weightsAfter(callback):
        puzzle.seed(0)
        net = mlp()
        trainerOf(net, batchsize=4, onBatchFinish=callback).train(np.random.rand(16, 3), np.ones((16, 2)))
        return net[0].W.get()

    assert_array_equal(weightsAfter(lambda trainer: trainer.module.predict(np.ones((2, 3)))), weightsAfter(None))


@pytest.mark.cpuOnly
def test_threads_may_share_a_net_that_is_in_train_mode():
    net, x = mlp(), np.random.rand(40, 8, 3)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda rows: net.predict(rows, 1), x))

    assert_allclose(np.concatenate(results), plainOutput(net, x.reshape(-1, 3)), atol=1e-5)
    assert all(modesOf(net))


def test_a_net_that_has_predicted_can_be_pickled_and_is_freed_at_once():
    net, x = Linear(3, 2), np.ones((1, 3))
    results = [net.predict(x) for _ in range(3)]
    assert_array_equal(pickle.loads(pickle.dumps(net)).predict(x), results[-1])

    gc.disable()
    try:
        reference = weakref.ref(net)
        del net
        assert reference() is None
    finally:
        gc.enable()


def test_an_older_programs_own_predict_stays_its_own():
    class Mixin:
        def predict(self):
            return "own"

    class MixedLast(Sequential, Mixin):
        pass

    class Holder(Sequential):
        def __init__(self):
            super().__init__()
            self.predict = Linear(3, 2)
            self.append(self.predict)

    assert MixedLast().predict() == "own"
    assert isinstance((holder := Holder()).predict, Linear)
    assert Module.predict(holder, np.ones((1, 3))).shape == (1, 2)
