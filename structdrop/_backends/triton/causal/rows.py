"""The causal form of `Tokens` and `AttentionMap`.

Rows are counted through all the sequences in turn, so that tiles are full at any length. Attention's heads
are more such sequences. The heads of `Tokens` lie side by side in memory, and go to neighbouring programs.

`ROW` is the length of a token's row. It is 0 for attention, whose rows are `size` vectors long.
"""

import triton
import triton.language as tl

from ...._core.spec import LEAST_VISIBLE
from ..general import bits, steps, tiles
from . import bundles

_LEAST_VISIBLE = tl.constexpr(LEAST_VISIBLE)
_SHAPE = (
    *("x_sample_stride", "x_head_stride", "x_token_stride"),
    *("y_sample_stride", "y_head_stride", "y_token_stride"),
    *("rows", "tokens", "size"),
)


@triton.jit(do_not_specialize=[*_SHAPE, *steps.SCALARS, "run"])
def rows_kernel(
    x_ptr, x_sample_stride, x_head_stride, x_token_stride,
    y_ptr, y_sample_stride, y_head_stride, y_token_stride,
    mask_ptr, scale_ptr, real_ptr, padding_ptr,
    key_ptr, first_plane: tl.int32, chance_bits: tl.int64, chance_ptr, bound, rows, tokens, size, run,
    FRACTION: tl.constexpr, RESCALE: tl.constexpr, BEFORE: tl.constexpr, AFTER: tl.constexpr,
    ABOVE: tl.constexpr, SHIFTS: tl.constexpr, HEADS: tl.constexpr, ROW: tl.constexpr, TILING: tl.constexpr,
):  # fmt: skip
    """The whole layer, on rows that fit in a tile.

    A program writes a `run` of rows. It begins `ABOVE` rows before them, for the seeds that reach them.
    With no `run` it takes a single tile, and the loop compiles to nothing.
    """
    part, head = _split_program(HEADS, ROW, TILING)
    size = _row_size(size, ROW, TILING)
    draws = (steps.read_chance(chance_bits, chance_ptr), tl.load(key_ptr), first_plane)
    count = TILING.planes - ABOVE if run is None else run
    first = part * count
    end = tl.minimum(first + count, rows)
    earlier = None if run is None else (tl.zeros((TILING.planes, TILING.groups), tl.uint32),) * len(SHIFTS)
    top, more = first - ABOVE, True
    while more:
        index = top + tl.arange(0, TILING.planes)[:, None]
        live = bits.unsigned(index) < bits.unsigned(end)
        place, number = _locate(index, head, tokens, HEADS, ROW)
        x = _view(x_ptr, x_sample_stride, x_head_stride, x_token_stride, place, TILING)
        tile = tiles.load(x, None, live, size, 0, False, TILING)
        real = _real(real_ptr, padding_ptr, place, live, tokens, size, 0, TILING)
        counted = _counted(tile, real, ROW)
        total = _count(counted, TILING) if ROW == 0 else size
        inverse = steps.inverse_mean(_part_of_mean(tile, real, total, padding_ptr is not None, TILING))

        seeds = _seeds(tile, inverse, bound, draws, place, 0, FRACTION, HEADS, TILING) & real
        grown, stages = bundles.lengthened(bundles.widened(seeds, BEFORE, AFTER), earlier, place[2], SHIFTS)
        dropped = grown & real

        live &= index >= first
        scale = _scale(total, _count(dropped & counted, TILING), RESCALE, scale_ptr.dtype.element_ty)
        _store_scale(scale_ptr + number, scale, live, TILING)
        bundles.store(_mask_view(mask_ptr, number, size), live, size, 0, dropped, TILING)
        y = _view(y_ptr, y_sample_stride, y_head_stride, y_token_stride, place, TILING)
        _apply(y, live, size, 0, dropped, real, tile, scale, padding_ptr is not None, TILING)
        if run is None:
            more = False
        else:
            top += TILING.planes
            earlier, more = stages, top < end


