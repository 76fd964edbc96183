"""Case mix: the effects of row-level columns, fitted within units so that no unit is blamed for it.

No matrix has a row for each observation. The normal equations are sums by category and by unit.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxstein._tables.rows import Rows
from jaxstein._tables.units import listed

_MOST_EFFECTS, _MOST_ENTRIES = 2000, 10**8
_NEGLIGIBLE = 1e-10  # Of a column's variation, the share that must lie within units.


class CaseMix(NamedTuple):
    effects: pd.Series
    rank: int
    residuals: np.ndarray  # Of each row.
    shifts: np.ndarray  # Of each unit's mean, by its rows' departure from the average mix.
    doubt: np.ndarray  # Their variances, for rows of variance 1.
    confounded: np.ndarray

    def notes(self, labels: pd.Index) -> list[str]:
        effects = listed([f"{name} {effect:+.4g}" for name, effect in self.effects.items()], 8)
        notes = [f"The raw averages are adjusted to the average case mix, by effects of {effects}."]
        if self.confounded.any():
            notes.append(
                "Some of the case mix cannot be told apart from the units themselves, so these "
                f"are only partly adjusted: {listed(labels[self.confounded])}."
            )
        return notes


class _Block(NamedTuple):
    """Columns of a matrix that has, in each row, the entry `values` in the column `codes`."""

    codes: np.ndarray
    values: np.ndarray | float
    width: int

    def cross(self, other: "_Block", weights: np.ndarray) -> np.ndarray:
        """AᵀWB."""
        cells, shape = self.codes * other.width + other.codes, (self.width, other.width)
        products = weights * self.values * other.values
        return np.bincount(cells, products, shape[0] * shape[1]).reshape(shape)


def case_mix(rows: Rows, residuals: np.ndarray, mass: np.ndarray) -> CaseMix:
    """Regress `residuals`, the rows less their unit's mean, on the `adjust` columns."""
    weights = rows.weighted(np.ones_like(residuals))
    blocks, levels = zip(*map(_block, rows.adjust), strict=True)
    ends = np.cumsum([block.width for block in blocks])
    if ends[-1] > min(_MOST_EFFECTS, _MOST_ENTRIES // mass.size):
        raise ValueError(
            f"`adjust` has {ends[-1]:,} columns and categories, which is too many. The limit is "
            f"{_MOST_EFFECTS:,}, and {_MOST_ENTRIES:,} ÷ the units."
        )
    units, outcome = _Block(rows.codes, 1.0, mass.size), _Block(0 * rows.codes, residuals, 1)
    sums = np.hstack([units.cross(block, weights) for block in blocks])
    means = sums / np.where(mass > 0, mass, 1)[:, None]
    gram = np.block([[a.cross(b, weights) for b in blocks] for a in blocks])
    sizes = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
    within = (gram - sums.T @ means) / np.outer(sizes, sizes)
    for cells, shares in zip(rows.adjust, np.split(within.diagonal(), ends[:-1]), strict=True):
        if shares.max() < _NEGLIGIBLE:
            raise ValueError(
                f"{cells.name!r} never varies within a unit, so `adjust` cannot tell its effect "
                "from the units' own. To shrink towards a regression on it, use `covariates`."
            )

    spectrum, directions = np.linalg.eigh(within)
    seen, directions = spectrum > _NEGLIGIBLE, directions / sizes[:, None]
    root = directions[:, seen] / np.sqrt(spectrum[seen])
    effects = root @ (np.vstack([b.cross(outcome, weights) for b in blocks])[:, 0] @ root)
    parts = np.split(effects, ends[:-1])
    fitted = sum(part[b.codes] * b.values for part, b in zip(parts, blocks, strict=True))
    departures = (means - sums.sum(0) / mass.sum()) * (mass > 0)[:, None]
    unseen = departures @ directions[:, ~seen]
    hidden = np.sum((unseen - np.median(unseen[mass > 0], 0)) ** 2, 1) * mass.sum()
    shown = {
        cells.name if names is None else f"{cells.name}={name}": effect
        for cells, names, part in zip(rows.adjust, levels, parts, strict=True)
        for name, effect in zip(
            *(([""], part) if names is None else (names[1:], part[1:] - part[0])), strict=True
        )
    }
    return CaseMix(
        effects=pd.Series(shown),
        rank=int(seen.sum()),
        residuals=residuals - fitted + (means @ effects)[rows.codes],
        shifts=departures @ effects,
        doubt=np.sum((departures @ root) ** 2, 1),
        confounded=(hidden > 1e-6) & (mass > 0),
    )


def _block(cells: pd.Series) -> tuple[_Block, pd.Index | None]:
    """The column or its indicators, and the names of any categories."""
    if cells.dtype != "category":
        values = cells.to_numpy() - cells.iloc[0]
        return _Block(np.zeros(len(cells), int), values - values.mean(), 1), None
    found = cells.cat.remove_unused_categories().cat
    return _Block(found.codes.to_numpy(int), 1.0, len(found.categories)), found.categories
