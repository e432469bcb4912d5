"""Where a program's elements lie, and how they are loaded and stored.

A program owns a strip of planes from one sample, and takes it a tile at a time. A group is 8 adjacent
elements of a plane: one Philox call, and one byte of mask. It stays in one thread, because a chunk of
groups is held as 8 tensors, one for each element of a group. A tile is several chunks in one tuple,
since a tensor's sides are powers of two and a plane's size seldom is.

Every tensor has an axis of planes and an axis of groups (or words). The one that runs along memory comes
last, which leads Triton to spread them all over threads alike, and spares trips through shared memory.

`TILING` is a `tuning.Tiling`. Lengths and strides arrive divided by its `vector`. Multiplying them back
here tells the compiler their alignment, with no compilation for each size.
"""

import triton
import triton.language as tl

# Kernels are not specialised on these arguments.
LENGTHS = ("x_sample_stride", "x_stride", "channels", "size")
Y_STRIDES = ("y_sample_stride", "y_stride")

# The interpreter has no arithmetic in bfloat16.
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def words_in(size):
    return (size + 31) >> 5


@triton.jit
def along_plane(values, TILING: tl.constexpr):
    return values[:, None] if TILING.interleaved else values[None, :]


@triton.jit
def sum_by_plane(values, TILING: tl.constexpr):
    return tl.sum(values, 0 if TILING.interleaved else 1, keep_dims=True)


