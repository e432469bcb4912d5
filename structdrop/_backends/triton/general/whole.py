"""The whole layer in one launch, for planes that one program can take and `strips` cannot."""

import triton
import triton.language as tl

from . import bits, steps, tiles


@triton.jit(do_not_specialize=[*tiles.LENGTHS, *tiles.Y_STRIDES, *steps.SCALARS, "width", "area"])
def whole_layer_kernel(
    x_ptr, residual_ptr, x_sample_stride, x_stride, y_ptr, y_sample_stride, y_stride,
    mask_ptr, scale_ptr, dropped_ptr, padding_ptr, counts_ptr,
    key_ptr, first_plane: tl.int32, chance_bits: tl.int64, chance_ptr, bound, channels, size, width, area,
    RELU: tl.constexpr, SALIENT: tl.constexpr, FRACTION: tl.constexpr, SAME_DRAWS: tl.constexpr,
    RESCALE: tl.constexpr, PASSES: tl.constexpr, TILING: tl.constexpr,
):  # fmt: skip
    """y = s * kept * scale, where kept = not dilate(draw < seed_rate * min(|s| / mean|s|, bound)).

    s is x or, with `RELU`, relu(x + residual). Without `SALIENT`, seeds are uniform. A program sweeps its
    strip three times: for the means, the seeds and the output.

    Without y it writes only the mask and the scale, and `rescale="batch"` adds its count to `dropped_ptr`.
    With y and a ReLU, the mask that it stores is the gate.
    """
    sample, channel, live, channels, size = tiles.locate(tl.program_id(0), channels, size, TILING)
    plane = sample * channels + channel
    draws = channel if SAME_DRAWS else plane + first_plane
    masks = tiles.mask_view(mask_ptr, sample, channel, channels, size, TILING)
    seed_rate = steps.read_chance(chance_bits, chance_ptr if padding_ptr is None else chance_ptr + sample)
    key = tl.load(key_ptr)
    count = steps.count_of(counts_ptr, sample, size)
    STEP: tl.constexpr = TILING.groups * TILING.chunks

    x = tiles.view(x_ptr, x_sample_stride, x_stride, sample, channel, TILING)
    residual = tiles.view(residual_ptr, x_sample_stride, x_stride, sample, channel, TILING)
    inverse = None
    if SALIENT:
        inverse = steps.inverse_mean(
            _sweep_mean(x, residual, padding_ptr, sample, live, size, count, RELU, TILING)
        )
    # Backwards, to begin with the tiles that the cache has seen last.
    back = (size - 1) // (8 * STEP) * STEP
    while back >= 0:
        again = tiles.load(x, residual, live, size, back, RELU, TILING) if SALIENT else None
        barred = bits.load_padding(padding_ptr, sample, size, back, TILING)
        seeds = steps.seeds(again, barred, inverse, bound, seed_rate, key, draws, back, FRACTION, TILING)
        bits.store_bytes(masks, live, size, back, seeds, TILING)
        back -= STEP

    word = tiles.along_plane(tl.arange(0, TILING.words), TILING).to(TILING.index)
    droppable = bits.droppable(padding_ptr, sample, size, word, TILING)
    grown = bits.dilate_in_place(masks, live, size, word, droppable, width, area, PASSES)
    dropped = tiles.sum_by_plane(bits.popcount(grown), TILING)

    if RESCALE == "batch":
        tl.atomic_add(dropped_ptr, tl.sum(dropped).to(tl.int64), sem="relaxed")
    else:
        scale = steps.scale_of(count, dropped, seed_rate, RESCALE, scale_ptr.dtype.element_ty)
        if RESCALE == "plane":
            tl.store(scale_ptr + plane, scale, live)
        else:
            tl.store(scale_ptr + plane, scale, plane == 0)

    if y_ptr is not None:
        y = tiles.view(y_ptr, y_sample_stride, y_stride, sample, channel, TILING)
        start = tl.zeros_like(size)
        while start * 8 < size:
            chosen = bits.load_bytes(masks, live, size, start, TILING)
            spared = bits.load_padding(padding_ptr, sample, size, start, TILING)
            last = tiles.load(x, residual, live, size, start, RELU, TILING)
            zeros = steps.apply_mask(y, live, size, start, chosen, spared, last, scale, TILING)
            if RELU:
                steps.store_gate(masks, live, size, start, zeros, TILING)
            start += STEP


@triton.jit
def _sweep_mean(
    x, residual, padding_ptr, sample, live, size, count, RELU: tl.constexpr, TILING: tl.constexpr
):
    start = tl.zeros_like(size)
    parts = steps.widen(tl.zeros_like(live & (tiles.groups(0, 0, TILING) == 0)).to(x[0].dtype.element_ty))
    while start * 8 < size:
        uncounted = bits.load_padding(padding_ptr, sample, size, start, TILING)
        parts += steps.part_of_mean(
            tiles.load(x, residual, live, size, start, RELU, TILING), uncounted, count
        )
        start += TILING.groups * TILING.chunks
    return tiles.sum_by_plane(parts, TILING)
