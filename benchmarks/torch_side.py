"""Trains the net in a folder with PyTorch at its float32 best: channels-last, in-place ReLU, fused optimizers."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from benchmarks.worker import serve


def buildLayer(blueprint: dict[str, Any], weights: Path) -> Any:
    def parameter(name: str) -> Any:
        return torch.from_numpy(np.load(f"{weights}.{name}.npy"))

    scheme = blueprint["scheme"]
    match blueprint["classname"]:
        case "Conv2D":
            geometry = (scheme[key] for key in ("inmaps", "outmaps", "size", "stride", "pad", "dilation", "groups"))
            layer, weight = nn.Conv2d(*geometry, device="meta"), parameter("W")
        case "Linear":
            layer, weight = nn.Linear(scheme["insize"], scheme["outsize"], device="meta"), parameter("W").T
        case "MaxPool2D":
            return nn.MaxPool2d(scheme["size"], scheme["stride"], scheme["pad"])
        case "Activation" if scheme["activation"] == "relu":
            return nn.ReLU(inplace=True)
        case "Flatten":
            return nn.Flatten()
        case _:
            raise ValueError(f"no PyTorch twin for {blueprint}")
    layer.weight, layer.bias = nn.Parameter(weight.contiguous()), nn.Parameter(parameter("b").flatten())
    return layer


def buildOptimizer(name: str, rates: dict[str, float], parameters: Any) -> Any:
    if name == "Adam":
        return torch.optim.Adam(
            parameters, rates["alpha"], (rates["beta1"], rates["beta2"]), rates["epsilon"], fused=True
        )
    return torch.optim.SGD(
        parameters, rates["learnRate"], rates.get("momRate", 0), nesterov=name == "NesterovSGD", fused=True
    )


def main(folder: Path, threads: int) -> None:
    torch.set_num_threads(threads)
    recipe, batch = json.loads((folder / "recipe.json").read_text()), np.load(folder / "batch.npz")
    net = nn.Sequential(*(buildLayer(layer, folder / str(index)) for index, layer in enumerate(recipe["layers"])))
    data, labels = torch.from_numpy(batch["data"]), torch.from_numpy(batch["labels"])
    if data.ndim == 4:
        net, data = net.to(memory_format=torch.channels_last), data.contiguous(memory_format=torch.channels_last)
    optimizer = buildOptimizer(recipe["optimizer"], recipe["rates"], net.parameters())
    loss = torch.zeros(())

    def step() -> None:
        nonlocal loss
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(net(data), labels)
        loss.backward()
        optimizer.step()

    serve(step, lambda: float(loss.item()), f"PyTorch {torch.__version__} ({torch.backends.cpu.get_cpu_capability()})")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
