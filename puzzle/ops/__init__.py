"""Each layer's mathematics, as a stateless `Op` with its forward and its backward pass side by side."""

from puzzle.ops.op import Op, Spec, Target

__all__ = ["Op", "Spec", "Target"]
