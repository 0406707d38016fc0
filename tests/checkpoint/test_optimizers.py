import io

import h5py
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import puzzle
from puzzle.errors import CheckpointError, OptimizerError
from puzzle.gpuarray import zeros
from puzzle.modules import Linear
from puzzle.optimizers import SGD, Adam, MomentumSGD, RMSProp, StepDecay
from tests.checkpoint.nets import contentsOf, edited, small, step, tied
from tests.helpers import assertClose, chain, normal, stateOf
from tests.optimizers.test_optimizers import KINDS

MODES = [(False, False), (True, True), (False, True), (True, False)]


def ready(optimizer, net, useGlobalState=False):
    optimizer.setupOn(net, useGlobalState)
    return optimizer


def advance(optimizer, steps):
    for _ in range(steps):
        rng = np.random.default_rng(optimizer.t)
        for var in optimizer.module.getVarTable():
            var.grad.set(normal(rng, *var.data.shape).astype(var.data.dtype))
        optimizer.update()


def snapshot(optimizer):
    states = {
        (owner, key): np.array(x).tolist() for owner, state in optimizer.states.items() for key, x in state.items()
    }
    return optimizer.getAttrDict(), states


def assertResumes(build, net, saved, loaded, exact=True):
    optimizer = ready(build(), net, saved)
    optimizer.learnRate *= 0.7
    advance(optimizer, 2)
    resumed = ready(build(), puzzle.load(net.save(compress=None)), loaded)
    resumed.load(optimizer.save())
    advance(optimizer, 2)
    advance(resumed, 2)

    assert resumed.getAttrDict() == optimizer.getAttrDict()
    for ours, theirs in zip(resumed.module.getVarTable(), net.getVarTable(), strict=True):
        (assert_array_equal if exact and saved == loaded else assertClose)(ours.data.get(), theirs.data.get())


class OnHost(SGD):
    def setupState(self, var):
        return {"sum": np.zeros(var.data.shape)}

    def updateVar(self, var, state, stream=None):
        state["sum"] += var.grad.get()
        var.data.set((var.data.get() + self.learnRate * state["sum"]).astype(np.float32))


class Factored(SGD):
    """Its states differ from one variable to the next, and one is a number."""

    def setupState(self, var):
        return {"rows" if var.data.ndim > 1 else "all": zeros(len(var.data)), "count": 0}

    def updateVar(self, var, state, stream=None):
        sums = state["rows" if var.data.ndim > 1 else "all"]
        sums.set(sums.get() + var.grad.get().reshape(len(sums), -1).sum(1))
        state["count"] += 1
        var.data.set((var.data.get().T + sums.get() / state["count"]).T)


@pytest.mark.parametrize("kind", [*KINDS, OnHost])
@pytest.mark.parametrize(("saved", "loaded"), MODES)
def test_every_optimizer_resumes_with_either_way_of_keeping_states(kind, saved, loaded):
    assertResumes(kind, tied(), saved, loaded)


@pytest.mark.parametrize("useGlobalState", [False, True])
def test_states_of_any_form_resume(useGlobalState):
    assertResumes(Factored, small(), useGlobalState, useGlobalState)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
@pytest.mark.parametrize(("saved", "loaded"), MODES)
def test_mixed_precisions_resume(dtype, saved, loaded):
    net = small()
    net[2].calcMode(dtype)
    assertResumes(Adam, net, saved, loaded)


def test_a_run_with_a_schedule_resumes_exactly(rng, tmp_path):
    net, optimizer, resumed, batch = small(), Adam(0.1), Adam(), (normal(rng, 4, 2), normal(rng, 4, 3))
    optimizer.schedule = resumed.schedule = StepDecay(1, 0.5)
    step(net, ready(optimizer, net), *batch)
    net.save(tmp_path / "net.hdf")
    optimizer.save(tmp_path / "optimizer.hdf")
    twin = puzzle.load(tmp_path / "net.hdf")
    ready(resumed, twin).load(tmp_path / "optimizer.hdf")
    step(net, optimizer, *batch)
    step(twin, resumed, *batch)

    assert (stateOf(twin), resumed.alpha) == (stateOf(net), 0.1)


