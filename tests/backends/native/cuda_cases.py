"""Inputs for the CUDA backend's own branches: each way to copy a tile, to read it, and to dilate its mask."""

import math
from functools import partial
from itertools import product

import torch

import structdrop as sd
from structdrop._commands.cases import unaligned, unaligned_channels_last
from structdrop._commands.comparison import Case, channels_last, contiguous
from structdrop.compat.torchvision import DropBlock2d
from tests.support.samples import DTYPES

_PROB = partial(sd.ProbDropBlock, 0.3, 3)
_PAPER = partial(_PROB, causal=False, max_saliency=math.inf)
_BOUNDED = partial(_PROB, max_saliency=1.5)
_DROPOUT = partial(sd.Dropout, 0.3)

# These run in every dtype and order, aligned and not, with a ReLU and without.
_TILES = [
    Case("whole groups", _PROB, (2, 8, 4, 6)),
    Case("halves of groups, and a short strip", _PROB, (1, 136, 2, 6)),
    Case("a last group of one", _PROB, (2, 8, 7, 7)),
    Case("a last group of seven", _PROB, (1, 5, 5, 11)),
    Case("less than a vector", _PROB, (1, 1, 1, 3)),
]

# These run in both orders.
_LAUNCHES = [
    Case("many vectors a thread", _PROB, (1, 32, 28, 28), fused="add_relu"),
    Case("rows of 32 bytes", _PROB, (1, 32, 40, 40)),
    Case("rows of 16 bytes", _PROB, (1, 8, 90, 90)),
    Case("a team of several warps", _PROB, (1, 2, 67, 67), torch.float32, fused="add_relu"),
    Case("pieces of whole groups", _PROB, (1, 2, 72, 64), torch.float64, fused="add_relu"),
    Case("pieces of halves", partial(_PROB, rescale="batch"), (1, 2, 130, 130), fused="add_relu"),
    Case("seeds that are the mask", _DROPOUT, (1, 2, 129, 129), fused="add_relu"),
    Case("too many passes for one launch", partial(sd.ProbDropBlock, 0.3, 55), (1, 2, 40, 20, 20)),
    Case("blocks past the map", partial(sd.ProbDropBlock, 0.3, 13), (2, 8, 5, 6)),
    Case("a bound", _BOUNDED, (1, 8, 7, 7)),
    Case("a bound, in pieces", _BOUNDED, (1, 2, 130, 130), torch.float64),
    Case("margins", partial(DropBlock2d, 0.3, 5), (1, 8, 9, 43)),
    Case("margins of a large map", partial(DropBlock2d, 0.3, 7), (1, 2, 100, 101)),
]

_SEQUENCES = [
    Case("rows of vectors", partial(_PAPER, layout=sd.Tokens(2)), (5, 9, 32), padded=True),
    Case("rows of elements", partial(_PAPER, layout=sd.Tokens(2)), (5, 8, 10), padded=True),
    Case("unaligned rows", partial(_PAPER, layout=sd.Tokens(2)), (2, 9, 32), arrange=unaligned),
    Case("rows in pieces", partial(_PAPER, layout=sd.Tokens(2)), (2, 131, 70), torch.float64, padded=True),
    Case("padded halves", partial(_PAPER, layout=sd.AttentionMap()), (5, 2, 6, 6), padded=True),
    Case("a padded last element", partial(_PAPER, layout=sd.AttentionMap()), (5, 2, 7, 7), padded=True),
    Case("padded signals", partial(_PAPER, layout="NCL"), (5, 6, 45), padded=True),
    Case("padded signals that share", partial(sd.BatchDropBlock, 0.3, layout="NCL"), (5, 3, 40), padded=True),
    Case(
        "padded signals in pieces", partial(_PAPER, layout="NCL"), (2, 1, 30_004), torch.float64, padded=True
    ),
]


def _causal(layout, block=3, p=0.3, **options):
    return partial(sd.ProbDropBlock, p, block, layout=layout, **options)


