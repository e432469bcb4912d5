"""The whole layer in one launch, and the application of a saved mask."""

import triton
import triton.language as tl
from triton.experimental import gluon

from ..general import bits, steps
from . import interleaved, packed, planar, shared, thread
from .thread import VECTOR


@gluon.jit(do_not_specialize=["x_sample_stride", "y_sample_stride", "planes", *steps.SCALARS])
def strip_kernel(
    x_ptr, residual_ptr, affine_ptr, x_sample_stride, y_ptr, y_sample_stride,
    mask_ptr, gate_ptr, scale_ptr, dropped_ptr,
    key_ptr, first_plane: tl.int32, chance_bits: tl.int64, chance_ptr, bound, planes,
    RELU: tl.constexpr, SALIENT: tl.constexpr, FRACTION: tl.constexpr, RESCALE: tl.constexpr,
    PASSES: tl.constexpr, STRIP: tl.constexpr,
):  # fmt: skip
    """y = s * mask * scale, where s is x, relu(x), relu(x + residual) or relu(affine(x) + residual).

    With a `gate_ptr`, y = relu(s * mask * scale + residual), where s is x or affine(x), and the gate gets
    y's zeros. Without y, it writes only the mask and the scale. With y and a ReLU in s, the mask that it
    stores is the gate. `planes` is the number of planes in all samples. `RESCALE="batch"` needs a zero at
    `dropped_ptr`, and `"saved"` reads the scale that such a launch wrote.
    """
    GATED: tl.constexpr = RELU and y_ptr is not None
    me = thread.number(STRIP.threads)
    memory = shared.allocate(STRIP.bytes, planes < 0)
    # The strip begins at `plane`, and `live` of its planes exist.
    if STRIP.interleaved:
        sample, channel, live = interleaved.locate(tl.program_id(0), STRIP)
        plane = sample * STRIP.channels + channel
    else:
        plane = tl.program_id(0) * STRIP.planes
        live = tl.minimum(planes - plane, STRIP.planes)
    seed_rate = steps.read_chance(chance_bits, chance_ptr)
    draws = (seed_rate, tl.load(key_ptr), plane + first_plane, bound)

    if x_ptr is not None:
        if STRIP.interleaved:
            x = interleaved.column_at(x_ptr, x_sample_stride, sample, channel, me, STRIP)
            residual = interleaved.column_at(
                residual_ptr if RELU else None, x_sample_stride, sample, channel, me, STRIP
            )
            affine = interleaved.load_affine(affine_ptr, channel, me, live, STRIP)
            interleaved.load_strip(memory, me, x, residual, affine, live, RELU, SALIENT, STRIP)
            if STRIP.prefetch > 0:
                later = tl.program_id(0) + STRIP.prefetch
                if residual_ptr is not None and STRIP.prefetch_residual:
                    interleaved.prefetch_strip(residual_ptr, x_sample_stride, later, me, planes, STRIP)
                interleaved.prefetch_strip(x_ptr, x_sample_stride, later, me, planes, STRIP)
        else:
            x = planar.vector_at(x_ptr, plane, me, STRIP)
            residual = planar.vector_at(residual_ptr if RELU else None, plane, me, STRIP)
            planar.load_strip(memory, me, x, residual, live, RELU, STRIP)
        tl.debug_barrier()
    if STRIP.interleaved:
        interleaved.draw_seeds(memory, me, draws, SALIENT, GATED, FRACTION, STRIP)
    else:
        planar.draw_seeds(memory, me, draws, SALIENT, GATED, FRACTION, STRIP)

    LAST: tl.constexpr = len(PASSES) - bits.RECORD
    for at in tl.static_range(0, len(PASSES), bits.RECORD):
        tl.debug_barrier()
        grown = shared.dilated(memory, me, PASSES, at, STRIP)
        if at == LAST and (RESCALE == "plane" or RESCALE == "batch"):
            shared.post_parts(memory, me, shared.count_bits(grown), STRIP)
        tl.debug_barrier()
        if at < LAST or y_ptr is not None:
            shared.store_dilated(memory, me, grown, STRIP)
    if RESCALE == "batch":
        count = planes.to(tl.int64) * STRIP.size
        shared.scale_the_batch(memory, me, live, scale_ptr, dropped_ptr, count, STRIP)
    elif RESCALE == "saved":
        thread.store_floats(memory + STRIP.factors + 4 * me, (tl.load(scale_ptr),), me < live)
    elif me < live:
        _scale(memory, me, scale_ptr, plane, seed_rate, RESCALE, STRIP)

    first_word = sample * STRIP.channels * STRIP.words + channel if STRIP.interleaved else plane * STRIP.words
    masks = (mask_ptr + first_word).to(tl.int64)
    for turn in tl.static_range(STRIP.word_turns):
        quad, word = shared.my_word(me, turn, STRIP)
        words = shared.with_zeros(memory, quad, word, grown[turn], STRIP) if GATED else grown[turn]
        shared.save_words(
            masks, STRIP.channels, STRIP.words, live, quad, word, words, word < STRIP.words, STRIP
        )

    if y_ptr is not None:
        tl.debug_barrier()
        if STRIP.interleaved:
            y = interleaved.column_at(y_ptr, y_sample_stride, sample, channel, me, STRIP)
            added = interleaved.column_at(
                None if RELU else residual_ptr, x_sample_stride, sample, channel, me, STRIP
            )
            interleaved.store_strip(memory, me, y, added, live, STRIP)
        else:
            added = planar.vector_at(None if RELU else residual_ptr, plane, me, STRIP)
            planar.store_strip(memory, me, planar.vector_at(y_ptr, plane, me, STRIP), added, live, STRIP)

    if gate_ptr is not None:
        tl.debug_barrier()
        if STRIP.interleaved:
            interleaved.note_zeros(memory, me, STRIP)
        else:
            planar.note_zeros(memory, me, STRIP)
        tl.debug_barrier()
        shared.save_zeros(memory, me, (gate_ptr + first_word).to(tl.int64), live, STRIP)


