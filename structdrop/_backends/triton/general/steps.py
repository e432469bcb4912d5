"""The steps of the definition, each on one tile."""

import triton
import triton.language as tl

from . import bits, tiles

# The arguments of a draw that change from call to call, and on which kernels are so not specialised.
SCALARS = ("first_plane", "chance_bits")


@triton.jit
def read_chance(chance_bits, chance_ptr):
    """A p or a seed rate, whose 64 bits come by value unless that value is negative.

    Then it is in memory. Below -1, the value is also minus the bits of a `LiveRate`'s exponent. One kernel
    serves all cases, so that the warm-up before a CUDA graph's capture has loaded it.
    """
    chance = tl.where(chance_bits < 0, tl.load(chance_ptr), chance_bits).to(tl.float64, bitcast=True)
    if chance_bits < -1:
        exponent = (-chance_bits.to(tl.int64)).to(tl.float64, bitcast=True)
        chance = 1 - tl.exp(tl.log(1 - chance) * exponent)
    return chance


@triton.jit
def widen(x):
    return x if x.dtype == tl.float64 else x.to(tl.float32)


@triton.jit
def count_of(counts_ptr, sample, size):
    """The real elements in each plane of a sample."""
    if counts_ptr is None:
        return size
    else:
        return tl.load(counts_ptr + sample).to(size.dtype)


