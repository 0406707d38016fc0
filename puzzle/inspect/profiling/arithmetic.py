"""How many operations a module's matrix products take, done the direct way."""

from puzzle.modules import Module


def operationsOf(module: Module, updGrad: bool) -> tuple[int, int]:
    """Forward and backward, on the last input, for all that is inside it too. A multiply-add counts as two."""
    forward = backward = 0
    for _, inner in module._walk():
        if inner._inShapes is not None:
            withInput, withState, betweenArrays = (2 * count for count in inner._multiplyAdds(inner._inShapes))
            learns = any(not var.frozen for var in inner.vars.values())
            forward += withInput + withState + betweenArrays
            backward += withInput * (learns + (updGrad or inner is not module))
            backward += withState * (learns + 1) + 2 * betweenArrays
    return forward, backward
