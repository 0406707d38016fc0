"""`puzzle export`."""

from pathlib import Path
from typing import Any

from puzzle.checkpoint import load
from puzzle.core.console import say
from puzzle.core.extras import importExtra
from puzzle.errors import ExportError
from puzzle.onnx.exporter import modelOf, writeModel


def runExport(checkpoint: Path, shape: list[Any], output: Path | None, fixedBatch: bool) -> None:
    onnx = importExtra("onnx", "puzzle export")
    net = load(checkpoint)
    target = output or checkpoint.with_suffix(".onnx")
    if target.expanduser().resolve() == checkpoint.expanduser().resolve():
        raise ExportError(f"{str(target)!r} is the checkpoint itself; name another file with --output")
    model = modelOf(net, shape if len(shape) > 1 else shape[0], fixedBatch)
    writeModel(model, target)

    say(f"Wrote {target}")
    for value in (*model.graph.input, *model.graph.output):
        tensor = value.type.tensor_type
        sizes = ", ".join(str(size.dim_param or size.dim_value) for size in tensor.shape.dim)
        say(f"  {value.name}: {onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)} ({sizes})")
