"""Tables of time and memory."""

from collections.abc import Iterator

from .results import Row, pivot, read

Contenders = dict[str, Row]

FLOOR = "x * 2"
NAIVE = ("naive", "naive, compiled")


def workloads(*groups: str) -> dict[str, Contenders]:
    """Those of the groups, or else of every group of single layers."""
    found: dict[str, Contenders] = {}
    for row in read("cpu.csv"):
        if row["group"] in groups if groups else row["group"] != "Models":
            found.setdefault(row["workload"], {})[row["contender"].removesuffix(" (cpu)")] = row
    return found


def times_floor(row: Row) -> float:
    return float(row["times_floor"])


def ratio(contenders: Contenders, name: str, *others: str) -> float:
    """The time of `name` over that of the fastest of `others`."""
    return float(contenders[name]["median_ms"]) / min(float(contenders[each]["median_ms"]) for each in others)


def figure(value: float) -> str:
    return f"{value:.2f}" if value < 3 else f"{value:.1f}" if value < 30 else f"{value:.0f}"


def _layers(*groups: str) -> Iterator[tuple[str, str, str]]:
    def order(workload: str) -> tuple[object, ...]:
        shape, form, dtype, block = workload.split()[:4]
        return dtype == "bfloat16", form, [int(each) for each in shape.split("x")], int(block[2:]), workload

    for workload, contenders in sorted(workloads(*groups).items(), key=lambda item: order(item[0])):
        yield workload, "Floor, ms", f"{float(contenders[FLOOR]['median_ms']):.3g}"
        for name, row in contenders.items():
            if name != FLOOR and "Attention" not in name:
                yield workload, name, figure(times_floor(row))


def _memory() -> Iterator[tuple[str, str, str]]:
    contenders = next(iter(workloads("ResNet-50").values()))
    for name, row in contenders.items():
        yield (
            name,
            "Peak, over the floor's",
            figure(int(row["peak_bytes"]) / int(contenders[FLOOR]["peak_bytes"])),
        )
        yield name, "Kept for backward, bits an element", row["saved_bits_an_element"]


def _model(name: str) -> str:
    ((workload, contenders),) = (item for item in workloads("Models").items() if item[0].startswith(name))
    cells = (
        (contender, column, text)
        for contender, row in contenders.items()
        for column, text in [
            ("Step, ms", f"{float(row['median_ms']):.0f}"),
            ("Over the step with none", figure(times_floor(row))),
            ("Peak, MB", f"{int(row['peak_bytes']) / 1e6:.0f}"),
        ]
    )
    return pivot(cells, workload)


def tables() -> dict[str, str]:
    first = read("cpu.csv")[0]
    return {
        "machine": f"{first['hardware']}; {first['versions'].replace(' ', ', ').replace('=', ' ')}.",
        **{group: pivot(_layers(group)) for group in ("ResNet-50", "CIFAR", "Tokens and large maps")},
        "scaling": pivot(_layers("Blocks and rates", "Ten times the size", "Tiny")),
        "Attention Dropout": pivot(
            (workload.partition(" B=")[0], name, figure(times_floor(row)))
            for workload, contenders in workloads().items()
            for name, row in contenders.items()
            if "Attention" in name
        ),
        "memory": pivot(_memory(), next(iter(workloads("ResNet-50")))),
        **{f"{name} step": _model(name) for name in ("ResNet-50", "RoBERTa-base")},
    }
