"""`Converter.Caffe`: the weights of a Caffe model, as a checkpoint with unique names."""

import io
import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from puzzle.checkpoint import hdf as files
from puzzle.checkpoint.checksums import store
from puzzle.checkpoint.hdf import Place
from puzzle.compat.caffe_file import BLOB, NET, readMessage
from puzzle.compat.imported import MOST_AXES, Weight, perMap, writeWeights
from puzzle.core.arguments import realNumber
from puzzle.core.array import numbersIn
from puzzle.core.files import writeAtomically
from puzzle.core.notices import warn
from puzzle.errors import CheckpointError

Message = Mapping[str, Any]

OLD_KINDS = {4: "Convolution", 14: "InnerProduct", 39: "Deconvolution"}
OLDEST_KINDS = {"conv": "Convolution", "innerproduct": "InnerProduct"}
BLOB_COUNTS = {"BatchNorm": (2, 3), "PReLU": (1, 1), "Scale": (1, 2)} | dict.fromkeys(OLD_KINDS.values(), (1, 2))


def js2hdf(js: Any, hdf: Place, compress: str | None = "gzip", netName: str | None = None, **kwargs: Any) -> None:
    """`js` is the path of a .caffemodel, or what `pb2json` gives. The keywords are those of `parseNewCaffeFormat`."""

    def weightsOf(net: Message) -> Iterator[Weight]:
        return _weights(_newLayers(net) if "layer" in net else _oldLayers(net), **kwargs)

    _convert("js2hdf", js, weightsOf, hdf, compress, netName)


def parseNewCaffeFormat(
    js: Any, hdf: Place, compress: str | None = "gzip", netName: str | None = None, **kwargs: Any
) -> None:
    """With `batchNormVarInverse=True` and an `eps`, each `var` holds 1 / sqrt(variance + eps)."""
    _convert("parseNewCaffeFormat", js, lambda net: _weights(_newLayers(net), **kwargs), hdf, compress, netName)


def parseOldCaffeFormat(js: Any, hdf: Place, compress: str | None = "gzip", netName: str | None = None) -> None:
    _convert("parseOldCaffeFormat", js, lambda net: _weights(_oldLayers(net)), hdf, compress, netName)


def pb2json(message: Any) -> Any:
    """A protobuf message as nested dicts of the fields that are set. Repeated fields are lists, and enums integers."""
    if hasattr(message, "ListFields"):
        return {field.name: pb2json(value) for field, value in message.ListFields()}
    if isinstance(message, str | bytes | int | float):
        return message
    if isinstance(message, Mapping):
        return {key: pb2json(value) for key, value in message.items()}
    items = list(message)
    return list(map(pb2json, items)) if items and hasattr(items[0], "ListFields") else items


def saveAttr(data: Any, name: str, filename: str | os.PathLike[str]) -> None:
    """Add to a checkpoint what `net.getAttr(name)` will give. `data` is an array, or the path of a .binaryproto."""
    import h5py

    if isinstance(data, str | os.PathLike):
        with files.explaining("saveAttr", "read", data):
            data = _valuesOf(readMessage(data, BLOB))
    values, path = numbersIn("saveAttr", data, CheckpointError), Path(filename).expanduser()
    with files.explaining("saveAttr", "add to", filename):
        with files.openRegular(path) as stream, files.reading(content := stream.read()) as file:
            if not (links := file.under("links")):
                raise CheckpointError("it has no variables, from which to tell the name of its net")
        with h5py.File(image := io.BytesIO(content), "r+") as edited:
            start = links[0].partition(".")[0]  # If the net's name has a dot, only its own group shows all of it.
            containers = [group.removeprefix("attrs.") for group in edited if f"{group}.".startswith(f"attrs.{start}.")]
            net = min(containers, key=len, default=start)
            if (key := files.normalized(f"attrs.{net}/{net}.{name}")) in file:
                del edited[key]
            store(edited, key, values, None)
        writeAtomically(path, image.getbuffer())


def _convert(
    user: str, js: Any, weightsOf: Callable[[Message], Iterator[Weight]], hdf: Place, compress: Any, netName: str | None
) -> None:
    if not isinstance(js, str | os.PathLike | Mapping):
        raise CheckpointError(f"{user}: expected a .caffemodel's path or what pb2json gives, got {type(js).__name__}")
    with files.explaining(user, "read", js):
        net = js if isinstance(js, Mapping) else readMessage(js, NET)
        weights = list(weightsOf(net))
    with files.explaining(user, "write", hdf):
        if all(isinstance(x, str | os.PathLike) for x in (js, hdf)) and _isSameFile(js, hdf):
            raise CheckpointError("that is the Caffe model itself")
    writeWeights(user, hdf, net.get("name", "") if netName is None else netName, weights, compress)


