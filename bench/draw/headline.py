"""The README's figures."""

from . import gpu, speed
from .results import Row, read
from .speed import figure

# Those that the README's table or chart shows.
PEERS = ("naive", "torchvision")
STEPS = ("none", "ProbDropBlock", "ProbDropBlock, fuse=False", "torchvision")
ATTENTIONS = ("torch, no dropout", "ProbDropBlock", "torch, dropout_p=0.1")


def _span(values: list[float]) -> str:
    return f"{figure(min(values))} to {figure(max(values))}"


def _lacks(rows: list[Row], group: str, names: tuple[str, ...]) -> list[str]:
    workloads = speed.by_workload(rows, group) or {group: {}}
    return [
        f"{name} on {workload}" for workload, had in workloads.items() for name in names if name not in had
    ]


def layers_lacking() -> list[str]:
    """A step of the GPU script can fail or be cut short. A headline from the rest would hide that."""
    rows = gpu.read("headline", "resnet")
    return [
        *_lacks(rows, "ResNet-50", ("ProbDropBlock (triton)", *PEERS)),
        *_lacks(rows, "Tails", ("ProbDropBlock, fused (triton)",)),
        *_lacks(rows, "Models", STEPS),
    ]


def attention_lacking() -> list[str]:
    return _lacks(gpu.read("attention"), "attention", ATTENTIONS)


def source() -> tuple[list[Row], str, str]:
    """The rows of the best hardware that was measured in full, our names' suffix, and the time to show."""
    if layers_lacking():
        return read("cpu.csv"), "", "times_floor"
    return gpu.read("headline", "resnet"), " (triton)", "device_times_floor"


def attention_rows() -> list[Row]:
    rows = read("attention_cpu.csv") if attention_lacking() else gpu.read("attention")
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