@triton.jit(do_not_specialize=[*_SHAPE, *steps.SCALARS])
def row_seeds_kernel(
    x_ptr, x_sample_stride, x_head_stride, x_token_stride, mask_ptr, real_ptr, padding_ptr,
    key_ptr, first_plane: tl.int32, chance_bits: tl.int64, chance_ptr, bound, rows, tokens, size,
    FRACTION: tl.constexpr, HEADS: tl.constexpr, ROW: tl.constexpr, TILING: tl.constexpr,
):  # fmt: skip
    """The seeds of rows of any length. It sweeps them for the means, and again for the seeds."""
    STEP: tl.constexpr = TILING.groups * TILING.chunks
    place, number, live = _locate_tile(rows, tokens, HEADS, ROW, TILING)
    size = _row_size(size, ROW, TILING)
    draws = (steps.read_chance(chance_bits, chance_ptr), tl.load(key_ptr), first_plane)
    x = _view(x_ptr, x_sample_stride, x_head_stride, x_token_stride, place, TILING)

    count = tl.zeros(live.shape, TILING.index)
    mean = steps.widen(tl.zeros(live.shape, x_ptr.dtype.element_ty))
    start = tl.zeros_like(size)
    while start * 8 < size:
        tile = tiles.load(x, None, live, size, start, False, TILING)
        real = _real(real_ptr, padding_ptr, place, live, tokens, size, start, TILING)
        count += _count(_counted(tile, real, ROW), TILING)
        mean += _part_of_mean(tile, real, size, padding_ptr is not None, TILING)
        start += STEP
    if ROW == 0:  # so far, it is over all the keys
        mean *= size.to(mean.dtype) / count.to(mean.dtype)
    inverse = steps.inverse_mean(mean)

    start = tl.zeros_like(size)
    while start * 8 < size:
        again = tiles.load(x, None, live, size, start, False, TILING)
        seeds = _seeds(again, inverse, bound, draws, place, start, FRACTION, HEADS, TILING)
        seeds &= _real(real_ptr, padding_ptr, place, live, tokens, size, start, TILING)
        bundles.store(_mask_view(mask_ptr, number, size), live, size, start, seeds, TILING)
        start += STEP


@triton.jit(do_not_specialize=_SHAPE)
def row_output_kernel(
    x_ptr, x_sample_stride, x_head_stride, x_token_stride,
    y_ptr, y_sample_stride, y_head_stride, y_token_stride,
    blocks_ptr, mask_ptr, scale_ptr, real_ptr, padding_ptr, rows, tokens, size,
    RESCALE: tl.constexpr, HEADS: tl.constexpr, ROW: tl.constexpr, TILING: tl.constexpr,
):  # fmt: skip
    """The rest, from those seeds' `blocks`. It sweeps the rows for the scales, and again for the output."""
    STEP: tl.constexpr = TILING.groups * TILING.chunks
    place, number, live = _locate_tile(rows, tokens, HEADS, ROW, TILING)
    size = _row_size(size, ROW, TILING)
    x = _view(x_ptr, x_sample_stride, x_head_stride, x_token_stride, place, TILING)
    y = _view(y_ptr, y_sample_stride, y_head_stride, y_token_stride, place, TILING)
    blocks = _mask_view(blocks_ptr, number, size)

    count, lost = tl.zeros(live.shape, TILING.index), tl.zeros(live.shape, TILING.index)
    start = tl.zeros_like(size)
    while start * 8 < size:
        counted = _real(real_ptr, padding_ptr, place, live, tokens, size, start, TILING)
        if ROW == 0:
            counted = _counted(tiles.load(x, None, live, size, start, False, TILING), counted, ROW)
        count += _count(counted, TILING)
        lost += _count(counted & bundles.load(blocks, live, size, start, TILING), TILING)
        start += STEP
    scale = _scale(count, lost, RESCALE, scale_ptr.dtype.element_ty)
    _store_scale(scale_ptr + number, scale, live, TILING)

    start = tl.zeros_like(size)
    while start * 8 < size:
        tile = tiles.load(x, None, live, size, start, False, TILING)
        real = _real(real_ptr, padding_ptr, place, live, tokens, size, start, TILING)
        dropped = bundles.load(blocks, live, size, start, TILING) & real
        bundles.store(_mask_view(mask_ptr, number, size), live, size, start, dropped, TILING)
        _apply(y, live, size, start, dropped, real, tile, scale, padding_ptr is not None, TILING)
        start += STEP


@triton.jit
def _row_size(size, ROW: tl.constexpr, TILING: tl.constexpr):
    return size.to(TILING.index) * TILING.vector if ROW == 0 else tl.cast(ROW, TILING.index)


