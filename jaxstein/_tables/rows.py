"""Observations, with the number of the unit that each belongs to."""

from typing import NamedTuple

import numpy as np
import pandas as pd


class Rows(NamedTuple):
    index: pd.Index
    codes: np.ndarray
    values: np.ndarray
    weights: np.ndarray | None
    adjust: list[pd.Series]
    source: str = ""  # Of observations that were not rows of the table.
    weightless: np.ndarray = np.zeros(0, int)  # Units with a row that was left out for weight 0.

    def only(self, keep: np.ndarray) -> "Rows":
        return self._replace(
            index=self.index[keep],
            codes=self.codes[keep],
            values=self.values[keep],
            weights=None if self.weights is None else self.weights[keep],
            adjust=[cells[keep] for cells in self.adjust],
        )

    def weighted(self, values: np.ndarray) -> np.ndarray:
        return values if self.weights is None else self.weights * values

    def totals(self, values: np.ndarray | None, size: int) -> np.ndarray:
        """The sum of `values`, or the number of rows, in each unit."""
        return np.bincount(self.codes, values, size)
