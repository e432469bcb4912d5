"""The command-line options that every recipe has. A recipe fills in those that the user leaves out."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

import structdrop as sd

from .ranks import RANKS, take_device

Options = argparse.Namespace

LAYERS = {
    "dropout": sd.Dropout,
    "batchdropblock": sd.BatchDropBlock,
    "dropblock": sd.DropBlock,
    "probdropblock": sd.ProbDropBlock,
    "attentiondropout": sd.AttentionDropout,
}


def title(method: str) -> str:
    return LAYERS[method].__name__ if method in LAYERS else "no dropout"


def make_layer(options: Options, hidden_size: int = 1, **form: Any) -> nn.Module:
    """`form` is ProbDropBlock's `causal` and `max_saliency`, which the other layers do not have."""
    if options.method == "attentiondropout":
        return sd.AttentionDropout(hidden_size, options.p, prefix=1)  # the classifier reads the first token
    if options.method == "dropout":
        return sd.Dropout(options.p)
    form = form if options.method == "probdropblock" else {}
    return LAYERS[options.method](options.p, options.block_size, rate=options.rate, **form)


def add_shared(parser: argparse.ArgumentParser, methods: Sequence[str]) -> None:
    parser.epilog = "Defaults that depend on the model and the data are in docs/recipes.md."
    add = parser.add_argument_group("the layer").add_argument
    add("--method", choices=methods, type=str.lower)
    add("--p", type=float, help="the share dropped at the end of the ramp")
    add("--block-size", type=int, help="the side of a block")
    add("--rate", choices=("fraction", "seed"), default="fraction", help="seed: p is the chance of a seed")
    add("--fixed", action="store_true", help="drop at p from the first step, with no ramp")
    add("--cooldown", type=float, help="the last share of the steps, in which the layers are off")
    add = parser.add_argument_group("the run").add_argument
    add("--epochs", type=int, help="passes over the training data")
    add("--batch-size", type=int, help="of all processes together")
    add("--learning-rate", type=float, help="at its peak")
    add("--train-size", type=int, help="train on this many samples only, the same ones for every seed")
    add("--seed", type=int, default=0, help="of the new weights, the batches and the masks")
    add("--runs", type=int, default=1, help="train this often, with seeds that count up from --seed")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="where to train")
    add("--precision", choices=("float32", "bfloat16", "float16"), default="float32", help="of autocast")
    add("--workers", type=int, default=0, help="processes that load data")
    add("--checkpoints", type=Path, help="a folder in which each run is saved after each epoch")
    add("--resume", action="store_true", help="go on from what is in --checkpoints")


def complete(parser: argparse.ArgumentParser, options: Options, recipe: dict[str, Any]) -> None:
    """Fill in the recipe's defaults, and exit on an option that cannot work."""
    about_blocks = options.block_size is not None or options.rate == "seed"
    if options.fixed and options.cooldown:
        parser.error("--fixed has no schedule to cool down; leave out --cooldown")
    if options.fixed or "cooldown" not in recipe:
        recipe = recipe | {"cooldown": 0.0}
    vars(options).update({name: value for name, value in recipe.items() if getattr(options, name) is None})
    for name, value in vars(options).items():
        may_be_zero = name in ("p", "cooldown", "seed", "workers")
        if type(value) in (int, float) and not (value > 0 or (may_be_zero and value == 0)):
            parser.error(f"{flag(name)} is {value}; use {'0 or more' if may_be_zero else 'more than 0'}")
    if options.cooldown >= 1:
        parser.error(f"--cooldown is {options.cooldown}; use a share of the steps under 1, such as 0.1")
    if about_blocks and options.method and not options.method.endswith("block"):
        parser.error(f"--method {options.method} drops no blocks; leave out --block-size and --rate")
    if options.batch_size % RANKS:
        parser.error(f"--batch-size is {options.batch_size}; use a multiple of the {RANKS} processes")
    if options.resume and not options.checkpoints:
        parser.error("--resume needs --checkpoints, with the folder of the run to go on with")
    try:
        sd.DropBlock(options.p, options.block_size)
        take_device(options.device)
    except (ValueError, RuntimeError, AssertionError) as error:
        parser.error(str(error))


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def each_run(options: Options, **changes: Any) -> list[Options]:
    """The options of each seed's run. Only the last one saves its model."""
    seeds = range(options.seed, options.seed + options.runs)
    runs = [Options(**vars(options) | changes | {"seed": seed}) for seed in seeds]
    for run in runs[:-1]:
        run.save = None
    return runs
