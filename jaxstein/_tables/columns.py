"""Find a table's columns by name, and check what is in them. Rows are named by their index."""

from collections.abc import Hashable, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from jaxstein._tables.units import listed


def folded(name: Hashable) -> str:
    return "".join(str(name).casefold().replace("_", " ").replace("-", " ").split())


def position(name: Hashable, header: Sequence[Hashable]) -> int:
    """Letter case and spacing count only if they tell two columns apart."""
    found = [i for i, column in enumerate(header) if column == name] or [
        i for i, column in enumerate(header) if folded(column) == folded(name)
    ]
    if len(found) > 1:
        raise ValueError(f"{len(found)} columns are called {name!r}. Rename all but one.")
    if not found:
        there = listed([repr(column) for column in header if column != ""], 60)
        raise ValueError(f"There is no column {name!r}. The columns are {there}.")
    return found[0]


def column(table: pd.DataFrame, name: Hashable) -> pd.Series:
    """A column, or else a level of the index."""
    levels = [level for level in table.index.names if level is not None and level not in table]
    place = position(name, [*table.columns, *levels]) - table.shape[1]
    if place < 0:
        return table.iloc[:, place]
    return table.index.get_level_values(levels[place]).to_series(table.index)


def column_or_number(table: pd.DataFrame, given: Any, name: str) -> pd.Series:
    if isinstance(given, Real) and given not in table.columns:
        return pd.Series(float(given), table.index, name=name)
    return column(table, given)


def refuse(cells: pd.Series, bad: Any, problem: str) -> None:
    """Raise if any cell is `bad`, naming the first with its row."""
    if len(places := np.flatnonzero(bad)):
        cell = cells.iloc[places[0]]
        shown = repr(cell) if isinstance(cell, str) else cell
        message = f"In row {cells.index[places[0]]} of {cells.name!r}, {shown} {problem}."
        more = f" The same goes for rows {listed(cells.index[places[1:]])}."
        raise ValueError(message + more * (len(places) > 1))


def numbers(cells: pd.Series, *, signed: bool = True, finite: bool = True) -> np.ndarray:
    """As float64, with NaN for a missing cell."""
    found = cells
    if cells.dtype.kind not in "fiub":
        if cells.dtype.kind in "cmM":
            raise ValueError(f"{cells.name!r} must hold real numbers, not {cells.dtype}.")
        found = pd.to_numeric(cells.astype(object), errors="coerce")
        refuse(cells, found.isna() & cells.notna(), "is not a number")
    values = found.to_numpy(float, na_value=np.nan)
    if finite:
        refuse(cells, np.isinf(values), "is not finite")
    if not signed:
        refuse(cells, values < 0, "is negative")
    return values


def is_categorical(cells: pd.Series) -> bool:
    """Text is, unless it is mostly fractions: then they are numbers that were read as text."""
    if cells.dtype.kind != "O" or isinstance(cells.dtype, pd.CategoricalDtype):
        return cells.dtype.kind == "O"
    found = pd.Series(cells.dropna().unique(), dtype=object)
    if not any(isinstance(cell, str) for cell in found):
        return False
    return (pd.to_numeric(found, errors="coerce") % 1 > 0).mean() < 0.5


def feature(cells: pd.Series) -> pd.Series:
    """A covariate as floats, or as categories that all occur. A date counts in days."""
    if is_categorical(cells):
        return cells.astype("category").cat.remove_unused_categories()
    if cells.dtype.kind == "M":
        cells = (cells - cells.min()) / pd.Timedelta(days=1)
    try:
        return pd.Series(numbers(cells), cells.index, name=cells.name)
    except ValueError as error:
        raise ValueError(f"{error} If these are categories, name it in `categorical`.") from None
