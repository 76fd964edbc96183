"""Units from the table of `shrink_groups`: which rows are whose, and which cannot be used."""

from collections.abc import Hashable
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from jaxstein._tables.averages import averaged
from jaxstein._tables.columns import column, feature, folded, numbers, refuse
from jaxstein._tables.rates import rated
from jaxstein._tables.request import Request
from jaxstein._tables.rows import Rows
from jaxstein._tables.units import Units, counted, listed

_AGGREGATES = {"total", "sum", "mean", "average", "avg", "grandtotal"}


def units_of_table(table: Any, request: Request) -> Units:
    table = table if isinstance(table, pd.DataFrame) else pd.DataFrame(table)
    keys = [column(table, name) for name in request.group]
    codes, labels = _numbered(keys, table.index, apart=request.stderr is not None)
    coded = {column(table, name).name for name in request.categorical}
    if idle := coded - {column(table, name).name for name in request.adjust + request.covariates}:
        raise ValueError(f"{idle.pop()!r} is in `categorical`, but not `adjust` or `covariates`.")

    def features(names: list[Hashable]) -> list[pd.Series]:
        found = (column(table, name) for name in names)
        return [feature(a.astype("category") if a.name in coded else a) for a in found]

    if not len(table):
        raise ValueError("The table has no rows.")
    if request.stderr is not None:
        units = _as_given(table, request, labels)
    else:
        rows, notes = _usable(_rows(table, request, codes, features(request.adjust)), labels)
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


def _column_or_number(table: pd.DataFrame, given: Any, name: str) -> pd.Series:
    if isinstance(given, Real) and given not in table.columns:
        return pd.Series(float(given), table.index, name=name)
    return column(table, given)


def _as_given(table: pd.DataFrame, request: Request, labels: pd.Index) -> Units:
    x = numbers(column(table, request.value[0])).copy()
    stderr = numbers(_column_or_number(table, request.stderr, "stderr"), signed=False, finite=False)
    units = Units(labels, x, x, stderr.copy())
    if request.group and not labels.is_unique:
        units.notes.append(
            "With standard errors each row is a unit of its own, although these labels repeat: "
            f"{listed(labels[labels.duplicated()].unique())}."
        )
    return units


def _rows(table: pd.DataFrame, request: Request, codes: np.ndarray, adjust: list[Any]) -> Rows:
    if request.wide:
        return _stacked(table, request, codes)
    if request.successes is not None:
        successes = column(table, request.successes)
        given = request.trials
        trials = np.ones(len(table))
        if given is not None:
            trials = numbers(_column_or_number(table, given, "trials"), signed=False)
        counts = numbers(successes, signed=False)
        refuse(successes, counts > trials, "is more than the trials" + " of 1" * (given is None))
        if not np.any(counts > 1) and np.any(trials > 1):
            refuse(successes, counts % 1 > 0, "looks like a rate, but `successes` is a count")
        return Rows(table.index, codes, counts / np.where(trials == 0, 1, trials), trials, adjust)
    weights = None
    if request.weights is not None:
        weights = numbers(column(table, request.weights), signed=False)
    return Rows(table.index, codes, numbers(column(table, request.value[0])), weights, adjust)


def _stacked(table: pd.DataFrame, request: Request, codes: np.ndarray) -> Rows:
    """Empty cells are games not played, but a row with no others is kept to be reported."""
    found = [column(table, name) for name in request.value]
    if not found:
        named = [
            *request.group,
            *request.covariates,
            *[request.truth] * (request.truth is not None),
        ]
        others = {column(table, name).name for name in named}
        found = [cells for name, cells in table.items() if name not in others]
        if sums := [cells.name for cells in found if folded(cells.name) in _AGGREGATES]:
            raise ValueError(
                f"The column {sums[0]!r} seems to sum up the others. Remove it, or name the "
                "columns of observations in `value`."
            )
    if not found:
        raise ValueError("`wide` needs columns of observations, and the table has none.")
    values = np.column_stack([numbers(cells) for cells in found])
    wanted = ~np.isnan(values)
    wanted[:, 0] |= ~wanted.any(1)
    places = np.nonzero(wanted)[0]
    source = f" from the columns {listed([cells.name for cells in found], 20)}"
    return Rows(table.index[places], codes[places], values[wanted], None, [], source)


def _usable(rows: Rows, labels: pd.Index) -> tuple[Rows, list[str]]:
    """The rows that count, and an account of the rest."""
    reasons = {"no label": rows.codes < 0, "no value": np.isnan(rows.values)}
    if rows.weights is not None:
        reasons["no weight or trials"] = np.isnan(rows.weights)
        reasons["0 weight or trials"] = rows.weights == 0
    reasons |= {f"no {cells.name!r}": cells.isna().to_numpy() for cells in rows.adjust}
    keep, notes = np.ones(len(rows.codes), bool), []
    noun = "observation" if rows.source else "row"
    for reason, lacking in reasons.items():
        if (lacking := lacking & keep).any():
            where = listed(rows.index[lacking].unique())
            notes.append(f"Left out {counted(lacking.sum(), noun)} with {reason}, in row {where}.")
            keep &= ~lacking
    if not keep.any():
        raise ValueError(" ".join(["No row can be used.", *notes]))
    used = f"Used {counted(keep.sum(), noun)}{rows.source}"
    notes.insert(0, f"{used} for {counted(len(labels), 'unit')}.")
    if keep.all():
        return rows, notes
    weightless = rows.codes[reasons.get("0 weight or trials", slice(0))]
    return rows.only(keep)._replace(weightless=weightless[weightless >= 0]), notes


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
