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


def _roberta() -> tuple[speed.Contenders, speed.Contenders]:
    """Its steps after `attach` and after `accelerate`. The README shows a CPU's."""
    attached = speed.model(read("cpu.csv"), "RoBERTa-base")[1]
    return attached, speed.model(read("accelerate.csv"), "RoBERTa-base", "Accelerated")[1]


def gains() -> str:
    """The README's opening claims."""
    resnet = speed.model(read("cpu.csv"), "ResNet-50")[1]
    ours, theirs = (speed.times_floor(resnet[name]) - 1 for name in ("ProbDropBlock", "torchvision"))
    accelerated, stock = (_roberta()[1][name] for name in ("accelerate", "stock"))
    return (
        f"- **Structured dropout costs little.** On a CPU, ProbDropBlock adds {ours:.0%} to a ResNet-50 "
        f"training step. torchvision's DropBlock adds {theirs:.0%}.\n"
        "- **Ordinary dropout gets cheaper too.** On a CPU, `accelerate` cuts a stock RoBERTa's step time by "
        f"{1 - speed.times_floor(accelerated):.0%}, and its peak memory by "
        f"{1 - speed.relative(accelerated, stock, 'peak_bytes'):.0%}."
    )


def _step(row: Row, stock: Row) -> tuple[str, str]:
    peaks = (f"{int(each['peak_bytes']) / 1e6:.0f} MB" for each in (row, stock))
    return figure(speed.times_floor(row)), " vs. ".join(peaks)


def _hardware(parts: dict[str, Row]) -> str:
    places = {part: row["hardware"] for part, row in parts.items()}
    if len(set(places.values())) == 1:
        return f"Everything was measured on {places.popitem()[1]}."
    return " ".join(f"{part} was measured on {place}." for part, place in places.items())


def text() -> str:
    rows, ours, time = source()
    stages = speed.by_workload(rows, "ResNet-50").values()
    own = [float(each[f"ProbDropBlock{ours}"][time]) for each in stages]
    peer = [float(each["torchvision"][time]) for each in stages]
    fused = f"ProbDropBlock, fused{ours}"
    tails = [float(each[fused][time]) for each in speed.by_workload(rows, "Tails").values()]
    resnet = speed.model(rows, "ResNet-50")[1]
    attached, accelerated = _roberta()
    attention = [row for row in attention_rows() if row["contender"] == "ProbDropBlock"]
    lines = [
        (
            "Forward plus backward",
            "Baseline",
            "Time relative to the baseline",
            "Peak memory vs. the baseline",
        ),
        ("---", "---", "--:", "--:"),
        ("ResNet-50 with ProbDropBlock", "Stock model", *_step(resnet["ProbDropBlock"], resnet["none"])),
        (
            "ResNet-50 with torchvision's DropBlock",
            "Stock model",
            *_step(resnet["torchvision"], resnet["none"]),
        ),
        (
            "RoBERTa-base with ProbDropBlock and `attention=True`",
            "Stock model",
            *_step(attached["ProbDropBlock, attention too"], attached["none"]),
        ),
        (
            "RoBERTa-base after `accelerate`",
            "Stock model",
            *_step(accelerated["accelerate"], accelerated["stock"]),
        ),
        ("ProbDropBlock alone, on ResNet-50's shapes", "`x * 2`", _span(own), ""),
        ("torchvision's DropBlock alone, on the same shapes", "`x * 2`", _span(peer), ""),
        ("ProbDropBlock fused with a ResNet block's add and ReLU", "The add and ReLU", _span(tails), ""),
        (
            "Attention with ProbDropBlock",
            "torch's attention with dropout",
            _span([float(row["times_torch"]) for row in attention]),
            "",
        ),
    ]
    table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    hardware = _hardware({"ResNet-50": rows[0], "RoBERTa": attached["none"], "Attention": attention[0]})
    return f"{table}\n\nLower is better. Peak memory excludes the weights. {hardware}"
