"""A kernel for each step, with a program for each tile: for large planes, Dropout, and backward."""

import triton
import triton.language as tl

from . import bits, steps, tiles


@triton.jit(do_not_specialize=["x_samples", "x_stride", "channels", "size"])
def mean_kernel(x, x_samples, x_stride, shares, padding, counts, channels, size, TILING: tl.constexpr):
    """Each tile's share of its planes' means, as `[N, strips, tiles, planes]`."""
    sample, channel, live, channels, size, start = tiles.locate_tile(channels, size, TILING)
    tile = tiles.load(tiles.view(x, x_samples, x_stride, sample, channel, TILING), live, size, start, TILING)
    padding = bits.load_padding(padding, sample, size, start, TILING)
    share = tiles.sum_by_plane(
        steps.share_of_mean(tile, padding, steps.count_of(counts, sample, size)), TILING
    )
    tl.store(shares + tl.program_id(0).to(tl.int64) * TILING.planes + channel % TILING.planes, share)


@triton.jit(do_not_specialize=["x_samples", "x_stride", "y_samples", "y_stride", "rate", "channels", "size"])
def seed_kernel(
    x, x_samples, x_stride, y, y_samples, y_stride, means, mask, scales, padding, key,
    rate: tl.int64, live_rate, channels, size,
    FRACTION: tl.constexpr, SAME_DRAWS: tl.constexpr, RESCALE: tl.constexpr, TILING: tl.constexpr,
):  # fmt: skip
    """Draws the seeds. With `y`, they are the whole mask and the scale needs no count, so it applies them."""
    sample, channel, live, channels, size, start = tiles.locate_tile(channels, size, TILING)
    plane = sample * channels + channel
    rate = steps.read_rate(rate, live_rate if padding is None else live_rate + sample)
    padding = bits.load_padding(padding, sample, size, start, TILING)
    tile, inverse = None, None
    if x is not None:
        tile = tiles.load(
            tiles.view(x, x_samples, x_stride, sample, channel, TILING), live, size, start, TILING
        )
    if means is not None:
        padded = tl.cdiv(channels, TILING.planes) * TILING.planes
        inverse = steps.inverse_mean(tl.load(means + sample * padded + channel))
    draws = channel if SAME_DRAWS else plane
    seeds = steps.seeds(tile, padding, inverse, rate, tl.load(key), draws, start, FRACTION, TILING)
    within = bits.lowest(size - 8 * tiles.groups(start, 0, TILING))
    masks = tiles.mask_view(mask, sample, channel, channels, size, TILING)
    bits.store_bytes(masks, live, size, start, (seeds[0] & within,), TILING)
    if y is not None:
        scale = steps.scale_of(None, None, rate, RESCALE, scales.dtype.element_ty)
        # One comparison, since Triton 3.9's interpreter refuses a mask made from a scalar one.
        tl.store(scales + plane, scale, (plane | start) == 0)
        y = tiles.view(y, y_samples, y_stride, sample, channel, TILING)
        steps.apply_mask(y, live, size, start, seeds, padding, tile, scale, TILING)


@triton.jit(do_not_specialize=["channels", "size", "stride", "period"])
def dilate_kernel(
    source, target, counts, padding, channels, size, stride, period,
    RESCALE: tl.constexpr, PASS: tl.constexpr, TILING: tl.constexpr,
):  # fmt: skip
    """One pass. The last is given the `padding`, and `counts` to which it adds what it drops."""
    sample, channel, live, channels, size, start = tiles.locate_tile(channels, size, TILING)
    word = tiles.along_plane(start // 4 + tl.arange(0, TILING.groups // 4), TILING)
    source = tiles.mask_view(source, sample, channel, channels, size, TILING)
    grown = bits.dilate(source, live, size, word, stride.to(TILING.index), period.to(TILING.index), PASS, 0)
    grown &= bits.droppable(padding, sample, size, word, TILING)
    bits.store_words(
        tiles.mask_view(target, sample, channel, channels, size, TILING), live, size, word, grown
    )
    if counts is not None:
        dropped = tiles.sum_by_plane(bits.popcount(grown), TILING).to(tl.int64)
        if RESCALE == "plane":
            tl.atomic_add(counts + sample * channels + channel, dropped, live, sem="relaxed")
        else:
            tl.atomic_add(counts, tl.sum(dropped), sem="relaxed")


@triton.jit(do_not_specialize=["count", "channels", "length"])
def scale_kernel(totals, scales, counts, count, channels, length, LANES: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    dropped = tl.load(totals + index, index < length, 0)
    if counts is not None:
        count *= tl.load(counts + index // channels, index < length, 0)
    tl.store(
        scales + index, steps.scale_of(count, dropped, None, "plane", scales.dtype.element_ty), index < length
    )


@triton.jit(do_not_specialize=["x_samples", "x_stride", "y_samples", "y_stride", "channels", "size"])
def apply_kernel(
    x, x_samples, x_stride, y, y_samples, y_stride, mask, scales, padding, channels, size,
    MASK_FOR: tl.constexpr, SCALE_FOR: tl.constexpr, TILING: tl.constexpr,
):  # fmt: skip
    """There is one mask, and one scale, for each "plane", each "sample", or the "batch"."""
    sample, channel, live, channels, size, start = tiles.locate_tile(channels, size, TILING)
    if MASK_FOR == "plane":
        masks, masked = tiles.mask_view(mask, sample, channel, channels, size, TILING), live
    else:
        masks = tiles.mask_view(mask, sample if MASK_FOR == "sample" else 0, 0, 1, size, TILING)
        masked = tl.full((1, 1), 1, tl.int1)
    if SCALE_FOR == "plane":
        scale = tl.load(scales + sample * channels + channel, live)
    else:
        scale = tl.load(scales + (sample if SCALE_FOR == "sample" else 0))
    dropped = bits.load_bytes(masks, masked, size, start, TILING)
    tile = tiles.load(tiles.view(x, x_samples, x_stride, sample, channel, TILING), live, size, start, TILING)
    y = tiles.view(y, y_samples, y_stride, sample, channel, TILING)
    padding = bits.load_padding(padding, sample, size, start, TILING)
    steps.apply_mask(y, live, size, start, dropped, padding, tile, scale, TILING)
