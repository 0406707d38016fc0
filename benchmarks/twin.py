"""The PyTorch twin of a net that `puzzle_side.export` wrote, with its weights, as PyTorch's users would write it."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from benchmarks import formulas

Node = dict[str, Any]

# What `formulas` uses, under NumPy's names.
NAMED_ALIKE = ("asarray", "concatenate", "sigmoid", "sin", "softmax", "sqrt", "stack", "tanh", "where")
AS_NUMPY = SimpleNamespace(
    **{name: getattr(torch, name) for name in NAMED_ALIKE},
    split=torch.chunk,
    max=lambda x, axis: x.max(axis).values,
)


class Wired(nn.Module):  # type: ignore[misc]
    """function(x, *parts), as a module that owns the parts."""

    def __init__(self, function: Callable[..., Any], *parts: Any) -> None:
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x: Any) -> Any:
        return self.function(x, *self.parts)


def build(node: Node, inplace: bool) -> Any:
    """`inplace` is not for sequences: there Linear returns a view, and autograd copies a view that is written to."""
    if "children" in node:
        children = [build(child, inplace) for child in node["children"]]
        match node["classname"]:
            case "Sequential":
                return nn.Sequential(*children)
            case "Written":
                return Wired(functools.partial(getattr(formulas, node["formula"]), AS_NUMPY), *children)
            case "Gate":
                return Wired(lambda x, gains: x * gains(x)[:, :, None, None], *children)
            case "AddPositions":
                return Wired(lambda x, table: x + table.weight, *children)
        return Wired(lambda x, *paths: [path(x) for path in paths], *children)

    scheme = node["scheme"]
    match node["classname"]:
        case "Activation" if scheme["activation"] in ("sigmoid", "tanh"):
            return getattr(nn, scheme["activation"].title())()
        case "Activation" if not scheme["args"]:
            return {"relu": nn.ReLU, "leakyRelu": nn.LeakyReLU, "clip": nn.ReLU6}[scheme["activation"]](inplace=inplace)
        case "SiLU":
            return nn.SiLU(inplace)
        case "Gelu":
            return nn.GELU(scheme.get("approximate", "none"))
        case "MaxPool1D" | "MaxPool2D" | "MaxPool3D" | "AvgPool2D" as kind:
            return getattr(nn, kind.replace("D", "d"))(scheme["size"], scheme["stride"], scheme["pad"])
        case "GlobalAvgPool":
            return Wired(lambda x: getattr(nn.functional, f"adaptive_avg_pool{x.ndim - 2}d")(x, 1).flatten(1))
        case "Resize" if scheme["mode"] == "linear":
            return nn.Upsample(scale_factor=scheme["scale"], mode="bilinear")
        case "Pad2D" if scheme["mode"] == "reflect":
            return nn.ReflectionPad2d((*scheme["pad"][2:], *scheme["pad"][:2]))
        case "PixelShuffle":
            return nn.PixelShuffle(scheme["scale"])
        case "Transpose":
            return Wired(lambda x: x.permute(scheme["axes"]))
        case "Dropout":
            return nn.Dropout(scheme["p"])
        case "Flatten":
            return nn.Flatten()
        case "Identity" | "Replicate":  # The twin of a Parallel gives its input to every path.
            return nn.Identity()
        case "Add":
            return Wired(lambda pair: pair[0].add_(pair[1]) if inplace and pair[0]._base is None else pair[0] + pair[1])
        case "Concat":
            return Wired(lambda parts: torch.cat(parts, scheme["axis"]))
        case "SwapAxes":
            return Wired(lambda x: x.transpose(scheme["axis1"], scheme["axis2"]))
        case "Sum":
            return Wired(lambda x: x.sum(scheme["axis"]))
        case "MulAddConst" if not scheme["b"]:
            return Wired(lambda x: x * scheme["a"])
    return buildWeighted(node, {name: torch.from_numpy(np.load(path)) for name, path in node["arrays"].items()})


def buildWeighted(node: Node, arrays: dict[str, Any]) -> Any:
    scheme = node["scheme"]
    match node["classname"]:
        case "Conv1D" | "Conv2D" | "Conv3D" | "Deconv2D" as kind:
            options = {key: scheme[key] for key in ("stride", "dilation", "groups")}
            options |= {"padding": scheme["pad"], "bias": scheme["useBias"], "device": "meta"}
            layer = getattr(nn, kind.replace("Deconv", "ConvTranspose").replace("D", "d"))
            return filled(layer(scheme["inmaps"], scheme["outmaps"], scheme["size"], **options), **weightsOf(arrays))
        case "Linear":
            return linear(arrays["W"], arrays.get("b"))
        case "PRelu":
            return filled(nn.PReLU(scheme["maps"]), weight=arrays["slopes"])
        case "Embedder":
            return nn.Embedding.from_pretrained(arrays["W"], freeze=False)
        case "BatchNorm" | "BatchNorm1D" | "BatchNorm2D" | "BatchNorm3D" as kind:
            statistics = {"running_mean": arrays["mean"], "running_var": arrays["var"]}
            layer = nn.BatchNorm1d if kind == "BatchNorm" else getattr(nn, kind.replace("D", "d"))
            norm = layer(arrays["mean"].numel(), scheme["epsilon"])
            return filled(norm, weight=arrays["scale"], bias=arrays["bias"], **statistics)
        case "GroupNorm":
            norm = nn.GroupNorm(scheme["groups"], scheme["maps"], scheme["epsilon"])
            return filled(norm, weight=arrays["scale"], bias=arrays["bias"])
        case "LayerNorm":
            return filled(nn.LayerNorm(scheme["size"], scheme["epsilon"]), weight=arrays["scale"], bias=arrays["bias"])
        case "RNN" if scheme["mode"] == "lstm":
            cell = nn.LSTM(scheme["insize"], scheme["hsize"])
            nn.utils.vector_to_parameters(arrays["W"], cell.parameters())  # With one layer, the orders are the same.
            return Wired(lambda x, cell: cell(x)[1][0].squeeze(0), cell)
        case "RNN" if scheme["mode"] == "gru":
            cell = nn.GRU(scheme["insize"], scheme["hsize"], batch_first=True, bidirectional=True)
            nn.utils.vector_to_parameters(arrays["W"], sorted(cell.parameters(), key=lambda part: -part.ndim))
            return Wired(lambda x, cell: cell(x)[0], cell)
        case "MultiHeadAttention":
            packed = linear(*(torch.cat([arrays[kind + part] for part in "qkv"], -1) for kind in "Wb"))
            parts = packed, linear(arrays["Wo"], arrays["bo"]), nn.Dropout(scheme["dropout"])
            return Wired(selfAttention(scheme["heads"], scheme["causal"]), *parts)
    raise ValueError(f"no PyTorch twin for {node}")


def selfAttention(heads: int, causal: bool) -> Callable[..., Any]:
    def attend(x: Any, packed: Any, output: Any, dropout: Any) -> Any:
        q, k, v = (part.unflatten(2, (heads, -1)).transpose(1, 2) for part in packed(x).chunk(3, 2))
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, None, dropout.p * dropout.training, causal)
        return output(mixed.transpose(1, 2).flatten(2))

    return attend


def weightsOf(arrays: dict[str, Any]) -> dict[str, Any]:
    return {"weight": arrays["W"]} | ({} if arrays.get("b") is None else {"bias": arrays["b"]})


def linear(weight: Any, bias: Any) -> Any:
    return filled(nn.Linear(*weight.shape, bias is not None, device="meta"), **weightsOf({"W": weight.T, "b": bias}))


def filled(layer: Any, **arrays: Any) -> Any:
    """The layer takes the arrays over, so that no second copy adds to the peak memory."""
    state = layer.state_dict()
    state |= {name: array.reshape(state[name].shape).contiguous() for name, array in arrays.items()}
    layer.load_state_dict(state, assign=True)
    return layer
