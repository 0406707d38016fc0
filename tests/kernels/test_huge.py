"""More than 2**31 elements through the native kernels: `make test-huge`.

Inputs are zeros whose pages are never written, so that they take no memory, but for a few values at each end and
around element 2**31. An index that wrapped would miss those. Each test holds one result of about 9 GB at the most.
"""

import mmap

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from puzzle.core.access import readable
from puzzle.core.array import permuted
from puzzle.gpuarray import asarray, concatenate, empty, memoryPool, to_gpu
from puzzle.kernels.conv import ConvAlgo, Convolution
from puzzle.kernels.dispatch import tunedPathIsOn
from puzzle.kernels.group_norm import groupNorm
from puzzle.kernels.layout import contiguous
from puzzle.kernels.matrix import matmul, sumColumns
from puzzle.kernels.norm import Norm, batchMoments, batchNorm
from puzzle.kernels.pool import pool
from puzzle.kernels.random import BLOCKS_ABREAST, philox
from puzzle.kernels.softmax import softmax
from puzzle.kernels.vector import affine, sumOfSquares, total
from puzzle.kernels.window import Window
from puzzle.modules import Conv2D
from tests.helpers import assertClose, normal
from tests.kernels.support import conv2d

pytestmark = [pytest.mark.huge, pytest.mark.cpuOnly]

SIDE, MAPS = 64, 16
WIDTH = SIDE * SIDE * MAPS
ROWS = 2**31 // WIDTH + 3
MARKED = [0, ROWS - 4, ROWS - 3, ROWS - 1]  # Element 2**31 starts the third of these.


@pytest.fixture
def marks(rng):
    return normal(rng, len(MARKED), WIDTH)


@pytest.fixture
def matrix(marks):
    assert tunedPathIsOn(), "the portable kernels would need several times the memory"
    values = np.frombuffer(mmap.mmap(-1, 4 * ROWS * WIDTH, flags=mmap.MAP_PRIVATE), np.float32).reshape(ROWS, WIDTH)
    values[MARKED] = marks
    yield asarray(values)
    memoryPool.freeHeld()


def imagesOf(rows):
    """Channels-last, which the kernels take without a copy."""
    return permuted(rows.reshape(-1, SIDE, SIDE, MAPS), (0, 3, 1, 2))


def checkByRows(operation, matrix, marks):
    """Each row must come out as it does from a small array."""
    expected = operation(to_gpu(np.vstack([marks, np.zeros_like(marks[:1])]))).get()
    result = readable(operation(matrix))

    assert len(result) == ROWS
    assertClose(result[MARKED], expected[:-1], 1e-4)
    for row in (1, ROWS // 2, ROWS - 2):
        assertClose(result[row], expected[-1], 1e-4)


def perMap(value):
    return to_gpu(np.full(MAPS, value, np.float32))


OPERATIONS = {
    "elementwise": lambda x: affine(x, 2.0, 1.0),
    "softmax": softmax,
    "product": lambda x: matmul(x, to_gpu(normal(np.random.default_rng(1), WIDTH, 3))),
    "pooling": lambda x: pool(imagesOf(x), Window((2, 2), (2, 2)), "meanWithPad")[0],
    "batch norm": lambda x: batchNorm(imagesOf(x), Norm(perMap(1), perMap(2), perMap(3), perMap(4))),
    "group norm": lambda x: groupNorm(x.reshape(len(x), 1, MAPS, -1), perMap(2)[None], perMap(1)[None], 1e-5)[0],
    "transpose": lambda x: contiguous(imagesOf(x)),
    "join": lambda x: concatenate([x, empty((len(x), 1)).fill(7)], 1),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_rows_past_the_boundary_come_out_right(name, matrix, marks):
    checkByRows(OPERATIONS[name], matrix, marks)


@pytest.mark.parametrize(
    ("algo", "groups"), [(ConvAlgo.implicitGemm, 1), (ConvAlgo.winograd, 1), (ConvAlgo.winogradRows, 1), (None, MAPS)]
)
def test_convolution(algo, groups, matrix, marks, rng):
    # Padding may cost a copy of the input. Without it, two more maps keep the output past the boundary too.
    maps, pad = (MAPS + 2, 0) if groups == 1 else (MAPS, 1)
    w, bias = to_gpu(normal(rng, maps, MAPS // groups, 3, 3)), to_gpu(normal(rng, maps))
    conv = Convolution(Window((3, 3), pad=(pad, pad)), groups)

    checkByRows(lambda x: conv2d(imagesOf(x), w, bias, conv, algo)[0], matrix, marks)


def test_the_gradient_of_filters(matrix, marks):
    def gradient(x):
        conv = Conv2D(MAPS, MAPS, 3, pad=1)
        conv.inData = images = imagesOf(x)
        conv.accGradParams(images)
        return conv.getVar("W").grad.get()

    assertClose(gradient(matrix), gradient(to_gpu(marks)), 1e-4)


def test_reductions(matrix, marks):
    exact, count = marks.astype(np.float64), ROWS * SIDE * SIDE
    mean, variance = batchMoments(imagesOf(matrix))
    perPixel = exact.reshape(-1, MAPS)

    assertClose(sumColumns(matrix).get(), exact.sum(0))
    assertClose(matmul(empty((1, ROWS)).fill(1), matrix).get()[0], exact.sum(0))
    assert_allclose(mean.get().ravel(), perPixel.sum(0) / count, rtol=0, atol=5e-8)  # One row adds ten times that.
    assertClose(variance.get().ravel(), (perPixel**2).sum(0) / count, 1e-3)
    assert_allclose([float(total(matrix)), float(sumOfSquares([matrix]))], [exact.sum(), (exact**2).sum()])


def test_softmax_of_one_long_row(matrix, marks):
    expected = np.exp(marks[-1]) / (matrix.size - marks.size + np.exp(marks, dtype=np.float64).sum())

    assertClose(readable(softmax(matrix.reshape(1, -1)))[0, -WIDTH:], expected, 1e-4)


def test_random_words():
    block = 2**29 + BLOCKS_ABREAST
    philox(words := empty(4 * block + 100, np.uint32), 5, 6, 0)
    philox(tail := empty(100, np.uint32), 5, 6, block)

    assert_array_equal(words[-100:].get(), tail.get())
