"""Random nets, trained by `Trainer` and by PyTorch in float64 from the same weights, must end up alike.

Between steps comes whatever would make a recorded step stale. A seed fixes the net and the script of the run, and a
failure prints both. PUZZLE_TEST_NETS sets how many the quick run has. Only the public interface is used.
"""

import collections
import os

import pytest

from tests.random_nets.comparison import compare
from tests.random_nets.costs import COSTS
from tests.random_nets.nets import Twins
from tests.random_nets.oracle import torch
from tests.random_nets.script import Script
from tests.random_nets.update_rules import OPTIMIZERS

DEFAULT_NETS, SLOW_NETS = 100, 600
QUICK_NETS = int(os.environ.get("PUZZLE_TEST_NETS", DEFAULT_NETS))

# This near to a kink (of a ReLU, a maximum or a cost), float32 may take the other side, and that is no fault.
# A run that came so near and disagrees is repeated on other numbers; a real fault shows on those too.
KINK, DRAWS = 1e-5, 3


@pytest.fixture(autouse=True, scope="module")
def oneTorchThread():
    """Its idle threads would spin against ours."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def assertTrainsAsInPyTorch(seed):
    for draw in range(DRAWS):
        twins, script, differences = compare(seed, draw)
        if differences[0][0] <= 1:
            return
        if twins.nearestKink > KINK:
            break
    worst = "\n".join(f"{what}: {times:.3g} times what is allowed" for times, what in differences[:8] if times > 1)
    pytest.fail(f"{worst}\n\n{twins.net!r}\n\n{script}", pytrace=False)


@pytest.mark.parametrize(  # Beyond the usual ones, as below, a net may rightly be warned of.
    "seed", [pytest.param(seed, marks=[pytest.mark.warned] * (seed >= DEFAULT_NETS)) for seed in range(QUICK_NETS)]
)
def test_a_random_net_trains_as_in_pytorch(seed):
    assertTrainsAsInPyTorch(seed)


@pytest.mark.slow
@pytest.mark.warned  # In a few of them, every variable is frozen at some step.
@pytest.mark.parametrize("seed", range(SLOW_NETS))
def test_many_more_random_nets_train_as_in_pytorch(seed):
    assertTrainsAsInPyTorch(seed)


def test_the_quick_nets_and_scripts_cover_what_they_should():
    counts = collections.Counter()
    for seed in range(DEFAULT_NETS):
        twins = Twins(seed, 0)
        counts.update(twins.kinds | Script(twins).kinds)
    wanted = [f"{kind}{rank}D" for kind in ("Conv", "Deconv", "MaxPool", "AvgPool", "BatchNorm") for rank in (1, 2, 3)]
    wanted += """BatchNorm LayerNorm GroupNorm InstanceNorm2D Linear Embedder MultiHeadAttention lstm gru Upsample2D
        Upsample3D Add Mul Concat Parallel Graph toGraph tied groups depthwise stride dilation relu leakyRelu clip PRelu
        rate hyper schedule predict validate freeze unfreeze setWeight newVariable variableRate setStatistics option
        clip decay stepByHand save restore rebuild arrays device batches oneBuffer fit train accumulate=2 accumulate=3
        global=True fuse=False""".split()  # noqa: SIM905
    wanted += [*COSTS, *OPTIMIZERS, "short last batch", "another size"]
    assert [kind for kind in wanted if not counts[kind]] == []
