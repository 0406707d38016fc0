"""The commands that take a checkpoint: `puzzle export` and `puzzle show`."""

import math
from pathlib import Path
from typing import Any

from puzzle.checkpoint import hdf, load
from puzzle.core.array import Shape
from puzzle.core.console import say
from puzzle.core.extras import importExtra
from puzzle.core.tables import plain, table
from puzzle.errors import BlueprintError, CheckpointError, ExportError, PuzzleError
from puzzle.modules.outline import brief, tree
from puzzle.onnx.exporter import modelOf, writeModel
from puzzle.visual import drawNet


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


def showCheckpoint(checkpoint: Path, shape: list[Shape] | None, draw: Path | None, depth: int | None) -> None:
    if depth is not None and draw is None:
        raise PuzzleError("--depth is for a drawing; add --draw FILE")
    try:
        _show(checkpoint, shape[0] if shape and len(shape) == 1 else shape, draw, depth)
    except PuzzleError as error:  # The message may quote the file, which may hold anything.
        raise PuzzleError(plain(error, 1000)) from error


def _show(path: Path, shape: Any, drawing: Path | None, depth: int | None) -> None:
    try:
        net = load(path)
    except BlueprintError as error:
        with hdf.explaining("show", "read", path), hdf.reading(path) as file:
            say(_contents(file))
        reason = f"the net cannot be rebuilt here: {plain(error.__cause__ or error, 1000)}"
        if shape or drawing:
            raise PuzzleError(f"{'--shape' if shape else '--draw'} needs the net itself, but {reason}") from error
        say(f"\nThat is what the file holds; {reason}")
        return

    say(net.summary(shape) if shape else f"{net!r}\n\n{net.numOfParams():,} parameters")
    if drawing is not None:
        drawNet(net, drawing, shape=shape, depth=depth)


def _contents(file: hdf.Reader) -> str:
    """What can be told without building anything."""
    if "links" not in file:
        raise CheckpointError("it holds an optimizer's state, and no net" if file.optimizers() else "it holds no net")
    rows, sizes = [], dict[int, int]()
    for name in sorted(file.under("links"), key=lambda name: file.integer(f"links/{name}")):
        shape, dtype = file.form(f"params/{(number := file.integer(f'links/{name}'))}")
        mark, sizes[number] = "(tied) " * (number in sizes), math.prod(shape)
        rows.append((name.removeprefix("."), str(shape), dtype.name, f"{mark}{sizes[number]:,}"))
    total = "Total", "", "", f"{sum(sizes.values()):,}"
    return _structure(file) + table(("Variable", "Shape", "Type", "Parameters"), rows, [total], textColumns=3)


class _Word(str):
    """It prints without quotes."""

    __repr__ = str.__str__


def _readable(value: Any) -> Any:
    """A stored argument as the program wrote it, as far as that can be told without building anything."""
    match value:
        case list():
            return list(map(_readable, value))
        case {"$tuple": list(items)}:
            return tuple(_readable(items))
        case {"$dict": list(pairs)}:
            return {_Word(brief(key)): item for key, item in _readable(pairs)}
        case {"$slice": list(bounds)}:
            return slice(*bounds)
        case {"$array": [dtype, shape, _]} | {"$deviceArray": [dtype, shape, _]}:
            return _Word(f"<{dtype} {tuple(shape)}>")
        case {"$blueprint": [{"classname": name}, _]}:
            return _Word(f"<{name}>")
        case {"$module": list(path)}:
            return _Word(f"<{'.'.join(path)}>")
        case {"$function": name} | {"$dtype": name}:
            return _Word(name)
        case {"$ellipsis": _}:
            return _Word("...")
        case {"$missing": _}:
            return _Word("<not saved>")
        case dict():
            return {key: _readable(item) for key, item in value.items()}
    return value


def _structure(file: hdf.Reader) -> str:
    """The blueprint as a tree, or nothing if there is none that can be read."""

    def call(blueprint: Any) -> str:
        arguments = (blueprint.get("scheme") or {}).items()
        words = (
            f"{name}={brief(_readable(value))}" for name, value in arguments if name != "name" and value is not None
        )
        return f"{blueprint['classname']}({', '.join(words)})"

    def below(item: tuple[Any, Any]) -> list[tuple[str, tuple[Any, Any]]]:
        blueprint, details = item
        children, inner, graph = blueprint.get("modules", {}), details.get("modules", {}), blueprint.get("graph")
        order = graph if isinstance(graph, list) else inner or children  # The blueprint's own keys are sorted.
        return [(f"{name}: {call(children[name])}", (children[name], inner.get(name, {}))) for name in order]

    try:
        root, details = file.json("blueprint"), file.json("details") if "details" in file else {}
        return tree(call(root), (root, details), below) + "\n\n"
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return ""