_ROW, _HEADS, _MAP = sd.Tokens(), sd.Tokens(2), sd.AttentionMap()

# These run in every dtype, aligned and not, padded and not.
_LINES = [
    Case("rows of two parts a thread", _causal(_HEADS), (2, 9, 128)),
    Case("rows of three parts a thread", _causal(_HEADS), (2, 9, 160)),
    Case("rows that end within a group", _causal(_HEADS), (2, 9, 72)),
    Case("rows of attention", _causal(_MAP), (2, 1, 40, 40)),
    Case("causal signals", _causal("NCL"), (2, 5, 104)),
    Case("causal signals that end within a group", _causal("NCL"), (2, 5, 36)),
]

_CAUSAL = [
    Case("rows of one element", _causal(sd.Tokens(3)), (5, 140, 3), padded=True),
    Case("one row", _causal(_HEADS), (2, 1, 64)),
    Case("rows in several blocks", _causal(_HEADS), (2, 260, 128), padded=True),
    Case("rows in place", _causal(_HEADS, inplace=True), (2, 20, 128)),
    Case("ragged rows in place", _causal(_HEADS, inplace=True), (2, 20, 150)),
    Case("a row for a warp, and runs of one", _causal(_ROW, (1, 4), rescale="none"), (1, 10, 768)),
    Case("runs of several stretches", _causal(_ROW, (19, 2)), (5, 70, 200), torch.float32, padded=True),
    Case("runs and blocks past the sequence", _causal(_ROW, 500), (16, 20, 100)),
    Case("blocks of one window", _causal(_ROW, (2, 32)), (1, 30, 512)),
    Case("blocks of several windows", _causal(_ROW, (2, 140)), (1, 30, 500)),
    Case("no bound on a row", _causal(_HEADS, max_saliency=math.inf), (2, 9, 128)),
    Case("a row for several warps", _causal(_ROW), (1, 7, 1280)),
    Case("a ragged row for several warps", _causal(_ROW), (1, 7, 2001), torch.float32),
    Case("attention for several warps", _causal(_MAP), (1, 1, 7, 1104)),
    Case("the longest row in registers", _causal(_ROW), (1, 3, 12_288)),
    Case("long rows", _causal(_ROW, inplace=True), (2, 3, 12_296), padded=True),
    Case("long, ragged rows", _causal(_ROW, (2, 40), inplace=True), (1, 3, 9001), torch.float64),
    Case("long rows of attention", _causal(_MAP), (1, 1, 3, 8200), torch.float32),
    Case("ragged, padded attention", _causal(_MAP), (5, 1, 131, 131), padded=True),
    Case("attention that is not finite", _causal(_MAP), (1, 4, 9, 70)),
    Case("every row dropped", _causal(_MAP, p=1.0), (5, 1, 35, 35), padded=True),
    Case("signals of one element", _causal("NCL"), (2, 130, 1)),
    Case("signals for several warps", _causal("NCL"), (5, 1, 3000), padded=True),
    Case(
        "signals in pieces", _causal("NCL", max_saliency=math.inf), (5, 1, 9001), torch.float64, padded=True
    ),
    Case("blocks longer than a piece", _causal("NCL", 5000, p=0.5), (2, 2, 20_000), torch.float64),
    Case("every signal dropped", _causal("NCL", p=1.0), (5, 4, 70), padded=True),
]


def cases():
    orders = (contiguous, channels_last, unaligned, unaligned_channels_last)
    for case, dtype, arrange, fused in product(_TILES, DTYPES, orders, (None, "relu", "add_relu")):
        yield case._replace(dtype=dtype, arrange=arrange, fused=fused)
    for case, arrange in product(_LAUNCHES, orders[:2]):
        yield case._replace(arrange=arrange)
    for case, dtype, arrange, padded in product(_LINES, DTYPES, (contiguous, unaligned), (False, True)):
        yield case._replace(dtype=dtype, arrange=arrange, padded=padded)
    yield from _SEQUENCES
    yield from _CAUSAL
