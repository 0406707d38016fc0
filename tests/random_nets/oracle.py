"""PyTorch, in float64. Without it, the tests that import this are skipped."""

import pytest

torch = pytest.importorskip("torch")
F = torch.nn.functional


def asTensor(array):
    return torch.tensor(array, dtype=torch.float64 if array.dtype.kind == "f" else torch.int64)
