"""A kernel for each step, with a program for each tile: for large planes, Dropout, and backward."""

import triton
import triton.language as tl

from . import bits, steps, tiles


@triton.jit(do_not_specialize=["x_samples", "x_stride", "channels", "size"])
def mean_kernel(x, x_samples, x_stride, shares, channels, size, TILING: tl.constexpr):
    """Each tile's share of its planes' means, as `[N, strips, tiles, planes]`."""
    sample, channel, live, channels, size, start = tiles.locate_tile(channels, size, TILING)
    tile = tiles.load(tiles.view(x, x_samples, x_stride, sample, channel, TILING), live, size, start, TILING)
    share = tiles.sum_by_plane(steps.share_of_mean(tile, size), TILING)
    tl.store(shares + tl.program_id(0).to(tl.int64) * TILING.planes + channel % TILING.planes, share)


@triton.jit(do_not_specialize=["x_samples", "x_stride", "y_samples", "y_stride", "rate", "channels", "size"])
def seed_kernel(
    x, x_samples, x_stride, y, y_samples, y_stride, means, mask, scales, key,
    rate: tl.int64, live_rate, channels, size,
    FRACTION: tl.constexpr, RESCALE: tl.constexpr, TILING: tl.constexpr,
):  # fmt: skip
    """Draws the seeds. With `y`, they are the whole mask and the scale needs no count, so it applies them."""
    sample, channel, live, channels, size, start = tiles.locate_tile(channels, size, TILING)
    plane = sample * channels + channel
    rate = steps.read_rate(rate, live_rate)
    tile, inverse = None, None
    if x is not None:
        tile = tiles.load(
            tiles.view(x, x_samples, x_stride, sample, channel, TILING), live, size, start, TILING
        )
    if means is not None:
        padded = tl.cdiv(channels, TILING.planes) * TILING.planes
        inverse = steps.inverse_mean(tl.load(means + sample * padded + channel))
    seeds = steps.seeds(tile, inverse, rate, tl.load(key), plane, start, FRACTION, TILING)
    within = bits.lowest(size - 8 * tiles.groups(start, 0, TILING))
    masks = tiles.mask_view(mask, sample, channel, channels, size, TILING)
    bits.store_bytes(masks, live, size, start, (seeds[0] & within,), TILING)
    if y is not None:
        scale = steps.scale_of(None, None, rate, RESCALE, scales.dtype.element_ty)
        tl.store(scales + plane, scale, (plane == 0) & (start == 0))
        y = tiles.view(y, y_samples, y_stride, sample, channel, TILING)
        steps.apply_mask(y, live, size, start, seeds, tile, scale, TILING)


@triton.jit(do_not_specialize=["channels", "size", "stride", "period"])
def dilate_kernel(
    source, target, counts, channels, size, stride, period,
    RESCALE: tl.constexpr, PASS: tl.constexpr, TILING: tl.constexpr,
):  # fmt: skip
    """One pass. The last is given `counts`, and adds to them what it drops."""
    sample, channel, live, channels, size, start = tiles.locate_tile(channels, size, TILING)
    word = tiles.along_plane(start // 4 + tl.arange(0, TILING.groups // 4), TILING)
    source = tiles.mask_view(source, sample, channel, channels, size, TILING)
    grown = bits.dilate(source, live, size, word, stride.to(TILING.index), period.to(TILING.index), PASS, 0)
    grown &= bits.lowest(size - word * 32)
    bits.store_words(
        tiles.mask_view(target, sample, channel, channels, size, TILING), live, size, word, grown
    )
    if counts is not None:
        dropped = tiles.sum_by_plane(bits.popcount(grown), TILING).to(tl.int64)
        if RESCALE == "plane":
            tl.atomic_add(counts + sample * channels + channel, dropped, live, sem="relaxed")
        else:
            tl.atomic_add(counts, tl.sum(dropped), sem="relaxed")


@triton.jit(do_not_specialize=["count", "length"])
def scale_kernel(counts, scales, count, length, LANES: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    dropped = tl.load(counts + index, index < length, 0)
    tl.store(
        scales + index, steps.scale_of(count, dropped, None, "plane", scales.dtype.element_ty), index < length
    )


@triton.jit(do_not_specialize=["x_samples", "x_stride", "y_samples", "y_stride", "channels", "size"])
def apply_kernel(
    x, x_samples, x_stride, y, y_samples, y_stride, mask, scales, channels, size,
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
    steps.apply_mask(y, live, size, start, dropped, tile, scale, TILING)