@triton.jit
def locate(program, channels, size, TILING: tl.constexpr):
    """A program's strip: its sample, its channels and which of them exist; then C and the planes' size."""
    channels, size = channels.to(TILING.index), size.to(TILING.index)
    if TILING.interleaved:
        channels *= TILING.vector
        lane = tl.arange(0, TILING.planes)[None, :]
    else:
        size *= TILING.vector
        lane = tl.arange(0, TILING.planes)[:, None]
    strips = tl.cdiv(channels, TILING.planes).to(tl.uint32)
    sample = (program.to(tl.uint32) // strips).to(TILING.index)
    channel = (program - sample * strips.to(tl.int32)) * TILING.planes + lane
    return sample, channel, (channel < channels) | TILING.whole_strips, channels, size


@triton.jit
def locate_tile(channels, size, TILING: tl.constexpr):
    """`locate`, and the first group of the program's tile, in a launch with a program for each tile."""
    elements = size.to(TILING.index) * (1 if TILING.interleaved else TILING.vector)
    count = tl.cdiv(elements, 8 * TILING.groups * TILING.chunks).to(tl.uint32)
    strip = (tl.program_id(0).to(tl.uint32) // count).to(tl.int32)
    tile = (tl.program_id(0) - strip * count.to(tl.int32)).to(TILING.index)
    return locate(strip, channels, size, TILING) + (tile * (TILING.groups * TILING.chunks),)


@triton.jit
def view(pointer, sample_stride, stride, sample, channel, TILING: tl.constexpr):
    """Each plane's first element, and the step to its next element or row. None, of no pointer."""
    if pointer is not None:
        pointer += sample.to(tl.int64) * sample_stride * TILING.vector
        stride = stride.to(TILING.index) * TILING.vector
        if TILING.interleaved:
            return pointer + channel, stride
        elif TILING.row > 0:
            return pointer + channel.to(tl.int64) * TILING.row, stride
        else:
            return pointer + channel.to(tl.int64) * stride, 1


@triton.jit
def mask_view(mask_ptr, sample, channel, channels, size, TILING: tl.constexpr):
    """Each plane's first word of mask, its first byte, and the step in words to its next word.

    Only the one pointer to the whole mask is ever cast. Of a tensor of pointers to adjacent words, Triton
    would go on believing that they are adjacent once they point to bytes, and would merge their stores.
    """
    bytes_ptr = mask_ptr.to(tl.pointer_type(tl.uint8))
    if TILING.interleaved:
        start = sample * channels * words_in(size)
        return mask_ptr + start + channel, bytes_ptr + 4 * start + 4 * channel, channels
    else:
        start = (sample * channels + channel) * words_in(size)
        return mask_ptr + start, bytes_ptr + 4 * start, 1


@triton.jit
def groups(start, CHUNK: tl.constexpr, TILING: tl.constexpr):
    """The groups of one chunk of the tile that begins at group `start`."""
    return along_plane(start + CHUNK * TILING.groups + tl.arange(0, TILING.groups), TILING)


@triton.jit
def run_addresses(planes, live, size, start, CHUNK: tl.constexpr, TILING: tl.constexpr):
    """Addresses of a whole chunk that is not interleaved, in the order of memory."""
    position = ((start + CHUNK * TILING.groups) * 8 + tl.arange(0, 8 * TILING.groups))[None, :]
    offset = position
    if TILING.row > 0:
        offset = position // TILING.row * planes[1] + position % TILING.row
    return planes[0] + offset, live & (position < size)


@triton.jit
def _element(planes, live, size, start, K: tl.constexpr, CHUNK: tl.constexpr, TILING: tl.constexpr):
    """Addresses of element `K` of each group of an interleaved chunk."""
    first, step = planes
    position = groups(start, CHUNK, TILING) * 8
    within = position < size if TILING.whole_groups else position < size - K
    return first + position * step + K * step, live & within


@triton.jit
def _addresses(planes, live, size, start, K: tl.constexpr, CHUNK: tl.constexpr, TILING: tl.constexpr):
    if TILING.interleaved:
        return _element(planes, live, size, start, K, CHUNK, TILING)
    else:
        return run_addresses(planes, live, size, start, CHUNK, TILING)


@triton.jit
def unzip(run):
    even, odd = tl.split(tl.reshape(run, (run.shape[0], run.shape[1] // 8, 2, 2, 2)))
    x04, x26 = tl.split(even)
    x15, x37 = tl.split(odd)
    x0, x4 = tl.split(x04)
    x1, x5 = tl.split(x15)
    x2, x6 = tl.split(x26)
    x3, x7 = tl.split(x37)
    return x0, x1, x2, x3, x4, x5, x6, x7


@triton.jit
def zipped(x):
    even = tl.join(tl.join(x[0], x[4]), tl.join(x[2], x[6]))
    odd = tl.join(tl.join(x[1], x[5]), tl.join(x[3], x[7]))
    return tl.reshape(tl.join(even, odd), (x[0].shape[0], x[0].shape[1] * 8))


@triton.jit
def _add(x, residual):
    """Rounded to the elements' type, as torch's sum is."""
    if _INTERPRETED and x.dtype == tl.bfloat16:
        return (x.to(tl.float32) + residual.to(tl.float32)).to(tl.bfloat16)
    else:
        return x + residual


@triton.jit
def _relu(x):
    """NaN stays NaN."""
    return tl.maximum(x, tl.zeros_like(x), propagate_nan=tl.PropagateNan.ALL).to(x.dtype)


@triton.jit
def load(x, residual, live, size, start, RELU: tl.constexpr, TILING: tl.constexpr):
    """A tile of the job's source. Zeros stand for what does not exist."""
    tile = ()
    for chunk in tl.static_range(TILING.chunks):
        for k in tl.static_range(8 if TILING.interleaved else 1):
            pointers, exist = _addresses(x, live, size, start, k, chunk, TILING)
            values = tl.load(pointers, exist, 0.0)
            if residual is not None:
                pointers, exist = _addresses(residual, live, size, start, k, chunk, TILING)
                values = _add(values, tl.load(pointers, exist, 0.0))
            if RELU:
                values = _relu(values)
            if TILING.interleaved:
                tile += (values,)
            else:
                tile += unzip(values)
    return tile


@triton.jit
def store(planes, live, size, start, values, CHUNK: tl.constexpr, TILING: tl.constexpr):
    if TILING.interleaved:
        for k in tl.static_range(8):
            pointers, exist = _element(planes, live, size, start, k, CHUNK, TILING)
            tl.store(pointers, values[k], exist)
    else:
        pointers, exist = run_addresses(planes, live, size, start, CHUNK, TILING)
        tl.store(pointers, zipped(values), exist)
