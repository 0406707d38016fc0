"""Trains the net in a folder with PyTorch at its best: channels-last, in-place ReLU, fused optimizers."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from benchmarks.worker import Memory, serve

FIRST_LOSS_SCALE = 2.0**15  # As in puzzle, so that both sides skip the same steps.


class GpuMemory(Memory):
    def forgetSetUp(self) -> None:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    def peakBytes(self) -> int:
        return int(torch.cuda.max_memory_reserved())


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
    device, isHalf = torch.device(recipe["device"]), recipe["precision"] == "float16"
    onCpu = device.type == "cpu"
    if not onCpu:
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = recipe["precision"] == "tf32"
    net, data, labels = (
        x.to(device) for x in (net, torch.from_numpy(batch["data"]), torch.from_numpy(batch["labels"]))
    )
    if data.ndim == 4:
        net, data = net.to(memory_format=torch.channels_last), data.contiguous(memory_format=torch.channels_last)
    optimizer = buildOptimizer(recipe["optimizer"], recipe["rates"], net.parameters())
    loss, scaler = torch.zeros(()), torch.amp.GradScaler(device.type, FIRST_LOSS_SCALE, enabled=isHalf)

    def step() -> None:
        nonlocal loss
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16) if isHalf else contextlib.nullcontext():
            loss = nn.functional.cross_entropy(net(data), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    hardware = torch.backends.cpu.get_cpu_capability() if onCpu else torch.cuda.get_device_name()
    serve(
        step,
        lambda: float(loss.item()),
        Memory() if onCpu else GpuMemory(),
        f"PyTorch {torch.__version__} ({hardware})",
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
