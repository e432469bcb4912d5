"""Inputs on which backends are compared: one for each path through the kernels, and random ones."""

import math
from functools import partial

import torch
from hypothesis import strategies as st

from structdrop import AttentionMap, TokenGrid, Tokens
from structdrop.compat.torchvision import drop_block2d
from structdrop.functional import attention_dropout, batch_drop_block, drop_block, dropout, prob_drop_block
from tests.support.targets import channels_last

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
f32, bf16, f16, f64 = DTYPES

_paper = partial(prob_drop_block, causal=False, max_saliency=math.inf)


def _block(layer, block_size=4, **options):
    return partial(layer, p=0.3, block_size=block_size, **options)


def padded(layer, axis=1):
    """`layer` with an attention mask. Samples are padded in turn right, left, not, all over, and wholly."""

    def run(x, **options):
        token = torch.arange(x.shape[axis], device=x.device)
        kinds = [
            token < 0.7 * len(token),
            token >= 0.4 * len(token),
            token >= 0,
            token % 5 % 3 == 0,
            token < 0,
        ]
        return layer(x, attention_mask=torch.stack([kinds[n % 5] for n in range(len(x))]), **options)

    return run


def _interior(block_size):
    return partial(drop_block2d, p=0.3, block_size=block_size)


def _whole_tokens(learn, **options):
    def run(x, **mask):
        weight = torch.linspace(-0.2, 0.2, x.shape[2], device=x.device, requires_grad=learn)
        return attention_dropout(x, weight, 0.3, **options, **mask)

    return run


def _heads(layer, heads, block_size=4, **options):
    return padded(_block(layer, block_size, layout=Tokens(heads), **options))


def _attention(layer, block_size=4, **options):
    return padded(_block(layer, block_size, layout=AttentionMap(), **options), axis=2)


# name: layer, shape, dtype. Each runs in both memory formats.
PATHS = {
    "7x7": (_block(prob_drop_block), (2, 64, 7, 7), bf16),
    "14x14": (_block(prob_drop_block), (1, 64, 14, 14), bf16),
    "28x28": (_block(prob_drop_block, 5), (1, 16, 28, 28), f16),
    "56x56": (_block(prob_drop_block), (1, 16, 56, 56), bf16),
    "64x64, two passes an axis": (_block(prob_drop_block, 31), (1, 3, 64, 64), f32),
    "ragged": (_block(prob_drop_block, (2, 7)), (3, 19, 5, 13), f64),
    "ragged sweeps": (_block(prob_drop_block, 3), (2, 9, 37, 35), f32),
    "volume": (_block(prob_drop_block, (2, 3, 4)), (2, 4, 5, 6, 7), f32),
    "1x1": (_block(prob_drop_block), (3, 40, 1, 1), f32),
    "no rescale": (_block(prob_drop_block, rescale="none"), (2, 8, 8, 8), f32),
    "batch rescale": (_block(prob_drop_block, rescale="batch"), (2, 8, 9, 8), bf16),
    "uniform": (_block(drop_block), (3, 8, 12, 12), f32),
    "uniform sweeps": (_block(drop_block, rescale="plane"), (1, 4, 40, 40), f16),
    "mask for a sample": (_block(batch_drop_block, rescale="plane"), (3, 8, 10, 9), bf16),
    "mask for the batch": (_block(batch_drop_block, share="batch"), (3, 8, 10, 9), f32),
    "dropout": (partial(dropout, p=0.3), (2, 24, 9, 11), bf16),
    "dropout, tiny planes": (partial(dropout, p=0.3), (5, 700, 2, 2), f32),
    "tiled": (_block(prob_drop_block, 13), (2, 3, 90, 100), f32),
    "tiled volume": (_block(prob_drop_block, 3, rescale="batch"), (1, 2, 17, 18, 19), bf16),
    "tiled, block 1": (_block(prob_drop_block, 1), (1, 8, 72, 64), f16),
    "tiled, block 1, no rescale": (_block(prob_drop_block, 1, rescale="none"), (1, 2, 67, 65), f64),
    "tiled uniform": (_block(drop_block, 7, rescale="none"), (1, 3, 67, 65), f32),
    "tiled, shared": (_block(batch_drop_block), (2, 2, 70, 66), f32),
    "long line": (_block(_paper, 200, layout="NCL"), (1, 2, 9001), f32),
    "margins": (_interior(5), (2, 8, 9, 13), f32),
    "tiled margins": (_interior(13), (1, 2, 70, 66), bf16),
    "heads": (_block(_paper, layout=Tokens(3)), (2, 21, 192), bf16),
    "padded heads": (_heads(_paper, 2), (5, 40, 128), f16),
    "padded heads, ragged": (_heads(_paper, 3, (3, 12), rescale="batch"), (4, 17, 39), f32),
    "padded heads, uniform": (_heads(drop_block, 2, 1, rescale="none"), (2, 9, 48), f64),
    "padded heads, mask for the batch": (_heads(batch_drop_block, 2, share="batch"), (5, 12, 32), f32),
    "padded heads, tiled": (_heads(_paper, 2), (2, 130, 528), bf16),
    "attention": (_block(_paper, layout=AttentionMap()), (1, 4, 24, 24), bf16),
    "padded attention": (_attention(_paper), (5, 2, 37, 37), f32),
    "padded attention, shared": (_attention(batch_drop_block, rescale="plane"), (2, 3, 20, 20), f16),
    "grid": (_block(prob_drop_block, layout=TokenGrid((5, 7), 2)), (2, 37, 24), f32),
    "attention dropout": (padded(_whole_tokens(True, prefix=2)), (5, 45, 40), bf16),
    "attention dropout, long and ragged": (_whole_tokens(False), (1, 300, 7), f64),
}


