"""Under a tape, elementwise work on large arrays waits until it is read."""

import numpy
from numpy.testing import assert_array_equal

import puzzle.autodiff.numpy as np
from puzzle.autodiff import grad_and_loss
from puzzle.autodiff.ops.elementwise import FEWEST_FOR_A_KERNEL
from puzzle.autodiff.statistics import Statistics

ONES = numpy.ones(FEWEST_FOR_A_KERNEL, "f")


def test_waiting_work_sees_the_values_of_its_own_time():
    shift, leaked = np.array(ONES), []

    def loss(x):
        early = x + shift
        shift[:] = 10
        leaked.append(x * 3)
        return np.sum(early + shift)

    slope, value = grad_and_loss(loss)(ONES)

    assert value.item() == 12 * len(ONES)
    assert_array_equal(slope[0].asnumpy(), ONES)
    assert_array_equal(leaked[0].asnumpy(), 3 * ONES)


def test_reading_at_every_step_does_not_repeat_the_steps_before(monkeypatch):
    monkeypatch.setattr(Statistics, "counts", None)

    def loss(x):
        for _ in range(300):
            x = x + 1 if x[0] > 0 else x
        return np.sum(x)

    np.record_op_stat()
    _, value = grad_and_loss(loss)(ONES)

    assert value.item() == 301 * len(ONES)
    assert Statistics.counts.total() < 10 * 300
