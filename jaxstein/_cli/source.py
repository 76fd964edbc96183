"""What a text file and a workbook have in common: a header somewhere, and rows below it."""

import dataclasses
from collections.abc import Collection

import numpy as np
import pandas as pd

from jaxstein._cli.cells import cleaned
from jaxstein._tables.columns import folded

SAMPLE = 200  # Rows, among which the header must be.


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

    def spanned(self, cells: pd.Series) -> pd.Series:
        """A column of the body, in which a merged cell fills each row that it spans."""
        return cells


def find_header(sample: list[list[str]], names: set[str]) -> tuple[tuple[int, int], int]:
    """The first row with most of the `names`, and then most cells: its score and its number."""
    filled = [{folded(cleaned(cell)) for cell in row} - {""} for row in sample]
    usual = np.median([len(cells) for cells in filled if cells] or [0])
    scores = [(len(cells & names), int(len(cells) > usual / 2)) for cells in filled] or [(0, 0)]
    return max(scores), scores.index(max(scores))
