"""Covariates as a matrix, and an orthonormal basis for it among the units that are fitted."""

from typing import NamedTuple

import numpy as np
import pandas as pd

_MOST_COLUMNS, _MOST_ENTRIES = 1000, 10**8


class Design(NamedTuple):
    """`basis` has the intercept first, and a row for each unit, of use where it is `placed`."""

    names: list[str]
    basis: np.ndarray
    placed: np.ndarray
    to_coefficients: np.ndarray

    @classmethod
    def of(cls, covariates: pd.DataFrame | None, fitted: np.ndarray) -> "Design":
        """Units that are not `fitted` are placed unless a covariate is missing or unlike theirs."""
        names, matrix = _matrix(covariates, fitted.size)
        known = ~np.isnan(matrix).any(1)
        rows = matrix[fitted & known]
        if not len(rows):
            return cls(names, matrix[:, :1], known, np.full((len(names), 1), np.nan))
        centre = rows[0] + (rows - rows[0]).mean(0)
        sizes = np.abs(rows - centre).max(0)
        sizes[sizes == 0] = 1
        scaled = np.where(known[:, None], (matrix - centre) / sizes, 0)
        _, s, directions = np.linalg.svd(scaled[fitted & known], full_matrices=False)
        directions, s = directions[s > 1e-9].T, s[s > 1e-9]
        along, constant = scaled @ directions, len(rows) ** -0.5
        outside = np.abs(scaled - along @ directions.T).max(1) > 1e-6
        back = np.column_stack([np.zeros(len(names)), directions / s / sizes[:, None]])
        back[0] = np.append(constant, -centre @ back[:, 1:])
        basis = np.column_stack([np.full(fitted.size, constant), along / s])
        return cls(names, basis, known & (fitted | ~outside), back)


def _matrix(covariates: pd.DataFrame | None, size: int) -> tuple[list[str], np.ndarray]:
    """An intercept, each number, and an indicator for each category but the first."""
    names, columns = ["intercept"], [np.ones((size, 1))]
    for name, cells in () if covariates is None else covariates.items():
        if not isinstance(cells.dtype, pd.CategoricalDtype):
            names.append(str(name))
            columns.append(cells.to_numpy()[:, None])
            continue
        levels, codes = cells.cat.categories, cells.cat.codes.to_numpy()[:, None]
        names += [f"{name}={level}" for level in levels[1:]]
        if len(names) > min(_MOST_COLUMNS, _MOST_ENTRIES // size):
            raise ValueError(
                f"The covariate {name!r} has {len(levels):,} categories, which is too many. The "
                f"limit is {_MOST_COLUMNS:,} coefficients, and {_MOST_ENTRIES:,} ÷ the units."
            )
        columns.append(np.where(codes < 0, np.nan, codes == np.arange(1, len(levels))))
    return names, np.hstack(columns)
