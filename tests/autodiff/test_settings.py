"""An assignment takes effect, or is answered."""

import numpy
import pytest

import puzzle.autodiff.symbolic as ad
from puzzle.autodiff import AutodiffError, Function
from puzzle.errors import OptimizerError
from tests.helpers import gain


@pytest.fixture
def sgd():
    weight = ad.Parameter("w", [1.0])
    return ad.SGD(weight * weight / 2, [weight], lr=0.1, momentum=0)


def test_a_new_rate_and_new_weights_take_effect(sgd, told):
    sgd.step()
    sgd.lr, sgd.params[0].const = 0.5, numpy.array([4])

    assert (sgd.step()[0], sgd.params[0].const[0]) == (8, 2)
    assert not told()


def test_a_refused_change_leaves_everything_as_it_was(sgd):
    with pytest.raises(OptimizerError, match="lr"):
        sgd.lr = numpy.nan
    for name, value in ("cost", sgd.cost * 2), ("params", []), ("use_gpu", True):
        with pytest.raises(AutodiffError, match=f"{name} cannot be changed"):
            setattr(sgd, name, value)
    sgd.step()
    assert sgd.params[0].const[0] == pytest.approx(0.9)

    sgd.params[0].const = numpy.ones(2)
    with pytest.raises(AutodiffError, match="shapes have changed"):
        sgd.step()
    assert sgd.time == 1


def test_a_misspelt_setting_is_refused_with_the_right_name(sgd):
    for owner, name, value, meant in [
        (sgd, "learning_rate", 0, "lr"),
        (sgd.params[0], "value", numpy.ones(1), "const"),
        (Function(gain(1)), "training", False, "is_train"),
    ]:
        with pytest.raises(AutodiffError, match=f"did you mean '{meant}'"):
            setattr(owner, name, value)


def test_an_executor_follows_its_list(sgd):
    executor = ad.Executor([sgd.cost])
    executor.run()
    executor.eval_node_list.append(ad.Parameter("other", [7.0]))

    assert executor.run() == [0.5, 7]
