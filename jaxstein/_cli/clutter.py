"""Rows that are not data: empty ones, remarks, the header again, and totals."""

import re
from typing import Any

import numpy as np
import pandas as pd

from jaxstein._cli.cells import as_labels
from jaxstein._tables.units import counted, in_rows, listed

_WORDS = r"(?P<kind>grand |sub-?)?totals?|sum|summe|gesamt|mean|average|overall|all"
_TOTAL = re.compile(rf"((?P<unit>.+) )??({_WORDS}):?", re.I)
_REMARK = re.compile(r"#( |$)|```|(sources?|notes?):", re.I)


def clutter(body: pd.DataFrame, header: list[str], numeric: int) -> tuple[Any, list[str]]:
    """The rows to skip, and notes on them. Each of them lacks a number in the `numeric` column."""
    cells = body[numeric]
    if cells.dtype.kind in "fiu":
        rows = body[cells.isna()]
    else:
        rows = body[as_labels(cells, ("", header[numeric])).isna()]
    rows = rows.apply(as_labels).astype(object)
    filled = rows.notna().sum(axis=1)
    firsts = rows[0][filled == 1].dropna()
    names = rows.iloc[:, : len(header)].fillna("").to_numpy()
    skipped = {
        "remark": firsts.index[[bool(_REMARK.match(cell)) for cell in firsts]],
        "repeated header": rows.index[(names == np.array(header, object)).all(1)],
    }
    notes = [
        f"Skipped {counted(len(a), what)}, {in_rows(a)}." for what, a in skipped.items() if len(a)
    ]
    return rows.index[filled == 0].append(list(skipped.values())), notes


def without_totals(table: pd.DataFrame, labels: pd.Series) -> tuple[Any, list[str]]:
    """Drop rows that are called a total and are one. Ask about a last one that is not.

    Amid the table, one row called "Total" or "All" is a unit, unless it is the sum of all others.
    """
    is_sure = _called_totals(labels.cat.categories)
    if not is_sure:
        return table, []
    labels = labels[table.index]
    if (called := labels.isin(list(is_sure)).to_numpy()).all():
        return table, []
    first, last = table.index[~called][[0, -1]]
    dropped = []
    for label, matches in _matches(table, called).groupby(labels[called].to_numpy(), sort=False):
        row, alone = matches.index[0], len(matches) == 1 and not is_sure[label]
        if matches.iloc[0, 0] if alone and first < row < last else matches.any(axis=1).all():
            dropped += matches.index.tolist()
        elif is_sure[label] or (alone and row > last):
            raise ValueError(
                f"Row {row} is called {label!r}, but is not the sum or mean of the rows above. "
                "Delete it if it sums them up, or "
                f"{'rename it' if is_sure[label] else 'move it up'} if it is a unit."
            )
    names = listed([f"row {row}, {labels[row]!r}" for row in sorted(dropped)])
    return table.drop(dropped), [f"Left out {names}, for summing up other rows."] * bool(dropped)


def _matches(table: pd.DataFrame, called: np.ndarray) -> pd.DataFrame:
    """Whether each `called` row has the sum, or mean, of all others or of the run above it."""
    numbers = table.select_dtypes("number")
    runs = np.cumsum(~called & np.append(False, called[:-1]))
    rest, rows = numbers[~called], numbers[called].to_numpy(float)
    by_run = rest.groupby(runs[~called])
    summaries = [rest.sum(), rest.mean()]
    summaries += [a.reindex(runs[called]) for a in (by_run.sum(), by_run.mean())]
    # Any row has the mean of a column that is constant, so that shows nothing.
    rows = np.where((rows == rest.min().to_numpy()) & (rows == rest.max().to_numpy()), np.nan, rows)
    found = [np.isclose(rows, a.to_numpy(float), rtol=2e-3).any(1) for a in summaries]
    return pd.DataFrame(np.transpose(found), table.index[called])


def _called_totals(labels: pd.Index) -> dict[str, bool]:
    """Each such label, and whether no unit could have it, as with Excel's "Lee Total"."""
    matches = filter(None, map(_TOTAL.fullmatch, labels.tolist()))
    return {
        match[0]: bool(match["unit"] or match["kind"])
        for match in matches
        if not match["unit"] or match["unit"] in labels
    }
