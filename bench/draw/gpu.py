"""Tables of what the GPU script measured. `python -m bench.draw.gpu FILE.csv` prints one file's."""

import sys
from collections.abc import Iterator
from pathlib import Path

from . import results
from .results import Row, pivot
from .speed import figure, model_table

FOLDER = "gpu"

_METHOD = """Measured on {machine} Each cell of a layer's table has three figures,
for forward plus backward in bfloat16 with a batch size of 256:

1. GPU time relative to the baseline. It is measured by replaying a CUDA graph on inputs that
   together are twice the size of the L2 cache.
2. Eager wall time relative to the baseline. This includes host overhead.
3. Memory bandwidth, as a percentage of what a large copy reaches. It counts only the bytes that must move.

Each of our kernels is checked against the reference before it is timed."""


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
    return pivot(_cells(rows, "device_times_floor", "times_floor", "share_of_bandwidth"))


def _of(rows: list[Row], *groups: str) -> list[Row]:
    return [row for row in rows if row["group"] in groups]


def has_plain_step(rows: list[Row]) -> bool:
    return any(row["contender"] == "none" for row in rows)


def _parts() -> Iterator[str]:
    """The method, and each table that has been measured, under its caption."""
    layers, models, compiled = (
        read("headline", "large", "layers"),
        read("resnet", "roberta"),
        read("compiled"),
    )
    headline, attention = read("headline"), _of(read("attention"), "attention")
    if anything := layers + models + compiled + attention:
        yield "## On a GPU"
        yield _METHOD.format(machine=results.machine(anything[0]))
    if stages := _of(headline, "ResNet-50"):
        yield from ("The layers alone, relative to `x * 2`:", _layers(stages))
    workloads = {row["workload"] for row in headline}
    if tails := [row for row in _of(layers, "Tails") if row["workload"] in workloads]:
        yield from ("The end of a residual block, relative to the add and the ReLU alone:", _layers(tails))
    if large := read("large"):
        yield from ("Tokens and large maps, relative to `x * 2`:", _layers(large))
    if has_plain_step(read("resnet")):
        yield "An eager ResNet-50 step, under autocast and in channels_last:"
        yield model_table(models, "ResNet-50")
    if has_plain_step(read("roberta")):
        yield "An eager RoBERTa-base step under autocast, relative to the stock model with its own dropout:"
        yield model_table(models, "RoBERTa-base")
    if has_plain_step(compiled):
        yield "A step under `torch.compile`, relative to a compiled step with no layer:"
        yield model_table(compiled, "ResNet-50", "Compiled models")
    if attention:
        yield "Attention's time, relative to torch's with `dropout_p=0.1`:"
        yield pivot(_cells(attention, "times_torch"))
    if causal := _of(read("attention"), "causal attention"):
        yield "Causal attention's time, relative to torch's with no dropout:"
        yield pivot(_cells(causal, "times_torch"))


def tables() -> dict[str, str]:
    return {"GPU": "\n\n".join(_parts())}


if __name__ == "__main__":
    (path,) = sys.argv[1:]
    measured = results.read(Path(path).absolute())
    print("Relative to the baseline: GPU time / eager wall time / share of the copy bandwidth")
    for group in dict.fromkeys(row["group"] for row in measured):
        print(f"\n{group}\n{_layers(_of(measured, group))}")
