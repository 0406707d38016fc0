"""OpenPose's nets, with the layers' names of its trained Caffe models.

Each stage refines the last one's maps, and sees the trunk's features too. So it holds all earlier stages in one branch
of a fork, and a shortcut in the other.
"""

from puzzle.checkpoint.hdf import Place
from puzzle.containers import Sequential
from puzzle.models.blocks import Blocks, Layers, addBlock, chain, fork, shortcut
from puzzle.models.weights import withWeights
from puzzle.modules import Concat, InitScheme, MaxPool2D
from puzzle.modules.init_schemes import Scheme

Rows = list[tuple[str, int, int]]  # Each convolution's name, maps and size.

VGG_MAPS = {"1": (64, 64), "2": (128, 128), "3": (256,) * 4, "4": (512,) * 4, "5": (512, 512)}
VGG = [(f"conv{stage}_{n}", maps, 3) for stage, row in VGG_MAPS.items() for n, maps in enumerate(row, 1)]
POOLED = {"conv1_2": "pool1", "conv2_2": "pool2", "conv3_4": "pool3"}
FEATURES, STAGES = 128, 6
BODY_MAPS = {"L1": 38, "L2": 19}  # Fields along the limbs, and heat maps of the joints.
FACE_MAPS = 71


def loadCOCO(modelpath: Place, name: str | None = "", inplace: bool = False) -> Sequential:
    """OpenPose for bodies (Cao et al., 2017), from (N, 3, H, W) to (N, 57, H // 8, W // 8).

    The output has 19 heat maps, and then 38 fields along the limbs. `modelpath` is a checkpoint, or None for fresh
    weights.
    """

    def build(scheme: Scheme) -> Sequential:
        def stack(inmaps: int, rows: Rows) -> Layers:
            return _stack(Blocks(scheme, inplace), inmaps, rows, relu="{renamed}", pool="{}_stage1")

        def first(kind: str) -> Sequential:
            windows = [*[(128, 3)] * 3, (512, 1), (BODY_MAPS[kind], 1)]
            return chain(*stack(FEATURES, [(f"conv5_{n}_CPM_{kind}", *x) for n, x in enumerate(windows, 1)])[:-1])

        def refining(stage: int, *kinds: str) -> Layers:
            inmaps = FEATURES + sum(BODY_MAPS.values())
            branches = (stack(inmaps, _refinement(f"stage{stage}_{kind}", BODY_MAPS[kind]))[:-1] for kind in kinds)
            return [*fork(*(chain(*layers) for layers in branches)), Concat(1)]

        net = chain(*stack(3, [*VGG[:10], ("conv4_3_CPM", 256, 3), ("conv4_4_CPM", FEATURES, 3)]), name=name)
        earlier = [first("L1"), first("L2")]
        for stage in range(2, STAGES):
            inputs = chain(*fork(*earlier, shortcut()), Concat(1, name=f"concat_stage{stage}"))
            earlier = [addBlock(inputs, *refining(stage, "L1", "L2"))]
        addBlock(net, *fork(*earlier, shortcut()), Concat(1, name=f"concat_stage{STAGES}"))
        net.extend(refining(STAGES, "L2", "L1"))
        return net

    return withWeights(build, modelpath, InitScheme.none, InitScheme.he, unique=True)


def loadMPI(modelpath: Place, name: str | None = "OpenPoseFaceNet") -> Sequential:
    """OpenPose for faces, in spite of its name, from (N, 3, H, W) to heat maps (N, 71, H // 8, W // 8).

    `modelpath` is a checkpoint, or None for fresh weights.
    """

    def build(scheme: Scheme) -> Sequential:
        def stack(inmaps: int, rows: Rows) -> Layers:
            return _stack(Blocks(scheme), inmaps, rows, relu="{conv}_re", pool="{}")

        trunk = stack(3, [*VGG, ("conv5_3_CPM", FEATURES, 3)])
        layers = stack(FEATURES, [("conv6_1_CPM", 512, 1), ("conv6_2_CPM", FACE_MAPS, 1)])[:-1]
        for stage in range(2, STAGES + 1):
            layers = [*fork(chain(*layers), shortcut()), Concat(1, name=f"features_in_stage_{stage}")]
            layers += stack(FEATURES + FACE_MAPS, _refinement(f"stage{stage}", FACE_MAPS))[:-1]
        return chain(*trunk, *layers, name=name)

    return withWeights(build, modelpath, InitScheme.none, InitScheme.xavierUniform, unique=True)


def _refinement(tag: str, outmaps: int) -> Rows:
    windows = [*[(128, 7)] * 5, (128, 1), (outmaps, 1)]
    return [(f"Mconv{number}_{tag}", *window) for number, window in enumerate(windows, 1)]


def _stack(blocks: Blocks, inmaps: int, rows: Rows, relu: str, pool: str) -> Layers:
    """Convolutions with their ReLUs and VGG's pooling, whose names follow the two patterns."""
    layers: Layers = []
    for conv, maps, size in rows:
        layers.append(blocks.conv(conv, inmaps, maps, size))
        layers.append(blocks.relu(relu.format(conv=conv, renamed=conv.replace("conv", "relu"))))
        if conv in POOLED:
            layers.append(MaxPool2D(name=pool.format(POOLED[conv])))
        inmaps = maps
    return layers
