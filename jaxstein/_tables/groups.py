"""Units from the table of `shrink_groups`: which rows are whose, and what describes each."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from jaxstein._tables.averages import averaged
from jaxstein._tables.columns import column, column_or_number, feature, numbers
from jaxstein._tables.observations import usable_rows
from jaxstein._tables.rates import rated
from jaxstein._tables.request import Request
from jaxstein._tables.units import Units, listed


def units_of_table(table: Any, request: Request) -> Units:
    table = table if isinstance(table, pd.DataFrame) else pd.DataFrame(table)
    if not len(table):
        raise ValueError("The table has no rows.")
    keys = [column(table, name) for name in request.group]
    codes, labels = _numbered(keys, table.index, apart=request.stderr is not None)
    coded = {column(table, name).name for name in request.categorical}
    if idle := coded - {column(table, name).name for name in request.adjust + request.covariates}:
        raise ValueError(f"{idle.pop()!r} is in `categorical`, but not `adjust` or `covariates`.")

    def features(names: list[Hashable]) -> list[pd.Series]:
        found = (column(table, name) for name in names)
        return [feature(a.astype("category") if a.name in coded else a) for a in found]

    if request.stderr is not None:
        units = _as_given(table, request, labels)
    else:
        rows, notes = usable_rows(table, request, codes, labels, features(request.adjust))
        if request.successes is None:
            units = averaged(rows, labels, request.within_variance)
        else:
            units = rated(rows, labels, request.scale)
        units.notes[:0] = notes
        if request.weights is not None:
            units.columns["total_weight"] = rows.totals(rows.weights, len(labels))
    if request.covariates:
        hint = (
            "Covariates describe a unit. To allow for what differs between its rows, use `adjust`"
        )
        found = [_of_unit(cells, codes, labels, hint) for cells in features(request.covariates)]
        units.covariates = pd.concat(found, axis=1)
    if request.truth is not None:
        cells = column(table, request.truth)
        cells = pd.Series(numbers(cells), name=cells.name)
        units.truth = _of_unit(cells, codes, labels, "A unit has one `truth`").to_numpy()
    return units


def _numbered(keys: list[pd.Series], index: pd.Index, apart: bool) -> tuple[np.ndarray, pd.Index]:
    """Each row's unit, in order of first appearance, or −1 if it has no label."""
    if not keys:
        return np.arange(len(index)), index
    if apart:
        codes, first = np.arange(len(index)), np.arange(len(index))
    elif len(keys) == 1:
        codes, found = pd.factorize(keys[0])
        return codes, pd.Index(np.asarray(found), name=keys[0].name, tupleize_cols=False)
    else:
        parts = pd.DataFrame({place: pd.factorize(key)[0] for place, key in enumerate(keys)})
        codes = np.where((parts < 0).any(axis=1), -1, parts.groupby(list(parts)).ngroup())
        codes[codes >= 0] = pd.factorize(codes[codes >= 0])[0]
        first = np.unique(codes, return_index=True)[1][int(codes.min(initial=0) < 0) :]
    levels = [pd.Index(np.asarray(key.iloc[first]), name=key.name) for key in keys]
    return codes, levels[0] if len(keys) == 1 else pd.MultiIndex.from_arrays(levels)


def _as_given(table: pd.DataFrame, request: Request, labels: pd.Index) -> Units:
    x = numbers(column(table, request.value[0])).copy()
    stderr = numbers(column_or_number(table, request.stderr, "stderr"), signed=False, finite=False)
    units = Units(labels, x, x, stderr.copy())
    if request.group and not labels.is_unique:
        units.notes.append(
            "With standard errors each row is a unit of its own, although these labels repeat: "
            f"{listed(labels[labels.duplicated()].unique())}."
        )
    return units


def _of_unit(cells: pd.Series, codes: np.ndarray, labels: pd.Index, hint: str) -> pd.Series:
    """The one value that a unit's rows have, where they have any."""
    known = np.flatnonzero(cells.notna().to_numpy() & (codes >= 0))
    places = np.full(len(labels), -1)
    places[codes[known]] = known
    plain = cells.cat.codes.to_numpy() if cells.dtype == "category" else cells.to_numpy()
    tolerance = 1e-12 * np.abs(plain[known])
    if len(odd := known[np.abs(plain[known] - plain[places[codes[known]]]) > tolerance]):
        unit = listed(labels[codes[odd[:1]]])
        raise ValueError(f"{cells.name!r} varies within the unit {unit}. {hint}.")
    return pd.Series(cells.array.take(places, allow_fill=True), name=cells.name)
