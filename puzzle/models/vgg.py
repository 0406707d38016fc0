from puzzle.checkpoint.hdf import Place
from puzzle.containers import Sequential
from puzzle.errors import ModuleError
from puzzle.models.blocks import poolFor
from puzzle.models.weights import withWeights
from puzzle.modules import Activation, Conv2D, Flatten, InitScheme, Linear, relu
from puzzle.modules.init_schemes import Scheme

STAGE_MAPS = (64, 128, 256, 512, 512)
STAGE_DEPTHS = {"11": (1, 1, 2, 2, 2), "16": (2, 2, 3, 3, 3), "19": (2, 2, 4, 4, 4)}


def loadVGG(
    modelpath: Place,
    layers: str | int,
    poolmode: str = "max",
    initscheme: Scheme = "none",
    withLinear: bool = True,
    actInplace: bool = False,
    name: str | None = None,
) -> Sequential:
    """VGG-11, -16 or -19 (Simonyan and Zisserman, 2015), from (N, 3, 224, 224) to 1000 logits.

    `modelpath` is a checkpoint, or None for fresh weights. Without `withLinear` it ends at the last
    pooling, and takes images of any size from 32 up.
    """
    if str(layers) not in STAGE_DEPTHS:
        raise ModuleError(f"loadVGG: layers must be one of {', '.join(STAGE_DEPTHS)}, got {layers!r}")
    pool = poolFor("loadVGG", poolmode)

    def build(scheme: Scheme) -> Sequential:
        net = Sequential(f"VGG_ILSVRC_{layers}_layers" if name is None else name)
        inmaps = 3
        for stage, (maps, depth) in enumerate(zip(STAGE_MAPS, STAGE_DEPTHS[str(layers)], strict=True), 1):
            for number in range(1, depth + 1):
                net.append(Conv2D(inmaps, maps, 3, pad=1, initscheme=scheme, name=f"conv{stage}_{number}"))
                net.append(Activation(relu, inplace=actInplace, name=f"relu{stage}_{number}"))
                inmaps = maps
            net.append(pool(2, 2, name=f"pool{stage}"))

        if withLinear:
            net.append(Flatten())
            for number, insize in ((6, 512 * 7 * 7), (7, 4096)):
                net.append(Linear(insize, 4096, initscheme=scheme, name=f"fc{number}"))
                net.append(Activation(relu, inplace=actInplace, name=f"relu{number}"))
            net.append(Linear(4096, 1000, initscheme=scheme, name="fc8"))
        return net

    return withWeights(build, modelpath, initscheme, InitScheme.he)