def _isSameFile(source: Any, target: Any) -> bool:
    source, target = Path(source).expanduser(), Path(target).expanduser()
    return bool(target.exists() and target.samefile(source))


def _newLayers(net: Message) -> list[Message]:
    if not net.get("layer"):
        raise CheckpointError("it has no layers in the new format")
    return list(net["layer"])


def _oldLayers(net: Message) -> list[Message]:
    """In the form of new ones."""
    if not net.get("layers"):
        raise CheckpointError("it has no layers" + " in the old format" * ("layer" in net))
    layers = [old.get("layer", old) for old in net["layers"]]
    return [{**x, "type": (OLD_KINDS | OLDEST_KINDS).get(x.get("type"), x.get("type"))} for x in layers]


def _weights(layers: list[Message], batchNormVarInverse: bool = False, eps: float | None = None) -> Iterator[Weight]:
    eps = realNumber("batchNormVarInverse", "eps", eps, error=CheckpointError) if batchNormVarInverse else None
    for before, layer in zip([{}, *layers], layers, strict=False):
        name, kind = layer.get("name", ""), layer.get("type")
        if not layer.get("blobs"):
            continue
        if kind not in BLOB_COUNTS or (kind == "Scale" and before.get("type") != "BatchNorm"):
            cause = "it follows no BatchNorm" if kind == "Scale" else f"its type {kind!r} is unknown"
            warn("Converter.Caffe", f"the weights of {name!r} are left out, as {cause}")
            continue
        try:
            arrays = _arraysOf(layer, eps)
        except CheckpointError as error:
            raise CheckpointError(f"in the layer {name!r:.80}, {error}") from None
        owner = before.get("name", "") if kind == "Scale" else name
        yield from (Weight(owner, key, values) for key, values in arrays)


@np.errstate(all="ignore")
def _arraysOf(layer: Message, eps: float | None) -> list[tuple[str, np.ndarray]]:
    """Blobs are told apart by their places, since a weight may have the shape of a bias."""
    least, most = BLOB_COUNTS[kind := layer["type"]]
    if not least <= len(layer["blobs"]) <= most:
        raise CheckpointError(f"a {kind} should have {least} to {most} blobs, and it has {len(layer['blobs'])}")
    first, *rest = blobs = list(map(_valuesOf, layer["blobs"]))
    match kind:
        case "PReLU":
            return [("slopes", first.ravel())]
        case "Scale":
            return list(zip(["scale", "bias"], map(perMap, blobs), strict=False))
        case "BatchNorm":
            if rest[0].size != first.size or any(factor.size != 1 for factor in rest[1:]):
                raise CheckpointError(f"the shapes {[x.shape for x in blobs]} are not a mean, a variance and a factor")
            factor = rest[1].item() if rest[1:] else 1
            mean, var = (perMap(x / factor if factor else np.zeros_like(x)) for x in blobs[:2])
            return [("mean", mean), ("var", var if eps is None else 1 / np.sqrt(var + eps))]
        case "InnerProduct":
            if first.ndim < 2 or first.size != math.prod(first.shape[-2:]):
                raise CheckpointError(f"the weights have the shape {first.shape}, which is no matrix")
            matrix = first.reshape(first.shape[-2:])
            isTransposed = layer.get("inner_product_param", {}).get("transpose")
            return [("W", matrix if isTransposed else matrix.T), *(("b", bias.ravel()) for bias in rest)]
    return [("W", first), *(("b", perMap(bias)) for bias in rest)]


@np.errstate(all="ignore")
def _valuesOf(blob: Message) -> np.ndarray:
    oldShape = [blob.get(axis, 0) for axis in ("num", "channels", "height", "width")]
    shape = tuple(blob["shape"].get("dim", ()) if "shape" in blob else oldShape)
    values = np.asarray(blob["double_data"] if len(blob.get("double_data", ())) else blob.get("data", ()), np.float32)
    if len(shape) > MOST_AXES:
        raise CheckpointError(f"a blob claims {len(shape):,} axes, and the limit is {MOST_AXES}")
    if not 0 < values.size == math.prod(shape):
        raise CheckpointError(f"a blob claims the shape {shape}, but has {values.size:,} values")
    return values.reshape(shape)
