"""Finds the header of a CSV or TSV file, above which a title or notes may stand.

The header is known by the names in it: those that the user has given, or else the usual ones.

    Support tickets, exported 3 May     <- a title, with no known name
    question;answer;agent               <- the header, with two
    Where is my parcel?;On its way.;Ann

A row of data may hold such a word too. So a later line is taken only if the lines above it cannot be the rows of a
table, or if it has several names and they have none.
"""

import csv
import itertools
from collections.abc import Collection, Iterable
from typing import NamedTuple

from optforge.data.field_names import USUAL_NAMES

_LINES_SEARCHED = 100
_LONGEST_HEADER = 2**16  # characters


class Header(NamedTuple):
    """The line with a table's column names."""

    lines_above: int
    text: str
    separator: str
    title: str | None  # the first line above it that holds text


def find_header(lines: Iterable[str], is_tsv: bool, named: Collection[str]) -> Header:
    """Returns the header, which has all the columns that the user has `named`.

    If no line has a known name, the header is the first line that holds anything.
    """
    required = {name.strip().casefold() for name in named}
    declared_separator = None
    best = None
    most_names_above = 0
    widest_above = 0
    for number, line in enumerate(lines):
        if best and number >= best.lines_above + _LINES_SEARCHED:
            break
        if best is None and line.lower().startswith("sep="):  # This is Excel's way to name the separator.
            declared_separator = line[4:5]
            continue
        separator = declared_separator or _separator_of(line, is_tsv)
        cells = [cell for cell in as_heading(_cells(line, separator)) if cell]
        if not cells:
            continue

        if required:
            is_certain = required <= set(cells)
            is_better = is_certain
        else:
            names = len(USUAL_NAMES.intersection(cells))
            is_single_column = len(cells) == widest_above == 1
            has_first_names = not most_names_above and (names > 1 or is_single_column)
            is_better = names > most_names_above and (len(cells) > widest_above or has_first_names)
            is_certain = names > 1
            most_names_above = max(most_names_above, names)
        widest_above = max(widest_above, len(cells))

        if best is None:
            best = Header(number, line, separator, title=None)
        elif is_better:
            best = Header(number, line, separator, title=best.title or best.text)
        if best.lines_above == number and is_certain:
            break
    return best or Header(0, "", ",", title=None)


def as_heading(row: Iterable[str]) -> list[str]:
    """Returns a row's cells in the form in which column names are compared."""
    return [cell.strip('\ufeff" ').casefold() for cell in row]


def _separator_of(line: str, is_tsv: bool) -> str:
    if is_tsv and "\t" in line:
        return "\t"
    candidates = "\t,;|" if is_tsv else ",;\t|"  # The first wins a tie.
    return max(candidates, key=line.count)


def _cells(line: str, separator: str) -> Iterable[str]:
    reader = csv.reader([line[:_LONGEST_HEADER].strip("\r\n")], delimiter=separator, skipinitialspace=True)
    return itertools.chain.from_iterable(reader)
