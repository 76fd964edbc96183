"""Find the table in a workbook: its sheet, and the header with the columns asked for."""

import contextlib
import dataclasses
import io
import warnings
import zipfile
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import pandas as pd

from jaxstein._cli.source import SAMPLE, Source, find_header
from jaxstein._tables.columns import folded


@dataclasses.dataclass
class Workbook(Source):
    cells: Any = None
    merged: Sequence[Any] = ()

    @classmethod
    def of(cls, data: bytes, names: set[str], sheet: str | None) -> Source:
        sheets = _sheets(data)
        chosen = [name for name in sheets if sheet is None or folded(name) == folded(sheet)]
        if not chosen:
            raise ValueError(f"There is no sheet {sheet!r}. The sheets are {', '.join(sheets)}.")
        samples = {name: sheets[name].head(SAMPLE).to_numpy().tolist() for name in chosen}
        found = {name: find_header(sample, names) for name, sample in samples.items()}
        (matches, _), _ = best = max(found.values())
        tied = [name for name in chosen if found[name][0] == best[0]]
        if matches and len(tied) > 1:
            raise ValueError(f"The sheets {', '.join(tied)} have these columns. Choose by --sheet.")
        name = max(tied, key=lambda name: sheets[name].size)
        if (cells := sheets[name]).empty:
            raise ValueError(f"The sheet {name!r} is empty.")
        merged: list[Any] = []
        if (cells == "").any(axis=None):  # So read an uncalculated formula and a merged cell.
            formulas, merged = _as_written(data, name)
            cells = cells.reindex_like(formulas).fillna("")
            cells = cells.mask((cells == "") & ~formulas.apply(_may_be_blank), formulas)
        return cls(samples[name], found[name][1], None, cells, merged)

    def body(self, text: Collection[int], numeric: Collection[int]) -> pd.DataFrame:
        frame = self.cells.iloc[self.start + 1 :]
        return frame.mask(frame == "").set_axis(frame.index + 1)

    def spanned(self, cells: pd.Series) -> pd.Series:
        first = pd.Series(cells.index, cells.index)
        for area in self.merged:
            if area.min_col - 1 == cells.name and area.min_row in cells.index:
                first.loc[area.min_row : area.max_row] = area.min_row
        return cells.loc[first].set_axis(cells.index)


def _may_be_blank(formulas: pd.Series) -> pd.Series:
    return formulas.astype(str).str.contains('""')


def _sheets(data: bytes) -> dict[str, pd.DataFrame]:
    with _opened(data) as book:
        return {str(name): _cells(book, name) for name in book.sheet_names}


def _as_written(data: bytes, name: str) -> tuple[pd.DataFrame, list[Any]]:
    """With formulas in place of their results, and the areas of merged cells."""
    with _opened(data, data_only=False, read_only=False) as book:
        return _cells(book, name), list(book.book[name].merged_cells.ranges)


@contextlib.contextmanager
def _opened(data: bytes, **options: bool) -> Iterator[Any]:
    try:
        with (
            warnings.catch_warnings(action="ignore"),  # About styles and extensions.
            pd.ExcelFile(io.BytesIO(data), "openpyxl", engine_kwargs=options) as book,
        ):
            yield book
    except (zipfile.BadZipFile, KeyError, OSError) as error:
        raise ValueError(f"The file is not an .xlsx workbook ({error}).") from None


def _cells(book: Any, name: Any) -> pd.DataFrame:
    """Numbers stay numbers. A cell that shows an error, which pandas makes NaN, is text."""
    cells = book.parse(name, header=None, dtype=object, na_filter=False)
    return cells.where(cells.notna(), "#ERROR")
