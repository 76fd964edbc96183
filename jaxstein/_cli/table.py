"""The columns that a request names, as labels and numbers, without the rows that are not data."""

from typing import Any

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
from jaxstein._cli.clutter import clutter, without_totals
from jaxstein._cli.source import Source
from jaxstein._tables.columns import position
from jaxstein._tables.request import Request
from jaxstein._tables.units import listed


def read_table(
    source: Source, request: Request, decimal: str | None, match_case: bool | None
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
    dropped, notes = clutter(body, header, max(numeric, default=0))
    for c in groups + coded + features:
        body[c] = source.spanned(body[c])
    body = body.drop(dropped) if len(dropped) else body

    names = [name or f"column {c + 1}" for c, name in enumerate(header)]
    columns = {}
    for c in dict.fromkeys(groups + coded + features + numeric):
        cells = body[c].rename(names[c])
        if c in groups:
            columns[c] = as_labels(cells)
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
    for labels in [columns[c] for c in groups] or [_first_labels(body)]:
        table, totals = without_totals(table, labels)
        notes += totals
    units = [names[c] for c in groups]
    # With standard errors each row is a unit anyway.
    return table, notes + _tidy_labels(table, units, request.stderr is not None, match_case)


def _tidy_labels(
    table: pd.DataFrame, groups: list[str], apart: bool, match_case: bool | None
) -> list[str]:
    """Join the spellings of a label in place, unless it names a unit and units stay `apart`."""
    notes = []
    for name, cells in table.select_dtypes("category").items():
        if name not in groups:
            cells = cells.cat.reorder_categories(cells.cat.categories.sort_values())
        elif apart:
            continue
        table[name], changes = (cells, []) if match_case else respelled(cells, match_case is False)
        notes += [f"Read {listed(changes)}. --match-case keeps them apart."] * bool(changes)
    return notes


def _first_labels(body: pd.DataFrame) -> pd.Series:
    """A column of numbers holds no label."""
    return as_labels(body[0].iloc[: len(body) * (body[0].dtype.kind == "O")])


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
