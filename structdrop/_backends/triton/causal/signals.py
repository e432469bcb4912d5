"""The causal form of "NCL". One warp walks along a plane, with a running sum of |x|.

Where planes are few and long, each is cut into `segments` of `span` groups, with a program for each. That
begins `lead` groups early, for the seeds that reach its own, and a launch before it sums what lies earlier.

Sums are float64, and of an eighth of each value, so that a group's own cannot overflow in float32.
"""

import triton
import triton.language as tl

from ...._core.spec import LEAST_KEPT, LEAST_KEPT_IN_FLOAT16
from ..general import bits, steps, tiles

_LEAST_KEPT = tl.constexpr(LEAST_KEPT)
_LEAST_KEPT_IN_FLOAT16 = tl.constexpr(LEAST_KEPT_IN_FLOAT16)
_INFINITY = tl.constexpr(float("inf"))
_SEGMENTATION = ("segments", "span", "lead")


@triton.jit(do_not_specialize=[*tiles.LENGTHS, *_SEGMENTATION])
def signal_sums_kernel(
    x_ptr, x_sample_stride, x_stride, padding_ptr, sums_ptr, channels, size, segments, span, lead,
    TILING: tl.constexpr,
):  # fmt: skip
    """sums[plane, segment] = (sum(|x|) / 8, count), over the elements that are not padding.

    The range runs from where this segment's program of `signal_kernel` starts to where the next one's does.
    """
    segment = (tl.program_id(0) % segments).to(TILING.index)
    sample, channel, live, channels, size = tiles.locate(tl.program_id(0) // segments, channels, size, TILING)
    x = tiles.view(x_ptr, x_sample_stride, x_stride, sample, channel, TILING)
    total = tl.zeros((1, TILING.groups), tl.float64)
    count = tl.zeros((1, TILING.groups), TILING.index)
    start = tl.maximum(segment * span - lead, 0)
    while start < segment * span + span - lead:
        tile = tiles.load(x, None, live, size, start, False, TILING)
        padding = bits.load_padding(padding_ptr, sample, size, start, TILING)
        for chunk in tl.static_range(TILING.chunks):
            total += _eighth_of_sum(_magnitudes(tile, padding, chunk))
            count += bits.popcount(_real(padding, size, start, chunk, TILING))
        start += TILING.groups * TILING.chunks
    tl.store(sums_ptr + 2 * tl.program_id(0), tl.sum(total))
    tl.store(sums_ptr + 2 * tl.program_id(0) + 1, tl.sum(count).to(tl.float64))


@triton.jit(
    do_not_specialize=[
        *tiles.LENGTHS,
        *tiles.Y_STRIDES,
        *steps.SCALARS,
        *_SEGMENTATION,
        "block",
        "rescaled_for",
    ]
)
def signal_kernel(
    x_ptr, x_sample_stride, x_stride, y_ptr, y_sample_stride, y_stride,
    mask_ptr, scale_ptr, padding_ptr, sums_ptr,
    key_ptr, first_plane: tl.int32, chance_bits: tl.int64, chance_ptr, bound,
    channels, size, segments, span, lead, block, rescaled_for,
    FRACTION: tl.constexpr, TILING: tl.constexpr,
):  # fmt: skip
    """y = x * kept * (1 - seed_rate) ** -rescaled_for, where a seed at t drops t to t + block - 1.

    An element is a seed if draw < seed_rate * min(|x| / running_mean|x|, bound). With one segment, `sums` is
    not read.
    """
    segment = (tl.program_id(0) % segments).to(TILING.index)
    sample, channel, live, channels, size = tiles.locate(tl.program_id(0) // segments, channels, size, TILING)
    x = tiles.view(x_ptr, x_sample_stride, x_stride, sample, channel, TILING)
    y = tiles.view(y_ptr, y_sample_stride, y_stride, sample, channel, TILING)
    masks = tiles.mask_view(mask_ptr, sample, channel, channels, size, TILING)
    plane = bits.unsigned(first_plane + sample * channels + channel)
    seed_rate, key = steps.read_chance(chance_bits, chance_ptr), tl.load(key_ptr)
    power, kept = 1 - seed_rate.to(tl.float32).to(tl.float64), tl.full((), 1, tl.float64)
    while rescaled_for > 0:
        kept, power = tl.where(rescaled_for & 1 == 1, kept * power, kept), power * power
        rescaled_for >>= 1
    least: tl.constexpr = _LEAST_KEPT_IN_FLOAT16 if x_ptr.dtype.element_ty == tl.float16 else _LEAST_KEPT
    scale = (1 / tl.where(kept > least, kept, 1.0)).to(scale_ptr.dtype.element_ty)
    tl.store(scale_ptr, scale, tl.program_id(0) == 0)

    # Of all that lies before a chunk: the sum, the count, and the position at which the last block ends.
    total, count = _earlier_segments(sums_ptr, segment, TILING)
    end = tl.zeros_like(count)
    first = segment * span
    start = tl.maximum(first - lead, 0)
    while (start < first + span) & (start * 8 < size):
        tile = tiles.load(x, None, live, size, start, False, TILING)
        padding = bits.load_padding(padding_ptr, sample, size, start, TILING)
        dropped = ()
        for chunk in tl.static_range(TILING.chunks):
            group = tiles.groups(start, chunk, TILING)
            real, magnitudes = _real(padding, size, start, chunk, TILING), _magnitudes(tile, padding, chunk)
            sum_before, total = _before(total + tl.cumsum(_eighth_of_sum(magnitudes), 1), total)
            count_before = 8 * group
            if padding is not None:
                count_before, count = _before(count + tl.cumsum(bits.popcount(real), 1), count)
            saliencies = _saliencies(magnitudes, None if padding is None else real, sum_before, count_before)
            words = steps.philox(key, bits.unsigned(group), plane)
            seeds = steps.seeds_drawn(words, saliencies, 1.0, seed_rate, FRACTION, bound) & real
            blocks, end = _blocks(seeds, 8 * group, block, end)
            dropped += (blocks & real,)
        if start >= first:
            bits.store_bytes(masks, live, size, start, dropped, TILING)
            steps.apply_mask(y, live, size, start, dropped, padding, tile, scale, TILING)
        start += TILING.groups * TILING.chunks


@triton.jit
def _earlier_segments(sums_ptr, segment, TILING: tl.constexpr):
    """Their sum and their count, in every lane."""
    total, count = tl.zeros((1, TILING.groups), tl.float64), tl.zeros((1, TILING.groups), tl.float64)
    sums_ptr += 2 * (tl.program_id(0) - segment)
    start = tl.zeros_like(segment)
    while start < segment:
        earlier = tiles.groups(start, 0, TILING)
        total += tl.sum(tl.load(sums_ptr + 2 * earlier, earlier < segment, 0.0))
        count += tl.sum(tl.load(sums_ptr + 2 * earlier + 1, earlier < segment, 0.0))
        start += TILING.groups
    return total, count.to(TILING.index)


@triton.jit
def _real(padding, size, start, CHUNK: tl.constexpr, TILING: tl.constexpr):
    """A byte a group, set where an element exists and is not padding."""
    real = bits.lowest(size - 8 * tiles.groups(start, CHUNK, TILING)) & 255
    if padding is not None:
        real ^= real & padding[CHUNK].to(tl.uint32)
    return real


@triton.jit
def _magnitudes(tile, padding, CHUNK: tl.constexpr):
    values = ()
    for k in tl.static_range(8):
        values += (steps.magnitude(tile, padding, 8 * CHUNK + k),)
    return values


@triton.jit
def _eighth_of_sum(magnitudes):
    total = magnitudes[0] * 0.125
    for k in tl.static_range(1, 8):
        total += magnitudes[k] * 0.125
    return total.to(tl.float64)


@triton.jit
def _before(scanned, initial):
    """What a scan held before each lane, and after the last. Subtracting a lane's own would leak it."""
    lane = tl.arange(0, scanned.shape[1])[None, :]
    previous = tl.gather(scanned, tl.maximum(lane - 1, 0), 1)
    last = tl.gather(scanned, tl.full(scanned.shape, scanned.shape[1] - 1, tl.int32), 1)
    return tl.where(lane == 0, initial, previous), last


@triton.jit
def _saliencies(magnitudes, real, sum_before, count_before):
    """Each |x| over the mean up to it, or 0 if that mean is zero or not finite.

    The sum and the count are both divided by the most that the count can be, so that neither overflows.
    """
    weight = (1.0 / (count_before + 8).to(tl.float32)).to(magnitudes[0].dtype)
    total = (sum_before * (8 * weight).to(tl.float64)).to(weight.dtype)
    count = count_before.to(weight.dtype) * weight
    values = ()
    for k in tl.static_range(8):
        total += magnitudes[k] * weight
        count += weight if real is None else tl.where((real & 1 << k) != 0, weight, 0.0)
        saliency = magnitudes[k] / total * count
        values += (tl.where(saliency < _INFINITY, saliency, 0.0),)
    return values


@triton.jit
def _greater(a, b):
    return tl.maximum(a, b)


@triton.jit
def _blocks(seeds, position, block, earlier_end):
    """The bits that seeds drop in the groups at `position`, and where the last of all blocks so far ends."""
    highest = (seeds.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
    ends = tl.where(seeds != 0, position + highest + block, earlier_end)
    reached, end = _before(tl.associative_scan(ends, 1, _greater), earlier_end)
    for doubling in tl.static_range(3):
        seeds |= seeds << tl.minimum(tl.maximum(block - (1 << doubling), 0), 1 << doubling).to(tl.uint32)
    return seeds | bits.lowest(reached - position), end
