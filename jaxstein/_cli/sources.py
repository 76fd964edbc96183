"""Find the table in a file: its separator or sheet, and the header with the columns asked for."""

import csv
import dataclasses
import functools
import io
import itertools
import re
import sys
import warnings
import zipfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxstein._cli.cells import MISSING, cleaned
from jaxstein._tables.columns import folded

_SEPARATORS = ("\t", ";", ",", "|", " ")
_SAMPLE = 200  # Rows, among which the header must be.


@dataclasses.dataclass
class Source:
    """The first rows as text, and the number of the one that is the header, from 0."""

    sample: list[list[str]]
    start: int
    separator: str | None = None

    @property
    def header(self) -> list[str]:
        return [cleaned(name) for name in self.sample[self.start]]

    def has(self, name: str) -> bool:
        return folded(cleaned(name)) in map(folded, self.header)

    def body(self, text: Collection[int], numeric: Collection[int]) -> pd.DataFrame:
        """The rows below the header, by their number in a spreadsheet, with numbered columns.

        The `text` columns come as they were written. The `numeric` ones may come as numbers.
        """
        raise NotImplementedError


def open_source(name: str, wanted: Sequence[str], sheet: str | None, encoding: str) -> Source:
    data = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    names = {folded(cleaned(word)) for word in wanted}
    if not data:
        raise ValueError(f"{name} is empty.")
    if (suffix := Path(name).suffix.lower()) in (".xlsx", ".xlsm"):
        return _Workbook.of(data, names, sheet)
    if suffix in (".xls", ".ods", ".numbers", ".parquet", ".gz", ".zip"):
        raise ValueError(f"{suffix} files cannot be read. Save the table as .xlsx or .csv.")
    if sheet is not None:
        raise ValueError(f"--sheet is for .xlsx workbooks, and {name} is read as text.")
    return _Text.of(data, names, encoding)


def _header(sample: list[list[str]], names: set[str]) -> tuple[tuple[int, int], int]:
    """The first row with most of the `names`, and then most cells: its score and its number."""
    filled = [{folded(cleaned(cell)) for cell in row} - {""} for row in sample]
    usual = np.median([len(cells) for cells in filled if cells] or [0])
    scores = [(len(cells & names), int(len(cells) > usual / 2)) for cells in filled] or [(0, 0)]
    return max(scores), scores.index(max(scores))


@dataclasses.dataclass
class _Text(Source):
    data: bytes = b""  # In UTF-8.

    @classmethod
    def of(cls, data: bytes, names: set[str], encoding: str) -> Source:
        try:
            text = data.decode(encoding).removeprefix("\ufeff")
        except LookupError:
            raise ValueError(f"There is no encoding called {encoding}.") from None
        except UnicodeError as error:
            raise ValueError(
                f"The file is not in the encoding expected ({error}). Save it as UTF-8, or give "
                "--encoding, such as cp1252 or utf-16."
            ) from None
        if not text or text.isspace():
            raise ValueError("The file is empty.")
        lines = list(itertools.islice(io.StringIO(text[: 2**20], newline=None), _SAMPLE))
        ranked = []
        for separator in _SEPARATORS:
            spaced = separator == " "
            tidy = [line.replace("\t", " ").strip() for line in lines] if spaced else lines
            try:
                sample = list(csv.reader(tidy, delimiter=separator, skipinitialspace=True))
            except csv.Error:  # A quotation mark that does not close, with this separator.
                continue
            (matches, _), start = _header(sample, names)
            width = len(sample[start])
            even = np.mean([len(row) == width for row in sample[start:] if row]) > 0.5
            # A title has words between spaces, and a number may have a comma.
            score = matches * (even or not spaced), even and width > 1, separator == ","
            ranked.append((score, sample, start, separator))
        if not ranked:
            raise ValueError("A quotation mark near the top of the file is never closed.")
        _, sample, start, separator = max(ranked, key=lambda entry: entry[0])
        return cls(sample, start, separator, text.encode())

    def body(self, text: Collection[int], numeric: Collection[int]) -> pd.DataFrame:
        top = self.sample[self.start :]
        width = max(map(len, top))
        kinds = {c: _storage([row[c] for row in top[1:] if c < len(row)]) for c in text}
        kinds |= dict.fromkeys(numeric)
        frame = self._read(kinds, width)
        found = {c: _categories(frame[c], kinds[c]) for c in text if kinds[c] is not object}
        again = [c for c in numeric if frame[c].dtype.kind not in "fiu"]
        if again := again + [c for c, cells in found.items() if cells is None]:
            frame = self._read(kinds | dict.fromkeys(again, object), width)
        for c in set(found) - set(again):
            frame[c] = found[c]
        frame.index += self.start + 2
        self._check_rows(frame)
        return frame

    def _read(self, kinds: dict[int, Any], width: int) -> pd.DataFrame:
        """The kind None is for numbers."""
        try:
            return pd.read_csv(
                io.BytesIO(self.data),
                sep=r"\s+" if self.separator == " " else self.separator,
                skiprows=self.start + 1,
                names=range(width),
                dtype={c: kind for c, kind in kinds.items() if kind},
                keep_default_na=False,
                na_values={c: [""] if kinds.get(c, object) else MISSING for c in range(width)},
                skip_blank_lines=False,
                skipinitialspace=True,
                low_memory=False,
            )
        except pd.errors.ParserError as error:
            cause = re.sub(r"^.*error: ", "", str(error)).strip()
            raise ValueError(
                f"{cause}. A cell may hold the separator, or a quotation mark that is not closed."
            ) from None

    def _check_rows(self, frame: pd.DataFrame) -> None:
        """Cells must not have slipped into other columns, nor rows into a cell."""
        width = len(self.header)
        if self.separator == " ":
            counts = frame.notna().sum(axis=1)
            short = frame.index[frame[width - 1].isna() & (counts > 0)]
            lines = self.data.splitlines() if len(short) else []
            for row in (row for row in short if len(lines[row - 1].split()) < width):
                if not lines[row - 1].startswith(b"#"):
                    raise ValueError(f"Row {row} has too few cells. Write NA for a missing one.")
        if b'"' in self.data and width > 1:
            for cells in (cells for _, cells in frame.items() if cells.dtype.kind == "O"):
                for cell in map(str, cells.unique().tolist()):
                    if "\n" in cell and cell.count(str(self.separator)) >= width - 1:
                        raise ValueError(
                            f"A quotation mark in row {cells.index[cells == cell][0]} is not "
                            "closed, so one cell takes in the rows below it."
                        )


