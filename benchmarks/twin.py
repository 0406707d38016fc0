"""The PyTorch twin of a net that `puzzle_side.export` wrote, with its weights, as PyTorch's users would write it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

Node = dict[str, Any]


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
        if node["classname"] == "Sequential":
            return nn.Sequential(*children)
        return Wired(lambda x, *paths: [path(x) for path in paths], *children)

    scheme = node["scheme"]
    match node["classname"]:
        case "Activation" if not scheme["args"]:
            return {"relu": nn.ReLU, "leakyRelu": nn.LeakyReLU, "clip": nn.ReLU6}[scheme["activation"]](inplace=inplace)
        case "MaxPool2D" | "AvgPool2D" as kind:
            return getattr(nn, kind.replace("2D", "2d"))(scheme["size"], scheme["stride"], scheme["pad"])
        case "GlobalAvgPool":
            return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        case "Dropout":
            return nn.Dropout(scheme["p"])
        case "Flatten":
            return nn.Flatten()
        case "Identity" | "Replicate":  # The twin of a Parallel gives its input to every path.
            return nn.Identity()
        case "Add":
            return Wired(lambda pair: pair[0].add_(pair[1]) if inplace else pair[0] + pair[1])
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
        case "Conv2D":
            keys = "inmaps", "outmaps", "size", "stride", "pad", "dilation", "groups", "useBias"
            bias = {"bias": arrays["b"]} if scheme["useBias"] else {}
            return filled(nn.Conv2d(*(scheme[key] for key in keys), device="meta"), weight=arrays["W"], **bias)
        case "Linear":
            return linear(arrays["W"], arrays["b"])
        case "BatchNorm2D" | "BatchNorm" as kind:
            statistics = {"running_mean": arrays["mean"], "running_var": arrays["var"]}
            norm = (nn.BatchNorm1d if kind == "BatchNorm" else nn.BatchNorm2d)(
                arrays["mean"].numel(), scheme["epsilon"]
            )
            return filled(norm, weight=arrays["scale"], bias=arrays["bias"], **statistics)
        case "LayerNorm":
            return filled(nn.LayerNorm(scheme["size"], scheme["epsilon"]), weight=arrays["scale"], bias=arrays["bias"])
        case "RNN" if scheme["mode"] == "lstm":
            cell = nn.LSTM(scheme["insize"], scheme["hsize"])
            nn.utils.vector_to_parameters(arrays["W"], cell.parameters())  # With one layer, the orders are the same.
            return Wired(lambda x, cell: cell(x)[1][0].squeeze(0), cell)
        case "MultiHeadAttention":
            packed = linear(*(torch.cat([arrays[kind + part] for part in "qkv"], -1) for kind in "Wb"))
            return Wired(selfAttention(scheme["heads"]), packed, linear(arrays["Wo"], arrays["bo"]))
    raise ValueError(f"no PyTorch twin for {node}")


def selfAttention(heads: int) -> Callable[..., Any]:
    def attend(x: Any, packed: Any, output: Any) -> Any:
        q, k, v = (part.unflatten(2, (heads, -1)).transpose(1, 2) for part in packed(x).chunk(3, 2))
        return output(nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))

    return attend


def linear(weight: Any, bias: Any) -> Any:
    return filled(nn.Linear(*weight.shape, device="meta"), weight=weight.T, bias=bias)


def filled(layer: Any, **arrays: Any) -> Any:
    """The layer takes the arrays over, so that no second copy adds to the peak memory."""
    state = layer.state_dict()
    state |= {name: array.reshape(state[name].shape).contiguous() for name, array in arrays.items()}
    layer.load_state_dict(state, assign=True)
    return layer
