"""Redraws the tables of docs/benchmarks.md from the CSV files in bench/results: `python -m bench.tables`."""

import csv
import re
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs/benchmarks.md"


def _read(name: str) -> list[dict[str, str]]:
    with (ROOT / "bench/results" / name).open(newline="") as file:
        return list(csv.DictReader(file))


def _pivot(cells: Iterable[tuple[str, str, str]]) -> str:
    """A Markdown table, from each cell's row, column and text."""
    rows: dict[str, dict[str, str]] = {}
    for row, column, text in cells:
        rows.setdefault(row, {})[column] = text
    columns = list(next(iter(rows.values())))
    lines = [["", *columns], ["---", *["--:"] * len(columns)]]
    lines += [[row, *(texts[column] for column in columns)] for row, texts in rows.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def tables() -> dict[str, str]:
    speed = [row | {"contender": row["contender"].removesuffix(" (cpu)")} for row in _read("cpu.csv")]
    median = {(row["workload"], row["contender"]): float(row["median_ms"]) for row in speed}
    first = [row for row in speed if row["workload"] == "32x256x56x56 NCHW float32"]
    return {
        "machine": f"{speed[0]['hardware']}; {speed[0]['versions'].replace(' ', ', ').replace('=', ' ')}.",
        "time": _pivot(
            (row["workload"], f"`{row['contender']}`", f"{float(row['median_ms']):.1f}") for row in speed
        ),
        "ratios": _pivot(
            (row["workload"], column, text)
            for row in speed
            if row["contender"] == "ProbDropBlock"
            for column, text in [
                ("Multiple of `x * 2`", f"{float(row['times_floor']):.1f}"),
                *(
                    (
                        f"Speed-up over {peer}",
                        f"{median[row['workload'], peer] / float(row['median_ms']):.1f}",
                    )
                    for peer in ("torchvision", "timm", "naive, compiled", "F.dropout")
                ),
            ]
        ),
        "memory": _pivot(
            (f"`{row['contender']}`", column, text)
            for row in first
            for column, text in [
                ("Peak, MB", f"{int(row['peak_bytes']) / 1e6:.0f}"),
                ("Kept for backward, bits an element", row["saved_bits_an_element"]),
            ]
        ),
        "instructions": _pivot(
            (row["workload"].partition("x")[2], f"{direction} {column}", row[field])
            for row in _read("instructions.csv")
            for direction in ["Forward" if row["kernel"] == "fused_kernel" else "Backward"]
            for column, field in [("instructions", "instructions_an_element"), ("registers", "registers")]
        ),
    }


def redrawn() -> str:
    drawn = tables()
    return re.sub(
        r"(?s)(<!-- (\w+) -->\n).*?(<!-- end -->)",
        lambda found: f"{found[1]}\n{drawn[found[2]]}\n\n{found[3]}",
        PAGE.read_text(),
    )


if __name__ == "__main__":
    PAGE.write_text(redrawn())
