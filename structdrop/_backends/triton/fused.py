"""The whole layer in one launch, for planes that one program can take."""

import triton
import triton.language as tl

from . import bits, steps, tiles

_SCALARS = ["rate", "x_samples", "x_stride", "y_samples", "y_stride", "channels", "size", "width", "area"]


@triton.jit(do_not_specialize=_SCALARS)
def fused_kernel(
    x, x_samples, x_stride, y, y_samples, y_stride, mask, scales, total, padding, counts, key,
    rate: tl.int64, live_rate, channels, size, width, area,
    SALIENT: tl.constexpr, FRACTION: tl.constexpr, SAME_DRAWS: tl.constexpr, RESCALE: tl.constexpr,
    PASSES: tl.constexpr, TILING: tl.constexpr,
):  # fmt: skip
    """A strip that is one tile, and has no padding, is held in registers. Others are swept three times.

    With no `y`, it stops at the mask. `rescale="batch"` then finds its count added to `total`.
    """
    sample, channel, live, channels, size = tiles.locate(tl.program_id(0), channels, size, TILING)
    plane = sample * channels + channel
    draws = channel if SAME_DRAWS else plane
    masks = tiles.mask_view(mask, sample, channel, channels, size, TILING)
    rate, key = steps.read_rate(rate, live_rate if padding is None else live_rate + sample), tl.load(key)
    count = steps.count_of(counts, sample, size)
    STEP: tl.constexpr = TILING.groups * TILING.chunks

    tile, inverse = None, None
    if x is not None:
        x = tiles.view(x, x_samples, x_stride, sample, channel, TILING)
    if TILING.resident:
        if x is not None:
            tile = tiles.load(x, live, size, 0, TILING)
        if SALIENT:
            inverse = steps.inverse_mean(tiles.sum_by_plane(steps.share_of_mean(tile, None, count), TILING))
        seeds = steps.seeds(tile, None, inverse, rate, key, draws, 0, FRACTION, TILING)
        bits.store_bytes(masks, live, size, 0, seeds, TILING)
    else:
        if SALIENT:
            inverse = steps.inverse_mean(_sweep_mean(x, padding, sample, live, size, count, TILING))
        # Backwards, to begin with the tiles that the cache has seen last.
        back = (size - 1) // (8 * STEP) * STEP
        while back >= 0:
            again = tiles.load(x, live, size, back, TILING) if SALIENT else None
            barred = bits.load_padding(padding, sample, size, back, TILING)
            seeds = steps.seeds(again, barred, inverse, rate, key, draws, back, FRACTION, TILING)
            bits.store_bytes(masks, live, size, back, seeds, TILING)
            back -= STEP

    word = tiles.along_plane(tl.arange(0, TILING.words), TILING).to(TILING.index)
    droppable = bits.droppable(padding, sample, size, word, TILING)
    grown = bits.dilate_in_place(masks, live, size, word, droppable, width, area, PASSES)
    dropped = tiles.sum_by_plane(bits.popcount(grown), TILING)

    if RESCALE == "batch":
        tl.atomic_add(total, tl.sum(dropped).to(tl.int64), sem="relaxed")
    else:
        scale = steps.scale_of(count, dropped, rate, RESCALE, scales.dtype.element_ty)
        if RESCALE == "plane":
            tl.store(scales + plane, scale, live)
        else:
            tl.store(scales + plane, scale, plane == 0)

    if y is not None:
        y = tiles.view(y, y_samples, y_stride, sample, channel, TILING)
        if TILING.resident:
            chosen = bits.load_bytes(masks, live, size, 0, TILING)
            steps.apply_mask(y, live, size, 0, chosen, None, tile, scale, TILING)
        else:
            start = tl.zeros_like(size)
            while start * 8 < size:
                chosen = bits.load_bytes(masks, live, size, start, TILING)
                spared = bits.load_padding(padding, sample, size, start, TILING)
                last = tiles.load(x, live, size, start, TILING)
                steps.apply_mask(y, live, size, start, chosen, spared, last, scale, TILING)
                start += STEP


@triton.jit
def _sweep_mean(x, padding, sample, live, size, count, TILING: tl.constexpr):
    start = tl.zeros_like(size)
    shares = steps.widen(tl.zeros_like(live & (tiles.groups(0, 0, TILING) == 0)).to(x[0].dtype.element_ty))
    while start * 8 < size:
        uncounted = bits.load_padding(padding, sample, size, start, TILING)
        shares += steps.share_of_mean(tiles.load(x, live, size, start, TILING), uncounted, count)
        start += TILING.groups * TILING.chunks
    return tiles.sum_by_plane(shares, TILING)
