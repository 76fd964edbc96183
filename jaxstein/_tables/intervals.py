"""Intervals whose average coverage does not rest on normal means, or on a well-fitted spread.

They are those of Armstrong, Kolesár and Plagborg-Møller (2022), which take the variance A and the
kurtosis of the true means as known. Here each is replaced by an upper bound, and the target's error
is counted, so the intervals hold for a few units too, and do not collapse when A is fitted as 0.
"""

from typing import NamedTuple

import numpy as np

from jaxstein._tables import critical

_CAUTION = 1.25  # How many standard errors a bound lies above its estimate.
_CLEAR_TREND = 3.0


class Intervals(NamedTuple):
    lower: np.ndarray
    upper: np.ndarray
    sway: np.ndarray  # The part of their reach that is for noise, and not for bias.
    errors: np.ndarray  # The estimates' expected squared errors, at the upper bound on A.
    trend: float  # The z-score of the values' slope in log σ if it is clear, or else 0.


class Line(NamedTuple):
    """A weighted least-squares fit at every unit, and its variance there."""

    fitted: np.ndarray
    variance: np.ndarray

    @classmethod
    def through(cls, x: np.ndarray, variances: np.ndarray, basis: np.ndarray) -> "Line":
        roots = variances**-0.5
        q, r = np.linalg.qr(basis * roots[:, None])
        spread = basis @ np.linalg.inv(r)
        return cls(spread @ (q.T @ (x * roots)), np.sum(spread**2, 1))


def robust_intervals(
    x: np.ndarray,
    v: np.ndarray,
    basis: np.ndarray,
    prior_variance: float,
    estimate: np.ndarray,
    weight: np.ndarray,
    level: float,
    stretch: np.ndarray,
) -> Intervals:
    """Bounds for values `x` with variances `v`, which may be infinite, and a target in `basis`.

    `prior_variance` is the moment estimate, whichever rule gave `estimate` and `weight`. The
    interval is widened where it would not hold the estimate and that estimate's own noise.
    """
    seen = np.isfinite(v)
    total = v + prior_variance
    logs = np.log(np.minimum(v, v[seen].max()))
    if trend := _trend(x, logs, total, basis):
        basis = np.column_stack([basis, logs - np.median(logs)])
    line = Line.through(x, total, basis)
    free = (1 - line.variance / total)[seen].clip(0)  # One less the leverage.
    a = prior_variance + _margin(total[seen], free)
    kurtosis = 3 + _excess((x - line.fitted)[seen], total[seen], free) / a**2

    line = Line.through(x, v + a, basis)
    kept = a / (v + a)
    lost = 1 / (1 + a / v)
    noise = lost * (a * kept + line.variance * lost * (1 + kept))
    bias = a * lost**2 * (1 - line.variance / (v + a)).clip(0)
    centre = line.fitted + kept * (x - line.fitted)
    reach = stretch * critical.robust_for_many(bias / noise, kurtosis, level) * np.sqrt(noise)

    own = weight**2 * np.where(seen, v, 0) + (1 - weight) ** 2 * line.variance
    own = stretch * critical.normal(level) * np.sqrt(own)
    bounds = np.minimum(centre - reach, estimate - own), np.maximum(centre + reach, estimate + own)
    return Intervals(
        *bounds,
        critical.normal(level) * np.sqrt(noise),
        (estimate - centre) ** 2 + noise + bias,
        trend,
    )


def _trend(x: np.ndarray, logs: np.ndarray, total: np.ndarray, basis: np.ndarray) -> float:
    """Units with little data often differ from the rest, and the intervals must then follow."""
    new = logs - Line.through(logs, total, basis).fitted
    if np.abs(new[np.isfinite(total)]).max() < 1e-6:
        return 0.0
    score = float(new / total @ x / np.sqrt(new / total @ new))
    return score if abs(score) > _CLEAR_TREND else 0.0


def _margin(total: np.ndarray, free: np.ndarray) -> float:
    """The rise in A that lowers the expected Σ residual²/(v + A) by `_CAUTION` standard errors."""
    dof = free.sum()
    goal, margin = dof / (1 + _CAUTION * (2 / dof) ** 0.5), 0.0
    for _ in range(50):
        terms = free * total / (total + margin)
        margin += (
            step := terms.sum() * (terms.sum() / goal - 1) / np.sum(terms / (total + margin))
        )
        if step < 1e-6 * margin:
            break
    return margin


def _excess(residuals: np.ndarray, total: np.ndarray, free: np.ndarray) -> float:
    """An upper bound on the true means' fourth cumulant, to which normal noise adds nothing."""
    squares = residuals**2 / total
    hermite = squares**2 - 6 * free * squares + 3 * free**2
    error = np.sqrt(24 * np.sum(free**4))
    return (max(hermite.sum(), 0) + _CAUTION * error) / np.sum((free / total) ** 2)
