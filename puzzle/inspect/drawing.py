"""A net as a Graphviz drawing, with a box for each layer and an arrow for each array."""

import itertools
from typing import Any, NamedTuple

from puzzle.containers import Graph, Model
from puzzle.containers.wired import WiredContainer
from puzzle.core.arguments import wholeNumber
from puzzle.core.extras import importExtra
from puzzle.core.nesting import leaves, mapArrays, shapesOf
from puzzle.core.plotting import PathLike, formatOf, savePicture
from puzzle.core.tables import plain
from puzzle.errors import MissingExtraError, PuzzleError
from puzzle.modules import Identity, Module, Replicate
from puzzle.modules.outline import callOf, shapeText
from puzzle.modules.summary import isHeld
from puzzle.modules.tracing import Call, checkedShapes, partsIn, shapeTraceOf
from puzzle.ops.algebra.expression import Expression
from puzzle.plan.trace import Array

SOURCE_FORMATS = ("dot", "gv")
FORMATS = ("svg", "png", "pdf", "jpg", "jpeg", "ps", "eps", *SOURCE_FORMATS)
FILLS = {"learns": "#cfe2f7", "frozen": "#d9d9d9", "plain": "#ffffff", "end": "#fdf0c9"}
NO_DOT = (
    "needs Graphviz's `dot` program: install it (`apt install graphviz`, `brew install graphviz` or "
    "`conda install graphviz`), or give a path that ends in .dot, which needs no program"
)


class Source(NamedTuple):
    """A box, and which part of its output is meant, as in "[0]"."""

    box: str
    part: str = ""


def drawNet(net: Module, path: PathLike | None = None, *, shape: Any = None, depth: int | None = None) -> Any:
    """The net's graph as a `graphviz.Digraph`, which a notebook displays; it is also written to `path` if given.

    The suffix chooses the format: .svg, .png and .pdf need Graphviz's `dot` program, and .dot needs none. With an
    input `shape`, as for `summary`, each box shows its output's. Containers `depth` levels down become one box each.
    Layers with parameters are blue, or grey if frozen. Identity and Replicate are only arrows. A `Model` is opened
    if there is a `shape` to follow its `forward` with, and that reads no values.
    """
    kind = None if path is None else formatOf("drawNet", path, FORMATS)
    drawing = Drawing("drawNet", net, shape, depth).graph
    if path is not None and kind is not None:
        savePicture("drawNet", path, rendered("drawNet", drawing, kind))
    return drawing


def rendered(user: str, graph: Any, kind: str) -> bytes:
    if kind in SOURCE_FORMATS:
        return str(graph.source).encode()
    graphviz = importExtra("graphviz", user)
    try:
        return bytes(graph.pipe(format=kind, quiet=True))
    except graphviz.ExecutableNotFound as error:
        raise MissingExtraError(f"{user} {NO_DOT}") from error
    except (graphviz.CalledProcessError, OSError) as error:
        cause = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip() or error
        raise PuzzleError(f"{user}: Graphviz's dot failed: {plain(cause, 300)}") from error


