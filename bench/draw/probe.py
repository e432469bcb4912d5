"""The table and the chart of how `p` raises the loss of pretrained models."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, StrMethodFormatter

from .results import Row, pivot, read

TOLERANCE = 0.05  # probe's default


def _by_model() -> dict[str, list[Row]]:
    models: dict[str, list[Row]] = {}
    for row in read("probe.csv"):
        models.setdefault(row["model"].partition("/")[2], []).append(row)
    return models


def _at(rows: list[Row], p: str) -> Row:
    return next(row for row in rows if row["p"] == p)


def tables() -> dict[str, str]:
    cells = []
    for model, rows in _by_model().items():
        suggested = _at(rows, rows[0]["suggested_p"])
        cells += [
            (model, "`suggested_p`", suggested["p"]),
            (model, "Loss increase at that `p`", f"{float(suggested['rise']):.1%}"),
            (model, "Loss increase at `p=0.1`", f"{float(_at(rows, '0.1')['rise']):.1%}"),
            (model, 'At `p=0.1` with `where="block"`', f"{float(suggested['rise_after_blocks']):.0%}"),
            (model, f"Seconds for `probe` on {suggested['hardware']}", suggested["probe_seconds"]),
        ]
    return {"probe": pivot(cells)}


def draw(folder: Path) -> None:
    figure = Figure((6.5, 3.2), layout="constrained")
    axes = figure.subplots()
    for model, rows in _by_model().items():
        (line,) = axes.plot(*([float(row[key]) for row in rows] for key in ("p", "rise")), ".-", label=model)
        suggested = _at(rows, rows[0]["suggested_p"])
        axes.plot(float(suggested["p"]), float(suggested["rise"]), "o", ms=10, mfc="none", c=line.get_color())
    axes.axhline(TOLERANCE, color="gray", lw=0.8, ls=":", label="tolerance")
    axes.set_yscale("symlog", linthresh=2 * TOLERANCE)
    axes.set(xscale="log", xlabel="p; a ring marks suggested_p", ylabel="Loss increase")
    axes.set_yticks([0, TOLERANCE, 0.1, 0.3, 1, 3])
    axes.set_ylim(-TOLERANCE / 2, 6)
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.legend(frameon=False)
    figure.savefig(folder / "probe.png", dpi=150)
