"""Automatic differentiation: one op table and one reverse pass, under three front ends and joined to the modules."""

from puzzle.autodiff import namespace as _namespace  # noqa: F401  It gives all our arrays NumPy's functions.
from puzzle.autodiff.array import Array
from puzzle.autodiff.context import Context, cpu, current_context, gpu, set_context
from puzzle.autodiff.custom import CustomOp, customop
from puzzle.autodiff.function import Function
from puzzle.autodiff.lambdas import Lambda, LambdaCost
from puzzle.autodiff.transforms import grad, grad_and_loss, quick_grad_check
from puzzle.errors import AutodiffError, NoGradientFuncError

__all__ = [
    "Array",
    "AutodiffError",
    "Context",
    "CustomOp",
    "Function",
    "Lambda",
    "LambdaCost",
    "NoGradientFuncError",
    "cpu",
    "current_context",
    "customop",
    "gpu",
    "grad",
    "grad_and_loss",
    "quick_grad_check",
    "set_context",
]
