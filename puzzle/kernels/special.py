"""The error function, which NumPy lacks."""

import functools
import math

import numpy as np

SERIES_BELOW = 0.5
SATURATED = 6.0  # erf is 1 from here on, even in float64.


def erf(x: np.ndarray) -> np.ndarray:
    """Taylor's series near zero; elsewhere 1 - erfc, from a fit to the smooth function exp(x^2) erfc(x)."""
    size = np.minimum(np.abs(x), SATURATED)
    series, fit = _polynomials(isDouble=size.dtype == np.float64)
    near = size * _evaluate(series, size * size)
    far = 1 - np.exp(-size * size) * _evaluate(fit, (size - 2) / (size + 2))
    return np.copysign(np.where(size < SERIES_BELOW, near, far), x)


@functools.cache
def _polynomials(isDouble: bool) -> tuple[list[float], list[float]]:
    terms, degree = (12, 19) if isDouble else (6, 9)
    series = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(terms)]

    def scaled(points: np.ndarray) -> np.ndarray:
        return np.array([math.exp(x * x) * math.erfc(x) for x in 2 * (1 + points) / (1 - points)])

    ends = [(x - 2) / (x + 2) for x in (SERIES_BELOW, SATURATED)]
    fit = np.polynomial.Chebyshev.interpolate(scaled, degree, ends).convert(kind=np.polynomial.Polynomial)
    return series, list(map(float, fit.coef))


def _evaluate(coefficients: list[float], x: np.ndarray) -> np.ndarray:
    result = np.full_like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result *= x
        result += coefficient
    return result
