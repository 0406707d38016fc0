import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import puzzle
from puzzle import modules as m
from puzzle.cost import CTC, MSE, CostError, CrossEntropy, Multi
from puzzle.gpuarray import GPUArray, to_gpu
from puzzle.handlers import Calculator, HandlerError, Trainer, Validator
from puzzle.modules import Activation, BatchNorm2D, Conv2D, Dropout, Flatten, Linear, Module, ModuleError, relu
from puzzle.optimizers import SGD, Adam
from tests.helpers import assertClose, chain, normal, side, stateOf


class Recorder(Module):
    def __init__(self):
        super().__init__()
        self.batches = []

    def updateData(self, data):
        self.batches.append(data.get().ravel().astype(int).tolist())
        self.data = data


def trainerOf(net, cost=None, optimizer=None, **options):
    optimizer = optimizer or SGD(0.1)
    optimizer.setupOn(net)
    return Trainer(net, cost or CrossEntropy(), optimizer, **options)


def classifier():
    return chain(Conv2D(1, 2, 3), BatchNorm2D(2), Activation(relu), Flatten(), Dropout(0.1), Linear(8, 3))


@pytest.fixture(params=["numpy", "device", "hdf5"])
def place(request, tmp_path):
    with h5py.File(tmp_path / "data.hdf", "w") as hdf:
        yield {"numpy": np.asarray, "device": to_gpu, "hdf5": lambda a: hdf.create_dataset(None, data=a)}[request.param]


def test_training_fits_a_linear_map(place, rng):
    net, x, weights = Linear(3, 2), normal(rng, 200, 3), normal(rng, 3, 2)
    trainer = trainerOf(net, MSE(), SGD(0.5), batchsize=16)
    for _ in range(10):
        trainer.train(place(x), place(x @ weights))

    assertClose(net.W, weights, 1e-3)