def _storage(sample: list[str]) -> Any:
    """Short cells are read as bytes of fixed width, which is far faster than a string for each."""
    size = 8 * (max((len(cell.encode()) for cell in sample), default=0) // 8 + 1)
    return f"S{size}" if size <= 24 else object


def _categories(cells: pd.Series, storage: str) -> pd.Categorical | None:
    """Number the cells eight bytes at a time. If one fills its width, it may have been cut."""
    fixed = np.ascontiguousarray(cells, storage)
    if fixed.view(np.uint8)[fixed.itemsize - 1 :: fixed.itemsize].any():
        return None
    first, *others = fixed.view(np.uint64).reshape(-1, fixed.itemsize // 8).T
    number = functools.partial(pd.factorize, size_hint=1024)  # A small table stays in cache.
    codes, found = number(first)
    for word in filter(np.any, others):
        codes, found = number(codes * len(codes) + number(word)[0])
    texts = np.zeros(len(found), storage)
    texts[codes] = fixed
    labels = pd.Categorical.from_codes(codes, [text.decode() for text in texts.tolist()])
    return labels.remove_categories([""]) if "" in labels.categories else labels


@dataclasses.dataclass
class _Workbook(Source):
    cells: Any = None

    @classmethod
    def of(cls, data: bytes, names: set[str], sheet: str | None) -> Source:
        sheets = _sheets(data, values=True)
        chosen = [name for name in sheets if sheet is None or folded(name) == folded(sheet)]
        if not chosen:
            raise ValueError(f"There is no sheet {sheet!r}. The sheets are {', '.join(sheets)}.")
        samples = {name: sheets[name].head(_SAMPLE).to_numpy().tolist() for name in chosen}
        found = {name: _header(sample, names) for name, sample in samples.items()}
        (matches, _), _ = best = max(found.values())
        tied = [name for name in chosen if found[name][0] == best[0]]
        if matches and len(tied) > 1:
            raise ValueError(f"The sheets {', '.join(tied)} have these columns. Choose by --sheet.")
        name = max(tied, key=lambda name: sheets[name].size)
        if (cells := sheets[name]).empty:
            raise ValueError(f"The sheet {name!r} is empty.")
        if (cells == "").any(axis=None):  # A formula that was never calculated reads as empty.
            formulas = _sheets(data, values=False, only=name)[name]
            cells = cells.reindex_like(formulas).fillna("")
            cells = cells.mask((cells == "") & ~formulas.apply(_may_be_blank), formulas)
        return cls(samples[name], found[name][1], None, cells)

    def body(self, text: Collection[int], numeric: Collection[int]) -> pd.DataFrame:
        frame = self.cells.iloc[self.start + 1 :]
        return frame.mask(frame == "").set_axis(frame.index + 1)


def _may_be_blank(formulas: pd.Series) -> pd.Series:
    return formulas.astype(str).str.contains('""')


def _sheets(data: bytes, values: bool, only: str | None = None) -> dict[str, pd.DataFrame]:
    """Numbers stay numbers. A cell that shows an error, which pandas makes NaN, is text."""
    try:
        with warnings.catch_warnings(action="ignore"):  # About styles and extensions.
            sheets = pd.read_excel(
                io.BytesIO(data),
                sheet_name=None if only is None else [only],
                header=None,
                dtype=object,
                na_filter=False,
                engine="openpyxl",
                engine_kwargs={"data_only": values},
            )
    except (zipfile.BadZipFile, KeyError, OSError) as error:
        raise ValueError(f"The file is not an .xlsx workbook ({error}).") from None
    return {name: cells.where(cells.notna(), "#ERROR") for name, cells in sheets.items()}
