"""A kernel for each step, with a program for each tile: for large planes, Dropout, and backward."""

from typing import Literal

import triton
import triton.language as tl

from . import bits, steps, tiles

# What one mask, or one scale, serves.
Scope = Literal["plane", "sample", "batch"]


@triton.jit(do_not_specialize=tiles.LENGTHS)
def partial_mean_kernel(
    x_ptr, residual_ptr, x_sample_stride, x_stride, parts_ptr, padding_ptr, counts_ptr, channels, size,
    RELU: tl.constexpr, TILING: tl.constexpr,
):  # fmt: skip
    """parts[sample, strip, tile, plane] = sum(|x|) / count, over the tile. They add up to the mean."""
    sample, channel, live, channels, size, start = tiles.locate_tile(channels, size, TILING)
    x = tiles.view(x_ptr, x_sample_stride, x_stride, sample, channel, TILING)
    residual = tiles.view(residual_ptr, x_sample_stride, x_stride, sample, channel, TILING)
    tile = tiles.load(x, residual, live, size, start, RELU, TILING)
    padding = bits.load_padding(padding_ptr, sample, size, start, TILING)
    count = steps.count_of(counts_ptr, sample, size)
    part = tiles.sum_by_plane(steps.part_of_mean(tile, padding, count), TILING)
    tl.store(parts_ptr + tl.program_id(0).to(tl.int64) * TILING.planes + channel % TILING.planes, part)


@triton.jit(do_not_specialize=[*tiles.LENGTHS, *tiles.Y_STRIDES, *steps.SCALARS])
def seed_kernel(
    x_ptr, residual_ptr, x_sample_stride, x_stride, y_ptr, y_sample_stride, y_stride,
    mean_ptr, mask_ptr, scale_ptr, padding_ptr,
    key_ptr, first_plane: tl.int32, chance_bits: tl.int64, chance_ptr, bound, channels, size,
    RELU: tl.constexpr, FRACTION: tl.constexpr, SAME_DRAWS: tl.constexpr, RESCALE: tl.constexpr,
    TILING: tl.constexpr,
):  # fmt: skip
    """seeds = draw < seed_rate * min(|x| / mean|x|, bound). Without `mean_ptr`, seeds = draw < seed_rate.

    Given y, it also writes y = x * ~seeds * scale. That is all of Dropout, which has no blocks to grow and no
    dropped elements to count.
    """
    sample, channel, live, channels, size, start = tiles.locate_tile(channels, size, TILING)
    plane = sample * channels + channel
    seed_rate = steps.read_chance(chance_bits, chance_ptr if padding_ptr is None else chance_ptr + sample)
    padding = bits.load_padding(padding_ptr, sample, size, start, TILING)
    tile, inverse = None, None
    if x_ptr is not None:
        x = tiles.view(x_ptr, x_sample_stride, x_stride, sample, channel, TILING)
        residual = tiles.view(residual_ptr, x_sample_stride, x_stride, sample, channel, TILING)
        tile = tiles.load(x, residual, live, size, start, RELU, TILING)
    if mean_ptr is not None:
        means_a_sample = tl.cdiv(channels, TILING.planes) * TILING.planes
        inverse = steps.inverse_mean(tl.load(mean_ptr + sample * means_a_sample + channel))
    draws = channel if SAME_DRAWS else plane + first_plane
    key = tl.load(key_ptr)
    seeds = steps.seeds(tile, padding, inverse, bound, seed_rate, key, draws, start, FRACTION, TILING)
    masks = tiles.mask_view(mask_ptr, sample, channel, channels, size, TILING)
    if not RELU or y_ptr is None:
        within = bits.lowest(size - 8 * tiles.groups(start, 0, TILING))
        bits.store_bytes(masks, live, size, start, (seeds[0] & within,), TILING)
    if RESCALE == "expected" or RESCALE == "none":
        scale = steps.scale_of(None, None, seed_rate, RESCALE, scale_ptr.dtype.element_ty)
        # One comparison, since Triton 3.9's interpreter refuses a mask made from a scalar one.
        tl.store(scale_ptr + plane, scale, (plane | start) == 0)
    if y_ptr is not None:
        y = tiles.view(y_ptr, y_sample_stride, y_stride, sample, channel, TILING)
        zeros = steps.apply_mask(y, live, size, start, seeds, padding, tile, scale, TILING)
        if RELU:
            steps.store_gate(masks, live, size, start, zeros, TILING)


