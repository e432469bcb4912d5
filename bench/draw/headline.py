"""The README's figures."""

from . import gpu, speed
from .results import Row, read
from .speed import Contenders, figure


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


def _step(contenders: Contenders, name: str) -> str:
    row = contenders[name]
    return f"{float(row['median_ms']):.0f} ms ({figure(speed.times_floor(row))}x) and {int(row['peak_bytes']) / 1e6:.0f} MB"


def text() -> str:
    rows, ours, time = source()
    stages = speed.by_workload(rows, "ResNet-50").values()
    own = [float(each[f"ProbDropBlock{ours}"][time]) for each in stages]
    peer = [float(each["torchvision"][time]) for each in stages]
    tails = [float(each[f"ProbDropBlock, fused{ours}"][time]) for each in speed.by_workload(rows, "Tails").values()]
    workload, steps = speed.model(rows, "ResNet-50")
    attention = [row for row in attention_rows() if row["contender"] == "ProbDropBlock"]
    lines = [
        f"| ProbDropBlock, forward plus backward, on {rows[0]['hardware']} | |",
        "| --- | --- |",
        f"| On ResNet-50's shapes | **{_span([b / a for a, b in zip(own, peer, strict=True)])} times as fast as "
        f"torchvision's DropBlock**, and {_span(own)} times the time of `x * 2` |",
        f"| Fused with a block's add and ReLU | {_span(tails)} times the time of those two alone |",
        f"| A training step of {workload}, and its peak memory | **{_step(steps, 'ProbDropBlock')}** with 16 layers. "
        f"With none, {_step(steps, 'none')}. With torchvision's, {_step(steps, 'torchvision')}. |",
        f"| Inside attention, on {attention[0]['hardware'].partition(',')[0]} | "
        f"{_span([1 / float(row['times_torch']) for row in attention])} times as fast as torch's with dropout, "
        f"saving {_span([float(row['saved_bits']) for row in attention])} bits a probability |",
    ]
    return "\n".join(lines)
