"""cuDNN has plans for the convolutions of real nets. Under the stand-in they are built for an H100."""

import contextlib
import threading

import numpy as np
import pytest

import puzzle
from benchmarks import layouts
from puzzle import modules as m
from puzzle.backends.cuda import plans
from puzzle.backends.cuda.bfloat16 import operandType
from puzzle.backends.cuda.conv import geometryOf
from puzzle.backends.cuda.plans import Pass, planFor
from puzzle.kernels import layout
from puzzle.kernels.dispatch import HALF, SINGLE, bfloat16Products
from tests.helpers import assertClose, flat, normal

VGG16 = [(3, 64, 224), (64, 64, 224), (64, 128, 112), (128, 128, 112), (128, 256, 56), (256, 256, 56)]
VGG16 += [(256, 512, 28), (512, 512, 28), (512, 512, 14)]
RESNET18 = [(3, 64, 224, 7, 2), *((maps, maps, 3584 // maps, 3, 1) for maps in (64, 128, 256, 512))]
RESNET18 += [(maps, 2 * maps, 3584 // maps, size, 2) for maps in (64, 128, 256) for size in (3, 1)]
REAL_NETS = [(*layer, 3, 1) for layer in VGG16] + RESNET18
OTHERS = {
    "1D": (lambda: m.Conv1D(6, 8, 5, stride=2, pad=2), (4, 6, 50)),
    "3D": (lambda: m.Conv3D(4, 8, 3, stride=(1, 2, 2), pad=1), (2, 4, 6, 9, 8)),
    "grouped": (lambda: m.Conv2D(16, 32, 3, pad=1, groups=4), (2, 16, 9, 9)),
    "depthwise": (lambda: m.Conv2D(32, 32, 3, stride=2, pad=1, groups=32), (2, 32, 12, 12)),
    "grouped 3D": (lambda: m.Conv3D(4, 6, 2, dilation=2, groups=2), (2, 4, 5, 6, 5)),
    "dilated": (lambda: m.Conv2D(8, 8, 3, pad=2, dilation=2), (2, 8, 11, 11)),
    "transposed": (lambda: m.Deconv2D(8, 4, 4, stride=2, pad=1, postpad=1), (2, 8, 7, 7)),
    "transposed 1D": (lambda: m.Deconv1D(8, 4, 3, stride=2, groups=2), (2, 8, 7)),
    "transposed 3D": (lambda: m.Deconv3D(4, 4, 2, stride=2), (2, 4, 3, 4, 3)),
}


@pytest.fixture(params=["float32", "TF32", "float16", "bfloat16"])
def dtype(request, monkeypatch):
    monkeypatch.setattr(puzzle.core.settings, "tf32", request.param == "TF32")
    with bfloat16Products() if request.param == "bfloat16" else contextlib.nullcontext():
        yield HALF if request.param == "float16" else SINGLE


@pytest.fixture
def freshPlans(monkeypatch):
    monkeypatch.setattr(plans, "_limits", {})
    plans._cachedPlan.cache_clear()
    yield
    plans._cachedPlan.cache_clear()


def passes(layer, x):
    y = layer(x)
    layer.backward(np.random.default_rng(0).normal(size=y.size).reshape(y.shape))
    return flat([y, layer.grad, *(var.grad for var in layer.vars.values())])


def onCpu(layer, x):
    with puzzle.cpu():
        twin = puzzle.load(layer.save())
        twin.calcMode(np.float64)
        return passes(twin, x)


@pytest.mark.parametrize(("inmaps", "outmaps", "side", "size", "stride"), REAL_NETS)
def test_every_convolution_of_vgg16_and_resnet18_is_planned(inmaps, outmaps, side, size, stride, dtype):
    layer = m.Conv2D(inmaps, outmaps, size, stride, size // 2, empty=True)
    geometry = geometryOf((16, inmaps, side, side), layer._filters(), layer._convolution())

    for which in Pass:
        plan = planFor(which, geometry, dtype)
        assert plan.dtype == operandType(dtype)
        assert plan.workspaceBytes(plan.index) <= plans.USUAL_WORKSPACE


@pytest.mark.parametrize("kind", OTHERS)
def test_other_kinds_run_all_three_passes_through_cudnn(kind, dtype, monkeypatch, rng):
    (build, shape), runs, run = OTHERS[kind], [], plans.ConvPlan._run
    monkeypatch.setattr(plans.ConvPlan, "_run", lambda plan, *args: runs.append(plan.dtype) or run(plan, *args))
    layer, x = build(), normal(rng, *shape)
    layer.calcMode(dtype)

    for actual, expected in zip(passes(layer, x), onCpu(layer, x), strict=True):
        assertClose(actual, expected, 1e-4 if operandType(dtype) == SINGLE and not puzzle.core.settings.tf32 else 3e-2)
    assert runs == [operandType(dtype)] * 3


@pytest.mark.parametrize("kind", ["grouped", "3D", "transposed"])
def test_without_cudnn_the_portable_version_runs_on_the_gpu(kind, monkeypatch, rng):
    monkeypatch.setattr(plans, "cudnn", lambda: None)
    layer, x = OTHERS[kind][0](), normal(rng, *OTHERS[kind][1])

    for actual, expected in zip(passes(layer, x), onCpu(layer, x), strict=True):
        assertClose(actual, expected, 1e-4)


def test_a_convolution_without_a_plan_runs_portably_and_says_so_once(freshPlans, monkeypatch, rng):
    monkeypatch.setattr(plans, "_warned", threading.Event())
    monkeypatch.setattr(plans.ConvPlan, "_within", lambda plan, limit: iter(()))
    layer, x = m.Conv2D(2, 3, 3), normal(rng, 2, 2, 5, 5)
    with pytest.warns(RuntimeWarning, match=r"no plan for forward of .*\(2, 2, 5, 5\)") as caught:
        results = passes(layer, x)

    assert len(caught) == 1
    for actual, expected in zip(results, onCpu(layer, x), strict=True):
        assertClose(actual, expected, 1e-4)


def test_plans_are_made_once(events, freshPlans, rng):
    for _ in range(3):
        passes(m.Conv2D(8, 8, 3), normal(rng, 2, 8, 5, 5))

    assert (events["graph"], events["convolution"], events["event"]) == (3, 9, 0)


def test_the_list_of_plans_is_not_scanned_at_each_call(events, freshPlans, rng):
    layer, x = m.Conv2D(8, 8, 3), normal(rng, 2, 8, 5, 5)
    passes(layer, x)
    scans = events["scan"]
    passes(layer, x)

    assert events["scan"] == scans > 0


def test_evaluation_transposes_its_filters_only_when_they_have_changed(monkeypatch, rng):
    layer, x, copied, transpose = (
        m.Conv2D(8, 4, 3, useBias=False),
        normal(rng, 2, 8, 5, 5),
        [],
        layout.transposeMatrices,
    )
    monkeypatch.setattr(layout, "transposeMatrices", lambda *args: copied.append(args[0].shape) or transpose(*args))
    layer.evalMode()
    y, _ = layer(x).get(), layer(x)
    assert copied.count(layer.W.shape) == 1

    layer.W *= 2
    assertClose(layer(x).get(), 2 * y, 1e-5)


@pytest.mark.parametrize("kind", [m.Conv2D, m.Deconv2D])
def test_a_training_step_transposes_its_filters_once(kind, monkeypatch, rng):
    layer, copied, transpose = kind(8, 8, 3), [], layout.transposeMatrices
    monkeypatch.setattr(layout, "transposeMatrices", lambda *args: copied.append(args[1]) or transpose(*args))
    passes(layer, normal(rng, 2, 8, 5, 5))

    assert sum(array is layer.W for array in copied) == 1


@pytest.mark.parametrize("memlimit", [0, 20_000, None])
def test_optimizing_keeps_the_fastest_plan_within_the_limit(memlimit, freshPlans, monkeypatch):
    """Here the more workspace a plan has, the faster it is."""
    layer, shape, timed, run = m.Conv2D(16, 16, 3), (4, 16, 12, 12), {}, plans.ConvPlan._run

    def recorded(plan, index, *operands):
        timed.setdefault(plan, []).append(plan.workspaceBytes(index))
        recorded.last = timed[plan][-1]
        return run(plan, index, *operands)

    monkeypatch.setattr(plans.ConvPlan, "_run", recorded)
    monkeypatch.setattr(puzzle.gpu(), "_seconds", lambda work: work() is not None and 1 / (1 + recorded.last))
    layer.optimizeForShape(shape, memlimit)
    assert timed
    geometry = geometryOf(shape, layer._filters(), layer._convolution())
    halfPlan = planFor(Pass.forward, geometry, HALF)

    assert halfPlan in timed
    for plan, sizes in timed.items():
        assert (
            plan.workspaceBytes(plan.index) == max(sizes) <= (plans.USUAL_WORKSPACE if memlimit is None else memlimit)
        )


def test_the_benchmark_of_layouts_times_both(monkeypatch, capsys):
    monkeypatch.setattr(puzzle.core.settings, "tf32", False)
    monkeypatch.setattr(layouts, "LAYERS", [(8, 6)])
    layouts.main()
    table = capsys.readouterr().out

    assert (table.count("8 maps of 6x6"), "failed" in table) == (6, False)
