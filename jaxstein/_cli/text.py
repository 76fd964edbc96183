"""Find the table in a text file: its separator, and the header with the columns asked for."""

import csv
import dataclasses
import functools
import io
import itertools
import re
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd

from jaxstein._cli.cells import MISSING
from jaxstein._cli.source import SAMPLE, Source, find_header

_SEPARATORS = ("\t", ";", ",", "|", " ")


@dataclasses.dataclass
class Text(Source):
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
        lines = list(itertools.islice(io.StringIO(text[: 2**20], newline=None), SAMPLE))
        ranked = []
        for separator in _SEPARATORS:
            spaced = separator == " "
            tidy = [line.replace("\t", " ").strip() for line in lines] if spaced else lines
            try:
                sample = list(csv.reader(tidy, delimiter=separator, skipinitialspace=True))
            except csv.Error:  # A quotation mark that does not close, with this separator.
                continue
            (matches, _), start = find_header(sample, names)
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
