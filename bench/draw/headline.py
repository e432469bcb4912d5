"""The README's figures."""

from . import gpu, speed
from .results import Row, read
from .speed import figure


def _span(values: list[float]) -> str:
    return f"{figure(min(values))} to {figure(max(values))}"


def source() -> tuple[list[Row], str, str]:
    """The rows of the best hardware that has been measured, the suffix of our names, and the time to show."""
    if gpu.read("headline") and gpu.read("resnet"):
        return gpu.read("headline", "resnet"), " (triton)", "device_times_floor"
    return read("cpu.csv"), "", "times_floor"


def attention_rows() -> list[Row]:
    rows = gpu.read("attention") or read("attention_cpu.csv")
    return [row for row in rows if row["group"] == "attention"]


def _peak(row: Row) -> str:
    return f"{int(row['peak_bytes']) / 1e6:.0f} MB"


def _step(row: Row) -> str:
    return f"{figure(speed.times_floor(row))} times as long, and {_peak(row)}"


def text() -> str:
    rows, ours, time = source()
    stages = speed.by_workload(rows, "ResNet-50").values()
    own = [float(each[f"ProbDropBlock{ours}"][time]) for each in stages]
    speedups = [float(each["torchvision"][time]) / mine for each, mine in zip(stages, own, strict=True)]
    fused = f"ProbDropBlock, fused{ours}"
    tails = [float(each[fused][time]) for each in speed.by_workload(rows, "Tails").values()]
    workload, steps = speed.model(rows, "ResNet-50")
    attention = [row for row in attention_rows() if row["contender"] == "ProbDropBlock"]
    cells = {
        "Alone, on ResNet-50's shapes": (
            f"**{_span(speedups)} times as fast as torchvision's DropBlock.** "
            f"It takes {_span(own)} times as long as `x * 2`."
        ),
        "Fused with a block's add and ReLU": f"{_span(tails)} times as long as those two alone",
        f"A step of {workload}, and its peak memory": (
            f"With no layer, {float(steps['none']['median_ms']):.0f} ms and {_peak(steps['none'])}. "
            f"With 16 of ours, **{_step(steps['ProbDropBlock'])}**. "
            f"With torchvision's, {_step(steps['torchvision'])}."
        ),
        f"Inside attention, on {attention[0]['hardware'].partition(',')[0]}": (
            f"{_span([1 / float(row['times_torch']) for row in attention])} times as fast as torch's with "
            f"dropout. It keeps {_span([float(row['saved_bits']) for row in attention])} bits a probability."
        ),
    }
    head = [f"| ProbDropBlock, forward plus backward, on {rows[0]['hardware']} | |", "| --- | --- |"]
    return "\n".join(head + [f"| {name} | {cell} |" for name, cell in cells.items()])