@triton.jit
def _split_program(HEADS: tl.constexpr, ROW: tl.constexpr, TILING: tl.constexpr):
    """Which part of the rows the program takes, and of `Tokens`, in which head."""
    SIDE_BY_SIDE: tl.constexpr = 1 if ROW == 0 else HEADS
    program = tl.program_id(0).to(tl.uint32)
    return (program // SIDE_BY_SIDE).to(TILING.index), (program % SIDE_BY_SIDE).to(TILING.index)


@triton.jit
def _locate(index, head, tokens, HEADS: tl.constexpr, ROW: tl.constexpr):
    """Each row's place, which is its sample, head and token; and its number among the masks and scales."""
    sequence = (bits.unsigned(index) // bits.unsigned(tokens.to(index.dtype))).to(index.dtype)
    token = index - sequence * tokens
    if ROW == 0:
        sample = (bits.unsigned(sequence) // HEADS).to(index.dtype)
        return (sample, sequence - sample * HEADS, token), index
    else:
        return (sequence, head, token), index * HEADS + head


@triton.jit
def _locate_tile(rows, tokens, HEADS: tl.constexpr, ROW: tl.constexpr, TILING: tl.constexpr):
    """`_locate`, and which rows exist, in a launch where a program has one tile's rows."""
    part, head = _split_program(HEADS, ROW, TILING)
    index = part * TILING.planes + tl.arange(0, TILING.planes)[:, None]
    place, number = _locate(index, head, tokens, HEADS, ROW)
    return place, number, index < rows


@triton.jit
def _view(pointer, sample_stride, head_stride, token_stride, place, TILING: tl.constexpr):
    """As `tiles.view`. The strides are in vectors."""
    sample, head, token = place
    offset = sample.to(tl.int64) * sample_stride + head.to(tl.int64) * head_stride
    return pointer + (offset + token.to(tl.int64) * token_stride) * TILING.vector, 1


@triton.jit
def _mask_view(mask_ptr, number, size):
    """As `tiles.mask_view`."""
    start = number * tiles.words_in(size)
    return mask_ptr + start, mask_ptr.to(tl.pointer_type(tl.uint8)) + 4 * start, 1


@triton.jit
def _real(real_ptr, padding_ptr, place, live, tokens, size, start, TILING: tl.constexpr):
    """A bundle of the elements that exist, and are not padding."""
    sample, _, token = place
    if real_ptr is not None:
        live &= tl.load(real_ptr + sample * tokens + token, live, 0) != 0
    real = tl.where(live, bundles.within(size, start, TILING), 0)
    if padding_ptr is not None:
        real ^= real & bundles.load(_mask_view(padding_ptr, sample, size), live, size, start, TILING)
    return real


@triton.jit
def _counted(tile, real, ROW: tl.constexpr):
    """A bundle of the elements that a row's mean and scale count: of attention's, the visible ones."""
    if ROW == 0:
        visible = tl.zeros(tile[0].shape, tl.uint32)
        for k in tl.static_range(len(tile)):
            visible = tl.where(tl.abs(steps.widen(tile[k])) >= _LEAST_VISIBLE, visible | 1 << k, visible)
        real &= visible
    return real


@triton.jit
def _count(bundle, TILING: tl.constexpr):
    return tiles.sum_by_plane(bits.popcount(bundle), TILING)


@triton.jit
def _part_of_mean(tile, real, count, PADDED_KEYS: tl.constexpr, TILING: tl.constexpr):
    padding = bundles.to_bytes(real ^ 0xFFFFFFFF, TILING) if PADDED_KEYS else None
    return tiles.sum_by_plane(steps.part_of_mean(tile, padding, count), TILING)


@triton.jit
def _seeds(
    tile,
    inverse,
    bound,
    draws,
    place,
    start,
    FRACTION: tl.constexpr,
    HEADS: tl.constexpr,
    TILING: tl.constexpr,
):
    """A bundle. `draws` is the seed rate, the key, and the number of the first plane."""
    seed_rate, key, first_plane = draws
    sample, head, token = place
    plane = bits.unsigned(first_plane + sample * HEADS + head)
    chosen = ()
    for chunk in tl.static_range(TILING.chunks):
        counter = token.to(tl.int64) << 32 | tiles.groups(start, chunk, TILING).to(tl.uint32).to(tl.int64)
        chosen += (steps.seed_byte(tile, inverse, seed_rate, key, plane, counter, FRACTION, chunk, bound),)
    return bundles.from_bytes(chosen)


@triton.jit
def _scale(count, dropped, RESCALE: tl.constexpr, DTYPE: tl.constexpr):
    """It is 1 where nothing is counted."""
    return steps.scale_of(tl.maximum(count, 1), dropped, None, RESCALE, DTYPE)


@triton.jit
def _store_scale(pointer, scale, live, TILING: tl.constexpr):
    """Each row's first lane does. With two axes, Triton would pass the scales to other threads first."""
    THREADS: tl.constexpr = TILING.planes * TILING.groups
    first = live & (tiles.groups(0, 0, TILING) == 0)
    pointer, scale = tl.broadcast_to(pointer, first.shape), tl.broadcast_to(scale, first.shape)
    tl.store(tl.reshape(pointer, THREADS), tl.reshape(scale, THREADS), tl.reshape(first, THREADS))


@triton.jit
def _apply(y, live, size, start, dropped, real, tile, scale, PADDED_KEYS: tl.constexpr, TILING: tl.constexpr):
    """A padded row needs no bits of padding, since its scale is 1."""
    padding = bundles.to_bytes(real ^ 0xFFFFFFFF, TILING) if PADDED_KEYS else None
    steps.apply_mask(y, live, size, start, bundles.to_bytes(dropped, TILING), padding, tile, scale, TILING)
