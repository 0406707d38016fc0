"""NumPy's operations, as rows of a table. Each row holds the only derivative of its operation, written with others.

They serve the front ends of `puzzle.autodiff`, and as an `Expression` they are ops that any module may apply.
"""

__all__: list[str] = []
