"""Trains the net in a folder with PyTorch at its best: channels-last, in-place ReLU, fused optimizers."""

import contextlib
import itertools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from benchmarks import avx2, twin
from benchmarks.worker import CHECKED_STEPS, Memory, droppingLater, serve

FIRST_LOSS_SCALE = 2.0**15  # As in puzzle, so that both sides skip the same steps.


class GpuMemory(Memory):
    def forgetSetUp(self) -> None:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    def peakBytes(self) -> int:
        return int(torch.cuda.max_memory_reserved())


def buildOptimizer(name: str, rates: dict[str, float], parameters: Any, capturable: bool) -> Any:
    if name == "Adam":
        betas = rates["beta1"], rates["beta2"]
        return torch.optim.Adam(parameters, rates["alpha"], betas, rates["epsilon"], fused=True, capturable=capturable)
    return torch.optim.SGD(
        parameters, rates["learnRate"], rates.get("momRate", 0), nesterov=name == "NesterovSGD", fused=True
    )


def captured(step: Callable[[], object]) -> Callable[[], object]:
    """The steps whose losses are compared warm it up, on the stream that is then captured. Later ones are one graph."""
    graph, stream, numbers = torch.cuda.CUDAGraph(), torch.cuda.Stream(), itertools.count()

    def run() -> None:
        if (number := next(numbers)) <= CHECKED_STEPS:
            torch.cuda.synchronize()
            with torch.cuda.stream(stream) if number < CHECKED_STEPS else torch.cuda.graph(graph, stream=stream):
                step()
            torch.cuda.synchronize()
        if number >= CHECKED_STEPS:
            graph.replay()

    return run


def prepare(recipe: dict[str, Any], batch: Any, variant: str) -> tuple[Callable[[], object], Callable[[], float]]:
    """A step, and a function that gives its loss. The variant is eager, compiled or graphs."""
    device, isHalf = torch.device(recipe["device"]), recipe["precision"] == "float16"
    data, labels = (torch.from_numpy(batch[name]).to(device) for name in ("data", "labels"))
    net = twin.build(recipe["net"], inplace="MultiHeadAttention" not in str(recipe["net"])).to(device)
    if layout := {4: torch.channels_last, 5: torch.channels_last_3d}.get(data.ndim):
        net, data = (x.to(memory_format=layout) for x in (net, data))
    optimizer = buildOptimizer(recipe["optimizer"], recipe["rates"], net.parameters(), variant == "graphs")
    loss, scaler = torch.zeros(()), torch.amp.GradScaler(device.type, FIRST_LOSS_SCALE, enabled=isHalf)
    narrowType = {"float16": torch.float16, "bfloat16": torch.bfloat16}.get(recipe["precision"])

    def lossOf(data: Any, labels: Any) -> Any:
        if recipe["classAxis"] is None:
            return nn.functional.mse_loss(net(data), labels) / 2
        if recipe["classAxis"] == -1:
            return nn.functional.cross_entropy(net(data).flatten(0, -2), labels.flatten())
        return nn.functional.cross_entropy(net(data), labels)

    forward = torch.compile(lossOf, dynamic=False) if variant == "compiled" else lossOf
    parts = list(zip(data.split(recipe["batchsize"]), labels.split(recipe["batchsize"]), strict=True))

    def step() -> None:
        nonlocal loss
        for part in parts:
            optimizer.zero_grad()
            with torch.autocast(device.type, narrowType) if narrowType else contextlib.nullcontext():
                loss = forward(*part)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

    dropouts = [(x, "p") for x in net.modules() if isinstance(x, nn.Dropout)]
    return droppingLater(captured(step) if variant == "graphs" else step, dropouts), lambda: float(loss.item())


def main(folder: Path, threads: int, variant: str) -> None:
    torch.set_flush_denormal(True)  # As puzzle's kernels do. It comes first, since threads inherit it as they start.
    torch.set_num_threads(threads)
    recipe = json.loads((folder / "recipe.json").read_text())
    if recipe["device"] == "cpu":
        memory, hardware = Memory(), avx2.torchInstructions()
        if recipe["precision"] == "bfloat16" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
            sys.exit("oneDNN has no bfloat16 on this processor, and the fallback would take hours")
    else:
        torch.cuda.set_device(recipe["device"])
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = recipe["precision"] == "tf32"
        memory, hardware = GpuMemory(), torch.cuda.get_device_name()

    description = f"PyTorch {torch.__version__}, {variant} ({hardware})"
    serve(*prepare(recipe, np.load(folder / "batch.npz"), variant), memory, description)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
