"""What `shrink` and `shrink_groups` return."""

import dataclasses
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxstein._plots.tables import draw_shrinkage
from jaxstein._tables.summary import summarise
from jaxstein._tables.units import Units

_COLUMNS = ("raw", "stderr", "estimate", "lower", "upper", "weight", "target")


class Working(NamedTuple):
    """What the summary and the plots need, on the scale on which the units were shrunk."""

    units: Units
    used: np.ndarray
    target: np.ndarray
    terms: list[str]
    refusal: str | None  # Why nothing was shrunk.
    risk: Callable[[], Any]
    expected: float  # The total squared error, by the intervals' cautious model.
    trend: float


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Shrunk:
    """Estimates for a table's units. The first eight have an entry for each unit.

    They are pandas Series if the data had labels, and otherwise NumPy arrays. For rates on the
    arcsine scale, `prior_variance`, `coefficients` and `sure` stay on that scale.

    Attributes:
        estimate: target + weight·(raw − target), but for "mixture" and the arcsine scale.
        lower: With `upper`, an interval that holds the truth for the share `level` of units.
        weight: The share of a unit's own value that is kept.
        target: What the unit is shrunk towards.
        raw: The unit's own average, after any adjustment.
        stderr: Its standard error.
        note: Why the unit was not shrunk in the usual way, or "".
        prior_variance: The fitted variance of the true means about their targets.
        coefficients: The target's intercept, and then the effects of the covariates.
        within_variance: From raw rows, the variance of a row of weight 1 about its unit's mean.
        adjustments: The effects of the `adjust` columns on a row.
    """

    estimate: Any
    lower: Any
    upper: Any
    weight: Any
    target: Any
    raw: Any
    stderr: Any
    note: Any
    prior_variance: float
    coefficients: Any
    within_variance: float | None
    adjustments: Any
    method: str
    level: float
    _working: Working

    @cached_property
    def sure(self) -> float:
        """SURE of the total squared error over the fitted units, with the fitting counted."""
        return float(self._working.risk())

    def summary(self) -> str:
        """In plain words: what was done, how much it gains, and what it cannot tell."""
        return summarise(self)

    def to_frame(self) -> Any:
        """A pandas DataFrame with a row for each unit, indexed by label."""
        import pandas as pd

        units = self._working.units
        columns = units.columns | {name: np.asarray(getattr(self, name)) for name in _COLUMNS}
        if units.truth is not None:
            columns["truth"] = units.truth
        return pd.DataFrame(columns | {"note": np.asarray(self.note)}, units.labels)

    def plot(self, ax: Any = None) -> Any:
        """Draw raw against shrunk, and the residuals against normal quantiles, on two axes."""
        units, used, target = self._working[:3]
        spread = np.sqrt(units.stderr[used] ** 2 + self.prior_variance)
        shown = (np.asarray(a) for a in (self.raw, self.estimate, self.lower, self.upper))
        return draw_shrinkage(*shown, residuals=(units.values - target)[used] / spread, ax=ax)

    def __repr__(self) -> str:
        used = self._working.used
        outcome = self._working.refusal or (
            f"mean weight {np.asarray(self.weight)[used].mean():.3g}, "
            f"prior variance {self.prior_variance:.4g}"
        )
        return f"Shrunk({used.size:,} units, {self.method}, {outcome})"
