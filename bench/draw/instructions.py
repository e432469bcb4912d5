"""Tables of what the GPU kernels would issue."""

import re

from .results import Row, pivot, read


def _table(rows: list[Row]) -> str:
    cells = []
    for row in rows:
        workload, backend = row["workload"], {"triton": "Triton", "cuda": "CUDA"}[row["backend"]]
        cells.append(
            (
                workload,
                f"{backend} {row['direction'].replace('add_relu', 'with add and ReLU')}",
                row["instructions_an_element"],
            )
        )
        if row["direction"] == "forward":
            cells += [(workload, column, row[column]) for column in ("launches", "registers", "coalescing")]
    merged: dict[tuple[str, str], list[str]] = {}
    for workload, column, text in sorted(cells, key=lambda cell: cell[1].islower()):
        merged.setdefault((workload, column[0].upper() + column[1:]), []).append(text)
    return pivot((*place, " / ".join(texts)) for place, texts in merged.items())


def _tails(rows: list[Row]) -> str:
    columns = {
        "bytes_an_element": "Bytes per element",
        "use_of_64_bytes": "Use of 64-byte segments",
        "barriers": "Barriers",
        "warps_an_sm": "Warps per SM",
        "waves": "Waves",
    }
    tails = [row for row in rows if (row["backend"], row["direction"]) == ("triton", "add_relu")]
    return pivot((row["workload"], title, row[name]) for row in tails for name, title in columns.items())


def _totals(rows: list[Row], workloads: str) -> str:
    columns = {
        "launches": "Launches",
        "instructions_an_element": "Instructions per element",
        "bytes_an_element": "Bytes per element",
        "waves": "Waves",
    }
    chosen = (row for row in rows if re.search(workloads, row["workload"]))
    return pivot(
        (f"{row['workload'].removesuffix(' B=5')}, {row['backend']}, {row['direction']}", title, row[name])
        for row in chosen
        for name, title in columns.items()
    )


def tables() -> dict[str, str]:
    rows = read("instructions.csv")
    shown = [row for row in rows if "bfloat16" in row["workload"] and row["group"] == "ResNet-50"]
    return {
        "compilers": "; ".join(dict.fromkeys(row["compiler"] for row in rows))
        + f". The largest register spill is {max(int(row['spilled_bytes']) for row in rows)} bytes.",
        "instructions": _table(shown),
        "sequences": _totals(rows, "(tokens|attention|x64) bfloat16"),
        "large planes": _totals(
            [row for row in rows if (row["backend"], row["direction"]) == ("triton", "forward")],
            r"x(80|160|512|64x64) (NC|channels_last)\w* bfloat16",
        ),
        "counted tails": _tails(shown),
    }
