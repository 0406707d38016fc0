"""`puzzle export`."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from puzzle.checkpoint import load
from puzzle.core.console import say
from puzzle.core.extras import importExtra
from puzzle.errors import ExportError
from puzzle.onnx.exporter import modelOf, writeModel


def addExport(commands: Any) -> None:
    parser = commands.add_parser("export", help="write a saved net as an ONNX model")
    parser.add_argument("model", type=Path, metavar="MODEL", help="a checkpoint, as net.save writes it")
    parser.add_argument(
        "--input-shape",
        "--shape",
        type=_shape,
        action="append",
        required=True,
        metavar="SHAPE",
        help="as in N,3,224,224, with N for the batch; once for each input, and '[N,4],[N,2]' for a nested list",
    )
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: MODEL with the suffix .onnx")
    parser.add_argument("--fixed-batch", action="store_true", help="take only the batch size that SHAPE has")
    parser.set_defaults(run=lambda args: runExport(args.model, args.input_shape, args.output, args.fixed_batch))


def runExport(source: Path, shapes: list[Any], target: Path | None, fixedBatch: bool) -> None:
    onnx = importExtra("onnx", "puzzle export")
    net = load(source)
    target = target or source.with_suffix(".onnx")
    if target.expanduser().resolve() == source.expanduser().resolve():
        raise ExportError(f"{str(target)!r} is the checkpoint itself; name another file with --output")
    model = modelOf(net, shapes if len(shapes) > 1 else shapes[0], fixedBatch)
    writeModel(model, target)

    say(f"Wrote {target}")
    for value in (*model.graph.input, *model.graph.output):
        tensor = value.type.tensor_type
        sizes = ", ".join(str(size.dim_param or size.dim_value) for size in tensor.shape.dim)
        say(f"  {value.name}: {onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)} ({sizes})")


def _shape(text: str) -> Any:
    listed = re.sub(r"None|N|n", "null", text).translate(str.maketrans("x()", ",[]"))
    try:
        items = json.loads(f"[{re.sub(r', *]', ']', listed).rstrip(', ')}]")
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a shape such as N,3,224,224, got {text!r}") from None
    return items[0] if len(items) == 1 and isinstance(items[0], list) else items
