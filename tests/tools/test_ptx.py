"""Plain kernels agree with torch, and each kind of fault is caught."""

import pytest
import torch
import triton
import triton.language as tl

from tools import ptx
from tools.ptx import Fault, Unsupported, running


@pytest.fixture(params=ptx.ORDERS)
def launches(request):
    torch.manual_seed(0)
    with running(request.param) as launches:
        yield launches


@triton.jit
def softmax(x, y, n, N: tl.constexpr):
    at, live = tl.program_id(0) * n + tl.arange(0, N), tl.arange(0, N) < n
    row = tl.load(x + at, live, -float("inf"))
    row = tl.exp(row - tl.max(row))
    tl.store(y + at, row / tl.sum(row), live)


@triton.jit
def transpose(x, y, rows, columns, N: tl.constexpr):
    i, j = tl.program_id(0) * N + tl.arange(0, N), tl.program_id(1) * N + tl.arange(0, N)
    tl.store(y + j[:, None] * rows + i[None, :], tl.trans(tl.load(x + i[:, None] * columns + j[None, :])))


@triton.jit
def sums(x, running_sums, total, N: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    values = tl.load(x + at)
    tl.store(running_sums + at, tl.cumsum(values))
    tl.atomic_add(total, tl.sum(values), sem="relaxed")


@triton.jit
def copy(x, y, shift, N: tl.constexpr, ALIGNMENT: tl.constexpr = 1):
    at = tl.program_id(0) * N + tl.arange(0, N)
    tl.store(y + at, tl.load(x + tl.multiple_of(at + shift, ALIGNMENT)))


@triton.jit
def mirror(x, scratch, y, N: tl.constexpr, BARRIER: tl.constexpr):
    at = tl.arange(0, N)
    tl.store(scratch + at, tl.load(x + at))
    if BARRIER:
        tl.debug_barrier()
    tl.store(y + at, tl.load(scratch + N - 1 - at))


@triton.jit
def assembly(y, TEXT: tl.constexpr):
    at = tl.arange(0, 128)
    tl.store(y + at, tl.inline_asm_elementwise(TEXT, "=r,r", [at], tl.int32, is_pure=False, pack=1))


def test_paired_integers_carry_nothing_into_each_other(launches):
    y = torch.empty(128, dtype=torch.int32)
    assembly[(1,)](y, "{ .reg .b32 pair; mov.b32 pair, 0x0005FFFF; add.s16x2 $0, $1, pair; }")
    assert torch.equal(y, 0x50000 + (torch.arange(128, dtype=torch.int32) - 1) % 2**16)


def test_softmax(launches):
    x, y = torch.randn(5, 1000) * 4, torch.empty(5, 1000)
    softmax[(5,)](x, y, 1000, N=1024)
    torch.testing.assert_close(y, x.softmax(1))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.float64])
def test_transpose(launches, dtype):
    x, y = (torch.rand(128, 192) * 200).to(dtype), torch.empty(192, 128, dtype=dtype)
    transpose[lambda meta: (128 // meta["N"], 192 // meta["N"])](x, y, 128, 192, N=64)
    assert torch.equal(y, x.T)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float32])
def test_sums(launches, dtype):
    x = torch.randint(-99, 99, (3, 1024), dtype=dtype)
    y, total = torch.empty_like(x), x.new_zeros(1)
    sums[(3,)](x, y, total, 1024)
    assert torch.equal(y, x.cumsum(1, dtype=dtype))
    assert total == x.sum()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_conversions_round_as_torch_does(launches, dtype):
    # Ties, exact values and their neighbours, at every exponent.
    x = ((torch.randint(2**20, (2**19,)) << 12) + torch.randint(-1, 2, (2**19,))).int().view(torch.float32)
    y, back = torch.empty_like(x, dtype=dtype), torch.empty_like(x)
    copy[(512,)](x, y, 0, 1024, ALIGNMENT=16)
    copy[(512,)](y, back, 0, 1024)
    torch.testing.assert_close((y, back), (x.to(dtype), x.to(dtype).float()), rtol=0, atol=0, equal_nan=True)


def test_traffic(launches):
    copy[(2,)](torch.empty(1024), torch.empty(1024), 0, 512, ALIGNMENT=16)
    assert launches[0].useful_bytes == launches[0].sector_bytes == 8 * 1024


def test_missing_barrier(launches):
    x, y = torch.randn(256), torch.empty(256)
    mirror[(1,)](x, torch.zeros(256), y, 256, True)
    assert torch.equal(y, x.flip(0))
    with pytest.raises(Fault, match="race"):
        mirror[(1,)](x, torch.zeros(256), y, 256, False)


def test_race_between_blocks(launches):
    x = torch.randn(257)
    with pytest.raises(Fault, match="another block"):
        copy[(2,)](x, x[32:], 0, 32, num_warps=1)


def test_bad_addresses(launches):
    x, y = torch.randn(1024), torch.empty(1024)
    with pytest.raises(Fault, match="out-of-bounds global"):
        copy[(1,)](x, y, 1, 1024)
    with pytest.raises(Fault, match="misaligned global access of 16"):
        copy[(1,)](x, y, 3, 512, ALIGNMENT=16)
    with pytest.raises(Fault, match="out-of-bounds shared"):
        assembly[(1,)](y, "{ .reg .b32 at; mov.b32 at, 1024; ld.shared.b32 $0, [at]; }")


