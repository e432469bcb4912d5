"""Reads a results file, and lays cells out as a table."""

import csv
from collections.abc import Iterable
from pathlib import Path

Row = dict[str, str]


FOLDER = Path(__file__).resolve().parents[1] / "results"


def machine(row: Row) -> str:
    return f"{row['hardware']}; {row['versions'].replace(' ', ', ').replace('=', ' ')}."


def read(name: str | Path) -> list[Row]:
    with (FOLDER / name).open(newline="") as file:
        return list(csv.DictReader(file))


def pivot(cells: Iterable[tuple[str, str, str]], corner: str = "") -> str:
    """A Markdown table, from each cell's row, column and text."""
    rows: dict[str, Row] = {}
    for row, column, text in cells:
        rows.setdefault(row, {})[column] = text
    fullest_first = sorted(rows.values(), key=len, reverse=True)
    columns = list(dict.fromkeys(column for texts in fullest_first for column in texts))
    lines = [[corner, *columns], ["---", *["--:"] * len(columns)]]
    lines += [[row, *(texts.get(column, "") for column in columns)] for row, texts in rows.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
