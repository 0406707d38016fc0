"""What neon's programs do, with their own imports."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import puzzle
from puzzle.errors import AutodiffError
from tests.autodiff.old_systems.support import oldSystems
from tests.helpers import numericGradient

with oldSystems():
    from neon import NervanaObject
    from neon.backends import gen_backend
    from neon.backends.autodiff import Autodiff
    from neon.backends.backend import Backend, OpTreeNode, Tensor


@pytest.fixture
def be(useGpu, monkeypatch):
    monkeypatch.setattr(NervanaObject, "be", None)
    return gen_backend("gpu" if useGpu else "cpu", rng_seed=3, batch_size=128)


def test_the_last_back_end_is_every_objects(be):
    assert isinstance(be, Backend)
    assert (NervanaObject("layer").be, be.bsz, be.device) == (be, 128, puzzle.currentDevice())
    assert be.rng.rand() == np.random.RandomState(3).rand()
    assert gen_backend(datatype=np.float64, deterministic=True).ones(1).dtype == NervanaObject.be.default_dtype == "d"


@pytest.mark.parametrize(
    ("options", "message"),
    [({"backend": "mgpu"}, "got 'mgpu'"), ({"stochastic_round": 1}, "rounding"), ({"seed": 1}, "no option 'seed'")],
)
def test_what_cannot_be_had_is_refused_and_the_back_end_stays(options, message, be):
    with pytest.raises(AutodiffError, match=message):
        gen_backend(**options)

    assert NervanaObject.be is be


def test_a_polynomial_with_known_gradients(be):
    a, b, c = tensors = [be.array(np.full((3, 3), x), name=f"x{x}", dtype=np.float32) for x in (2, 3, 4)]
    autodiff = Autodiff(tree := a * a * b - c * a + c * c * c, be)
    found = [autodiff.get_grad_asnumpyarray([x])[0] for x in tensors]
    autodiff.cleanup()

    assert (isinstance(a, Tensor), isinstance(tree, OpTreeNode)) == (True, True)
    assert_array_equal(found, [np.full((3, 3), x) for x in (8, 4, 46)])


@pytest.mark.parametrize("hasNextError", [False, True])
@pytest.mark.parametrize("text", ["be.tanh(be.dot(x0, x1)) * x0", "x0 / be.exp(x1) - be.sqrt(x0.T)"])
def test_an_expression_in_a_string_is_evaluated_and_differentiated(text, hasNextError, be, rng):
    values, error = rng.uniform(0.2, 1, (2, 3, 3)), rng.normal(size=(3, 3)) if hasNextError else 1
    tensors = [be.array(x) for x in values]

    def evaluate(backend, operands):
        return eval(text, {"be": backend, "x0": operands[0], "x1": operands[1]})

    tree = evaluate(be, tensors)
    value = be.empty(tree.shape)
    value[:] = tree
    autodiff = Autodiff(tree, be, next_error=be.array(error) if hasNextError else None)
    expected = numericGradient(lambda x: np.sum(evaluate(np, x) * error), values)

    assert_allclose(value.get(), evaluate(np, values), atol=1e-5)
    assert_allclose(autodiff.get_grad_asnumpyarray(tensors), expected, atol=1e-4)
    assert_allclose([x.asnumpyarray() for x in autodiff.get_grad_op_tree(tensors)], expected, atol=1e-4)
