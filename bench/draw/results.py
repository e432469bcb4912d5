"""Reads a results file, and lays cells out as a table."""

from collections.abc import Iterable
from pathlib import Path

import pandas as pd

Row = dict[str, str]


FOLDER = Path(__file__).resolve().parents[1] / "results"

# What the tables call those contenders whose names in the results need explaining.
LABELS = {
    "none": "Stock model",
    "ProbDropBlock, attention too": "ProbDropBlock, attention=True",
    "timm, a mask a channel": "timm, one mask per channel",
    "ProbDropBlock, plain steps": "ProbDropBlock, unfused",
    "Plain": "No dropout in attention",
}


def machine(row: Row) -> str:
    return f"{row['hardware']}; {row['versions'].replace(' ', ', ').replace('=', ' ')}."


def read(name: str | Path) -> list[Row]:
    return pd.read_csv(FOLDER / name, dtype=str, keep_default_na=False).to_dict("records")


def pivot(cells: Iterable[tuple[str, str, str]], corner: str = "") -> str:
    """A Markdown table, from each cell's row, column and text. Columns are in the fullest row's order."""
    frame = pd.DataFrame(cells, columns=["row", "column", "text"]).replace(LABELS)
    table = frame.pivot_table("text", "row", "column", aggfunc="last", sort=False)
    fullest = frame[frame.row == table.count(axis=1).idxmax()]
    table = table[pd.concat([fullest, frame]).column.unique()].fillna("").rename_axis(index=corner)
    return table.to_markdown(disable_numparse=True, colalign=["left", *["right"] * table.shape[1]])
