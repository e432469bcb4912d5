"""Tables of `fused.attention`."""

from collections.abc import Callable

from .results import Row, pivot, read


def _table(rows: list[Row], group: str, text: Callable[[Row], str]) -> str:
    return pivot((row["contender"], row["workload"], text(row)) for row in rows if row["group"] == group)


def _time(row: Row) -> str:
    return f"{float(row['times_torch']):.2f} ({float(row['median_ms']):.0f} ms)"


def tables() -> dict[str, str]:
    rows = read("attention_cpu.csv")
    torch_version = rows[0]["versions"].split()[0].replace("=", " ")
    return {
        "attention machine": f"Measured on {rows[0]['hardware']}, with {torch_version}.",
        "attention time": _table(rows, "attention", _time),
        "attention causal": _table(rows, "causal attention", _time),
        "attention bits": _table(rows, "attention", lambda row: f"{float(row['saved_bits']):.2f}"),
        "attention keeps": _table(
            rows,
            "RoBERTa keeps",
            lambda row: f"{float(row['times_plain_model']):.2f} ({int(row['saved_bytes']) / 1e6:.0f} MB)",
        ),
        "attention mass": _table(
            rows,
            "RoBERTa mass",
            lambda row: f"{float(row['dropped']):.1%} / {float(row['mass_dropped']):.0%}",
        ),
        "attention peak": _table(
            rows, "attention peak", lambda row: f"{int(row['peak_bytes']) / 1e6:.0f} MB"
        ),
    }
