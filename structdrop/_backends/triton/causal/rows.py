"""The per-token form, on `Tokens` and `AttentionMap`.

A **team** is the lanes that share a row. It takes one head's rows of one run, or of one of a long run's
`parts`, and draws their random numbers once. Each row of a tile belongs to another team, and neighbouring
teams take neighbouring heads.

`ROW` is the length of a token's row. It is 0 for attention, whose rows are `size` vectors long.
"""

import triton
import triton.language as tl

from ...._core.spec import LEAST_VISIBLE
from ..general import bits, steps, tiles
from . import bundles, runs

_LEAST_VISIBLE = tl.constexpr(LEAST_VISIBLE)
_INFINITY = tl.constexpr(float("inf"))
_INTEGERS = (
    *("x_sample_stride", "x_head_stride", "x_token_stride"),
    *("y_sample_stride", "y_head_stride", "y_token_stride"),
    *("programs", "parts", "heads", "tokens", "size", "first_sample", *steps.SCALARS),
)


@triton.jit(do_not_specialize=_INTEGERS)
def rows_kernel(
    x_ptr, x_sample_stride, x_head_stride, x_token_stride,
    y_ptr, y_sample_stride, y_head_stride, y_token_stride,
    mask_ptr, scale_ptr, real_ptr, padding_ptr,
    key_ptr, first_sample: tl.int32, first_plane: tl.int32, chance_bits: tl.int64, chance_ptr, bound,
    programs, parts, heads, tokens, size,
    FRACTION: tl.constexpr, RESCALE: tl.constexpr, BEFORE: tl.constexpr, AFTER: tl.constexpr,
    RUN: tl.constexpr, DEPTH: tl.constexpr, ROW: tl.constexpr, TILING: tl.constexpr,
):  # fmt: skip
    """y = x * kept * count / sum(kept), where kept = not dilate(draw < rate * min(|x| / mean|x|, bound)).

    Means and sums are over a row, which fits in a tile. A team takes up to `DEPTH` rows. It loads them all
    first, so that they arrive while it draws, and y may be x. With no y, it writes only the masks and scales.
    """
    size = _row_size(size, ROW, TILING)
    key = tl.load(key_ptr)
    place, run, count = _locate(key, first_sample, programs, parts, heads, tokens, RUN, DEPTH, TILING)
    sample, head, token = place
    x = _view(x_ptr, x_sample_stride, x_head_stride, x_token_stride, place, TILING)
    if y_ptr is not None:
        y = _view(y_ptr, y_sample_stride, y_head_stride, y_token_stride, place, TILING)
    loaded = _start_loading(x, x_token_stride, count, size, DEPTH, TILING)
    reals = _reals(real_ptr, padding_ptr, place, count, tokens, size, DEPTH, TILING)

    seed_rate = steps.read_chance(chance_bits, chance_ptr)
    plane = bits.unsigned(first_plane + sample * heads + head)
    first = _unzipped(loaded[0])
    limits = _least_saliencies(first, key, seed_rate, bound, plane, run, 0, TILING)
    for i in tl.static_range(DEPTH):
        if i == 0 or i < tokens:
            tile, real, live = first if i == 0 else _unzipped(loaded[i]), reals[i], i < count
            counted = _counted(tile, real, ROW)
            total = _count(counted, TILING) if ROW == 0 else size
            inverse = steps.inverse_mean(_part_of_mean(tile, real, total, padding_ptr is not None, TILING))
            seeds = _seeds(tile, inverse, limits, (seed_rate == 1) & FRACTION) & real
            dropped = bundles.widened(seeds, BEFORE, AFTER) & real

            number = _number((sample, head, token + i), heads, tokens, ROW)
            scale = _scale(total, _count(dropped & counted, TILING), RESCALE, scale_ptr.dtype.element_ty)
            _store_scale(scale_ptr + number, scale, live, TILING)
            bundles.store(_mask_view(mask_ptr, number, size), live, size, 0, dropped, TILING)
            if y_ptr is not None:
                row = _later(y, y_token_stride, i, TILING)
                _apply(row, live, size, 0, dropped, real, tile, scale, padding_ptr is not None, TILING)


