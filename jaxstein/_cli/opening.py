"""Choose how a file is read, by its name."""

import sys
from collections.abc import Sequence
from pathlib import Path

from jaxstein._cli.cells import cleaned
from jaxstein._cli.source import Source
from jaxstein._cli.text import Text
from jaxstein._cli.workbook import Workbook
from jaxstein._tables.columns import folded


def open_source(name: str, wanted: Sequence[str], sheet: str | None, encoding: str) -> Source:
    data = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    names = {folded(cleaned(word)) for word in wanted}
    if not data:
        raise ValueError(f"{name} is empty.")
    if (suffix := Path(name).suffix.lower()) in (".xlsx", ".xlsm"):
        return Workbook.of(data, names, sheet)
    if suffix in (".xls", ".ods", ".numbers", ".parquet", ".gz", ".zip"):
        raise ValueError(f"{suffix} files cannot be read. Save the table as .xlsx or .csv.")
    if sheet is not None:
        raise ValueError(f"--sheet is for .xlsx workbooks, and {name} is read as text.")
    return Text.of(data, names, encoding)
