"""Random cases through the Triton kernels as compiled, against the reference.

    python -m tests.backends.triton.sweep --minutes 30 --seed 1000

Each case comes from one seed, and those count up. A failure prints its seed, which `--cases 1` runs again.
"""

import argparse
import itertools
import math
import random
import sys
import time
from contextlib import nullcontext
from functools import partial
from unittest import mock

import torch
import triton

import structdrop as sd
from structdrop._backends.triton.general import tuning
from structdrop._commands.cases import unaligned, unaligned_channels_last
from structdrop._commands.comparison import Case, channels_last, compare, contiguous
from tests.support.samples import DTYPES, STRIDES
from tools import ptx

MOST_ELEMENTS = 60_000


def random_case(seed):
    pick = random.Random(seed)
    case = _on_tokens(pick) if pick.random() < 0.3 else _on_maps(pick)
    return case._replace(
        name=repr(case.layer()), dtype=pick.choice([*DTYPES, torch.bfloat16, torch.bfloat16])
    )


def _block_layer(pick, axes, layout, causal=(None, None, False)):
    kind = pick.choice([sd.ProbDropBlock] * 3 + [sd.DropBlock, sd.BatchDropBlock])
    sizes = [pick.randint(1, 9) if pick.random() < 0.85 else pick.randint(10, 120) for _ in range(axes)]
    options = {
        "p": pick.choice([0.1, 0.3, 0.3, 0.5, 0.9, 1.0]),
        "block_size": pick.choice([sizes[0], tuple(sizes)]),
        "layout": layout,
        "rescale": pick.choice(["plane", "plane", "batch", "none"]),
        "inplace": pick.random() < 0.2,
    }
    if pick.random() < 0.1:
        options |= {"rate": "seed", "p": 0.02}
    if kind is sd.ProbDropBlock:
        options["max_saliency"] = pick.choice([None, None, 1.5, math.inf])
        options["causal"] = pick.choice(causal)
    if kind is sd.BatchDropBlock:
        options["share"] = pick.choice(["channels", "batch"])
    return partial(kind, **options)


def _on_maps(pick):
    axes = pick.choice([1, 2, 2, 2, 3])
    longest = pick.choice([16, 64, 256, 1024, 4096, 10_000]) ** (1 / axes)
    map = [pick.randint(1, round(1.3 * longest)) for _ in range(axes)]
    samples = pick.randint(1, 3)
    channels = pick.choice([pick.randint(1, 80), 2 * pick.randint(1, 40), 16, 32, 64, 128, 256])
    while channels > 1 and samples * channels * math.prod(map) > MOST_ELEMENTS:
        channels //= 2
    if pick.random() < 0.1:
        layer = partial(sd.Dropout, pick.choice([0.1, 0.5, 1.0]), inplace=pick.random() < 0.3)
    elif axes == 2 and pick.random() < 0.1:
        peers = [sd.compat.timm.DropBlock2d, sd.compat.dropblock.DropBlock2D]
        peers += [sd.compat.torchvision.DropBlock2d] * (min(map) >= 7)
        layer = partial(pick.choice(peers), 0.3, pick.choice([1, 3, 5, 7]))
    else:
        layer = _block_layer(pick, axes, "NCL" if axes == 1 else None, causal=[False])
    usual = [contiguous, channels_last] * 12 + [unaligned, unaligned_channels_last]
    arrange = pick.choice([*usual, *map_strides()])
    fused = pick.choice([None, None, "add_relu", "add_relu", "relu", "branch", "branch"])
    if isinstance(layer(), sd.compat.torchvision.DropBlock2d) or layer().inplace:
        fused = None
    return Case("", layer, (samples, channels, *map), None, arrange, fused, varying=pick.random() < 0.2)


def map_strides():
    for name, arrange in STRIDES.items():
        named = partial(arrange)
        named.__name__ = name
        yield named


def _on_tokens(pick):
    samples, tokens, heads = pick.randint(1, 5), pick.choice([7, 16, 24, 45, 128, 301]), pick.randint(1, 4)
    width = heads * pick.choice([1, 5, 8, 20, 64, 128, 384])
    kind = pick.choice(["heads", "heads", "attention", "grid", "signals", "tokens"])
    padded = pick.random() < 0.7
    if kind == "attention":
        side = min(tokens, pick.randint(1, 70))
        return Case("", _block_layer(pick, 2, sd.AttentionMap()), (samples, heads, side, side), padded=padded)
    if kind == "signals":
        shape = (samples, heads, tokens * pick.choice([1, 8, 40]))
        return Case("", _block_layer(pick, 1, "NCL"), shape, padded=padded)
    if kind == "grid":
        grid = sd.TokenGrid((pick.randint(1, 14), pick.randint(1, 14)), pick.randint(0, 2))
        return Case("", _block_layer(pick, 2, grid), (samples, grid.prefix + math.prod(grid.size), width))
    shape = (max(min(samples, MOST_ELEMENTS // (tokens * width)), 1), tokens, width)
    if kind == "heads":
        return Case("", _block_layer(pick, 2, sd.Tokens(heads)), shape, padded=padded)
    layer = partial(sd.AttentionDropout, width, 0.3, prefix=pick.randint(0, 2), learn=pick.random() < 0.5)
    return Case("", layer, shape, padded=padded)


def run(seed):
    """The seed also chooses the order of threads, the architecture, and whether offsets take 64 bits."""
    pick = random.Random(-seed - 1)
    offsets = mock.patch.object(tuning, "FAR", 0) if pick.random() < 0.15 else nullcontext()
    with offsets, ptx.running(pick.choice(ptx.ORDERS), capability=pick.choice([90, 90, 80])) as launches:
        compare(random_case(seed), "triton", torch.device("cpu"))
    assert launches


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seed", type=int, default=0, help="of the first case")
    parser.add_argument("--minutes", type=float, default=1, help="start no case after this long")
    parser.add_argument("--cases", type=int, help="stop after this many")
    options = parser.parse_args()
    end = time.monotonic() + 60 * options.minutes
    count = failures = 0
    for seed in itertools.islice(itertools.count(options.seed), options.cases):
        if time.monotonic() > end:
            break
        count += 1
        try:
            run(seed)
            print(f"ok   {seed} {random_case(seed)}", flush=True)
        except Exception as error:
            failures += 1
            print(f"FAIL {seed} {random_case(seed)}\n     {error!r}", flush=True)
    print(f"Triton {triton.__version__}: {count - failures} passed, {failures} failed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