@pytest.mark.warned
@pytest.mark.parametrize("fromHost", [False, True])
def test_samples_are_shuffled_anew_each_epoch(fromHost, place):
    recorder, x = Recorder(), np.arange(100, dtype=np.float32)[:, None]
    trainer = trainerOf(recorder, MSE(), batchsize=10)
    for _ in range(2):
        trainer.trainFromHost(place(x), place(x), 50) if fromHost else trainer.train(place(x), place(x))
        assert trainer.cost.getMeanError() == 0  # Each sample kept its target.

    first, second = recorder.batches[:10], recorder.batches[10:]
    assert sorted(np.ravel(first)) == sorted(np.ravel(second)) == list(range(100))
    assert all(len({sample // 10 for sample in batch}) > 1 for batch in first)
    assert not set(map(frozenset, first)) & set(map(frozenset, second))


@pytest.mark.warned
def test_callbacks_see_the_counters_and_a_net_that_was_reset():
    recorder, x, seen = Recorder(), np.arange(7.0)[:, None], []

    def note(t):
        seen.append((t.currMacroBatch, t.totalMacroBatches, t.currBatch, t.totalBatches, t.module.data))

    trainerOf(recorder, MSE(), onBatchFinish=note, batchsize=2).trainFromHost(x, x, 5, seen.append, random=False)

    assert recorder.batches == [[0, 1], [2, 3], [4], [5, 6]]
    assert seen[:3] + seen[4:5] == [(1, 2, 1, 3, None), (1, 2, 2, 3, None), (1, 2, 3, 3, None), (2, 2, 1, 1, None)]
    assert isinstance(seen[3], Trainer)


def test_a_seed_makes_a_run_repeat_even_when_a_callback_validates(rng):
    x, labels = normal(rng, 40, 1, 4, 4), rng.integers(3, size=40)

    def run(seed, validate):
        puzzle.seed(seed)
        net = classifier()
        callback = (lambda _: Validator(net, CrossEntropy()).validate(x, labels)) if validate else None
        trainerOf(net, optimizer=Adam(), batchsize=8, onBatchFinish=callback).train(x, labels)
        return stateOf(net)

    assert run(1, False) == run(1, False) == run(1, True) != run(2, False)


@pytest.mark.warned
@pytest.mark.parametrize("batchsize", [1, 4, 100])
def test_a_short_last_batch_counts_by_its_samples(batchsize, place):
    x, zero = np.float32(np.sqrt([[2], [2], [2], [2], [12]])), np.zeros((5, 1))
    trainer, validator = trainerOf(Flatten(), MSE(), batchsize=batchsize), Validator(Flatten(), MSE(), None, batchsize)
    trainer.train(place(x), place(zero))

    assert trainer.cost.getMeanError() == pytest.approx(2)
    assert validator.validate(place(x), place(zero)) == validator.error == pytest.approx(2)
    assert validator.validateFromHost(place(x), place(zero), 3) == pytest.approx(2)
    scores = np.eye(2, dtype=np.float32)[[0, 0, 0, 0, 1]]
    assert Validator(Flatten(), CrossEntropy(), None, batchsize).validate(place(scores), [0] * 5) == pytest.approx(0.2)


def test_a_lone_sample_joins_the_batch_before_it_under_batch_norm(rng):
    net = chain(BatchNorm2D(2), Flatten())
    trainer = trainerOf(net, batchsize=4)
    trainer.train(normal(rng, 9, 2, 1, 1), rng.integers(2, size=9))

    assert (trainer.totalBatches, trainer.cost.numOfSamples) == (2, 9)
    assert np.isfinite(net[0].var.get()).all()


def test_the_calculator_returns_outputs_in_order_in_eval_mode(place, rng):
    net, x = classifier(), normal(rng, 11, 1, 4, 4)
    onDevice = Calculator(net, batchsize=4).calc(place(x))
    onHost = Calculator(net, batchsize=2).calcFromHost(place(x), macroBatchSize=5)

    assert (type(onDevice), type(onHost), net.train) == (GPUArray, np.ndarray, False)
    assertClose(onDevice, net(x))
    assertClose(onHost, net(x))


def test_several_inputs_and_outputs_are_cut_together():
    class Swap(Module):
        def updateData(self, data):
            self.data = [data[1][0], data[0]]

    outputs = Calculator(Swap(), batchsize=2).calcFromHost([np.arange(5), [np.eye(5)]])

    assert_array_equal(outputs[0], np.eye(5))
    assert_array_equal(outputs[1], np.arange(5))


def test_in_place_layers_spare_the_data(rng):
    values = normal(rng, 6, 2)
    x = to_gpu(values)
    trainerOf(chain(Activation(relu, inplace=True), Linear(2, 2))).train(x, [0] * 6, random=False)

    assert_array_equal(x.get(), values)


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize(
    ("shape", "labels", "error", "message"),
    [
        ((9, 1, 5, 5), [0] * 9, ModuleError, r"child 5: Module Linear.*\(N, 8\), got \(4, 18\)"),
        ((9, 3, 4, 4), [0] * 9, ModuleError, r"child 0: Module Conv2D.*\(N, 1, H, W\), got \(4, 3, 4, 4\)"),
        ((9, 1, 4, 4), [0] * 8 + [3], CostError, "labels 0 to 2, got 3"),
        ((9, 1, 4, 4), [0] * 8 + [2**32], CostError, "got 4294967296"),
        ((9, 1, 4, 4), [0] * 8 + [1.5], CostError, "got 1.5"),
        ((9, 1, 4, 4), [[0]] * 9, CostError, r"got \(4, 1\)"),
        ((9, 1, 4, 4), [0] * 8, HandlerError, r"same number of samples.*\(9, 1, 4, 4\) and \(8,\)"),
        ((0, 1, 4, 4), [], HandlerError, "at least one sample"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(shape, labels, error, message, fuse, place, rng):
    net = classifier()
    trainer = trainerOf(net, optimizer=Adam(), batchsize=4, fuse=fuse)
    trainer.train(normal(rng, 4, 1, 4, 4), [0] * 4)
    state, arguments = stateOf(net), (place(normal(rng, *shape)), place(np.array(labels)))

    for attempt in (trainer.train, trainer.trainFromHost):
        with pytest.raises(error, match=message):
            attempt(*arguments, random=False)
    with pytest.raises(error):
        Validator(net, CrossEntropy(), fuse=fuse).validate(*arguments)
    assert (stateOf(net), trainer.optimizer.t) == (state, 1)


def test_a_failure_in_backward_changes_nothing_either(rng):
    net = chain(BatchNorm2D(1), Recorder(), BatchNorm2D(1), Flatten())
    state = stateOf(net)

    with pytest.raises(ModuleError, match=r"Recorder .* does not define updateGrad"):
        trainerOf(net).train(normal(rng, 4, 1, 2, 2), [0] * 4)
    assert stateOf(net) == state


def test_a_forgotten_or_foreign_optimizer_is_named():
    trainer = Trainer(Linear(1, 1), MSE(), SGD())
    with pytest.raises(HandlerError, match=r"optimizer.setupOn\(net\)"):
        trainer.train([[1]], [[1]])

    trainer.optimizer.setupOn(Linear(1, 1))
    with pytest.raises(HandlerError, match="another net"):
        trainer.train([[1]], [[1]])


def test_bad_settings_are_named():
    with pytest.raises(HandlerError, match="batchsize must be an integer of at least 1, got 0"):
        Calculator(Flatten(), batchsize=0)
    with pytest.raises(HandlerError, match="onBatchFinish must be callable, got 32"):
        Calculator(Flatten(), 32)
    with pytest.raises(HandlerError, match="expected a Cost and an Optimizer"):
        Trainer(Flatten(), SGD(), MSE())


@pytest.mark.parametrize("inMulti", [False, True])
def test_a_net_that_gives_scores_and_lengths_trains_with_ctc(inMulti, rng):
    net = side(chain(Linear(2, 3), m.SwapAxes(0, 1)), m.Identity())
    data, target = [normal(rng, 2, 4, 2), np.array([4, 3])], [np.array([[1], [2]]), np.array([1, 1])]
    before, grad = CTC(0)(net(data), target)
    trainer = trainerOf(side(net), Multi().append(CTC(0))) if inMulti else trainerOf(net, CTC(0))
    trainer.train(*([[data], [target]] if inMulti else [data, target]))

    assert grad.shape == (4, 2, 3)
    assert CTC(0)(net(data), target)[0] < before


def test_host_indices_train_the_embedders_behind_a_fork():
    net = chain(m.Replicate(2), side(m.Embedder(2, 1, 1), m.Embedder(2, 1, 1)), m.Add())
    trainerOf(net, MSE(), SGD(0.5)).trainFromHost(np.array([[1]]), np.full((1, 1, 1), 4))

    assertClose(net([[1]]), [[[4]]])


def test_validation_keeps_the_nesting_of_a_multi():
    net, x = chain(m.Replicate(2), side(m.Replicate(2), m.Identity())), np.zeros((3, 1))
    cost = Multi().append(Multi().append(MSE()).append(MSE())).append(MSE())

    assert Validator(net, cost, batchsize=2).validate(x, [[x, x + 2], x + 4]) == [[0, 2], 8]
