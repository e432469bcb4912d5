"""Tables of `fused.attention`."""

from collections.abc import Callable

from .results import Row, pivot, read


def _table(rows: list[Row], group: str, text: Callable[[Row], str]) -> str:
    return pivot((row["contender"], row["workload"], text(row)) for row in rows if row["group"] == group)


def tables() -> dict[str, str]:
    rows = read("attention_cpu.csv")
    torch_version = rows[0]["versions"].split()[0].replace("=", " ")
    return {
        "machine": f"Measured on {rows[0]['hardware']}, with {torch_version}.",
        "speed": _table(
            rows,
            "attention",
            lambda row: f"{1 / float(row['times_torch']):.2f} ({float(row['median_ms']):.0f} ms)",
        ),
        "causal": _table(
            rows,
            "causal attention",
            lambda row: f"{float(row['times_torch']):.2f} ({float(row['median_ms']):.0f} ms)",
        ),
        "bits": _table(rows, "attention", lambda row: f"{float(row['saved_bits']):.2f}"),
        "keeps": _table(
            rows,
            "RoBERTa keeps",
            lambda row: f"{float(row['times_plain_model']):.2f} ({int(row['saved_bytes']) / 1e6:.0f} MB)",
        ),
        "mass": _table(
            rows,
            "RoBERTa mass",
            lambda row: f"{float(row['dropped']):.1%} / {float(row['mass_dropped']):.0%}",
        ),
        "peak": _table(rows, "attention peak", lambda row: f"{int(row['peak_bytes']) / 1e6:.0f} MB"),
    }