@triton.jit(do_not_specialize=_INTEGERS)
def row_seeds_kernel(
    x_ptr, x_sample_stride, x_head_stride, x_token_stride, mask_ptr, real_ptr, padding_ptr,
    key_ptr, first_sample: tl.int32, first_plane: tl.int32, chance_bits: tl.int64, chance_ptr, bound,
    programs, parts, heads, tokens, size,
    FRACTION: tl.constexpr, RUN: tl.constexpr, ROW: tl.constexpr, TILING: tl.constexpr,
):  # fmt: skip
    """mask = draw < rate * min(|x| / mean|x|, bound), on rows of any length.

    A team takes one row. It sweeps it for the mean, and again for the seeds.
    """
    STEP: tl.constexpr = TILING.groups * TILING.chunks
    size = _row_size(size, ROW, TILING)
    key, seed_rate = tl.load(key_ptr), steps.read_chance(chance_bits, chance_ptr)
    place, run, rows = _locate(key, first_sample, programs, parts, heads, tokens, RUN, 1, TILING)
    live, plane = rows > 0, bits.unsigned(first_plane + place[0] * heads + place[1])
    x = _view(x_ptr, x_sample_stride, x_head_stride, x_token_stride, place, TILING)
    masks = _mask_view(mask_ptr, _number(place, heads, tokens, ROW), size)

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
        limits = _least_saliencies(again, key, seed_rate, bound, plane, run, start, TILING)
        seeds = _seeds(again, inverse, limits, (seed_rate == 1) & FRACTION)
        seeds &= _real(real_ptr, padding_ptr, place, live, tokens, size, start, TILING)
        bundles.store(masks, live, size, start, seeds, TILING)
        start += STEP


@triton.jit(do_not_specialize=_INTEGERS)
def row_output_kernel(
    x_ptr, x_sample_stride, x_head_stride, x_token_stride,
    y_ptr, y_sample_stride, y_head_stride, y_token_stride,
    blocks_ptr, mask_ptr, scale_ptr, real_ptr, padding_ptr, key_ptr, first_sample: tl.int32,
    programs, parts, heads, tokens, size,
    RESCALE: tl.constexpr, RUN: tl.constexpr, ROW: tl.constexpr, TILING: tl.constexpr,
):  # fmt: skip
    """y = x * kept * count / sum(kept), where kept = not blocks, on rows of any length.

    A team takes one row. It sweeps it for the scale, and again for the output.
    """
    STEP: tl.constexpr = TILING.groups * TILING.chunks
    size = _row_size(size, ROW, TILING)
    key = tl.load(key_ptr)
    place, _, rows = _locate(key, first_sample, programs, parts, heads, tokens, RUN, 1, TILING)
    live, number = rows > 0, _number(place, heads, tokens, ROW)
    x = _view(x_ptr, x_sample_stride, x_head_stride, x_token_stride, place, TILING)
    if y_ptr is not None:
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
        if y_ptr is not None:
            tile = tiles.load(x, None, live, size, start, False, TILING)
        real = _real(real_ptr, padding_ptr, place, live, tokens, size, start, TILING)
        dropped = bundles.load(blocks, live, size, start, TILING) & real
        bundles.store(_mask_view(mask_ptr, number, size), live, size, start, dropped, TILING)
        if y_ptr is not None:
            _apply(y, live, size, start, dropped, real, tile, scale, padding_ptr is not None, TILING)
        start += STEP


@triton.jit
def _row_size(size, ROW: tl.constexpr, TILING: tl.constexpr):
    return size.to(TILING.index) * TILING.vector if ROW == 0 else tl.cast(ROW, TILING.index)


