"""Tables of the study."""

import math
import statistics
from typing import NamedTuple

from . import gpu
from .results import Row, pivot, read

NAMES = {
    "none": "None",
    "dropout": "Dropout",
    "batchdropblock": "BatchDropBlock",
    "dropblock": "DropBlock",
    "probdropblock": "ProbDropBlock",
    "attentiondropout": "Attention Dropout",
}

# The arms of the runs on pretrained models.
ARMS = {
    "none": "None",
    "default": "ProbDropBlock, default",
    "paper": "ProbDropBlock, the paper's form",
    "dropout": "Dropout, added",
    "block": "After blocks",
    "branch": "On branches (the default)",
}

# Student's t at 97.5%, by the number of seeds.
_T = {3: 4.303, 5: 2.776}

# CIFAR-10 with ResNet-50, in "Revisiting Structured Dropout": the mean and standard deviation of 3 seeds.
PAPER = {
    "None": (94.37, 0.32),
    "Dropout, fixed": (94.50, 0.04),
    "Dropout, scheduled": (94.70, 0.14),
    "BatchDropBlock, fixed": (93.11, 0.22),
    "BatchDropBlock, scheduled": (94.77, 0.29),
    "DropBlock, scheduled": (95.05, 0.21),
    "ProbDropBlock, scheduled": (94.73, 0.19),
}


class Interval(NamedTuple):
    mean: float
    reach: float

    def __format__(self, sign: str) -> str:
        return f"{self.mean:{sign}.1f} ± {self.reach:.1f}"


def interval(runs: list[Row], column: str, baseline: list[Row] | None = None) -> Interval:
    """The mean over seeds in percent, with its 95% interval. A baseline is subtracted seed by seed."""
    less = {run["seed"]: float(run[column]) for run in baseline or ()}
    values = [100 * (float(run[column]) - (less[run["seed"]] if baseline else 0)) for run in runs]
    return Interval(
        statistics.mean(values), _T[len(values)] * statistics.stdev(values) / math.sqrt(len(values))
    )


def image_arms() -> dict[str, list[Row]]:
    return _arms([row for row in read("study_images.csv") if row["split"] == "test"])


def text_arms() -> dict[str, list[Row]]:
    return _arms(read("study_texts.csv"))


def cooldown_arms() -> dict[str, list[Row]]:
    """The untuned arms come first in the file, so a method's second arm is the one that tuning chose."""
    settings: dict[tuple[str, str, str], list[Row]] = {}
    for row in read("study_cooldown.csv"):
        if row["split"] == "test":
            settings.setdefault((row["method"], row["p"], row["epochs"]), []).append(row)
    arms: dict[str, list[Row]] = {}
    for (method, *_), runs in settings.items():
        arms[NAMES[method] + ", tuned" * (NAMES[method] in arms)] = runs
    return arms


def _arms(rows: list[Row]) -> dict[str, list[Row]]:
    arms: dict[str, list[Row]] = {}
    for row in rows:
        schedule = f", {row['schedule']}" if "schedule" in row and row["method"] != "none" else ""
        arms.setdefault(NAMES[row["method"]] + schedule, []).append(row)
    return arms


def _scores(arms: dict[str, list[Row]], arm: str, columns: dict[str, str]) -> Row:
    scores = {"Training": f"{interval(arms[arm], 'training').mean:.1f}"}
    for column, title in columns.items():
        scores[title] = f"{interval(arms[arm], column)}"
        if arm != "None":
            scores[f"{title} minus None"] = f"{interval(arms[arm], column, arms['None']):+}"
    return scores


def _cooldown_table() -> str:
    arms, cells = cooldown_arms(), []
    for arm, (run, *_) in arms.items():
        settings = {"`p`": run["p"], "Epochs": run["epochs"]}
        scores = _scores(arms, arm, {"as_trained": "Test", "occluded": "Occluded"})
        cells += [(arm, *cell) for cell in (settings | scores).items()]
    return pivot(cells)


def _pretrained_table(model: str) -> str:
    """With a GPU's longer runs too, once each of their arms has as many seeds."""
    short, long, cells = read(f"study_{model}.csv"), gpu.read(f"study_{model}"), []
    for rows in (short, long) if len(long) == len(short) else (short,):
        arms = {
            arm: [row for row in rows if row["arm"] == arm]
            for arm in dict.fromkeys(row["arm"] for row in rows)
        }
        for arm, runs in arms.items():
            name = ARMS[arm] + ", longer" * (rows is long)
            cells.append((name, "Each seed", ", ".join(f"{100 * float(run['test']):.1f}" for run in runs)))
            cells.append((name, "Test", f"{interval(runs, 'test')}"))
            if arm != "none":
                cells.append((name, "Test minus None", f"{interval(runs, 'test', arms['none']):+}"))
    return pivot(cells)


def tables() -> dict[str, str]:
    images, texts, image_cells = image_arms(), text_arms(), []
    for arm, (run, *_) in images.items():
        cells = {"`p`": run["p"], "Block": run["block_size"]} if arm != "None" else {}
        cells |= _scores(images, arm, {"as_trained": "Test", "recalibrated": "Recalibrated"})
        if arm in PAPER:
            cells["The paper, CIFAR-10"] = "{:.2f} ± {:.2f}".format(*PAPER[arm])
        image_cells += [(arm, *cell) for cell in cells.items()]
    return {
        "roberta": _pretrained_table("roberta"),
        "resnet": _pretrained_table("resnet"),
        "cooldown": _cooldown_table(),
        "images": pivot(image_cells),
        "texts": pivot(
            (arm, *cell) for arm in texts for cell in _scores(texts, arm, {"test": "Test"}).items()
        ),
    }
