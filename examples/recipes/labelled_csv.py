"""Reads a user's CSV file of labelled texts. Each error names the line or the column, and the cure."""

import csv
import io
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import charset_normalizer

# What spreadsheets and data frames write for a missing value.
NO_VALUE = re.compile(r"|n/a|nan|null|#.*[!?]|#n/a")


class Example(NamedTuple):
    line: int
    text: str
    label: str


def tidy(cell: str) -> str:
    return " ".join(unicodedata.normalize("NFC", cell).split())


def decode(path: Path, encoding: str | None) -> str:
    """UTF-8 if it is valid as that. Otherwise wider Unicode, or what Excel writes in western countries."""
    content = path.read_bytes()
    try:
        return content.decode(encoding or "utf_8")
    except (UnicodeError, LookupError) as error:
        if encoding:
            raise ValueError(f"it is not text in {encoding} ({error}); pass another --encoding") from None
    guess = charset_normalizer.from_bytes(content, cp_isolation=["utf_16", "utf_32", "cp1252"]).best()
    if guess is None:
        raise ValueError("it is not text in Unicode or cp1252; save it as CSV, or pass --encoding")
    print(f"{path} is not UTF-8, so it is read as {guess.encoding}; --encoding changes that", file=sys.stderr)
    return str(guess)


def parse(content: str, separator: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, and the line on which it starts."""
    reader = csv.reader(
        io.StringIO(content, newline=""), delimiter=separator, skipinitialspace=True, strict=strict
    )
    line = 1
    try:
        for row in reader:
            if any(cells := [tidy(cell) for cell in row]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f'line {line}: {error}; quote the whole text, and write a quote in it as ""'
        ) from None


def find_header(content: str, columns: list[str]) -> tuple[str, int, list[str]]:
    """The separator, line and names of the row that has the columns. A title may stand above it."""
    top = "".join(content.splitlines(keepends=True)[:20])
    rows = [
        (separator, line, [cell.casefold() for cell in cells])
        for separator in ",;\t|"
        for line, cells in parse(top, separator, strict=False)
    ]
    if not rows:
        raise ValueError(f"it is empty; give it a header with {columns}, and a row for each text")
    separator, line, names = max(rows, key=lambda row: (len({*columns} & {*row[2]}), -row[1], len(row[2])))
    for column, option in zip(columns, ("--text-column", "--label-column"), strict=True):
        if names.count(column) != 1:
            problem = "is there twice" if column in names else "is missing"
            raise ValueError(
                f"column {column!r} {problem}: line {line} has {names}; choose one with {option}"
            )
    return separator, line, names


def read_examples(content: str, text_column: str, label_column: str) -> list[Example]:
    columns = [tidy(text_column).casefold(), tidy(label_column).casefold()]
    content = content.replace("\N{BYTE ORDER MARK}", "")  # files that were joined have one each
    separator, header_line, names = find_header(content, columns)
    examples = []
    for line, cells in parse(content, separator, strict=True):
        if line <= header_line:
            continue
        if {*columns} <= {cell.casefold() for cell in cells}:  # the header again, perhaps in another order
            names = [cell.casefold() for cell in cells]
            continue
        width = max(index for index, name in enumerate(names) if name) + 1
        if any(cells[width:]):
            raise ValueError(
                f"line {line} has more fields than the header; quote a text that holds {separator!r}"
            )
        row = dict(zip(names, cells, strict=False))
        text, label = (row.get(column, "") for column in columns)
        if NO_VALUE.fullmatch(label.casefold()):
            raise ValueError(
                f"line {line} has the label {label!r}, which is no class; fill it in or remove the row"
            )
        if not text:
            raise ValueError(f"line {line} has no text; fill it in or remove the row")
        examples.append(Example(line, text, class_of(label)))
    return examples


def class_of(label: str) -> str:
    """Case does not tell classes apart, nor does the way in which a spreadsheet writes a number."""
    label = unicodedata.normalize("NFKC", tidy(label)).casefold()
    if re.fullmatch(r"-?\d+([.,]0+|(\.\d+)?e\+\d+)", label):
        return f"{float(label.replace(',', '.')):.15g}"
    return label


def check_labels(examples: list[Example], allowed: list[str] | None) -> list[str]:
    """Returns the classes."""
    counts = Counter(example.label for example in examples)
    for line, _, label in examples:
        if allowed and label not in map(class_of, allowed):
            raise ValueError(f"line {line} has the label {label!r}; use one of {allowed}")
        if counts[label] == 1:
            raise ValueError(
                f"only line {line} has the label {label!r}; correct it, or add more texts with it"
            )
    if len(counts) < 2:
        raise ValueError(f"its labels are {sorted(counts)}; give it texts of two classes or more")
    return sorted(counts)
