"""Reads a user's CSV file of labelled texts. Each error names the line or the column, and the cure."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

from .text_files import folded, tidy

SEPARATORS = ",;\t|"
# What spreadsheets and data frames write for a missing value.
NO_VALUE = re.compile(r"|n/a|<na>|nan|null|\\n|#.*[!?]|#n/a")
# 1.0, 1,00 and 1.5E+03. Three zeros may be thousands, so 1,000 and 1.000 are not read as numbers.
RESPELLED_NUMBER = re.compile(r"-?\d+([.,](?!000$)0+|(\.\d+)?e\+\d{1,2})")
NUMBER = re.compile(r"[-+]?\d+([.,]\d+)*")
QUOTING = 'quote the whole text, and write a quote in it as ""'

csv.field_size_limit(2**31 - 1)


class Row(NamedTuple):
    line: int  # on which it starts
    names: list[str]  # of the columns, in the last header above it
    cells: list[str]

    def cell(self, name: str) -> str:
        return tidy(dict(zip(self.names, self.cells, strict=False)).get(name, ""))


class Example(NamedTuple):
    line: int
    text: str
    label: str


def read_examples(lines: list[str], text_column: str, label_column: str) -> list[Example]:
    columns = folded(text_column), folded(label_column)
    start = _header_index(lines, columns)
    separator = csv.Sniffer().sniff(lines[start], SEPARATORS).delimiter
    rows = list(_rows(lines, start, separator, columns))
    labels = {class_of(row.cell(columns[1])) for row in rows}
    for row in rows:
        _check_quotes(row, separator, columns[1], labels)
    return [_example(row, separator, columns) for row in rows]


def _header_index(lines: list[str], columns: tuple[str, str]) -> int:
    """The first line on which both names stand as whole cells. A title may be above it."""
    cells = [
        re.compile(rf'(^|[{SEPARATORS}])[ "]*{re.escape(name)}[ "]*([{SEPARATORS}]|$)') for name in columns
    ]
    for index, line in enumerate(lines):
        if all(cell.search(folded(line.replace("\t", ","))) for cell in cells):
            return index
    if not (first := next(filter(str.strip, lines), None)):
        raise ValueError(f"it is empty; give it a header with {list(columns)}, and a row for each text")
    raise ValueError(
        f"no line has the columns {columns[0]!r} and {columns[1]!r}, and the first is {first[:100]!r}; "
        "name its columns with --text-column and --label-column"
    )


def _rows(lines: list[str], start: int, separator: str, columns: tuple[str, str]) -> Iterator[Row]:
    """Each row that is neither empty nor a header. Files that were joined have several headers."""
    reader = csv.reader(
        (f"{line}\n" for line in lines[start:]), delimiter=separator, skipinitialspace=True, strict=True
    )
    names, line = None, start + 1
    try:
        for cells in reader:
            if {*columns} <= {*map(folded, cells)}:
                names = list(map(folded, cells))
                if twice := [column for column in columns if names.count(column) > 1]:
                    raise ValueError(f"column {twice[0]!r} is there twice, on line {line}; rename one")
            elif names is None:
                raise ValueError(f"the header, line {line}, has several of {SEPARATORS!r}; keep one of them")
            elif any(map(str.strip, cells)):
                yield Row(line, names, cells)
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line}: {error}; {QUOTING}") from None


def _check_quotes(row: Row, separator: str, label_column: str, labels: set[str]) -> None:
    """Two stray quotes make one cell of all between them. Its lines then still have the shape of rows."""
    lines = [line.split(separator) for line in separator.join(row.cells).split("\n")]
    place = row.names.index(label_column)
    places = (place, place - len(row.names))  # from either end, since a text may hold the separator
    whole_rows = [
        cells
        for cells in lines
        if len(cells) >= len(row.names) and any(class_of(cells[each]) in labels for each in places)
    ]
    if len(whole_rows) > 1 and all(len(cells) > 1 for cells in lines if any(cells)):
        raise ValueError(
            f"a quote on line {row.line} is closed only on line {row.line + len(lines) - 1}, "
            f"which makes one row of several; {QUOTING}"
        )


def _example(row: Row, separator: str, columns: tuple[str, str]) -> Example:
    width = max(index for index, name in enumerate(row.names) if name) + 1
    if any(map(str.strip, row.cells[width:])):
        raise ValueError(
            f"line {row.line} has more fields than the header; quote a text that holds {separator!r}"
        )
    text, label = map(row.cell, columns)
    if NO_VALUE.fullmatch(folded(label)):
        raise ValueError(
            f"line {row.line} has the label {label!r}, which is no class; fill it in or remove the row"
        )
    if not text:
        raise ValueError(f"line {row.line} has no text; fill it in or remove the row")
    return Example(row.line, text, class_of(label))


def class_of(label: str) -> str:
    """Case does not tell classes apart, nor does the way in which a spreadsheet writes a number."""
    label = folded(label)
    if RESPELLED_NUMBER.fullmatch(label):
        return f"{Decimal(label.replace(',', '.')).normalize():f}"
    return label


def check_labels(examples: list[Example], allowed: list[str] | None) -> list[str]:
    """Returns the classes."""
    counts = Counter(example.label for example in examples)
    are_numbers = sum(bool(NUMBER.fullmatch(label)) for label in counts) >= 2
    for line, _, label in examples:
        if allowed and label not in map(class_of, allowed):
            raise ValueError(f"line {line} has the label {label!r}; use one of {allowed}")
        if counts[label] == 1:
            raise ValueError(
                f"only line {line} has the label {label!r}; correct it, or add more texts with it"
            )
        # R writes NA for a missing value, and other programs a dot or a word. Each may also be a class.
        if not allowed and (label == "na" or (are_numbers and not re.search(r"\d", label))):
            raise ValueError(
                f"line {line} has the label {label!r}, which may mark a missing value; fill it in or remove "
                "the row, or list all the classes with --labels"
            )
    if len(counts) < 2:
        raise ValueError(f"its labels are {sorted(counts)}; give it texts of two classes or more")
    return sorted(counts)
