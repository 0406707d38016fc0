"""A twin registers itself on import, so a file that its back end forgot would be lost without a word."""

import importlib
import pkgutil

import pytest

from puzzle import currentDevice, kernels
from puzzle.backends.cpu.reductions import COLUMNS
from puzzle.kernels.dispatch import Tunable, backendOf

TWINS = {
    "cpu": """
        addUpLosses attend attendBackward convolveImages convolveImagesBackward moveElements joinOrSplit lookUp
        convolveVolumes convolveVolumesBackward lookUpBackward sumOverAxes extremeOverAxes partialSquares
        measureMoments multiplyInto normalize normalizeBackward normalizeExponents normalizeExponentsBackward
        normalizeGroups normalizeGroupsBackward philox poolImages poolImagesBackward recur resampleMaps rotate
        scoreLabels sumColumnsInto transposeMatrices writeRows accumulateAlong ctcLoss
    """,
    "cuda": """
        attend attendBackward lookUp rotate
        convolveImages convolveImagesBackward convolveVolumes convolveVolumesBackward measureMoments
        multiplyInto normalize normalizeBackward normalizeExponents normalizeExponentsBackward normalizeGroups
        normalizeGroupsBackward partialSquares philox poolImages poolImagesBackward scoreLabels sumColumnsInto
    """,
}


def test_every_tuned_kernel_is_registered():
    backendOf(device := currentDevice())
    files = [importlib.import_module(f"puzzle.kernels.{file.name}") for file in pkgutil.iter_modules(kernels.__path__)]
    tunables = {name: item for file in files for name, item in vars(file).items() if isinstance(item, Tunable)}

    assert sorted(name for name in tunables if device.kind in tunables[name].twins) == sorted(
        TWINS[device.kind].split()
    )


def test_a_misspelt_field_never_reaches_c():
    with pytest.raises(AttributeError, match="outt"):
        COLUMNS.packed(1, 1, outt=None)
