"""Critical values: Student's, and the robust one of Armstrong, Kolesár and Plagborg-Møller."""

import functools
import math
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike

_BIASES = np.geomspace(1e-3, 1e7, 81)  # The values of m₂ at which a table is exact.
_STEPS_PER_OCTAVE = 4  # Of κ − 1, which is rounded up to share tables.
_HALVINGS, _ZOOMS, _POINTS = 22, 4, 13


def normal(level: float) -> float:
    return NormalDist().inv_cdf((1 + level) / 2)


def student(level: float, dof: ArrayLike) -> np.ndarray:
    """The two-sided quantile of t, interpolated in 1/ν between a few exact ones."""
    inverse = 1 / np.asarray(dof, float)
    nodes = np.unique(np.linspace(inverse.min(initial=1), inverse.max(initial=0), 33))
    return np.interp(inverse, nodes, [_student(level, node) for node in nodes])


def _student(level: float, inverse: float) -> float:
    """The angle arctan(t/√ν) has a density proportional to cos^(ν − 1)."""
    if inverse < 1e-7:
        return normal(level)
    edges = np.linspace(0, min(np.pi / 2, 9 * inverse**0.5), 2001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (1 / inverse - 1))
    return math.tan(np.interp(level * mass[-1], np.append(0, mass), edges)) / inverse**0.5


def robust(m2: ArrayLike, kurtosis: float, level: float) -> np.ndarray:
    """cva(m₂, κ): the least χ with P(|Z + b| ≤ χ) ≥ `level` whenever E b² = m₂ and E b⁴ ≤ κ·m₂².

    The worst distribution of |b| has two points, and the upper one fixes the lower.
    """
    m2 = np.asarray(m2, float)
    column = m2.reshape(-1, 1)
    low, high = np.zeros_like(column), np.sqrt((1 + column) / (1 - level))  # By Chebyshev.
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        short = _worst_miss(column, kurtosis, middle) > 1 - level
        low, high = np.where(short, middle, low), np.where(short, high, middle)
    return high.reshape(m2.shape)


def robust_for_many(m2: np.ndarray, kurtosis: float, level: float) -> np.ndarray:
    """`robust`, from a table that is kept."""
    step = math.ceil(_STEPS_PER_OCTAVE * math.log2(min(kurtosis - 1, 2.0**16)))
    ratios = np.interp(np.log(np.maximum(m2, _BIASES[0])), np.log(_BIASES), _table(step, level))
    return ratios * np.sqrt(1 + m2)


@functools.lru_cache(256)
def _table(step: int, level: float) -> np.ndarray:
    return robust(_BIASES, 1 + 2 ** (step / _STEPS_PER_OCTAVE), level) / np.sqrt(1 + _BIASES)


def _worst_miss(m2: np.ndarray, kurtosis: float, chi: np.ndarray) -> np.ndarray:
    """The upper point is near χ. Look for it on a grid, and again more closely."""
    least = np.sqrt(m2) + 1e-6
    low, high = np.maximum(least, chi - 3), np.maximum(least, chi) + 6
    for _ in range(_ZOOMS):
        step = (high - low) / (_POINTS - 1)
        upper = low + step * np.arange(_POINTS)
        above = upper**2 - m2
        below = m2 if kurtosis == np.inf else np.minimum(m2, (kurtosis - 1) * m2**2 / above)
        misses = below * _miss(upper, chi) + above * _miss(np.sqrt(m2 - below), chi)
        misses /= above + below
        best = low + step * misses.argmax(1, keepdims=True)
        low, high = np.maximum(best - step, least), best + step
    return misses.max(1, keepdims=True)


def _miss(bias: np.ndarray, chi: np.ndarray) -> np.ndarray:
    """P(|Z + bias| > χ)."""
    return np.exp(np.interp([chi + bias, chi - bias], *_log_tail())).sum(0)


@functools.cache
def _log_tail() -> tuple[np.ndarray, np.ndarray]:
    """log P(Z > z) on a grid, since NumPy has no error function."""
    grid = np.linspace(-8, 12, 8001)
    return grid, np.log([math.erfc(z) / 2 for z in (grid / 2**0.5).tolist()])
