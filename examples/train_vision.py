"""Trains an image classifier with a layer after each residual block.

By default: a small ResNet on scikit-learn's handwritten digits, with and without a scheduled ProbDropBlock.
It then times a training step of both models, and of the same model with torchvision's DropBlock.
Models take their steps in turns, so that their times can be compared on a busy machine.
Under `torchrun --standalone --nproc-per-node 2`, the processes split each batch between them.
"""

import argparse
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

import torch
from recipes import checkpoints, image_data, image_models, ranks, step_times
from recipes.options import Options, add_shared, complete, each_run, title
from recipes.training import accuracy, in_turns, summary, training_steps

import structdrop as sd

METHODS = ("none", "dropout", "batchdropblock", "dropblock", "probdropblock")
RECIPES = {
    "small": {"p": 0.1, "block_size": 3, "epochs": 30, "batch_size": 64, "learning_rate": 5e-3},
    "resnet50": {"p": 0.2, "block_size": 4, "epochs": 200, "batch_size": 128, "learning_rate": 1e-4},
    "pvt_v2_b1": {"p": 0.1, "block_size": 4, "epochs": 300, "batch_size": 128, "learning_rate": 1e-3},
}
RECIPES["wideresnet28"] = RECIPES["resnet50"]
COOLDOWN = 0.1  # for the models with BatchNorm
WEIGHT_DECAY = {"small": 0.01, "resnet50": 0.0, "wideresnet28": 0.0, "pvt_v2_b1": 0.05}


class Result(NamedTuple):
    accuracy: float
    step_times: list[float]  # in seconds; none if the checkpoint was of a finished run


class Row(NamedTuple):
    name: str
    accuracy: str
    step_time: float | None  # in seconds

    def __str__(self) -> str:
        step = f"{1e3 * self.step_time:.1f} ms" if self.step_time else "-"
        return f"{self.name:<24}{self.accuracy:>14}{step:>12}"


def parse_arguments(argv: list[str] | None) -> Options:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", choices=image_models.MODELS, default="small")
    add("--data", default="digits", help=f"{', '.join(image_data.NAMES)}, or a folder with train/ and val/")
    add("--data-root", type=Path, help="where torchvision keeps what it downloads (default: data)")
    add("--image-size", type=int, help="default: 16 for the digits, 224 for a folder, and otherwise 32")
    add("--recalibrate", action="store_true", help="estimate BatchNorm's statistics again before the test")
    add_shared(parser, METHODS)
    options = parser.parse_args(argv)
    is_pvt = options.model == "pvt_v2_b1"
    side = 224 if options.data not in image_data.NAMES else 32 if options.data != "digits" or is_pvt else 16
    if options.data_root and options.data not in image_data.DOWNLOADS:
        parser.error(
            f"--data-root does not go with --data {options.data}, which is no download; leave it out"
        )
    cooldown = 0.0 if is_pvt else COOLDOWN
    defaults = {"image_size": side, "data_root": Path("data"), "cooldown": cooldown}
    complete(parser, options, RECIPES[options.model] | defaults)
    if is_pvt and options.image_size < 32:
        parser.error(f"--image-size is {options.image_size}; pvt_v2_b1 needs 32 or more")
    if is_pvt and options.recalibrate:
        parser.error("pvt_v2_b1 has no BatchNorm; leave out --recalibrate")
    return options


def compare(runs: list[Options], images: image_data.Images) -> list[Result]:
    """Train a model for each of the runs, in turns."""
    models = [image_models.build(options, images) for options in runs]
    steps = [
        training_steps(model, images.train, options, WEIGHT_DECAY[options.model])
        for model, options in zip(models, runs, strict=True)
    ]
    times = in_turns(steps, runs[0].device)
    return [
        Result(evaluate(model, options, images), seconds)
        for model, options, seconds in zip(models, runs, times, strict=True)
    ]


def evaluate(model: torch.nn.Module, options: Options, images: image_data.Images) -> float:
    if options.recalibrate:
        order = torch.randperm(len(images.train.samples), generator=torch.Generator().manual_seed(0))
        sd.recalibrate(model, images.train.batches(options, order.tolist()))
    return accuracy(model, images.test, options)


def beside_torchvision(
    rows: list[Row], options: Options, images: image_data.Images
) -> tuple[list[Row], list[str]]:
    """The two rows, timed again beside a third for torchvision's DropBlock, and notes to print under them."""
    try:
        plain, ours, theirs = times = step_times.side_by_side(options, images, WEIGHT_DECAY[options.model])
    except (ImportError, ValueError) as error:  # it refuses a block of even size, also once cut to fit a map
        return rows, [f"torchvision's DropBlock was not timed: {error}"]
    rows = [*rows, Row("torchvision DropBlock2d", "(timed only)", None)]
    return [row._replace(step_time=seconds) for row, seconds in zip(rows, times, strict=True)], [
        f"Times are medians of {step_times.STEPS} steps, with p={options.p} and block size "
        f"{options.block_size} after each residual block.",
        f"One test image is {1 / len(images.test.samples):.2%}, so small differences in accuracy are noise.",
        f"Step time against no dropout: {ours / plain - 1:+.0%} with ProbDropBlock, "
        f"{theirs / plain - 1:+.0%} with torchvision's DropBlock.",
    ]


def main(argv: list[str] | None = None) -> None:
    options = parse_arguments(argv)
    methods = [options.method] if options.method else ["none", "probdropblock"]
    with ranks.joined(options.device):
        try:
            with ranks.one_at_first():
                images = image_data.load(options.data, options.data_root, options.image_size)
            images = images._replace(train=images.train.some(options.train_size))
            options.classes = images.classes
            for method in methods:
                for each in each_run(options, method=method):
                    checkpoints.check(each)
        except (OSError, ValueError, RuntimeError) as error:
            sys.exit(f"cannot train on {options.data}: {error}")
        ranks.say(
            f"backend: {sd.backend_for(torch.ones(1, device=options.device))}, processes: {ranks.RANKS}"
        )
        seeds = zip(*(each_run(options, method=method) for method in methods), strict=True)
        by_seed = [compare(list(runs), images) for runs in seeds]
        rows = []
        for method, results in zip(methods, zip(*by_seed, strict=True), strict=True):
            times = [seconds for result in results for seconds in result.step_times]
            accuracies = summary([result.accuracy for result in results])
            rows.append(Row(title(method), accuracies, statistics.median(times) if times else None))
        notes = []
        if not options.method and options.model == "small":
            rows, notes = beside_torchvision(rows, options, images)
        ranks.say(f"{'':<24}{'test accuracy':>14}{'step time':>12}", *map(str, rows), *notes)


if __name__ == "__main__":
    main()