@triton.jit(do_not_specialize=["channels", "size", "stride", "period"])
def dilate_kernel(
    source_ptr, target_ptr, dropped_ptr, padding_ptr, channels, size, stride, period,
    RESCALE: tl.constexpr, PASS: tl.constexpr, TILING: tl.constexpr,
):  # fmt: skip
    """target = the OR of `source` moved by each shift of `PASS`: one pass of dilation.

    The last pass also clears the bits of padding, and adds the number of dropped elements to `dropped_ptr`.
    """
    sample, channel, live, channels, size, start = tiles.locate_tile(channels, size, TILING)
    word = tiles.along_plane(start // 4 + tl.arange(0, TILING.groups // 4), TILING)
    source = tiles.mask_view(source_ptr, sample, channel, channels, size, TILING)
    target = tiles.mask_view(target_ptr, sample, channel, channels, size, TILING)
    grown = bits.dilate(source, live, size, word, stride.to(TILING.index), period.to(TILING.index), PASS, 0)
    grown &= bits.droppable(padding_ptr, sample, size, word, TILING)
    bits.store_words(target, live, size, word, grown)
    if dropped_ptr is not None:
        dropped = tiles.sum_by_plane(bits.popcount(grown), TILING).to(tl.int64)
        if RESCALE == "plane":
            tl.atomic_add(dropped_ptr + sample * channels + channel, dropped, live, sem="relaxed")
        else:
            tl.atomic_add(dropped_ptr, tl.sum(dropped), sem="relaxed")


@triton.jit(do_not_specialize=["factor", "channels", "scales"])
def scale_kernel(dropped_ptr, scale_ptr, counts_ptr, factor, channels, scales, LANES: tl.constexpr):
    """scale = count / (count - dropped), where count is `factor`, times the sample's `counts` if given."""
    index = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    dropped = tl.load(dropped_ptr + index, index < scales, 0)
    count = factor
    if counts_ptr is not None:
        count *= tl.load(counts_ptr + index // channels, index < scales, 0)
    scale = steps.scale_of(count, dropped, None, "plane", scale_ptr.dtype.element_ty)
    tl.store(scale_ptr + index, scale, index < scales)


@triton.jit(do_not_specialize=[*tiles.LENGTHS, *tiles.Y_STRIDES])
def apply_kernel(
    x_ptr, residual_ptr, x_sample_stride, x_stride, y_ptr, y_sample_stride, y_stride,
    mask_ptr, gate_ptr, scale_ptr, padding_ptr, channels, size,
    RELU: tl.constexpr, MASK_FOR: tl.constexpr, SCALE_FOR: tl.constexpr, TILING: tl.constexpr,
):  # fmt: skip
    """y = s * mask * scale, where s is x or, with `RELU`, relu(x + residual). Padding is copied unchanged.

    With `RELU` it also writes the gate. `MASK_FOR` and `SCALE_FOR` are each a `Scope`.
    """
    sample, channel, live, channels, size, start = tiles.locate_tile(channels, size, TILING)
    if MASK_FOR == "plane":
        masks, masked = tiles.mask_view(mask_ptr, sample, channel, channels, size, TILING), live
    else:
        masks = tiles.mask_view(mask_ptr, sample if MASK_FOR == "sample" else 0, 0, 1, size, TILING)
        masked = tl.full((1, 1), 1, tl.int1)
    if SCALE_FOR == "plane":
        scale = tl.load(scale_ptr + sample * channels + channel, live)
    else:
        scale = tl.load(scale_ptr + (sample if SCALE_FOR == "sample" else 0))
    dropped = bits.load_bytes(masks, masked, size, start, TILING)
    x = tiles.view(x_ptr, x_sample_stride, x_stride, sample, channel, TILING)
    residual = tiles.view(residual_ptr, x_sample_stride, x_stride, sample, channel, TILING)
    tile = tiles.load(x, residual, live, size, start, RELU, TILING)
    y = tiles.view(y_ptr, y_sample_stride, y_stride, sample, channel, TILING)
    padding = bits.load_padding(padding_ptr, sample, size, start, TILING)
    zeros = steps.apply_mask(y, live, size, start, dropped, padding, tile, scale, TILING)
    if RELU:
        gates = tiles.mask_view(gate_ptr, sample, channel, channels, size, TILING)
        steps.store_gate(gates, live, size, start, zeros, TILING)