@triton.jit
def _scale(memory, me, scale_ptr, plane, seed_rate, RESCALE: tl.constexpr, STRIP: tl.constexpr):
    """A thread for each plane works out its scale, saves it, and leaves it in the factors."""
    dropped = shared.sum_of_parts(memory, me, STRIP).to(tl.int32) if RESCALE == "plane" else None
    scale = steps.scale_of(tl.cast(STRIP.size, tl.int32), dropped, seed_rate, RESCALE, tl.float32)
    thread.store_floats(memory + STRIP.factors + 4 * me, (scale,))
    thread.store_floats(
        (scale_ptr + plane + me).to(tl.int64), (scale,), (plane + me == 0) | (RESCALE == "plane")
    )


@gluon.jit(do_not_specialize=["vectors", "size", "reciprocal", "shift"])
def apply_planar_kernel(
    x_ptr, y_ptr, passed_ptr, mask_ptr, gate_ptr, scale_ptr, vectors, size, reciprocal, shift,
    ALIGNMENT: tl.constexpr, OWN_SCALES: tl.constexpr, THREADS: tl.constexpr, TURNS: tl.constexpr,
):  # fmt: skip
    """y = x * mask * scale. With a gate, passed = x * gate, and y = passed * mask * scale.

    A thread takes `TURNS` vectors. Each plane has a scale of its own, or all share one.
    `n * reciprocal >> 32 + shift` is `n // size`, for any element's number n.
    """
    DTYPE: tl.constexpr = x_ptr.dtype.element_ty
    ELEMENTS: tl.constexpr = 8 * VECTOR // DTYPE.primitive_bitwidth
    masks = (mask_ptr.to(tl.int64), 4 * ((size + 31) >> 5), 4)
    scales = (scale_ptr.to(tl.int64), 4 if OWN_SCALES else 0)
    first = tl.program_id(0) * (TURNS * THREADS) + thread.number(THREADS)
    x, y = (x_ptr + first * ELEMENTS).to(tl.int64), (y_ptr + first * ELEMENTS).to(tl.int64)
    loaded = ()
    for turn in tl.static_range(TURNS):
        loaded += (thread.load(x + turn * THREADS * VECTOR, 4, first + turn * THREADS < vectors),)
    factors, dropped, closed = (), (), ()
    for turn in tl.static_range(TURNS):
        number = first + turn * THREADS
        _, high = thread.multiply(number * ELEMENTS, reciprocal)
        plane = (high >> shift.to(tl.uint32)).to(tl.int32)
        place = (plane, number * ELEMENTS - plane * size, size, number < vectors)
        dropped += (planar.bits_at(masks, place, ALIGNMENT, ELEMENTS),)
        factors += (planar.scales_at(scales, place, ALIGNMENT, ELEMENTS),)
        if gate_ptr is not None:
            closed += (planar.bits_at((gate_ptr.to(tl.int64),) + masks[1:], place, ALIGNMENT, ELEMENTS),)
    for turn in tl.static_range(TURNS):
        exists = first + turn * THREADS < vectors
        vector = loaded[turn] if gate_ptr is None else packed.drop(loaded[turn], closed[turn], DTYPE)
        if gate_ptr is not None:
            passed = (passed_ptr + first * ELEMENTS).to(tl.int64)
            thread.store(passed + turn * THREADS * VECTOR, vector, exists)
        output = packed.scale_or_drop(vector, factors[turn], dropped[turn], DTYPE)
        thread.store(y + turn * THREADS * VECTOR, output, exists)


