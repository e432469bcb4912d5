"""The tracer behind the instruction counts, held against what a kernel must move."""

import csv

import pytest
import torch

from structdrop._backends.triton.attention.tuning import choose
from tests.support.processes import python
from tests.tools.trace_kernels import copying_kernel, gathering_kernel, looping_kernel
from tools.offline.occupancy import occupancy
from tools.offline.trace import trace
from tools.offline.triton_kernels import compile_launches


def counts(kernel, *numbers):
    memory = torch.empty(4096, dtype=torch.int32)
    (launch,) = compile_launches(lambda: kernel[(1,)](memory, *numbers, num_warps=1), 90)
    return trace(launch)


@pytest.mark.slow
def test_a_warp_issues_what_any_of_its_lanes_runs():
    one, every, uneven = (counts(looping_kernel, *each) for each in [(1, 32, 0), (32, 32, 0), (32, 1, 1)])
    assert [each.moved for each in (one, every, uneven)] == [4 * 32, 4 * 32 * 32, 4 * sum(range(33))]
    assert one.instructions == every.instructions > 32 * 32
    # The lanes share their turns, but for the few that are left over once the loop is unrolled.
    assert every.instructions <= uneven.instructions < 1.5 * every.instructions


@pytest.mark.slow
@pytest.mark.parametrize(("pitch", "use"), [(32, 1), (128, 0.5)])
def test_strips_of_32_bytes_fill_their_sectors_but_half_their_pieces(pitch, use):
    found = counts(gathering_kernel, pitch)
    assert found.moved == found.in_sectors == found.distinct == 5 * 32 * 16
    assert found.distinct / found.in_pieces == use
    assert (found.in_flight, found.width, found.barriers) == (4 * 32 * 16, 16, 0)


@pytest.mark.slow
@pytest.mark.parametrize("lanes", [32, 5])
def test_copies_are_in_flight_until_they_are_awaited(lanes):
    found = counts(copying_kernel, lanes)
    assert (found.moved, found.in_flight, found.barriers) == (5 * lanes * 16, 3 * lanes * 16, 2)


@pytest.mark.parametrize(
    ("threads", "registers", "shared_kib", "warps"),
    [(32, 32, 1, 32), (256, 32, 1, 64), (128, 254, 1, 8), (32, 97, 1, 16), (256, 32, 58, 24)],
    ids=["blocks", "warps", "registers", "banks of registers", "shared memory"],
)
def test_what_limits_the_warps_of_an_sm(threads, registers, shared_kib, warps):
    blocks = 3 * 132 * warps * 32 // threads
    assert occupancy(blocks, threads, registers, 1024 * shared_kib) == (warps, 3)


@pytest.mark.slow
def test_attentions_loops_are_followed_to_their_ends():
    out, _ = python("-m", "bench.instructions", "--by-launch", "fused.attention", "x512x")
    rows = list(csv.DictReader(out.splitlines()))
    kernels = {row["kernel"] for row in rows}
    assert kernels == {"row_attend_kernel", "query_gradient_kernel", "key_gradient_kernel"}
    # For each tile of queries, the first launch reads the keys twice, the values once, and their first tile
    # once more. A token is 128 bytes. It reads each query, and writes its output, its mask and two floats.
    shape, _ = choose("attend by rows", 90, 64, biased=False)
    moved = (3 + shape.keys / 512) * 128 / shape.queries + 2 * 128 / 512 + 1 / 8 + 8 / 512
    assert float(rows[0]["bytes_an_element"]) == pytest.approx(moved, abs=0.03)


@pytest.mark.slow
def test_backward_moves_two_elements_and_one_bit():
    out, _ = python("-m", "bench.instructions", "Tiny", "triton")
    forward, backward = csv.DictReader(out.splitlines())
    assert forward["launches"] == backward["launches"] == "1"
    # float32 in and out, the mask, and a scale for each plane of 64. Each warp may read the last two again.
    kept = 1 / 8 + 4 / 64
    assert 8 + kept - 0.01 <= float(backward["bytes_an_element"]) <= 8 + 4 * kept
    assert float(forward["instructions_an_element"]) > float(backward["instructions_an_element"]) > 1
