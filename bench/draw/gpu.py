"""Tables of what the GPU script measured. `python -m bench.draw.gpu FILE.csv` prints one file's."""

import sys
from collections.abc import Iterator
from pathlib import Path

from . import results
from .results import Row, pivot
from .speed import figure, model_table

FOLDER = "gpu"

_NOTHING = "Not measured yet."


def read(*names: str) -> list[Row]:
    """The rows of those of the script's files that there are."""
    paths = [results.FOLDER / FOLDER / f"{name}.csv" for name in names]
    return [row for path in paths if path.exists() for row in results.read(path)]


def _cells(rows: list[Row], *columns: str) -> Iterator[tuple[str, str, str]]:
    for row in rows:
        texts = [
            f"{float(row[column]):.0%}" if column.startswith("share") else figure(float(row[column]))
            for column in columns
            if row.get(column)
        ]
        yield row["workload"].partition(" B=")[0], row["contender"], " / ".join(texts)


def _layers(rows: list[Row]) -> str:
    cells = _cells(rows, "device_times_floor", "times_floor", "share_of_bandwidth")
    return pivot(cells) if rows else _NOTHING


def _of(rows: list[Row], *groups: str) -> list[Row]:
    return [row for row in rows if row["group"] in groups]


def has_plain_step(rows: list[Row]) -> bool:
    return any(row["contender"] == "none" for row in rows)


def tables() -> dict[str, str]:
    layers, models, compiled = read("headline", "layers"), read("resnet", "models"), read("compiled")
    headline = {row["workload"] for row in read("headline")}
    stages = [row for row in read("headline") if row["group"] == "ResNet-50"]
    attention = _of(read("attention"), "attention")
    anything = layers + models + attention
    return {
        "GPU machine": results.machine(anything[0]) if anything else "**Nothing has been timed on a GPU.**",
        "GPU layers": _layers(stages),
        "GPU tails": _layers([row for row in _of(layers, "Tails") if row["workload"] in headline]),
        "GPU step": model_table(models, "ResNet-50") if has_plain_step(read("resnet")) else _NOTHING,
        "GPU compiled step": model_table(compiled, "ResNet-50", "Compiled models")
        if has_plain_step(compiled)
        else _NOTHING,
        "GPU attention": pivot(_cells(attention, "times_torch")) if attention else _NOTHING,
    }


if __name__ == "__main__":
    (path,) = sys.argv[1:]
    measured = results.read(Path(path).absolute())
    print("Over the floor: the device's time / eager wall time / share of the copy bandwidth")
    for group in dict.fromkeys(row["group"] for row in measured):
        print(f"\n{group}\n{_layers(_of(measured, group))}")
