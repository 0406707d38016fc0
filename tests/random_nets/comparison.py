"""How far the two sides of a run end apart."""

import numpy as np

from tests.random_nets.nets import Twins
from tests.random_nets.puzzle_side import PuzzleSide
from tests.random_nets.script import Script
from tests.random_nets.torch_side import TorchSide

# An array may be off by this share of the way that it has moved in the run, plus this share of its size.
OF_MOVEMENT, OF_SIZE = 1e-3, 2e-5


def compare(seed, draw):
    """Returns the twins, the script, and each difference as a multiple of what is allowed, the worst first."""
    twins = Twins(seed, draw)
    script = Script(twins)
    ours, theirs = PuzzleSide(twins, script), TorchSide(twins, script)
    start = theirs.arrays()
    (seen, arrays), (wantedSeen, wantedArrays) = ours.run(), theirs.run()

    def excess(got, wanted, allowed):
        assert np.shape(got) == np.shape(wanted)
        return float(np.nan_to_num(np.max(np.abs(got - wanted)) / allowed, nan=np.inf))

    # An array that is set by hand leaps, so the movement that counts is capped by that of a few steps.
    differences = [
        (
            excess(
                arrays[key], x, OF_MOVEMENT * min(abs(x - start[key]).max(), 0.1) + OF_SIZE * max(abs(x).max(), 0.1)
            ),
            key,
        )
        for key, x in wantedArrays.items()
    ]
    for n, ((what, got), (_, wanted)) in enumerate(zip(seen, wantedSeen, strict=True)):
        differences.append((excess(got, wanted, OF_MOVEMENT * max(np.max(np.abs(wanted)), 0.1)), f"{what} (sight {n})"))
    return twins, script, sorted(differences, reverse=True)
