"""The CPU's targets, each held against every result that it covers."""

from collections.abc import Callable, Iterator
from statistics import mean

from .results import pivot
from .speed import NAIVE, Contenders, figure, ratio, times_floor, workloads

# The text, the most that a ratio may be, and each case's ratio.
Target = tuple[str, float, dict[str, float]]

LAYERS = ("ProbDropBlock", "DropBlock")
SIZED = ("ResNet-50", "CIFAR", "Tokens and large maps", "Blocks and rates", "Ten times the size")


def _cases(
    measure: Callable[[Contenders, str], float],
    chosen: Callable[[str], bool] = bool,
    layers: tuple[str, ...] = LAYERS,
    groups: tuple[str, ...] = SIZED,
) -> dict[str, float]:
    return {
        f"{layer}, {workload}": measure(contenders, layer)
        for workload, contenders in workloads(*groups).items()
        for layer in layers
        if chosen(workload) and layer in contenders
    }


def _over(*others: str) -> Callable[[Contenders, str], float]:
    return lambda contenders, layer: ratio(contenders, layer, *others)


def _over_floor(contenders: Contenders, layer: str) -> float:
    return times_floor(contenders[layer])


def _over_block_4(ending: str) -> dict[str, float]:
    (base,) = (each for name, each in workloads("Blocks and rates").items() if name.endswith("B=4"))
    return _cases(
        lambda contenders, layer: times_floor(contenders[layer]) / times_floor(base[layer]),
        lambda name: name.endswith(ending),
    )


def _targets() -> Iterator[Target]:
    def of(*words: str) -> Callable[[str], bool]:
        return lambda name: all(word in name for word in words)

    resnet, salient = ("ResNet-50",), ("ProbDropBlock",)
    yield "float32, relative to `x * 2`", 2.5, _cases(_over_floor, of("float32"))
    yield (
        "ProbDropBlock on ResNet-50's shapes in float32, relative to `x * 2`",
        1.5,
        _cases(_over_floor, of("float32"), salient, resnet),
    )
    yield (
        "ProbDropBlock at 7x7 in bfloat16, relative to `x * 2`",
        2.5,
        _cases(_over_floor, of("bfloat16", "x7x7"), salient, resnet),
    )
    blocks = (*LAYERS, "BatchDropBlock")
    for dtype, limit in (("float32", 1.35), ("bfloat16", 1.9)):
        yield (
            f"Block layers on tokens in {dtype}, relative to `x * 2`",
            limit,
            _cases(_over_floor, of("tokens", dtype), blocks),
        )
    tails = _cases(_over_floor, of("float32"), ("ProbDropBlock, fused",), ("Tails",))
    yield (
        "Fused ProbDropBlock in float32, relative to the add and ReLU alone",
        1.3,
        {"the mean over ResNet-50's shapes": mean(tails.values())},
    )
    yield "Relative to `F.dropout`", 1, _cases(_over("F.dropout"))
    yield "Relative to the faster naive layer", 0.2, _cases(_over(*NAIVE))
    yield "Relative to torchvision", 0.2, _cases(_over("torchvision"), groups=("ResNet-50",))
    shared = _cases(_over("timm"), lambda name: "NCDHW" not in name, ("BatchDropBlock",))
    yield "BatchDropBlock relative to timm's default DropBlock", 1, shared
    tokens = ("AttentionDropout", "AttentionDropout, learning")
    yield "Attention Dropout relative to `x * 2`", 2, _cases(_over_floor, layers=tokens)
    yield (
        "Attention Dropout relative to the naive one",
        1,
        _cases(_over("naive Attention Dropout"), layers=tokens[:1]),
    )
    yield "Block size 31 relative to block size 4", 2, _over_block_4("B=31")
    yield "`p = 0.5` relative to `p = 0.1`", 2, _over_block_4("p=0.5")


def table() -> str:
    cells = []
    for text, limit, ratios in _targets():
        worst = max(ratios, key=ratios.__getitem__)
        cells += [
            (text, "Target, at most", str(limit)),
            (
                text,
                "Cases that meet it",
                f"{sum(each <= limit for each in ratios.values())} of {len(ratios)}",
            ),
            (text, "Worst ratio", figure(ratios[worst])),
            (text, "Worst case", worst),
        ]
    return pivot(cells, "Time")
