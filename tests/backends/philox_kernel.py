import triton
import triton.language as tl

from structdrop._backends.triton.general import steps


@triton.jit
def philox_kernel(key_group_plane, words):
    answer = steps.philox(
        tl.load(key_group_plane), tl.load(key_group_plane + 1), tl.load(key_group_plane + 2)
    )
    for i in tl.static_range(4):
        tl.store(words + i, answer[i].to(tl.int64))
