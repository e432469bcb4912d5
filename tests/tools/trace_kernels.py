"""Kernels of one warp, so small that their counts can be worked out by hand."""

import triton.language as tl
from triton.experimental import gluon

from structdrop._backends.triton.strips import shared, thread


@gluon.jit(do_not_specialize=["lanes", "turns", "more"])
def looping_kernel(y_ptr, lanes, turns, more):
    """Lane `i` of the first `lanes` stores `turns + i * more` words."""
    me = thread.number(32)
    if me < lanes:
        for turn in range(turns + me * more):
            thread.store((y_ptr + 32 * turn + me).to(tl.int64), (turn,))


@gluon.jit(do_not_specialize=["pitch"])
def gathering_kernel(x_ptr, pitch):
    """Two lanes take 32 bytes of each row, in four loads that are then all used at once."""
    me = thread.number(32)
    address = x_ptr.to(tl.int64) + me // 2 * pitch + me % 2 * 16
    words = ()
    for turn in tl.static_range(4):
        words += thread.load(address + turn * 16 * pitch, 4)
    total = words[0]
    for i in tl.static_range(1, 16):
        total ^= words[i]
    thread.store(address, (total,) * 4)


@gluon.jit(do_not_specialize=["lanes"])
def copying_kernel(x_ptr, lanes):
    """The first `lanes` copy three vectors each, wait, and copy two more. A barrier follows each wait."""
    me = thread.number(32)
    memory = shared.allocate(5 * 512, lanes < 0)
    for turn in tl.static_range(5):
        offset = 512 * turn + 16 * me
        thread.start_copy(memory + offset, x_ptr.to(tl.int64) + offset, me < lanes)
        if turn == 2 or turn == 4:
            thread.await_copies()
            tl.debug_barrier()
