"""The observations in a table, long or wide, and an account of those that cannot be used."""

from typing import Any

import numpy as np
import pandas as pd

from jaxstein._tables.columns import column, column_or_number, folded, numbers, refuse
from jaxstein._tables.request import Request
from jaxstein._tables.rows import Rows
from jaxstein._tables.units import counted, in_rows, listed

_AGGREGATES = {"total", "sum", "mean", "average", "avg", "grandtotal"}


def usable_rows(
    table: pd.DataFrame, request: Request, codes: np.ndarray, labels: pd.Index, adjust: list[Any]
) -> tuple[Rows, list[str]]:
    _check_labels_are_filled(codes, table.index, len(labels))
    return _usable(_rows(table, request, codes, adjust), labels)


def _check_labels_are_filled(codes: np.ndarray, index: pd.Index, units: int) -> None:
    """In a pivot table, a unit is named only on the first of its rows."""
    if np.count_nonzero(codes >= 0) > units:
        return
    below = np.flatnonzero((codes[:-1] >= 0) & (codes[1:] < 0)) + 1
    if len(below) >= max(units / 2, 2):
        raise ValueError(
            f"Each label occurs once, and there is none {in_rows(index[below])}. If a label "
            "also stands for the rows below it, fill it down. If not, delete those rows."
        )


def _rows(table: pd.DataFrame, request: Request, codes: np.ndarray, adjust: list[Any]) -> Rows:
    if request.wide:
        return _stacked(table, request, codes)
    if request.successes is not None:
        successes = column(table, request.successes)
        given = request.trials
        trials = np.ones(len(table))
        if given is not None:
            trials = numbers(column_or_number(table, given, "trials"), signed=False)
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
    if not found:
        raise ValueError("`wide` needs columns of observations, and the table has none.")
    values = np.column_stack([numbers(cells) for cells in found])
    if not request.value and (sums := _aggregates([cells.name for cells in found], values)):
        raise ValueError(
            f"The column {sums[0]!r} seems to sum up the others. Remove it, or name the columns "
            "of observations in `value`."
        )
    wanted = ~np.isnan(values)
    wanted[:, 0] |= ~wanted.any(1)
    places = np.nonzero(wanted)[0]
    source = f" from the columns {listed([cells.name for cells in found], 20)}"
    return Rows(table.index[places], codes[places], values[wanted], None, [], source)


def _aggregates(names: list[Any], values: np.ndarray) -> list[Any]:
    """Columns that are called a total, or an end one that is the sum or mean of the others."""
    found = [name for name in names if folded(name) in _AGGREGATES]
    top = np.ma.masked_invalid(values[:1000])
    if min(top.shape) < 3:
        return found
    for end, others in ((0, top[:, 1:]), (-1, top[:, :-1])):
        # A mean may be rounded, but a mere observation would be about a spread away from it.
        slack = others.std(1).mean() / 50
        for summary in (others.sum(1), others.mean(1)):
            gaps = abs(top[:, end] - summary)
            if gaps.count() >= 4 and gaps.max() < slack:
                found.append(names[end])
    return found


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
            where = in_rows(rows.index[lacking].unique())
            notes.append(f"Left out {counted(lacking.sum(), noun)} with {reason}, {where}.")
            keep &= ~lacking
    if not keep.any():
        raise ValueError(" ".join(["No row can be used.", *notes]))
    used = f"Used {counted(keep.sum(), noun)}{rows.source}"
    notes.insert(0, f"{used} for {counted(len(labels), 'unit')}.")
    if keep.all():
        return rows, notes
    weightless = rows.codes[reasons.get("0 weight or trials", slice(0))]
    return rows.only(keep)._replace(weightless=weightless[weightless >= 0]), notes