def path_input(shape, dtype, device, interleaved):
    x = torch.randn(shape).relu().to(device, dtype)
    return channels_last(x) if interleaved else x


def _inside(x, axis, step=1):
    """`x` as a slice of a tensor that is larger along `axis`."""
    larger = x.repeat_interleave(step, axis)
    larger = torch.cat([larger.narrow(axis, 0, 1), larger], axis)
    larger = channels_last(larger) if x.stride(1) == 1 else larger
    return larger[(slice(None),) * (axis % x.dim()) + (slice(1, None, step),)]


STRIDES = {
    "contiguous": lambda x: x,
    "channels_last": channels_last,
    "some channels": lambda x: _inside(x, 1),
    "some channels, last": lambda x: _inside(channels_last(x), 1),
    "every other channel": lambda x: _inside(x, 1, 2),
    "every other sample": lambda x: _inside(x, 0, 2),
    "cropped": lambda x: _inside(x, -1),
    "every other column, last": lambda x: _inside(channels_last(x), -1, 2),
    "map transposed": lambda x: x.transpose(-1, -2).contiguous().transpose(-1, -2),
    "channels first": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "expanded over channels": lambda x: x[:, :1].expand_as(x),
    "expanded over the map": lambda x: x[..., :1].expand_as(x),
    "one value": lambda x: x.flatten()[0].expand_as(x),
}


@st.composite
def random_case(draw, most_elements):
    """A layer, a shape, a dtype, and the names of the input's and the gradient's strides."""
    axes = draw(st.sampled_from([2, 2, 1, 3]))
    longest = {1: 6000, 2: 90, 3: 20}[axes]
    sides = draw(st.lists(st.integers(1, longest), min_size=axes, max_size=axes))
    samples = draw(st.integers(1, 3))
    channels = min(draw(st.integers(1, 80)), max(most_elements // (samples * math.prod(sides)), 1))
    function = draw(
        st.sampled_from([prob_drop_block, prob_drop_block, drop_block, batch_drop_block, dropout])
    )
    options = {"p": draw(st.sampled_from([0.1, 0.3, 0.5, 0.9, 1.0]))}
    if function is not dropout:
        sizes = st.one_of(st.integers(1, 9), st.integers(10, 120))
        options["block_size"] = draw(st.one_of(sizes, st.tuples(*[sizes] * axes)))
        options["rescale"] = draw(st.sampled_from(["plane", "batch", "none"]))
        options["layout"] = "NCL" if axes == 1 else None
        if draw(st.integers(0, 5)) == 5:
            options |= {"rate": "seed", "p": 0.02}
    if function is batch_drop_block:
        options["share"] = draw(st.sampled_from(["channels", "batch"]))
    strides = st.one_of(st.sampled_from(["contiguous", "channels_last"]), st.sampled_from(list(STRIDES)))
    return (
        partial(function, **options),
        (samples, channels, *sides),
        draw(st.sampled_from(DTYPES)),
        draw(strides),
        draw(strides),
    )
