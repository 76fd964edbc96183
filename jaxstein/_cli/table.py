"""The columns that a request names, as labels and numbers, without the rows that are not data."""

import re
from typing import Any

import numpy as np
import pandas as pd

from jaxstein._cli.cells import (
    MISSING,
    as_labels,
    as_numbers,
    cleaned,
    is_numeric,
    marks_shown,
    respelled,
)
from jaxstein._cli.sources import Source
from jaxstein._tables.columns import position
from jaxstein._tables.request import Request
from jaxstein._tables.units import counted, listed

_TOTAL = re.compile(r"(grand |sub-?)?totals?:?|(sum|summe|gesamt|mean|average|overall|all):?", re.I)
_REMARK = re.compile(r"#( |$)|```|(sources?|notes?):", re.I)


def read_table(
    source: Source, request: Request, decimal: str | None, match_case: bool
) -> tuple[Any, list[str]]:
    """A DataFrame indexed by row number, and what the summary should say about the reading."""
    header = source.header

    def places(*names: Any) -> list[int]:
        return [position(cleaned(name), header) for name in names if isinstance(name, str)]

    groups, coded = places(*request.group), places(*request.categorical)
    features = places(*request.adjust, *request.covariates)
    numeric = places(*request.value, request.weights, request.stderr, request.truth)
    numeric += places(request.successes, request.trials)
    if both := set(groups + coded) & set(numeric):
        raise ValueError(f"{header[both.pop()]!r} cannot be both a label and a number.")
    if everything := request.wide and not request.value:
        numeric += [c for c in range(len(header)) if c not in groups + features + numeric]

    top = source.sample[source.start + 1 :]
    shown = marks_shown({cell for row in top for c, cell in enumerate(row) if c not in groups})
    likely = _likely_marks(shown, source.separator)
    plain = (decimal or ("," not in shown and likely.get("."))) == "."
    quick = set(numeric + features) - set(groups + coded) if plain else set()
    body = source.body({*groups, *coded, *features, *numeric} - quick, quick)
    _check_width(body, header)
    columns = {c: as_labels(body[c]) for c in groups}
    last = body[max(numeric, default=0)]
    blank = (last if last.dtype.kind in "fiu" else as_labels(last)).isna().to_numpy()
    dropped, notes = _not_data(body[blank])

    names = [name or f"column {c + 1}" for c, name in enumerate(header)]
    keep: Any = ~body.index.isin(dropped) if len(dropped) else slice(None)
    for c in dict.fromkeys(groups + coded + features + numeric):
        cells = columns.get(c, body[c])[keep].rename(names[c])
        if c in groups:
            columns[c] = cells
        elif c in coded or (c not in numeric and cells.dtype.kind == "O" and not is_numeric(cells)):
            columns[c] = as_labels(cells, MISSING)
        elif header[c] or cells.notna().any():
            try:
                columns[c], unit = as_numbers(cells, decimal, likely)
            except ValueError as error:
                hint = " If these are categories, give `categorical`." * (c in features)
                hint = hint or " To leave a column out, list the others in `value`." * everything
                raise ValueError(f"{error}{hint}") from None
            notes += [f"{names[c]!r} is in {unit}, and is used as written."] * bool(unit)
    table = pd.concat(columns.values(), axis=1)
    table, totals = _without_totals(table, body[groups[0] if groups else 0], len(set(groups)))
    for name, cells in table.select_dtypes("category").items():
        if name not in [names[c] for c in groups]:
            cells = cells.cat.reorder_categories(cells.cat.categories.sort_values())
        elif request.stderr is not None:  # Each row is a unit anyway.
            continue
        table[name], changes = (cells, []) if match_case else respelled(cells)
        notes += [f"Read {listed(changes)}. --match-case keeps them apart."] * bool(changes)
    return table, notes + totals


def _likely_marks(shown: set[str], separator: str | None) -> dict[str, str]:
    """For cells such as 1.234 and 1,234, the decimal mark that the rest of the file implies."""
    if len(shown) == 1:
        return dict.fromkeys(".,", *shown)
    if shown or separator == ";":
        return {}
    return {".": ".", ",": "."} if separator == "," else {".": "."}


def _check_width(body: pd.DataFrame, header: list[str]) -> None:
    for _, cells in body.iloc[:, len(header) :].items():
        if len(rows := as_labels(cells).dropna().index):
            raise ValueError(
                f"Row {rows[0]} has more cells than the header's {len(header)}. A cell that holds "
                "the separator needs quotation marks."
            )


def _not_data(rows: pd.DataFrame) -> tuple[Any, list[str]]:
    """Those of the `rows` that are empty or hold only a remark."""
    rows = rows.apply(as_labels)
    filled = rows.notna().sum(axis=1)
    firsts = rows[0][filled == 1].dropna()
    remarks = firsts.index[[bool(_REMARK.match(cell)) for cell in firsts]]
    notes = [f"Skipped {counted(len(remarks), 'remark')}, in row {listed(remarks)}."]
    return rows.index[filled == 0].append(remarks), notes * bool(len(remarks))


def _without_totals(table: pd.DataFrame, first: pd.Series, groups: int) -> tuple[Any, list[str]]:
    """Drop a last row that is called a total and is one. If it is only called one, ask."""
    if len(table) < 2 or not _TOTAL.fullmatch(label := cleaned(first[table.index[-1]])):
        return table, []
    if (first == first[table.index[-1]]).sum() > 1:
        return table, []
    numbers, row = table.iloc[:, groups:].select_dtypes("number"), table.index[-1]
    above, last = numbers.iloc[:-1], numbers.iloc[-1]
    if not any(np.isclose(last, sums, rtol=2e-3).any() for sums in (above.sum(), above.mean())):
        raise ValueError(
            f"Row {row} is called {label!r}, but is not the sum or mean of the rows above. Delete "
            "it if it sums them up, or move it up if it is a unit."
        )
    table, notes = _without_totals(table.drop(row), first, groups)
    return table, [*notes, f"Left out row {row}, {label!r}, which sums up the rows above it."]