@triton.jit
def _divided(number, divisor):
    """The quotient and the remainder. No divisor stands for 1."""
    if divisor is None:
        return number, 0
    else:
        quotient = (bits.unsigned(number) // bits.unsigned(divisor.to(number.dtype))).to(number.dtype)
        return quotient, number - quotient * divisor


@triton.jit
def _locate(
    key, first_sample, programs, parts, heads, tokens,
    RUN: tl.constexpr, DEPTH: tl.constexpr, TILING: tl.constexpr,
):  # fmt: skip
    """Each team's place, which is its sample, head and first token; its run; and the rows left in that run.

    A sample has `programs`, which are enough for any phase, so some teams have no row.
    """
    sample, program = _divided(tl.program_id(0).to(TILING.index), programs)
    rest, head = _divided(program * TILING.planes + tl.arange(0, TILING.planes)[:, None], heads)
    run, part = _divided(rest, parts)
    start = run * RUN - runs.phase(key, first_sample + sample, RUN)
    token = tl.maximum(start, 0) + part * DEPTH
    return (sample, head, token), run, tl.minimum(start + RUN, tokens) - token


@triton.jit
def _number(place, heads, tokens, ROW: tl.constexpr):
    """A row's number among the masks and the scales."""
    sample, head, token = place
    return (sample * heads + head) * tokens + token if ROW == 0 else (sample * tokens + token) * heads + head


@triton.jit
def _view(pointer, sample_stride, head_stride, token_stride, place, TILING: tl.constexpr):
    """As `tiles.view`. The strides are in vectors."""
    sample, head, token = place
    offset = sample.to(tl.int64) * sample_stride + head.to(tl.int64) * head_stride
    return pointer + (offset + token.to(tl.int64) * token_stride) * TILING.vector, 1


@triton.jit
def _later(view, token_stride, TOKENS: tl.constexpr, TILING: tl.constexpr):
    """The view of the rows that lie `TOKENS` after these."""
    return view[0] + token_stride.to(tl.int64) * (TOKENS * TILING.vector), 1


@triton.jit
def _start_loading(x, token_stride, count, size, DEPTH: tl.constexpr, TILING: tl.constexpr):
    """Each row's chunks as they lie in memory. To unzip narrow vectors, threads must wait for them."""
    rows = ()
    for i in tl.static_range(DEPTH):
        row = _later(x, token_stride, i, TILING)
        chunks = ()
        for chunk in tl.static_range(TILING.chunks):
            pointers, exist = tiles.run_addresses(row, i < count, size, 0, chunk, TILING)
            chunks += (tl.load(pointers, exist, 0.0),)
        rows += (chunks,)
    return rows


@triton.jit
def _unzipped(chunks):
    tile = ()
    for chunk in tl.static_range(len(chunks)):
        tile += tiles.unzip(chunks[chunk])
    return tile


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
def _reals(real_ptr, padding_ptr, place, count, tokens, size, DEPTH: tl.constexpr, TILING: tl.constexpr):
    """`_real` of each of a team's rows."""
    sample, head, token = place
    reals = ()
    for i in tl.static_range(DEPTH):
        reals += (
            _real(real_ptr, padding_ptr, (sample, head, token + i), i < count, tokens, size, 0, TILING),
        )
    return reals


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
def _least_saliencies(tile, key, seed_rate, bound, plane, run, start, TILING: tl.constexpr):
    """For each element, the saliency above which it is a seed. That is infinity if the bound is below it."""
    threshold = seed_rate.to(tl.float32) * 4294967296.0
    factor = 1.0 / threshold
    limits = ()
    for chunk in tl.static_range(TILING.chunks):
        group = tiles.groups(start, chunk, TILING) + steps.zeros_laid_out_as(tile[8 * chunk])
        words = steps.philox(key, runs.counter(run, group), plane)
        for k in tl.static_range(8):
            limit = steps.draw_of(words, k) * factor
            limits += (tl.where(limit < (_INFINITY if bound is None else bound), limit, _INFINITY),)
    return limits


@triton.jit
def _seeds(tile, inverse, limits, everywhere):
    """A bundle. `inverse` is that of the row's mean, and `limits` are from `_least_saliencies`."""
    seeds = tl.cast(0, tl.uint32)
    for k in tl.static_range(len(tile) - 1, -1, -1):
        seeds = steps.with_sign_of(seeds, limits[k] - (tl.abs(steps.widen(tile[k])) * inverse).to(tl.float32))
    return tl.where(inverse > 0, seeds, 0) | tl.where(everywhere, 0xFFFFFFFF, 0)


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