@gluon.jit(
    do_not_specialize=["x_sample_stride", "x_step", "y_sample_stride", "y_step", "channels", "size", "items"]
)
def apply_interleaved_kernel(
    x_ptr, x_sample_stride, x_step, y_ptr, y_sample_stride, y_step, passed_ptr, mask_ptr, gate_ptr, scale_ptr,
    channels, size, items, OWN_SCALES: tl.constexpr, THREADS: tl.constexpr, GROUPS: tl.constexpr,
):  # fmt: skip
    """y = x * mask * scale. With a gate, passed = x * gate, and y = passed * mask * scale.

    A thread takes one item: a column's vectors at the pixels of `GROUPS` groups, which share a word of mask.
    The steps are the bytes from one pixel to the next, and `passed` lies as y does.
    """
    DTYPE: tl.constexpr = x_ptr.dtype.element_ty
    ELEMENTS: tl.constexpr = 8 * VECTOR // DTYPE.primitive_bitwidth
    item = tl.program_id(0) * THREADS + thread.number(THREADS)
    if item < items:
        columns, rows = (
            channels.to(tl.uint32) // ELEMENTS,
            (size.to(tl.uint32) + 8 * GROUPS - 1) // (8 * GROUPS),
        )
        row = item.to(tl.uint32) // columns
        channel = ((item - row * columns) * ELEMENTS).to(tl.int32)
        sample = (row // rows).to(tl.int32)
        first = (row - sample * rows).to(tl.int32) * GROUPS
        x = (x_ptr + sample.to(tl.int64) * x_sample_stride + channel).to(tl.int64)
        y = (y_ptr + sample.to(tl.int64) * y_sample_stride + channel).to(tl.int64)
        if OWN_SCALES:
            scales = thread.load_floats((scale_ptr + sample * channels + channel).to(tl.int64), ELEMENTS)
        else:
            scales = thread.load_floats(scale_ptr.to(tl.int64), 1) * ELEMENTS
        word = (sample * ((size + 31) >> 5) + (first >> 2)) * channels + channel
        mask = interleaved.mask_words((mask_ptr + word).to(tl.int64), ELEMENTS)
        if gate_ptr is not None:
            gate = interleaved.mask_words((gate_ptr + word).to(tl.int64), ELEMENTS)
        for turn in range(1 if GROUPS == 1 else tl.minimum(((size + 7) >> 3) - first, GROUPS)):
            group = first + turn
            count, output = size - 8 * group, y + 8 * group * y_step
            vectors = interleaved.load_group(x + 8 * group * x_step, x_step, count, 8)
            if gate_ptr is not None:
                passed, closed = (
                    output + (passed_ptr.to(tl.int64) - y_ptr.to(tl.int64)),
                    interleaved.mask_bytes(gate, group),
                )
                vectors = interleaved.store_passed(passed, y_step, vectors, closed, count, DTYPE)
            interleaved.store_group(
                output, y_step, vectors, interleaved.mask_bytes(mask, group), scales, count, DTYPE
            )
