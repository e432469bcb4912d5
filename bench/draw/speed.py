"""Tables of time and memory on a CPU."""

from collections.abc import Callable, Iterator

from .results import Row, machine, pivot, read

Contenders = dict[str, Row]

FLOOR = "x * 2"
PLAIN_TAIL = "add and ReLU"
NAIVE = ("naive", "naive, compiled")


def by_workload(rows: list[Row], *groups: str) -> dict[str, Contenders]:
    """Those of the groups, or else of every group of single layers."""
    found: dict[str, Contenders] = {}
    for row in rows:
        if row["group"] in groups if groups else row["group"] not in ("Models", "Tails"):
            found.setdefault(row["workload"], {})[row["contender"].removesuffix(" (cpu)")] = row
    return found


def workloads(*groups: str) -> dict[str, Contenders]:
    return by_workload(read("cpu.csv"), *groups)


def times_floor(row: Row) -> float:
    return float(row["times_floor"])


def ratio(contenders: Contenders, name: str, *others: str) -> float:
    """The time of `name` over that of the fastest of `others`, each taken over the floor beside it."""
    return times_floor(contenders[name]) / min(times_floor(contenders[each]) for each in others)


def relative(row: Row, baseline: Row, column: str) -> float:
    return int(row[column]) / int(baseline[column])


def figure(value: float) -> str:
    return f"{value:.2f}" if value < 3 else f"{value:.1f}" if value < 30 else f"{value:.0f}"


def _layers(group: str, floor: str, shown: Callable[[str], bool]) -> Iterator[tuple[str, str, str]]:
    for workload, contenders in workloads(group).items():
        label = workload.partition(" B=")[0]
        yield label, "Baseline, ms", f"{float(contenders[floor]['median_ms']):.3g}"
        for name, row in contenders.items():
            if name != floor and shown(name):
                yield label, name, figure(times_floor(row))


def _memory() -> Iterator[tuple[str, str, str]]:
    contenders = next(iter(workloads("ResNet-50").values()))
    floor = int(contenders[FLOOR]["peak_bytes"])
    for name, row in contenders.items():
        yield name, "Peak memory relative to the baseline", figure(int(row["peak_bytes"]) / floor)
        yield name, "Saved for backward, bits per element", row["saved_bits_an_element"]


def model(rows: list[Row], name: str, group: str = "Models") -> tuple[str, Contenders]:
    (found,) = (item for item in by_workload(rows, group).items() if item[0].startswith(name))
    return found


def model_table(rows: list[Row], name: str, group: str = "Models") -> str:
    """A machine's speed drifts between contenders, so each has its ratio, and only the plain step a time."""
    workload, contenders = model(rows, name, group)
    plain = int(contenders["none"]["saved_bytes"])
    corner = f"{workload}; a stock step takes {float(contenders['none']['median_ms']):.0f} ms"
    cells = (
        (contender, column, text)
        for contender, row in contenders.items()
        for column, text in [
            ("Step time relative to stock", figure(times_floor(row))),
            ("Peak memory, MB", f"{int(row['peak_bytes']) / 1e6:.0f}"),
            ("Saved for backward, relative to stock", figure(int(row["saved_bytes"]) / plain)),
        ]
    )
    return pivot(cells, corner)


def _accelerated() -> str:
    cells = (
        (workload, column, text)
        for workload, contenders in by_workload(read("accelerate.csv"), "Accelerated").items()
        for stock, ours in [(contenders["stock"], contenders["accelerate"])]
        for column, text in [
            ("Stock step, ms", f"{float(stock['median_ms']):.0f}"),
            ("Step time relative to stock", figure(times_floor(ours))),
            ("Stock peak memory, MB", f"{int(stock['peak_bytes']) / 1e6:.0f}"),
            ("Peak memory relative to stock", figure(relative(ours, stock, "peak_bytes"))),
            ("Stock saved for backward, MB", f"{int(stock['saved_bytes']) / 1e6:.0f}"),
            ("Saved for backward, relative to stock", figure(relative(ours, stock, "saved_bytes"))),
        ]
    )
    return pivot(cells)


def _host() -> str:
    rows = [row for row in read("host.csv") if row["contender"] != "F.dropout"]
    return pivot((f"`{row['backend']}`", row["contender"], row["times_dropout"]) for row in rows)


def _host_step() -> str:
    titles = {"milliseconds": "Step time, ms", "times_stock": "Step time relative to stock"}
    rows = read("host_step.csv")
    cells = ((row["contender"], title, row[column]) for row in rows for column, title in titles.items())
    return pivot(cells, f"On {rows[0]['hardware']}".replace(" 1 threads", " 1 thread"))


def _few_channels() -> str:
    rows = read("few_channels.csv")
    cells = (
        (row["workload"].partition(" B=")[0], row["contender"], figure(times_floor(row))) for row in rows
    )
    return pivot(cells, f"On {rows[0]['hardware']}")


def tables() -> dict[str, str]:
    rows = read("cpu.csv")
    return {
        "machine": machine(rows[0]),
        "ResNet-50": pivot(_layers("ResNet-50", FLOOR, bool)),
        "tails": pivot(_layers("Tails", PLAIN_TAIL, bool)),
        "tokens": pivot(_layers("Tokens and large maps", FLOOR, lambda name: "," not in name)),
        "memory": pivot(_memory(), next(iter(workloads("ResNet-50")))),
        "few channels": _few_channels(),
        "host": _host(),
        "accelerate": _accelerated(),
        "host step": _host_step(),
        **{f"{name} step": model_table(rows, name) for name in ("ResNet-50", "RoBERTa-base")},
    }
