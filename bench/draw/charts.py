"""The README's speed chart, and the study's."""

from pathlib import Path

from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from . import speed, study

OURS, OTHERS, SECOND = "#1668b8", "#a5abb3", "#e08a1e"
SHOWN = {
    "ProbDropBlock": "structdrop ProbDropBlock",
    "DropBlock": "structdrop DropBlock",
    "F.dropout": "F.dropout",
    "naive, compiled": "naive, torch.compile",
    "torchvision": "torchvision DropBlock",
    "timm": "timm DropBlock",
}


def draw(folder: Path) -> None:
    rcParams.update({"font.size": 9, "axes.spines.top": False, "axes.spines.right": False})
    _speed().savefig(folder / "speed.png", dpi=150)
    _study().savefig(folder / "study.png", dpi=150)


def _speed() -> Figure:
    stages = {name: each for name, each in speed.workloads("ResNet-50").items() if "NCHW float32" in name}
    figure = Figure((9.5, 2.4), layout="constrained")
    for axes, (name, contenders) in zip(figure.subplots(1, 4, sharey=True), stages.items(), strict=True):
        times = [speed.times_floor(contenders[each]) for each in SHOWN]
        colours = [OURS if label.startswith("structdrop") else OTHERS for label in SHOWN.values()]
        axes.bar_label(axes.barh(list(SHOWN.values()), times, color=colours), fmt="%.1f", padding=2)
        axes.set(title=name.split()[0], xticks=[], xlim=(0, 1.25 * max(times)), ylim=(len(SHOWN) - 0.5, -0.5))
        axes.spines["bottom"].set_visible(False)
    figure.supxlabel(
        "Time of forward plus backward, as a multiple of x * 2. ResNet-50's stages, float32, on a CPU.",
        size=9,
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
