"""The memory that both passes of one causal attention layer take over a long text, beside PyTorch's fused attention."""

import argparse
import multiprocessing
from collections.abc import Callable

import numpy as np

from benchmarks.report import megabytes, printTable
from benchmarks.worker import Memory

WIDTH, HEADS, SHORT = 512, 8, 8


def puzzlePasses() -> Callable[[np.ndarray], object]:
    from puzzle.modules import MultiHeadAttention

    layer = MultiHeadAttention(WIDTH, HEADS, causal=True)
    return lambda x: layer.backward(layer(x))


def torchPasses() -> Callable[[np.ndarray], object]:
    import torch

    inner, outer = torch.nn.Linear(WIDTH, 3 * WIDTH), torch.nn.Linear(WIDTH, WIDTH)

    def run(x: np.ndarray) -> None:
        heads = inner(torch.from_numpy(x).requires_grad_()).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        y = outer(torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        y.backward(y.detach())

    return run


def peaksOf(prepare: Callable[[], Callable[[np.ndarray], object]], tokens: int) -> tuple[int, int]:
    """The process's, after a short text and after the long one."""
    run, x = prepare(), np.random.default_rng(0).standard_normal((1, tokens, WIDTH), np.float32)
    run(x[:, :SHORT])
    before = Memory().peakBytes()
    run(x)
    return before, Memory().peakBytes()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.attention", description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096)
    tokens, rows = parser.parse_args().tokens, []
    for side, prepare in ("puzzle", puzzlePasses), ("PyTorch", torchPasses):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            before, after = pool.apply(peaksOf, (prepare, tokens))
        rows.append({"Side": side, "Peak, MB": megabytes(after), "Due to the length, MB": megabytes(after - before)})
    printTable(f"Attention over {tokens} tokens, of width {WIDTH} with {HEADS} heads", rows)


if __name__ == "__main__":
    main()
