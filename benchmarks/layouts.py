"""Times cuDNN's plans for three of VGG's layers on a GPU: channels-last against NCHW, and as chosen against timed."""

import itertools
import math
import sys

import puzzle
from benchmarks.report import megabytes, milliseconds, printTable
from puzzle.backends.cuda.cudnn_plan import USUAL_WORKSPACE
from puzzle.backends.cuda.plans import ConvPlan, Geometry, Pass, notesAvoidedIn
from puzzle.core.array import Shape
from puzzle.kernels import allowTF32
from puzzle.kernels.dispatch import SINGLE

BATCH = 16
LAYERS = [(64, 224), (256, 56), (512, 14)]  # The maps, and their side.


class ChannelsFirstPlan(ConvPlan):
    """For timing only: its arrays are still labelled channels-last."""

    def _stridesOf(self, shape: Shape) -> list[int]:
        return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def cells(maps: int, side: int, which: Pass) -> dict[str, str]:
    images = BATCH, maps, side, side
    geometry = Geometry(images, (maps, maps, 3, 3), images, (1, 1), (1, 1), (1, 1))
    line = {"Layer": f"{maps} maps of {side}x{side}", "Pass": which.name}
    for title, kind, limit in (
        ("As chosen", ConvPlan, None),
        ("Timed", ConvPlan, USUAL_WORKSPACE),
        ("NCHW, timed", ChannelsFirstPlan, USUAL_WORKSPACE),
    ):
        plan = kind(which, geometry, SINGLE, notesAvoidedIn(SINGLE), limit)
        line[f"{title}, ms"] = milliseconds(None if plan.index is None else 1000 * plan.seconds(plan.index))
        line[f"{title}, MB"] = "" if plan.index is None else megabytes(plan.workspaceBytes(plan.index))
    return line


def main() -> None:
    if puzzle.currentDevice() is puzzle.cpu():
        sys.exit("this benchmark needs a GPU")
    for precision in ("float32", "tf32"):
        allowTF32(precision == "tf32")
        rows = [cells(*layer, which) for layer, which in itertools.product(LAYERS, Pass)]
        printTable(f"The time and the workspace of 3x3 convolutions at batch {BATCH}, in {precision}", rows)


if __name__ == "__main__":
    main()