@pytest.mark.parametrize("useGlobalState", [False, True])
@pytest.mark.parametrize(
    ("owner", "flat"),
    [(str(np.float32), [1, 2, 3, 4, 5, 6, 7, 8]), ("float32", [1, 2, 3, 0, 4, 5, 6, 0, 7, 0, 0, 0, 8, 0, 0, 0])],
    ids=["packed", "padded"],
)
def test_puzzlelibs_flat_states_are_cut_in_the_order_of_paths_as_text(owner, flat, useGlobalState):
    net = chain(Linear(1, 1, name="2"), Linear(1, 3, name="10"))
    optimizer, local = ready(MomentumSGD(), net, useGlobalState), ready(MomentumSGD(), net)
    image = edited(optimizer.save(), {"formatVersion": None, ".states": None, f".states/{owner}.mom": np.float32(flat)})
    optimizer.load(image)
    local.load(optimizer.save())
    moments = {path: state["mom"].get().tolist() for path, state in local.states.items()}

    assert moments == {"10.W": [[1, 2, 3]], "10.b": [4, 5, 6], "2.W": [[7]], "2.b": [8]}


def test_our_flat_state_of_a_larger_net_is_not_taken_for_a_padded_one():
    image = ready(Adam(), Linear(1, 4), True).save()

    with pytest.raises(CheckpointError, match=r"shape \(6,\) here, but \(8,\)"):
        ready(Adam(), Linear(1, 3), True).load(image)


def test_hyperparameters_are_not_cast_to_what_the_optimizer_had():
    source, optimizer = ready(SGD(0.5), small()), ready(SGD(1), small())
    optimizer.learnRate = 1
    source.setAttr("betas", (0.5, 0.25))
    optimizer.setAttr("betas", (1, 1))
    optimizer.load(source.save())

    assert repr(optimizer.getAttrDict()) == "{'t': 0, 'learnRate': 0.5, 'betas': (0.5, 0.25)}"


def test_optimizers_share_a_file_by_name():
    optimizer = ready(SGD(), small())
    with h5py.File(io.BytesIO(), "w") as file:
        ready(SGD(0.25), small()).save(file, "critic")
        ready(Adam(), small()).save(file, "actor")
        optimizer.load(file, "critic")

        assert optimizer.learnRate == 0.25
        with pytest.raises(CheckpointError, match=r"no optimizer named '', but has \['actor', 'critic'\]"):
            optimizer.load(file)


@pytest.mark.parametrize("useGlobalState", [False, True])
@pytest.mark.parametrize(
    ("image", "message"),
    [
        (lambda: ready(RMSProp(), small()).save(), "another kind of optimizer"),
        (lambda: ready(Adam(), small(width=4)).save(), r"2\.W\.mg has shape \(5, 3\) here, but \(5, 4\)"),
        (lambda: ready(Adam(), small(width=4), True).save(), r"float32\.mg has shape \(43,\) here"),
        (lambda: ready(Adam(), small()[:2]).save(), r"no state '2\.W\.mg'"),
        (lambda: ready(Adam(), small()).save()[:-9], "cut short"),
        (lambda: edited(ready(Adam(), small()).save(), {"formatVersion": 2}), "format version 2"),
        (lambda: edited(ready(Adam(), small()).save(), {".attrs/beta1": "high"}), "beta1 must be a number"),
        (lambda: edited(ready(Adam(), small()).save(), {".states/2.b.late": 1}), "setupState does not make"),
        (lambda: small().save(), "no optimizer named ''"),
    ],
)
def test_a_file_that_does_not_fit_changes_nothing(image, message, useGlobalState):
    optimizer = ready(Adam(0.5), small(), useGlobalState)
    advance(optimizer, 1)
    before = snapshot(optimizer)
    with pytest.raises(CheckpointError, match=message):
        optimizer.load(image())

    assert snapshot(optimizer) == before


def test_an_optimizer_needs_its_net_first():
    with pytest.raises(OptimizerError, match="call setupOn"):
        Adam().load(ready(Adam(), small()).save())


def test_a_tied_variable_has_one_state():
    keys = [key for key in contentsOf(ready(MomentumSGD(), tied()).save()) if key.startswith(".states/")]

    assert keys == [f".states/{path}.mom" for path in ("enc.W", "enc.b", "mid1.W", "mid1.b")]
