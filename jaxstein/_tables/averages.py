"""Each unit's mean, and its standard error from the variance within units."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxstein._tables.adjust import CaseMix, case_mix
from jaxstein._tables.rows import Rows
from jaxstein._tables.units import Units


class Means(NamedTuple):
    """An entry for each unit. `variances` are for rows of variance 1 at weight 1."""

    values: np.ndarray
    variances: np.ndarray
    counts: np.ndarray
    mass: np.ndarray  # The total weight.
    squares: np.ndarray  # Of the rows about the mean.
    mix: CaseMix | None

    @classmethod
    def of(cls, rows: Rows, size: int) -> "Means":
        largest = max(rows.values.max(), -rows.values.min())
        if largest and not 1e-100 < largest < 1e100:  # Their squares must be numbers too.
            raise ValueError(f"Values of {largest:g} are out of range. Change the units.")
        counts = rows.totals(None, size)
        mass = counts if rows.weights is None else rows.totals(rows.weights, size)
        variances = np.divide(1, mass, out=np.full(size, np.nan), where=mass > 0)
        values = rows.totals(rows.weighted(rows.values), size) * variances
        residuals, mix = rows.values - values[rows.codes], None
        if rows.adjust:
            mix = case_mix(rows, residuals, mass)
            values, variances, residuals = values - mix.shifts, variances + mix.doubt, mix.residuals
        squares = rows.totals(rows.weighted(residuals**2), size)
        squares[squares < (1e-14 * values) ** 2 * mass] = 0  # Rounding, in rows that are equal.
        variances[rows.weightless[mass[rows.weightless] == 0]] = np.inf
        return cls(values, variances, counts, mass, squares, mix)

    @property
    def fitted(self) -> int:
        """The number of means and effects."""
        return int(np.count_nonzero(self.counts)) + (self.mix.rank if self.mix else 0)

    def units(self, labels: pd.Index, within: Any) -> Units:
        stderr = np.sqrt(np.where(np.isinf(self.variances), 1, within) * self.variances)
        units = Units(labels, self.values, self.values, stderr, columns={"rows": self.counts})
        if self.mix:
            units.adjustments = self.mix.effects
            units.notes += self.mix.notes(labels)
        return units


def averaged(rows: Rows, labels: pd.Index, variance: Any) -> Units:
    means = Means.of(rows, len(labels))
    each = "a row" if rows.weights is None else "a row of weight 1"
    if not isinstance(variance, str):
        units = means.units(labels, variance)
        units.within_variance = float(variance)
        units.notes.append(f"The within-unit variance of {each} was given as {variance:.5g}.")
        return units
    if (dof := len(rows.codes) - means.fitted) < 1:
        raise ValueError(
            f"No unit has {'rows to spare' if rows.adjust else 'a second row'}, so the noise "
            "cannot be estimated. Give `stderr` or `within_variance`, or `successes` and `trials`."
        )
    pooled = float(means.squares.sum() / dof)
    note = (
        f"The pooled within-unit variance of {each} is {pooled:.5g} (standard deviation "
        f"{pooled**0.5:.4g}, on {dof:,} degrees of freedom)."
    )
    within, dofs = pooled, dof
    if variance == "own" and pooled > 0:
        own = np.maximum(means.counts - 1, 0.0)
        own *= dof / own.sum()
        prior = _borrowed(means.squares / pooled, own)
        within = (prior * pooled + means.squares) / (prior + own)
        dofs = np.minimum(prior + own, dof)
        note += (
            f" Each unit's own variance is blended with it, as if it were {prior:,.0f} more rows."
        )
    units = means.units(labels, within)
    units.within_variance, units.dof = pooled, dofs
    units.notes.append(note)
    return units


def _borrowed(squares: np.ndarray, dofs: np.ndarray) -> float:
    """The degrees of freedom that the pooled variance is worth to a unit, at most all it has.

    If true variances have the squared coefficient of variation c, an estimate on d degrees of
    freedom has c + 2(1 + c)/d, and the best linear blend gives the pool 2(1 + c)/c against d.
    """
    squares, dofs = squares[dofs > 0], dofs[dofs > 0]
    excess = np.sum((squares - dofs) ** 2 / dofs) - 2 * (dofs.size - 1)
    c = excess / np.sum(dofs + 2)
    return min(2 + 2 / c, dofs.sum()) if c > 0 else dofs.sum()
