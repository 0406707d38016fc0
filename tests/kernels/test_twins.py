"""A twin is found by its file's name and its own, so a move or a new name would lose it without a word."""

import ast

import pytest

from tests.helpers import ROOT

KERNELS = ROOT / "puzzle/kernels"
TWINS = {
    "cpu": """
        attend attendBackward convolve convolveBackward convolveOnto joinOrSplit measureMoments multiplyInto
        normalize normalizeBackward normalizeExponents normalizeExponentsBackward normalizeGroups
        normalizeGroupsBackward philox poolMaxima poolMeans propagate recur runBlock runBlockBackward scoreLabels
        spreadMaxima spreadMeans sumColumnsInto sumGradients transposeMatrices
    """,
    "cuda": """
        convolve convolveBackward convolveVolumes measureMoments multiplyInto normalize normalizeBackward
        normalizeExponents normalizeExponentsBackward normalizeGroups normalizeGroupsBackward partialSquares philox
        poolMaxima poolMeans scoreLabels spreadMaxima spreadMeans sumColumnsInto sumGradients volumeFilterGradient
        volumesGradient
    """,
}


def functionsIn(path):
    return [node for node in ast.parse(path.read_text()).body if isinstance(node, ast.FunctionDef)]


def twinsFor(kind):
    for path in KERNELS.glob("*.py"):
        tuned = KERNELS.with_name("backends") / kind / path.name
        names = {function.name for function in functionsIn(tuned)} if tuned.exists() else ()
        for function in functionsIn(path):
            if function.name in names and any("tunable" in ast.unparse(mark) for mark in function.decorator_list):
                yield function.name


@pytest.mark.parametrize("kind", TWINS)
def test_every_tuned_kernel_is_still_found(kind):
    assert sorted(twinsFor(kind)) == TWINS[kind].split()
