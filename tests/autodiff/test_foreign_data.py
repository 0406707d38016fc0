"""Data means what it means in NumPy or pandas, or the user is told."""

import numpy
import pytest
from scipy import sparse

import puzzle.autodiff.numpy as np
import puzzle.autodiff.symbolic as ad
from puzzle.autodiff import AutodiffError, grad, quick_grad_check
from puzzle.autodiff.optree import Backend
from puzzle.errors import ArrayError

pd = pytest.importorskip("pandas")
pytestmark = pytest.mark.filterwarnings("ignore:the matrix subclass")

SERIES, FRAME = pd.Series([3.0, 4.0], ["a", "b"]), pd.DataFrame({"a": [1.0, 2.0], "b": [3.0, 5.0]})
X, Y = ad.Variable("x"), ad.Variable("y")
ENTRANCES = {
    "argument": grad(lambda x: x * x),
    "operand": lambda data: np.ones(1) * data,
    "check": lambda data: quick_grad_check(lambda x: x, data),
    "tree": lambda data: Backend().ones(1) * data,
    "feed": lambda data: ad.Executor([X]).run({X: data}),
    "differences": lambda data: ad.eval_numerical_grad(X, {X: data}, X),
    "softmax": ad.nn.softmax_func,
}


@pytest.mark.parametrize("entrance", ENTRANCES)
@pytest.mark.parametrize(
    "data",
    [
        numpy.timedelta64(3, "ns"),
        numpy.datetime64(3, "ns"),
        numpy.str_("3"),
        ["3"],
        1j,
        numpy.zeros(1, "f,f"),
        numpy.ma.array([1.0], mask=True),
        sparse.csr_matrix([[1.0]]),
    ],
    ids=repr,
)
def test_what_is_no_real_number_is_refused(data, entrance):
    with pytest.raises(ArrayError):
        ENTRANCES[entrance](data)


def test_integers_and_truths_are_numbers():
    assert grad(lambda x: x * x)(numpy.uint8([200])).tolist() == [400]
    assert grad(lambda x: x * x)([True, False]).tolist() == [2, 0]


@pytest.mark.parametrize(
    ("run", "words"),
    [
        (lambda: grad(lambda x: x * x)(numpy.matrix(FRAME)), "np.matrix"),
        (lambda: grad(lambda x: numpy.matrix(FRAME) * x)(FRAME.to_numpy()), "np.matrix"),
        (lambda: np.asmatrix([[1.0]]), "np.matrix"),
        (lambda: grad(lambda x: x * SERIES[::-1])(SERIES), "paired by position"),
        (lambda: grad(lambda x, y: x * y)(SERIES, SERIES[::-1]), "paired by position"),
        (lambda: grad(lambda w: np.dot(FRAME, w))(SERIES[::-1]), "paired by position"),
        (lambda: grad(lambda x: x[SERIES[::-1] > 3])(SERIES), "paired by position"),
        (lambda: np.add(SERIES, SERIES[::-1]), "paired by position"),
        (lambda: ad.Executor([X + Y]).run({X: SERIES, Y: SERIES[::-1]}), "paired by position"),
        (lambda: grad(lambda x: x.std())(SERIES), "ddof"),
        (lambda: grad(lambda x: x.mean())(FRAME), "each column"),
        (lambda: grad(lambda x: x[0])(pd.Series([1.0, 2.0], [1, 0])), "not by label"),
        (lambda: grad(np.mean)(pd.Series([1.0, None])), "missing values"),
    ],
)
def test_a_meaning_that_is_lost_is_reported(run, words, told):
    run()

    assert [words in message for message in told()] == [True]


def test_data_that_loses_nothing_gives_no_warning(told):
    shuffled = FRAME[::-1]

    assert grad(lambda w: np.dot(shuffled, w) - shuffled["a"])(SERIES).tolist() == [3, 8]
    assert grad(lambda x: x[0] + x.sum() + sum(x))(FRAME["a"]).tolist() == [3, 2]
    assert grad(lambda w: np.dot(numpy.matrix(FRAME), w))([1.0, 1.0]).tolist() == [3, 8]
    assert not told()


@pytest.mark.parametrize("function", [lambda x: x["a"], lambda x: SERIES * x, lambda x: np.arctan2(x, SERIES)])
def test_what_pandas_would_have_to_compute_is_refused_with_the_conversion(function):
    with pytest.raises(AutodiffError, match="to_numpy"):
        grad(function)(SERIES)