def test_an_atomic_with_no_result(launches):
    x, y = torch.zeros(128, dtype=torch.int32), torch.empty(129, dtype=torch.int32)
    staged[(1,)](x, y, "red.global.gpu.relaxed.add.u32 [$1], $2; mov.b32 $0, 0;")
    assert torch.equal(x, torch.arange(128, dtype=torch.int32))


def test_unknown_instruction(launches):
    with pytest.raises(Unsupported, match="brev"):
        assembly[(1,)](torch.empty(128), "brev.b32 $0, $1;")


def test_limits(launches):
    x, y = torch.empty(2048), torch.empty(2048)
    with pytest.raises(Fault, match="grid"):
        copy[(0,)](x, y, 0, 1024)
    with pytest.raises(triton.OutOfResources, match="threads"):
        copy[(1,)](x, y, 0, 2048, num_warps=64)


def test_too_many_registers(launches, monkeypatch):
    monkeypatch.setattr(ptx, "_MOST_REGISTERS", 1024)
    with pytest.raises(Fault, match="registers"):
        transpose[(2, 3)](torch.empty(128, 192), torch.empty(192, 128), 128, 192, N=64)


def test_registers_begin_as_garbage(launches):
    y = torch.zeros(128, dtype=torch.int32)
    assembly[(1,)](y, "{ .reg .b32 unset; mov.b32 $0, unset; }")
    assert len(y.unique()) == 128


@triton.jit
def clamp(x, y):
    at = tl.arange(0, 1024)
    values = tl.load(x + at)
    values = tl.maximum(values, tl.zeros_like(values), tl.PropagateNan.ALL)
    tl.store(y + at, tl.minimum(values, tl.full((), 1, values.dtype), tl.PropagateNan.ALL))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_extrema_that_keep_a_nan(dtype):
    x, y = torch.randn(2, 1024).to(dtype)
    x[::5] = torch.nan
    with running():
        clamp[(1,)](x, y)
    torch.testing.assert_close(y, x.clamp(0, 1), rtol=0, atol=0, equal_nan=True)


@triton.jit
def product(a, b, c, depth, N: tl.constexpr):
    """Its loop is pipelined with asynchronous copies, the last of which are cut short."""
    i, k = tl.arange(0, N), tl.arange(0, 16)
    total = tl.zeros((N, N), tl.float32)
    for first in range(0, depth, 16):
        at = (first + k)[:, None] * N + i[None, :]
        exists = (first + k < depth)[:, None]
        total = tl.dot(tl.load(a + at, exists, 0.0).T, tl.load(b + at, exists, 0.0), total)
    tl.store(c + i[:, None] * N + i[None, :], total)


_FIRST_THREAD = ".reg .pred first; setp.eq.u32 first, $2, 0; .reg .b32 at; mov.b32 at, global_smem;"


@triton.jit
def staged(x, y, COPY: tl.constexpr):
    """Runs `COPY` on each element's address and index. The sum is only to reserve shared memory."""
    at = tl.arange(0, 128)
    tl.store(y + 128, tl.sum(tl.load(x + at)))
    tl.debug_barrier()
    operands = [(x + at).to(tl.int64), at]
    tl.store(y + at, tl.inline_asm_elementwise(COPY, "=r,l,r", operands, tl.int32, is_pure=False, pack=1))


@pytest.mark.parametrize("order", ptx.ORDERS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_tensor_cores(dtype, order):
    a, b = torch.randint(-9, 9, (2, 70, 32)).to(dtype)
    c = torch.empty(32, 32)
    with running(order, capability=80):
        code = product[(1,)](a, b, c, 70, N=32).asm["ptx"]
    assert "mma.sync" in code
    assert "cp.async" in code
    assert torch.equal(c, a.float().T @ b.float())


@pytest.mark.parametrize(("groups_left", "read", "expected"), [(0, 4, 0x1234), (0, 1, 0x34), (1, 4, -1)])
def test_a_copy_lands_only_once_it_is_awaited(groups_left, read, expected):
    copy = f"""{{ {_FIRST_THREAD} @first cp.async.ca.shared.global [at], [$1], 4, {read};
        cp.async.commit_group; cp.async.wait_group {groups_left};
        mov.b32 $0, 0; @first ld.shared.b32 $0, [at]; }}"""
    x, y = torch.full((128,), 0x1234, dtype=torch.int32), torch.empty(129, dtype=torch.int32)
    with running(capability=80):
        staged[(1,)](x, y, copy)
    assert y[0] == expected


def test_another_threads_copy_needs_a_barrier_too():
    copy = f"""{{ {_FIRST_THREAD} @first cp.async.ca.shared.global [at], [$1], 4; cp.async.commit_group;
        bar.sync 0; cp.async.wait_group 0; ld.shared.b32 $0, [at]; }}"""
    with running(capability=80), pytest.raises(Fault, match="race"):
        staged[(1,)](torch.ones(128, dtype=torch.int32), torch.empty(129, dtype=torch.int32), copy)
