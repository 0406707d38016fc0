"""On the CPU, a replay calls C once for each stretch of native kernels."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from puzzle import modules as m
from puzzle.containers import Sequential
from puzzle.gpuarray import to_gpu, zeros
from puzzle.kernels.dispatch import tunedPathIsOn
from puzzle.kernels.softmax import scoreLabels
from puzzle.kernels.vector import addUpLosses
from tests.helpers import normal
from tests.plan.test_replay import bothWays, replaying, table, tabular, trainerOf

pytestmark = pytest.mark.cpuOnly


@pytest.fixture
def tuned():
    if not tunedPathIsOn():
        pytest.skip("there are no tuned kernels")


def test_both_passes_and_the_cost_of_a_small_net_are_one_call(tuned, rng):
    with replaying() as runs:
        trainerOf(tabular()).train(*table(rng))

    assert {len(run.recording.calls) for run in runs} == {1}


def test_a_layer_that_is_tied_to_one_in_the_other_mode_learns_from_the_right_one():
    def program(rng):
        first, second = m.Linear(5, 5), m.Linear(5, 5)
        second.setVar("W", first.getVar("W"))
        second.setVar("b", first.getVar("b"))
        trainer = trainerOf(Sequential([m.Linear(5, 5), first, m.Activation("tanh"), second]))

        def swap(trainer):
            first.train, second.train = (True, False) if trainer.currBatch < 6 else (False, True)

        trainer.onBatchFinish = swap
        trainer._inspectNet = lambda: None  # It would tell of the layer in eval mode.
        trainer.train(*table(rng, 96))
        return first.W.get()

    assert bothWays(program) >= 4


@pytest.mark.parametrize("label", [-1, 3, 2**31 - 1])
def test_the_tuned_loss_reads_nothing_for_a_label_out_of_range(label, tuned):
    losses, _ = scoreLabels(zeros((2, 3)), to_gpu(np.int32([label, 2])), to_gpu(np.ones(3, np.float32)), None, 1.0, 0.0)

    np.testing.assert_allclose(losses.get(), [np.nan, np.log(3)], rtol=1e-6)


@given(st.integers(1, 200), st.integers(1, 150), st.sampled_from(["f2", "f4", "f8"]), st.booleans())
def test_losses_are_added_up_in_double_precision(rows, columns, dtype, isStrided):
    values = normal(np.random.default_rng(rows), rows, 2 * columns).astype(dtype)
    part = np.s_[:, ::2] if isStrided else np.s_[:, :]
    error, accumulated = zeros((), np.float64), zeros((), np.float64).fill(5)
    addUpLosses(to_gpu(values)[part], columns, error, accumulated)

    expected = values[part].astype(np.float64).sum() / columns
    np.testing.assert_allclose([float(error), float(accumulated)], [expected, 5 + expected], atol=1e-9)