class Drawing:
    """Follows the data through the containers. A value on its way is a `Source`, or a list of values."""

    def __init__(
        self,
        user: str,
        net: Module,
        shape: Any = None,
        depth: int | None = None,
        *,
        title: str | None = None,
        font: str = "Helvetica",
        frames: bool = True,
        fullNames: bool = False,
    ) -> None:
        if not isinstance(net, Module):
            raise PuzzleError(f"{user}: expected a module, got {type(net).__name__}")
        self._graphviz = importExtra("graphviz", user)
        self._depth = None if depth is None else wholeNumber(user, "depth", depth, error=PuzzleError)
        self._frames, self._fullNames = frames, fullNames
        self._numbers = itertools.count()
        net.getVarTable()  # Refuses a faulty net.
        shape = None if shape is None else checkedShapes(user, shape)
        trace = None if shape is None else shapeTraceOf(net, shape)
        self._shapes = {} if trace is None else trace.shapes
        self._calls = {} if trace is None else {id(call.callee): call for call in trace.calls()}

        text = {"fontname": self._graphviz.nohtml(font), "fontsize": "11"}
        title = net.name if title is None else title
        self.graph = self._graphviz.Digraph(
            graph_attr={**text, "fontsize": "14", "labelloc": "t", "ranksep": "0.28", "pad": "0.15"},
            node_attr={**text, "shape": "box", "style": "rounded,filled", "color": "#555555", "height": "0.3"},
            edge_attr={**text, "fontsize": "9", "color": "#555555", "arrowsize": "0.7"},
        )
        self.graph.attr(label=self._label(title or ""))
        result = self._follow(net, self._inputs(shape, net._inputsNeeded()), (), self.graph)
        outputs = result if isinstance(result, list) else [result]
        for index, value in enumerate(outputs):
            self._box(self.graph, [f"output {index}" if len(outputs) > 1 else "output"], "end", value)

    def _inputs(self, shape: Any, count: int, name: str = "input") -> Any:
        items = shape if isinstance(shape, list) else [None] * count if shape is None and count > 1 else None
        if items is not None:
            return [self._inputs(item, 1, f"{name} {index}") for index, item in enumerate(items)]
        return self._box(self.graph, [name] if shape is None else [name, shapeText(shape)], "end", [])

    def _follow(self, module: Module, value: Any, path: tuple[str, ...], canvas: Any) -> Any:
        if path and type(module) is Identity:
            return value
        if path and type(module) is Replicate:
            return [value] * module.times
        isWired = isinstance(module, WiredContainer) and not module._hasUsersPass()
        isTraced = module._isModel and id(module) in self._calls and self._calls[id(module)].steps is not None
        if len(path) == self._depth or not (isWired or isTraced):
            return self._layer(module, value, path, canvas)
        if not (self._frames and path) or (len(path) > 1 and path[-1].isdecimal()):  # Such frames say nothing.
            return self._inside(module, value, path, canvas)
        with canvas.subgraph(name=f"cluster{next(self._numbers)}") as frame:
            frame.attr(label=self._label(self._name(path)), labeljust="l", fontsize="11", style="rounded", color="grey")
            return self._inside(module, value, path, frame)

    def _inside(self, container: Any, value: Any, path: tuple[str, ...], canvas: Any) -> Any:
        if isinstance(container, Model):
            return self._insideModel(container, value, path, canvas)
        names = {id(child): name for name, child in container._parts()}

        def follow(child: Module, given: Any) -> Any:
            return self._follow(child, given, (*path, names[id(child)]), canvas)

        if isinstance(first := container._firstChildren(), list):
            value = [_item(value, index) for index in range(len(first))]
        if isinstance(container, Graph):
            return container._forwardWith(value, follow, pick=_item)
        return container._forwardWith(value, follow)

    def _insideModel(self, model: Model, value: Any, path: tuple[str, ...], canvas: Any) -> Any:
        """A box for each call of a layer, each operation and each variable that an operation reads."""
        call, names = self._calls[id(model)], {id(module): name for name, module in model._walk()}
        variables = {id(var.data): (var, paths[0]) for var, paths in model.getVarTable().items()}
        sources: dict[int, Any] = {}  # By the id of a stand-in, or of a variable's array.

        def assign(arrays: Any, value: Any) -> None:
            for index, item in enumerate(arrays) if isinstance(arrays, list) else ():
                assign(item, _item(value, index))
            sources[id(arrays)] = value

        def sourceOf(array: Any) -> Any:
            key = id(array.values if isinstance(array, Array) and array.values is not None else array)
            if key in variables and key not in sources:
                var, name = variables[key]
                fill = "frozen" if isHeld(var) else "learns"
                sources[key] = self._box(canvas, [name, shapeText(var.data.shape)], fill, [])
            return sources.get(id(array), sources.get(key, []))

        assign(call.given, value)
        for step in call.steps or ():
            if isinstance(step.callee, Module):
                self._recall(step)
                inner = (*path, names.get(id(step.callee), type(step.callee).__name__))
                result = self._follow(step.callee, mapArrays(sourceOf, step.given), inner, canvas)
            else:
                op = step.callee
                name = getattr(op.recipe[-1][0], "name", "") if type(op) is Expression else type(op).__name__
                result = self._box(
                    canvas, [name, shapeText(shapesOf(step.output))], "plain", [*map(sourceOf, step.given)]
                )
            assign(step.output, result)
        return mapArrays(sourceOf, call.output)

    def _recall(self, call: Call) -> None:
        """A layer that is called twice may have other shapes each time."""
        for inner in call.withInner():
            if isinstance(inner.callee, Module):
                self._calls[id(inner.callee)] = inner
                self._shapes[id(inner.callee)] = shapesOf(inner.given), shapesOf(inner.output)

    def _layer(self, module: Module, value: Any, path: tuple[str, ...], canvas: Any) -> Source:
        lines = [callOf(module, without=("initscheme", "wscale"))]
        if module._parts() and (module._isModel or not module._hasUsersPass()):
            lines = [f"{type(module).__name__} of {sum(not part._parts() for _, part in partsIn(module)):,} layers"]
        if path and (self._fullNames or module._parts() or not path[-1].isdecimal()):
            lines.insert(0, self._name(path))
        facts = [shapeText(self._shapes[id(module)][1])] if id(module) in self._shapes else []
        if variables := module.getVarTable():
            facts.append(f"{module.numOfParams():,} parameters")
        fill = "plain" if not variables else "frozen" if all(map(isHeld, variables)) else "learns"
        return self._box(canvas, lines + [",  ".join(facts)] * bool(facts), fill, value)

    def _box(self, canvas: Any, lines: list[str], fill: str, value: Any) -> Source:
        """Boxes go by numbers, since Graphviz would read a colon in a name as a port."""
        box = f"n{next(self._numbers)}"
        canvas.node(box, self._label(*lines), fillcolor=FILLS[fill])
        for source in leaves(value):
            self.graph.edge(source.box, box, f" {source.part}" if source.part else None)
        return Source(box)

    def _name(self, path: tuple[str, ...]) -> str:
        return ".".join(path) if self._fullNames else path[-1]

    def _label(self, *lines: str) -> Any:
        """Graphviz reads backslashes, entities and angle brackets even in quotes."""
        escaped = (plain(line, 72).replace("\\", "\\\\").replace("&", "&amp;") for line in lines)
        return self._graphviz.nohtml("\\n".join(escaped))


def _item(value: Any, index: int) -> Any:
    if not isinstance(value, list):
        return Source(value.box, f"{value.part}[{index}]")
    return value[index] if -len(value) <= index < len(value) else []  # A net that is wired wrongly is worth seeing.
