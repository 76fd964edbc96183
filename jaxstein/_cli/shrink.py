"""`jaxstein shrink`: `shrink_groups` for a file."""

import argparse
import itertools
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxstein._tables.api import check_options, shrink_groups
from jaxstein._tables.request import SCALES, Request
from jaxstein._tables.rules import DEFAULT, METHODS

_EXAMPLES = """examples:
  jaxstein shrink games.csv --group quarterback --value rating --weights attempts
  jaxstein shrink schools.csv --group school --value y --stderr se
  jaxstein shrink hospitals.csv --group hospital --successes deaths --trials cases
  jaxstein shrink season.xlsx --group player --wide"""


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog, parser.formatter_class = _EXAMPLES, argparse.RawDescriptionHelpFormatter
    parser.add_argument("file", help="a text table or an .xlsx workbook; - is standard input")
    one: dict[str, Any] = {"metavar": "COLUMN"}
    again: dict[str, Any] = one | {"action": "append", "default": []}
    many: dict[str, Any] = one | {"action": "extend", "default": [], "nargs": "+"}

    add = parser.add_argument_group("columns (separate several by commas)").add_argument
    add("--group", **again, help="whose row it is; without it, each row is a unit")
    add("--value", **again, help="what was observed")
    add("--stderr", **one, help="the value's standard error, or one number for all")
    add("--weights", **one, help="how much a row counts")
    add("--successes", **one, help="a count, in place of --value; the results are rates")
    add("--trials", **one, help="what it is out of, or one number for all (default: 1)")
    add(
        "--wide", action="store_true", help="every other column, or each --value, is an observation"
    )
    add("--adjust", **many, help="row-level case mix, to remove before units are compared")
    add("--covariates", **many, help="facts about a unit, to shrink towards a regression")
    add("--categorical", **many, help="those of the last two whose numbers are category codes")
    add("--truth", **one, help="each unit's true value, to score raw against shrunk")

    add = parser.add_argument_group("estimation").add_argument
    add("--method", choices=METHODS, default=DEFAULT, help="default: %(default)s")
    add("--level", type=float, default=0.95, help="of the intervals (default: %(default)s)")
    add(
        "--within-variance",
        type=_number_if_it_is,
        default="pooled",
        metavar="HOW",
        help="of a row about its unit's mean: pooled (the default), own, or a number",
    )
    add("--scale", choices=SCALES, help="for rates (default: arcsine, unless counts are small)")

    add = parser.add_argument_group("files").add_argument
    add(
        "--output",
        type=Path,
        metavar="FILE",
        help="a .csv, .tsv or .xlsx (default: standard output)",
    )
    add("--plot", type=Path, metavar="FILE", nargs="?", const=Path("shrink.png"), help="a picture")
    add("--sheet", help="of a workbook (default: the one that has the columns)")
    add("--decimal", choices=[".", ","], metavar="MARK", help=". or , where numbers do not show it")
    case: dict[str, Any] = {"dest": "match_case", "action": "store_const"}
    add("--match-case", **case, const=True, help="keep labels such as 'Lee' and 'LEE' apart")
    add("--ignore-case", **case, const=False, help="join even codes such as 'Aa' and 'AA'")
    add("--encoding", default="utf-8", help="of a text file (default: UTF-8)")


def shrink(options: argparse.Namespace) -> None:
    """Bad input ends with its message and status 1."""
    try:
        _run(options)
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        with suppress(BrokenPipeError):
            sys.stdout.close()
    except (ValueError, OSError, ImportError) as error:
        message = str(error)
        for name in Request._fields:
            message = message.replace(f"`{name}`", f"--{name.replace('_', '-')}")
        sys.exit(f"jaxstein shrink: {message}")


def _run(options: argparse.Namespace) -> None:
    from jaxstein._cli import writing
    from jaxstein._cli.opening import open_source
    from jaxstein._cli.table import read_table

    check_options(options.method, options.level)
    writing.check_destinations(options.file, options.output, options.plot)
    given = {name: getattr(options, name) for name in Request._fields}
    source = open_source(options.file, _names_in(given), options.sheet, options.encoding)
    given = _resolved(given, source.has)
    table, notes = read_table(source, Request.of(**given), options.decimal, options.match_case)
    if not given["group"]:
        given["group"] = "row" if "row" not in table else "row number"
        table[given["group"]] = range(1, len(table) + 1)
    result = shrink_groups(table, **given, method=options.method, level=options.level)
    with ThreadPoolExecutor(1) as pool:  # SURE compiles while the table is written.
        summary = pool.submit(result.summary)
        if options.plot:
            writing.write_plot(result, options.plot)
        writing.write_table(result.to_frame(), options.output)
    plotted = [f"The plot is in {options.plot}."] * bool(options.plot)
    print(*notes, summary.result(), *plotted, sep="\n", file=sys.stderr)


def _names_in(given: dict[str, Any]) -> list[str]:
    """All that may be a column's name, before the header shows which commas separate names."""
    lists = [words for words in given.values() if isinstance(words, list)]
    singles = [given[name] for name in ("stderr", "weights", "successes", "trials", "truth")]
    words = list(filter(None, itertools.chain(*lists, singles)))
    return words + ",".join(words).split(",")


def _resolved(given: dict[str, Any], is_column: Callable[[str], bool]) -> dict[str, Any]:
    """A word that names no column is several names, or a number."""
    given = dict(given)
    for name, words in given.items():
        if isinstance(words, list):
            parts = ([word] if is_column(word) else word.split(",") for word in words)
            given[name] = list(itertools.chain(*parts))
        elif name in ("stderr", "trials") and words and not is_column(words):
            given[name] = _number_if_it_is(words)
    return given


def _number_if_it_is(word: str) -> float | str:
    try:
        return float(word)
    except ValueError:
        return word