@triton.jit
def magnitude(tile, padding, AT: tl.constexpr):
    """|x| of one of a tile's elements, or zero if it is padding."""
    value = tl.abs(widen(tile[AT]))
    if padding is not None:
        value = tl.where((padding[AT // 8] & 1 << AT % 8) != 0, 0.0, value)
    return value


@triton.jit
def part_of_mean(tile, padding, count):
    """What each group adds to its plane's mean of |x|. Dividing first keeps the sum from overflowing."""
    weight = 1.0 / count.to(tl.float32)
    total = magnitude(tile, padding, 0) * weight
    for i in tl.static_range(1, len(tile)):
        total += magnitude(tile, padding, i) * weight
    return total


@triton.jit
def inverse_mean(mean):
    """Zero where the mean is zero or not finite. A subnormal one counts as the least normal float."""
    SMALLEST: tl.constexpr = 2.0**-1022 if mean.dtype == tl.float64 else 2.0**-126
    return tl.where(mean > 0, 1.0 / tl.maximum(mean, SMALLEST), 0.0)


@triton.jit
def _halves(value):
    value = value.to(tl.uint64)
    return value.to(tl.uint32), (value >> 32).to(tl.uint32)


@triton.jit
def _multiply(word, FACTOR: tl.constexpr):
    return _halves(word.to(tl.uint64) * FACTOR)


@triton.jit
def philox(key, group, plane, MULTIPLY: tl.constexpr = _multiply):
    """Philox4x32-7 of the counter (group, plane), each of 64 bits.

    `tl.philox` multiplies twice, for the low and the high half, where one wide multiply gives both.
    """
    k0, k1 = _halves(key)
    c0, c1 = _halves(group)
    c2, c3 = _halves(plane)
    for _ in tl.static_range(7):
        a_low, a_high = MULTIPLY(c0, 0xD2511F53)
        b_low, b_high = MULTIPLY(c2, 0xCD9E8D57)
        c0, c1, c2, c3 = b_high ^ c1 ^ k0, b_low, a_high ^ c3 ^ k1, a_low
        k0 += 0x9E3779B9
        k1 += 0xBB67AE85
    return c0, c1, c2, c3


@triton.jit
def zeros_laid_out_as(x):
    """Zeros that Triton takes for a function of `x`, and only LLVM folds away.

    What is computed from them stays in the threads that hold `x`, and makes no trip through shared memory.
    """
    return (x.to(tl.float32).to(tl.uint32, bitcast=True).to(tl.uint64) >> 32).to(tl.int32)


@triton.jit
def seed_byte(
    tile, inverse, seed_rate, key, plane, group, FRACTION: tl.constexpr, CHUNK: tl.constexpr, bound=None
):
    """The seeds of each `group` of one chunk. With no `inverse` of the mean, all elements are alike."""
    magnitudes = ()
    if tile is not None:
        group += zeros_laid_out_as(tile[8 * CHUNK])
        for k in tl.static_range(8):
            magnitudes += (tl.abs(widen(tile[8 * CHUNK + k])),)
    return seeds_drawn(philox(key, group, plane), magnitudes, inverse, seed_rate, FRACTION, bound)


@triton.jit
def draw_of(words, K: tl.constexpr):
    """The random number of a group's element `K`, as a float."""
    word = words[K // 2]
    return (word if K % 2 == 0 else word << 16 | word >> 16).to(tl.float32)


@triton.jit
def with_sign_of(flags, margin):
    """Shifts in a 1 if `margin` is negative: one instruction, where compare, select and OR take three."""
    return flags << 1 | margin.to(tl.uint32, bitcast=True) >> 31


@triton.jit
def seeds_drawn(words, magnitudes, inverse, seed_rate, FRACTION: tl.constexpr, bound=None):
    """A group's byte of seeds, from its four random `words` and its 8 values of |x|.

    `bound` is what `launcher.bound_of` returns: the most that a saliency may be, or None.
    """
    threshold = seed_rate.to(tl.float32) * 4294967296.0
    byte = tl.cast(0, tl.uint32)
    for k in tl.static_range(7, -1, -1):
        draw = draw_of(words, k)
        if inverse is None:
            margin = draw - threshold
        else:
            saliency = (magnitudes[k] * inverse).to(tl.float32)
            if bound is not None:
                saliency = tl.minimum(saliency, bound)
            margin = draw - saliency * threshold
        byte = with_sign_of(byte, margin)
    if inverse is not None:
        byte = tl.where(inverse > 0, byte, 0)
    return byte | tl.where((seed_rate == 1) & FRACTION, 255, 0)


@triton.jit
def seeds(
    tile, padding, inverse, bound, seed_rate, key, plane, start, FRACTION: tl.constexpr, TILING: tl.constexpr
):
    """For each chunk, a byte of seeds a group."""
    chosen = ()
    for chunk in tl.static_range(TILING.chunks):
        group = tiles.groups(start, chunk, TILING)
        byte = seed_byte(tile, inverse, seed_rate, key, plane, group, FRACTION, chunk, bound)
        if padding is not None:
            byte ^= byte & padding[chunk].to(tl.uint32)
        chosen += (byte,)
    return chosen


@triton.jit
def scale_of(count, dropped, seed_rate, RESCALE: tl.constexpr, DTYPE: tl.constexpr):
    if RESCALE == "none":
        return tl.cast(1, DTYPE)
    elif RESCALE == "expected":
        return _divide(tl.cast(1, DTYPE), tl.where(seed_rate < 1, 1 - seed_rate, 1.0).to(DTYPE))
    else:
        return _divide(count.to(DTYPE), tl.maximum(count - dropped, 1).to(DTYPE))


@triton.jit
def _divide(a, b):
    """Correctly rounded, so that a plane with nothing dropped is scaled by exactly 1."""
    if a.dtype == tl.float64:
        return a / b
    else:
        return tl.div_rn(a, b)


@triton.jit
def apply_mask(y, live, size, start, dropped, padding, tile, scale, TILING: tl.constexpr):
    """Returns a byte a group, set where the output is zero. After a ReLU, that is the gate."""
    zeros = ()
    for chunk in tl.static_range(TILING.chunks):
        values = ()
        byte = tl.zeros(tile[0].shape, tl.uint32)
        for k in tl.static_range(8):
            # Selecting before the multiply keeps the select on whole registers, not on bf16 halves.
            kept = tl.where((dropped[chunk] & 1 << k) != 0, 0.0, widen(tile[8 * chunk + k]))
            byte = tl.where(kept == 0, byte | 1 << k, byte)
            factor = scale
            if padding is not None:
                factor = tl.where((padding[chunk] & 1 << k) != 0, 1.0, scale)
            values += ((kept * factor).to(tile[0].dtype),)
        tiles.store(y, live, size, start, values, chunk, TILING)
        zeros += (byte,)
    return zeros


@triton.jit
def store_gate(gates, live, size, start, zeros, TILING: tl.constexpr):
    trimmed = ()
    for chunk in tl.static_range(TILING.chunks):
        trimmed += (zeros[chunk] & bits.lowest(size - 8 * tiles.groups(start, chunk, TILING)),)
    # The gate may overwrite the mask, which other threads must first have read.
    tl.debug_barrier()
    bits.store_bytes(gates, live, size, start, trimmed, TILING)
