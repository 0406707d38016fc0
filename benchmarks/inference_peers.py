"""Runs the net in a folder with PyTorch, eager or compiled, or with ONNX Runtime, and leaves its output there."""

import contextlib
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from benchmarks import twin
from benchmarks.worker import Memory, serve

Peer = tuple[Callable[[], Any], str]  # A step that returns the output, and a description.


def foldBatchNorms(net: Any) -> None:
    for chain in [module for module in net.modules() if isinstance(module, nn.Sequential)]:
        for index in reversed(range(1, len(chain))):
            if isinstance(chain[index - 1], nn.Conv2d) and isinstance(chain[index], nn.BatchNorm2d):
                chain[index - 1] = nn.utils.fuse_conv_bn_eval(chain[index - 1], chain.pop(index))


def withTorch(net: Any, data: Any, variant: str) -> Peer:
    foldBatchNorms(net)
    if data.ndim == 4:
        net, data = (x.to(memory_format=torch.channels_last) for x in (net, data))
    if variant == "compiled":  # Freezing packs the weights once, and fuses activations into oneDNN's convolutions.
        from torch._inductor import config

        config.freezing = True
        net = torch.compile(net, dynamic=False)
    description = f"PyTorch {torch.__version__}, {variant} ({torch.backends.cpu.get_cpu_capability()})"
    return torch.inference_mode()(lambda: net(data)), description


def withOnnxRuntime(net: Any, data: Any, path: Path, threads: int) -> Peer:
    import onnxruntime

    with contextlib.redirect_stdout(sys.stderr):  # Standard output is for the conversation.
        torch.onnx.export(net, (data,), path, input_names=["data"], verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    runtime, feed = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]), {"data": data.numpy()}
    return lambda: runtime.run(None, feed)[0], f"ONNX Runtime {onnxruntime.__version__}"


def main(folder: Path, threads: int, variant: str) -> None:
    torch.set_num_threads(threads)
    data = torch.from_numpy(np.load(folder / "data.npy"))
    net = twin.build(json.loads((folder / "net.json").read_text()), inplace=data.ndim != 3).eval()
    step, description = (
        withOnnxRuntime(net, data, folder / "net.onnx", threads) if variant == "onnx" else withTorch(net, data, variant)
    )
    del net  # The runtime has its own copy of the weights.
    np.save(folder / f"{variant}.npy", np.asarray(step()))
    serve(step, lambda: 0.0, Memory(), description)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
