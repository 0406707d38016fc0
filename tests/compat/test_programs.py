"""What PuzzleLib's programs do with containers, costs and handlers."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.compat.support import drawn, installed, trainerOf, wide
from tests.helpers import assertClose, chain, numericGradient, side, tensor

with installed():
    from PuzzleLib import Blueprint
    from PuzzleLib import Modules as M
    from PuzzleLib.Backend.gpuarray import timeKernel, to_gpu
    from PuzzleLib.Containers import Graph, Sequential
    from PuzzleLib.Cost import BCE, SVM, CrossEntropy, Hinge
    from PuzzleLib.Handlers import Calculator, Trainer, Validator
    from PuzzleLib.Models.Nets.VGG import loadVGG
    from PuzzleLib.Optimizers import SGD, NesterovSGD
    from PuzzleLib.Passes.ConvertToGraph import toGraph
    from PuzzleLib.TestLib.GradientCheck import buildNet, gradientCheck


def squashing(insize, outsize):
    return [M.Linear(insize, outsize), M.Activation(M.sigmoid)]


def squashed(x, layer):
    return (1 + np.tanh((x @ wide(layer.W) + wide(layer.b)) / 2)) / 2


def classifier():
    net = Sequential()
    for conv in (M.Conv2D(3, 5, 9), M.Conv2D(5, 6, 5)):
        net.append(conv).append(M.MaxPool2D()).append(M.Activation(M.relu))
    return net.append(M.Flatten()).append(M.Linear(54, 3))


def tintedImages(rng, count):
    """The label tells which colour is the brightest."""
    labels = rng.integers(3, size=count, dtype=np.int32)
    return tensor(rng.normal(np.eye(3)[labels][..., None, None], size=(count, 3, 28, 28))), to_gpu(labels)


def test_a_sequence_steps_along_its_gradient_and_its_slice_runs_on_another_batch(rng):
    net, x, g = chain(*squashing(7, 5), *squashing(5, 3)), drawn(rng, 6, 7), drawn(rng, 6, 3)
    before = wide(net(x))
    net.backward(g)
    assertClose(net.grad, numericGradient(lambda v: np.sum(wide(g) * squashed(squashed(v, net[0]), net[2])), x))

    net.updateParams(0.01)
    assert np.vdot(wide(net(x)) - before, wide(g)) > 0
    assertClose(net[:2](x[:4]), squashed(wide(x)[:4], net[0]))


def test_parallel_branches_keep_their_places_also_in_a_stepped_slice(rng):
    branches, join = side(chain(*squashing(7, 4)), M.Identity(), M.Identity()), M.Concat(axis=1)
    a, b, c, g = (drawn(rng, 5, width) for width in (7, 2, 3, 9))
    first = squashed(wide(a), branches[0][0])
    join(branches([a, b, c]))
    join.backward(g)
    branches.backward(join.grad)

    assertClose(join.data, np.hstack([first, b.get(), c.get()]))
    assert_array_equal(np.hstack([part.get() for part in branches.grad[1:]]), g.get()[:, 4:])
    assertClose(np.hstack([part.get() for part in branches[::2]([a, c])]), np.hstack([first, c.get()]))


def test_a_graph_routes_slots_between_two_inputs_and_one_output(rng):
    left, right = M.Linear(6, 9, name="left").node(), M.Linear(4, 5, name="right").node()
    parts = M.Split(axis=1, sections=(2, 3, 4), name="parts").node(left)
    rectified = M.Activation(M.relu).node(M.Concat(axis=1).node((parts, [1, 2]), right))
    net = Graph(inputs=[left, right], outputs=M.Concat(axis=1).node((parts, 0), rectified))
    a, b, g, shapes = drawn(rng, 3, 6), drawn(rng, 3, 4), drawn(rng, 3, 14), [(3, 6), (3, 4)]

    def expected(a, b):
        joined = np.hstack([a @ wide(left.module.W), b @ wide(right.module.W)])
        return np.where(np.arange(14) < 2, joined, joined.clip(0))

    net.optimizeForShape(shapes)
    net([a, b])
    net.backward(g)

    assert (net.dataShapeFrom(shapes), net.gradShapeFrom(g.shape)) == (g.shape, shapes)
    assertClose(net.data, expected(wide(a), wide(b)))
    assertClose(net.grad[0], numericGradient(lambda v: np.sum(wide(g) * expected(v, wide(b))), a))
    assertClose(net.grad[1], numericGradient(lambda v: np.sum(wide(g) * expected(wide(a), v)), b))


def test_hinge_pushes_only_the_scores_inside_the_margin():
    cost, scores, signs = Hinge(), tensor([[2, 0.5, -1], [0.5, -3, 0]]), tensor([[1, 1, 1], [-1, -1, -1]], np.int32)
    error, grad = cost(scores, signs)

    assert [error, cost.validate(scores, signs)] == pytest.approx([(0.5 + 2 + 1.5 + 1) / 6] * 2)
    assertClose(grad, np.array([[0, 1, 1], [-1, 0, -1]]) / 6)


def test_svm_sets_the_true_class_against_each_other_and_shows_its_choices():
    cost, scores, labels = SVM(mode="l1"), tensor([[2, 0.5, -2], [-1.5, 3, 0]]), tensor([0, 2], np.int32)
    error, grad = cost(scores, labels)

    assert error == pytest.approx((1.5 + 4 + 1) / 6)
    assertClose(grad, np.array([[0, -1, 0], [0, -1, 1]]) / 6)
    assert cost.validate(scores, labels) == 0.5
    assert cost.mostProb.get().tolist() == [0, 1]


def test_a_trainer_reports_each_batch_of_device_data(rng):
    seen = []

    def note(trainer):
        seen.append((trainer.currBatch, trainer.cost.getError()))

    trainer = trainerOf(Trainer, classifier(), CrossEntropy(), NesterovSGD(), onBatchFinish=note)
    trainer.train(*tintedImages(rng, 1100))
    numbers, errors = zip(*seen, strict=True)

    assert numbers == tuple(range(1, 10))
    assert errors[-1] < 0.9 * errors[0]


def test_a_validator_gives_the_share_of_mistakes_on_device_data(rng):
    net, (images, labels) = classifier(), tintedImages(rng, 150)
    mistakes = net(images).get().argmax(axis=1) != labels.get()

    assert Validator(net, CrossEntropy()).validate(images, labels) == pytest.approx(mistakes.mean())
    assertClose(Calculator(net).calc(images), net(images))


@pytest.mark.warned
def test_vgg_training_is_timed_before_and_after_choosing_algorithms(rng, capsys):
    net = loadVGG(None, "16", withLinear=False)[:10]  # Two stages of five, under a small head.
    net.extend([M.Flatten(), M.Linear(128 * 2 * 2, 1000), M.SoftMax()])
    batch, first = (drawn(rng, 2, 3, 8, 8), tensor([999, 4], np.int32)), net["conv1_1"].W.get()
    trainer = trainerOf(Trainer, net, CrossEntropy(maxlabels=1000), SGD())

    seconds = [timeKernel(trainer.train, args=batch, looplength=2, logname="plain", normalize=True)]
    net.optimizeForShape(batch[0].shape)
    seconds.append(timeKernel(trainer.train, args=batch, looplength=2, logname="tuned", normalize=True))

    assert np.min(seconds) > 0
    assert re.findall(r"^(\w+): [\d.]+ s a call$", capsys.readouterr().out, re.MULTILINE) == ["plain", "tuned"]
    assert 0 < np.abs(net["conv1_1"].W.get() - first).max() < 0.1


def test_the_gradient_check_takes_int64_labels_and_prints_the_report_that_it_returns(rng, capsys):
    net = buildNet()
    report = gradientCheck(net, drawn(rng, 1, 1, 6, 6), tensor([1], np.int64), BCE())

    assert (net.name, net.numOfParams()) == ("test-net", 20 + 4 + 9)
    assert capsys.readouterr().out == f"{report}\n"
    assert str(report).endswith("Passed.")


def test_a_net_comes_back_from_its_file_its_blueprint_and_as_a_graph(rng, tmp_path, capsys):
    net, x, path = chain(*squashing(3, 2), name="net"), drawn(rng, 4, 3), str(tmp_path / "net.hdf")
    net.save(path)
    loaded, built = Blueprint.load(path), Blueprint.BlueprintFactory().build(net.getBlueprint(), log=True)

    assert type(loaded) is type(built) is Sequential
    assert built.getBlueprint() == net.getBlueprint()
    assert len(capsys.readouterr().out.splitlines()) == 3
    assert_array_equal([loaded(x).get(), toGraph(net)(x).get()], [net(x).get()] * 2)
    with pytest.raises(Blueprint.BlueprintError, match="no blueprint"):
        Blueprint.load(net.save(withBlueprint=False))
