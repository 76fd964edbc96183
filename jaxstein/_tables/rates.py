"""Successes out of trials, on a scale where the noise does not depend on a unit's own count."""

from typing import Any

import numpy as np
import pandas as pd

from jaxstein._tables.averages import Means
from jaxstein._tables.rows import Rows
from jaxstein._tables.units import Units

# Below about this expected count of the rarer outcome, the arcsine is biased towards ½.
_FEW = 2.0
# Rates whose standard deviation is above this share of their mean are skewed. Their squared error
# lies in the few large ones, which the arcsine would pull in too far.
_SKEWED = 0.6


def rated(rows: Rows, labels: pd.Index, scale: str | None) -> Units:
    """The values of `rows` are rates, and their weights are trials."""
    means = Means.of(rows, len(labels))
    trials, total = means.mass, means.mass.sum()
    events = rows.weighted(rows.values).sum()
    if scale is None:
        suited = not rows.adjust and _suit_arcsine(means.values[trials > 0], trials[trials > 0])
        scale = "arcsine" if suited else "linear"
    if scale == "arcsine":  # Brown (2008).
        units = means.units(labels, 0.25)
        units.values = np.arcsin(np.sqrt((units.raw * trials + 0.25) / (trials + 0.5)))
        how = "arcsin √((successes + ¼)/(trials + ½)), whose variance is 1/(4·trials)"
    else:
        # The pooled variance of the trials, each taken as a row of 0 or 1.
        squares = means.squares.sum() + rows.weighted(rows.values * (1 - rows.values)).sum()
        if squares > 1e-9 and total > means.fitted:
            within = squares / (total - means.fitted)
        else:
            within = (events + 0.5) * (total - events + 0.5) / (total + 1) ** 2
        units = means.units(labels, within)
        units.within_variance, units.raw = float(within), units.raw.clip(0, 1)
        how = f"they are, with a pooled within-unit variance of {within:.4g} for one trial"
    units.scale = scale
    units.columns["trials"] = trials
    units.notes.append(f"Rates are shrunk on the {scale} scale: as {how}.")
    return units


def _suit_arcsine(rates: np.ndarray, trials: np.ndarray) -> bool:
    pooled = np.average(rates, weights=trials)
    if np.median(trials) * min(pooled, 1 - pooled) < _FEW:
        return False
    noise = np.mean(rates * (1 - rates) / np.maximum(trials - 1, 1))
    return rates.var() - noise <= (_SKEWED * min(rates.mean(), 1 - rates.mean())) ** 2


def skewed(
    lower: np.ndarray, upper: np.ndarray, sway: np.ndarray, within: Any
) -> tuple[np.ndarray, np.ndarray]:
    """On the linear scale, move out a bound at which a trial's variance is above the pooled one.

    This is a step towards Wilson's interval, for the part `sway` of the reach that is for noise.
    """

    def further(rate: np.ndarray) -> np.ndarray:
        return sway * (np.sqrt((rate * (1 - rate) / within).clip(1)) - 1)

    return lower - further(lower), upper + further(upper)
