"""Cells as people write them: labels with stray spaces, and numbers with marks and signs."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxstein._tables.columns import refuse

MISSING = ["", "NA", "N/A", "#N/A", "NaN", "NULL", "None", "na", "n/a", "nan", "null", *".-–—"]
_WORDS = dict.fromkeys(map(str.lower, MISSING), np.nan) | {"true": 1.0, "false": 0.0}
_WORDS |= {"yes": 1.0, "no": 0.0}
_WORDS |= {
    sign + word: float(sign + "inf") for sign in ("", "+", "-") for word in ("inf", "infinity")
}
_PARTS = re.compile(r"([+-]?)([$€£¥]?) ?(.*?) ?([%$€£¥]?)", re.DOTALL)
_PLAIN = str.maketrans("’‘“”–—", "''\"\"--")
_OTHER = {".": ",", ",": "."}
_FORMS = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}([{other} '’]\d{{3}})+)"
        rf"([{mark}]\d*)?([eE][+-]?\d+)?"
    )
    for mark, other in _OTHER.items()
}


def cleaned(cell: Any) -> str:
    """Without the differences that cannot be seen."""
    return " ".join(unicodedata.normalize("NFC", str(cell)).split())


def as_labels(cells: pd.Series, missing: Iterable[str] = ("",)) -> pd.Series:
    """As categories, in order of first appearance."""
    codes, found = pd.factorize(cells)
    texts = np.array([*map(cleaned, found.tolist()), ""], object)
    texts[pd.Index(texts).isin(missing)] = None
    return _recoded(cells, codes, *pd.factorize(texts))


def respelled(labels: pd.Series, sure: bool) -> tuple[pd.Series, list[str]]:
    """Join labels that differ only in letter case or the kind of apostrophe or dash, and say so.

    In a code, case often matters. Codes are joined only by a user who is `sure`.
    """
    texts = labels.cat.categories.to_numpy(object)
    again = pd.factorize(np.array([text.casefold().translate(_PLAIN) for text in texts], object))[0]
    kept = texts[np.unique(again, return_index=True)[1]]
    if len(kept) == len(texts):
        return labels, []
    pairs = [(a, b) for a, b in zip(texts, kept[again], strict=True) if a != b]
    for a, b in () if sure else pairs:
        if a.translate(_PLAIN) != b.translate(_PLAIN) and _are_codes(a, b):
            raise ValueError(
                f"In {labels.name!r}, {b!r} and {a!r} differ only in letter case. Give "
                "--match-case to keep such labels apart, or --ignore-case to join them."
            )
    changes = [f"{a!r} as {b!r}" for a, b in pairs]
    return _recoded(labels, labels.cat.codes.to_numpy(), np.append(again, -1), kept), changes


def _are_codes(a: str, b: str) -> bool:
    """Such as the genotypes Aa and AA, or the keys x7Kq and X7kq, but not McCoy and MCCOY."""
    mixed = [
        text not in (text.lower(), text.upper(), text.capitalize(), text.title()) for text in (a, b)
    ]
    keyed = " " not in a and any(map(str.isdigit, a))
    return sum(map(str.isalpha, a)) <= 2 or (any(mixed) if keyed else all(mixed))


def _recoded(cells: pd.Series, codes: np.ndarray, again: np.ndarray, names: Any) -> pd.Series:
    """The last of `again` is for the code −1."""
    found = pd.Categorical.from_codes(again.astype(np.int32)[codes], names, validate=False)
    return pd.Series(found, cells.index, name=cells.name)


class Reading(NamedTuple):
    """A cell's value under each decimal mark that it allows, and its percent or currency sign."""

    values: dict[str, float]
    unit: str | None  # None for a cell that was not written in digits.

    @classmethod
    def of(cls, cell: Any) -> "Reading":
        if isinstance(cell, int | float):
            return cls(dict.fromkeys(_OTHER, float(cell)), "")
        text = cleaned(cell).replace("−", "-")
        if text.lower() in _WORDS:
            return cls(dict.fromkeys(_OTHER, _WORDS[text.lower()]), None)
        sign, before, digits, after = _PARTS.fullmatch(text).groups()  # type: ignore[union-attr]
        values = {
            mark: float(re.sub(f"[{_OTHER[mark]} '’]", "", sign + digits).replace(",", "."))
            for mark, form in _FORMS.items()
            if form.fullmatch(sign + digits)
        }
        return cls(values, before + after if values else None)


def marks_shown(cells: Iterable[Any]) -> set[str]:
    """The decimal marks of those cells that can be read in only one way."""
    readings = (Reading.of(cell).values for cell in cells)
    return {mark for values in readings if len(values) == 1 for mark in values}


def is_numeric(cells: pd.Series) -> bool:
    """Whether most of the cells that are filled hold digits."""
    counts = as_labels(cells, MISSING).value_counts()
    digits = [Reading.of(cell).unit is not None for cell in counts.index]
    return counts[digits].sum() >= counts.sum() / 2


def as_numbers(
    cells: pd.Series, given: str | None, likely: dict[str, str]
) -> tuple[pd.Series, str]:
    """The numbers, and the sign that they all carry.

    The decimal mark is `given`, or the one that the column shows. If every cell reads both ways,
    as 1.234 does, `likely` may say which mark to take for cells written with a point or a comma.
    """
    if cells.dtype.kind in "fiu":
        return cells, ""
    codes, found = pd.factorize(cells)
    readings = [Reading.of(cell) for cell in found]

    def refuse_where(bad: list[bool], problem: str) -> None:
        refuse(cells, np.array([*bad, False])[codes], problem)

    refuse_where(
        [str(cell).startswith("=") for cell in found],
        "is a formula with no saved result: open the file in a spreadsheet, and save it again",
    )
    refuse_where([not reading.values for reading in readings], "is not a number")
    shown = (next(iter(reading.values)) for reading in readings if len(reading.values) == 1)
    if not (mark := given or next(shown, None)):
        torn = [abs(reading.values["."] - reading.values[","]) > 0 for reading in readings]
        written = {m for cell in found[torn] for m in _OTHER if m in cell}
        marks = {likely.get(m) for m in written} or {"."}
        if None in marks or len(marks) > 1:
            refuse_where(torn, "may have a decimal mark or a thousands mark: give --decimal . or ,")
        mark = str(marks.pop())
    problem = f"is not a number with the decimal mark {mark!r} that the column has"
    refuse_where([mark not in reading.values for reading in readings], problem)
    unit = next((reading.unit for reading in readings if reading.unit), "")
    unlike = [r.unit not in (unit, None) and r.values[mark] != 0 for r in readings]
    refuse_where(unlike, f"lacks the {unit} that other cells have")
    values = np.array([*(reading.values[mark] for reading in readings), np.nan])
    return pd.Series(values[codes], cells.index, name=cells.name), unit
