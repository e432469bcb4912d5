"""The README's speed chart, and the study's."""

from pathlib import Path
from statistics import geometric_mean

from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from . import headline, speed, study
from .results import LABELS

OURS, OTHERS, SECOND = "#1668b8", "#a5abb3", "#e08a1e"


def draw(folder: Path) -> None:
    rcParams.update({"font.size": 9, "axes.spines.top": False, "axes.spines.right": False})
    _speed().savefig(folder / "speed.png", dpi=150)
    _study().savefig(folder / "study.png", dpi=150)


def _bars(axes: Axes, title: str, values: dict[str, float], format: str = "%.2f") -> None:
    colours = [OURS if name.startswith("ProbDropBlock") else OTHERS for name in values]
    axes.bar_label(axes.barh(list(values), list(values.values()), color=colours), fmt=format, padding=2)
    axes.set(xticks=[], xlim=(0, 1.3 * max(values.values())), ylim=(len(values) - 0.5, -0.5))
    axes.set_title(title, size=9, loc="left")
    axes.spines["bottom"].set_visible(False)


def _speed() -> Figure:
    """What a user decides on: the layer, a whole step's time and memory, and attention."""
    rows, ours, time = headline.source()
    figure = Figure((9.5, 3.8), layout="constrained")
    (layer, attention), (step, memory) = figure.subplots(2, 2)

    stages = speed.by_workload(rows, "ResNet-50").values()
    names = {"ProbDropBlock": f"ProbDropBlock{ours}"} | {name: name for name in headline.PEERS}
    times = {
        label: geometric_mean(float(each[name][time]) for each in stages) for label, name in names.items()
    }
    _bars(layer, "The layer on ResNet-50's shapes: time relative to x * 2", times, "%.1f")

    _, steps = speed.model(rows, "ResNet-50")
    shown = {LABELS.get(name, name): steps[name] for name in headline.STEPS}
    step_times = {name: speed.times_floor(row) for name, row in shown.items()}
    _bars(step, "A ResNet-50 step: time relative to the stock model", step_times)
    peaks = {name: int(row["peak_bytes"]) / 1e6 for name, row in shown.items()}
    _bars(memory, "A ResNet-50 step: peak memory, MB", peaks, "%.0f")

    measured = headline.attention_rows()
    ratios = {
        name: geometric_mean(float(row["times_torch"]) for row in measured if row["contender"] == name)
        for name in headline.ATTENTIONS
    }
    _bars(attention, "Attention: time relative to torch's", ratios)
    places = dict.fromkeys(row["hardware"] for row in (rows[0], measured[0]))
    figure.supxlabel(
        f"Forward plus backward, on {'; attention on '.join(places)}. Shorter is better.", size=9
    )
    return figure


def _points(
    axes: Axes, arms: list[str], values: dict[str, study.Interval], offset: float, **style: str
) -> None:
    means, reaches = zip(*values.values(), strict=True)
    axes.errorbar(means, [arms.index(arm) + offset for arm in values], xerr=reaches, fmt="o", ms=4, **style)
    axes.set(yticks=range(len(arms)), yticklabels=arms, ylim=(len(arms) - 0.5, -0.5))
    axes.set_xlabel("Test accuracy, %")
    if "None" in values:
        axes.axvline(values["None"].mean, color=style["color"], lw=0.6, ls=":")


def _study() -> Figure:
    images, texts = study.image_arms(), study.text_arms()
    figure = Figure((11, 3.6), layout="constrained")
    here, paper, text = figure.subplots(1, 3, width_ratios=(4, 3, 3))
    for column, offset, colour in (("as_trained", -0.15, OURS), ("recalibrated", 0.15, SECOND)):
        values = {arm: study.interval(runs, column) for arm, runs in images.items()}
        _points(here, list(images), values, offset, color=colour, label=column.replace("_", " "))
    _points(
        paper,
        list(images),
        {arm: study.Interval(*each) for arm, each in study.PAPER.items()},
        0,
        color="gray",
    )
    _points(
        text, list(texts), {arm: study.interval(runs, "test") for arm, runs in texts.items()}, 0, color=OURS
    )
    here.set_title("Here: Fashion-MNIST (95% intervals)")
    paper.set(title="The paper: CIFAR-10 (± s.d.)", yticklabels=[])
    text.set_title("Here: IMDB (95% intervals)")
    figure.legend(loc="outside lower left", ncols=2, frameon=False)
    return figure
