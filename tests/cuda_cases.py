"""Inputs for the CUDA backend's own branches: each way to copy a tile, to read it, and to dilate its mask."""

import math
from functools import partial
from itertools import product

import torch

import structdrop as sd
from structdrop._commands.cases import unaligned, unaligned_channels_last
from structdrop._commands.comparison import Case, channels_last, contiguous
from structdrop.compat.torchvision import DropBlock2d

from .samples import DTYPES

_PROB = partial(sd.ProbDropBlock, 0.3, 3)
_PAPER = partial(_PROB, causal=False, max_saliency=math.inf)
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
]


def cases():
    orders = (contiguous, channels_last, unaligned, unaligned_channels_last)
    for case, dtype, arrange, fused in product(_TILES, DTYPES, orders, (None, "relu", "add_relu")):
        yield case._replace(dtype=dtype, arrange=arrange, fused=fused)
    for case, arrange in product(_LAUNCHES, orders[:2]):
        yield case._replace(arrange=arrange)
    yield from _SEQUENCES
