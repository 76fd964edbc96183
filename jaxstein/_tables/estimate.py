"""Shrink units: set aside those that cannot be fitted, fit the rest, and give each an interval."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from jaxstein._tables import critical, rules
from jaxstein._tables.design import Design
from jaxstein._tables.intervals import robust_intervals
from jaxstein._tables.rates import skewed
from jaxstein._tables.results import Shrunk, Working
from jaxstein._tables.units import Units

# A standard error this many times below or above the median counts as 0 or as infinite.
_NEGLIGIBLE, _BOUNDLESS = 1e6, 1e12
# A few rows cannot show that units' variances differ, which makes a pooled one less sure.
_TRUSTED = 0.6  # The share of its degrees of freedom that a shrunk unit's interval counts.


def shrink_units(units: Units, method: str, level: float) -> Shrunk:
    if not units.values.size:
        raise ValueError("There are no units to shrink.")
    found = _Estimates(units, level)
    count, needed = found.used.sum(), found.design.basis.shape[1] + 3
    if count >= needed:
        found.shrink(method)
    else:
        found.refusal = (
            f"Nothing was shrunk, and the estimates are the raw values. Shrinking does better only "
            f"with at least {needed} units{' for these covariates' * (needed > 4)}, and the table "
            f"has {count} with complete data and a finite standard error above 0."
        )
    return found.result(method)


class _Estimates:
    """On the working scale. Until it is shrunk, a unit has its own value and the usual interval."""

    def __init__(self, units: Units, level: float) -> None:
        self.units, self.level = units, level
        x, self.sigma = units.values, _settled(units.stderr)
        self.blank = np.isinf(self.sigma)
        present = ~np.isnan(x) & np.isfinite(self.sigma)
        self.design = Design.of(units.covariates, present & (self.sigma > 0))
        self.used = present & (self.sigma > 0) & self.design.placed
        _check_range(x[self.used], self.sigma[self.used])

        quantile = np.broadcast_to(critical.student(level, units.dof), x.shape)
        self.sway = np.where(present, quantile * self.sigma, np.nan)
        self.bounds = np.array([x - self.sway, x + self.sway])
        self.estimate = np.where(self.blank, np.nan, x)
        self.weight = np.where(np.isnan(self.estimate), np.nan, 1)
        self.moved, self.target = np.zeros(x.size, bool), np.full(x.size, np.nan)
        self.coefficients = np.full(len(self.design.names), np.nan)
        self.prior_variance, self.expected, self.trend = np.nan, np.nan, 0.0
        self.risk: Callable[[], Any] = functools.partial(np.sum, self.sigma[self.used] ** 2)
        self.refusal: str | None = None

    def shrink(self, method: str) -> None:
        """The fit is to centred values, in units of the median standard error."""
        x, used, (_, basis, placed, to_coefficients) = self.units.values, self.used, self.design
        self.moved = moved = (used | self.blank) & placed
        centre, unit = np.median(x[used]), np.median(self.sigma[used])
        z, noise = np.where(used, (x - centre) / unit, 0), self.sigma / unit
        data = rules.Data(z[used], noise[used], basis[used])
        fit = rules.fit(method, data)
        line = basis @ fit.coefficients + fit.offset
        shrunk, kept = line.copy(), np.zeros(x.size)
        shrunk[used], kept[used] = fit.estimate, fit.slope.clip(0, 1)
        self.estimate[moved], self.weight[moved] = centre + unit * shrunk[moved], kept[moved]
        self.target[placed] = centre + unit * line[placed]
        self.coefficients = unit * to_coefficients @ fit.coefficients
        self.coefficients[0] += centre + unit * fit.offset
        self.prior_variance = float(unit**2 * fit.prior_variance)
        self.risk = functools.partial(_scaled_risk, unit, method, data, fit)

        moments: Any = data.model().by_moments().prior_variance
        quantile = critical.student(self.level, np.maximum(_TRUSTED * self.units.dof, 1))
        stretch = np.broadcast_to(quantile / critical.normal(self.level), x.shape)
        found = robust_intervals(
            *(z[moved], noise[moved] ** 2, basis[moved], moments),
            *(shrunk[moved], kept[moved], self.level, stretch[moved]),
        )
        self.bounds[:, moved] = centre + unit * np.array([found.lower, found.upper])
        self.sway[moved], self.trend = unit * found.sway, found.trend
        self.expected = unit**2 * found.errors[used[moved]].sum()

    def notes(self) -> np.ndarray:
        marks = {
            "no information: set to the target": self.blank & self.moved,
            "no information and no target": self.blank,
            "missing value": np.isnan(self.units.values),
            "missing standard error: not shrunk": np.isnan(self.sigma),
            "standard error of 0: not shrunk": self.sigma == 0,
            "missing covariate: not shrunk": ~self.design.placed,
            "too few units: not shrunk": ~self.moved,
        }
        first = np.select(list(marks.values()), range(len(marks)), len(marks))
        return np.array([*marks, ""], object)[first]

    def result(self, method: str) -> Shrunk:
        units, (lower, upper), terms = self.units, self.bounds, self.design.names
        if units.scale == "linear":
            lower, upper = skewed(lower, upper, self.sway, units.within_variance)
        each: dict[str, Any] = {
            "estimate": np.where(self.moved | self.blank, units.reported(self.estimate), units.raw),
            "lower": units.reported(lower),
            "upper": units.reported(upper),
            "weight": self.weight,
            "target": units.reported(self.target),
            "raw": units.raw,
            "stderr": _reported_stderr(units, self.estimate),
            "note": self.notes(),
        }
        coefficients: Any = self.coefficients
        if units.labels is not None:
            each = {name: pd.Series(a, units.labels, name=name) for name, a in each.items()}
            coefficients = pd.Series(coefficients, terms)
        return Shrunk(
            **each,
            prior_variance=self.prior_variance,
            coefficients=coefficients,
            within_variance=units.within_variance,
            adjustments=units.adjustments,
            method=method,
            level=self.level,
            _working=Working(
                *(units, self.used & self.moved, self.target, terms),
                *(self.refusal, self.risk, self.expected, self.trend),
            ),
        )


def _settled(sigma: np.ndarray) -> np.ndarray:
    ordinary = sigma[np.isfinite(sigma) & (sigma > 0)]
    typical = np.median(ordinary) if ordinary.size else 1
    return np.select(
        [sigma < typical / _NEGLIGIBLE, sigma > typical * _BOUNDLESS], [0, np.inf], sigma
    )


def _check_range(x: np.ndarray, sigma: np.ndarray) -> None:
    """Variances and fourth moments must not overflow."""
    if x.size and not 1e-100 < (typical := np.median(sigma)) < 1e100:
        raise ValueError(f"Standard errors of {typical:g} are out of range. Change the units.")
    if x.size and np.ptp(x) > 1e20 * typical:
        raise ValueError("The values are over 10²⁰ standard errors apart. Check their units.")


def _scaled_risk(unit: float, *fit: Any) -> float:
    return unit**2 * rules.risk_estimate(*fit)


def _reported_stderr(units: Units, estimate: np.ndarray) -> np.ndarray:
    """For an arcsine, that of a raw rate whose true value is the estimate."""
    if units.scale != "arcsine":
        return units.stderr
    return units.stderr * np.abs(np.sin(2 * estimate)).clip(np.finfo(float).eps)
