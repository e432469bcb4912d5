"""Arithmetic on elements as they lie in memory: two to a word, or one if `DTYPE` is float32."""

import triton
import triton.language as tl

from . import thread


@triton.jit
def unpack(words, DTYPE: tl.constexpr):
    """The elements, as float32."""
    values = ()
    for i in tl.static_range(len(words)):
        word = words[i]
        if DTYPE == tl.float32:
            values += (word.to(tl.float32, bitcast=True),)
        elif DTYPE == tl.bfloat16:
            values += ((word << 16).to(tl.float32, bitcast=True),)
            values += ((word & 0xFFFF0000).to(tl.float32, bitcast=True),)
        else:
            values += (word.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32),)
            values += ((word >> 16).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32),)
    return values


@triton.jit
def magnitudes(words, DTYPE: tl.constexpr):
    """|x| of the elements. `tl.abs` takes an instruction, but this one merges with the next."""
    values = unpack(words, DTYPE)
    results = ()
    for i in tl.static_range(len(values)):
        results += (tl.inline_asm_elementwise("abs.f32 $0, $1;", "=f,f", (values[i],), tl.float32, True, 1),)
    return results


@triton.jit
def pack(values, DTYPE: tl.constexpr):
    TEXT: tl.constexpr = "cvt.rn." + ("bf16" if DTYPE == tl.bfloat16 else "f16") + "x2.f32 $0, $2, $1;"
    words = ()
    for i in tl.static_range(0, len(values), 32 // DTYPE.primitive_bitwidth):
        if DTYPE == tl.float32:
            words += (values[i].to(tl.uint32, bitcast=True),)
        else:
            words += (
                tl.inline_asm_elementwise(TEXT, "=r,f,f", (values[i], values[i + 1]), tl.uint32, True, 1),
            )
    return words


@triton.jit
def halves(word, DTYPE: tl.constexpr):
    """A word's two elements of 16 bits, as they are. If they are packed again, it takes no instruction."""
    TEXT: tl.constexpr = "mov.b32 {$0, $1}, $2;"
    low, high = tl.inline_asm_elementwise(TEXT, "=h,=h,r", (word,), (tl.uint16, tl.uint16), True, 1)
    return low.to(DTYPE, bitcast=True), high.to(DTYPE, bitcast=True)


@triton.jit
def scale_and_shift(words, affine, exists, DTYPE: tl.constexpr):
    """Rounded to `DTYPE`, as a BatchNorm's output is. Zeros, unless the words exist."""
    gains, shifts = affine
    values = unpack(words, DTYPE)
    results = ()
    for i in tl.static_range(len(values)):
        results += (tl.where(exists, tl.fma(values[i], gains[i], shifts[i]), 0.0),)
    return pack(results, DTYPE)


@triton.jit
def add_relu(words, residual, DTYPE: tl.constexpr):
    """`residual` may be None. The sum is rounded to `DTYPE`, and NaN stays NaN."""
    results = ()
    for i in tl.static_range(len(words)):
        other = tl.cast(0, tl.uint32) if residual is None else residual[i]
        if DTYPE == tl.float32:
            result = thread.compute(
                "add.rn.f32 $0, $1, $2; max.NaN.f32 $0, $0, 0f00000000;", (words[i], other)
            )
        elif DTYPE == tl.bfloat16:
            ones = tl.cast(0x3F803F80, tl.uint32)
            result = thread.compute("fma.rn.relu.bf16x2 $0, $1, $2, $3;", (words[i], ones, other))
        else:
            ones = tl.cast(0x3C003C00, tl.uint32)
            result = thread.compute("fma.rn.relu.f16x2 $0, $1, $2, $3;", (words[i], ones, other))
        results += (result,)
    return results


@triton.jit
def where_zero(word, DTYPE: tl.constexpr):
    """A word in which every bit of each zero element is set. Both 16-bit types have the same zeros."""
    TEXT: tl.constexpr = "set.eq.u32." + ("f32" if DTYPE == tl.float32 else "f16x2") + " $0, $1, $2;"
    return thread.compute(TEXT, (word, tl.cast(0, tl.uint32)))


@triton.jit
def scale_or_drop(vector, scales, dropped, DTYPE: tl.constexpr):
    """Each element times its scale, or zero. `dropped` is as for `drop`."""
    values = unpack(vector, DTYPE)
    scaled = ()
    for i in tl.static_range(len(values)):
        scaled += (values[i] * scales[i],)
    return drop(pack(scaled, DTYPE), dropped, DTYPE)


@triton.jit
def drop(words, dropped, DTYPE: tl.constexpr):
    """Each element, or zero. `dropped` has a byte an element, whose sign says to drop it."""
    results = ()
    for i in tl.static_range(len(words)):
        if DTYPE == tl.float32:
            cleared = thread.permute(dropped[0], dropped[0], 0x8888 + 0x1111 * i)
        else:
            cleared = thread.permute(dropped[i // 2], dropped[i // 2], 0x9988 + 0x2222 * (i % 2))
        results += (words[i] ^ (words[i] & cleared),)
    return results
