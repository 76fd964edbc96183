"""Units from the arguments of `shrink`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxstein._tables.columns import feature, numbers
from jaxstein._tables.units import Units, listed


def units_of_arrays(values: Any, stderr: Any, covariates: Any) -> Units:
    labelled = isinstance(values, pd.Series | Mapping)
    cells = _series(values, "values")
    if stderr is None:
        raise TypeError("stderr is needed: the standard error of each value, or one for all.")
    if not isinstance(stderr, Mapping) and not np.ndim(stderr):
        stderr = np.full(len(cells), stderr)
    errors = _matched(_series(stderr, "stderr"), stderr, cells, labelled, "stderr")
    x = numbers(cells)
    units = Units(None, x.copy(), x.copy(), numbers(errors, signed=False, finite=False).copy())
    if covariates is not None:
        frame = _matched(_frame(covariates), covariates, cells, labelled, "covariates")
        found = [feature(cells) for _, cells in frame.items()]
        units.covariates = pd.concat(found, axis=1) if found else None
    if labelled:
        units.labels = cells.index
    return units


def _series(given: Any, name: str) -> pd.Series:
    if isinstance(given, pd.Series | Mapping):
        return pd.Series(given, name=name)
    if np.ndim(given) != 1:
        raise ValueError(
            f"{name} must have one entry for each unit, but has shape {np.shape(given)}. For a "
            "table of observations, use shrink_groups."
        )
    return pd.Series(np.asanyarray(given), name=name)


def _frame(given: Any) -> pd.DataFrame:
    if isinstance(given, pd.DataFrame | pd.Series | pd.Categorical | Mapping):
        return pd.DataFrame(given)
    frame = pd.DataFrame(given if isinstance(given, list) else np.asanyarray(given))
    return frame.set_axis([f"x{number + 1}" for number in range(frame.shape[1])], axis=1)


def _matched(found: Any, given: Any, cells: pd.Series, labelled: bool, name: str) -> Any:
    """By label if both have labels, and otherwise by position."""
    if isinstance(given, Mapping):
        labelled &= not isinstance(found.index, pd.RangeIndex) or found.ndim == 1
    else:
        labelled &= isinstance(given, pd.Series | pd.DataFrame)
    if labelled and not found.index.equals(cells.index):
        if not found.index.is_unique:
            raise ValueError(f"The labels of {name} repeat, and are not in the order of values.")
        if len(absent := cells.index[~cells.index.isin(found.index)]):
            raise ValueError(f"{name} has no entry labelled {listed(absent)}.")
        return found.reindex(cells.index)
    if len(found) != len(cells):
        raise ValueError(f"There are {len(cells)} values, but {name} has {len(found)} rows.")
    return found.set_axis(cells.index)
