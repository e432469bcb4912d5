"""How the strip kernels are planned, for more shapes than could be compiled."""

import itertools
import math
import random

import pytest

from structdrop._backends.triton.strips import launch, plan
from tools.offline.driver import SHARED_BYTES

MAPS = [(8,), (3, 3), (7, 7), (13, 17), (28, 28), (55, 55), (56, 56), (64, 64), (4095,), (7, 9, 11)]


@pytest.mark.parametrize("capability", [80, 86, 90, 120])
@pytest.mark.parametrize("dtype", plan.DTYPES, ids=str)
def test_every_strip_fits_its_gpu_and_begins_at_a_whole_vector(capability, dtype):
    for map, channels, gated in itertools.product(MAPS, (0, 8, 24, 256), (False, True)):
        step = channels * dtype.itemsize
        shape = plan.MapShape(channels > 0, dtype, map, channels, step, step, reads=True, gated=gated)
        strip = plan.strip_for(shape, SHARED_BYTES[capability])
        if strip is None:
            # Only where the narrowest interleaved strip would nearly fill the memory by itself.
            assert channels > 0
            assert 32 * math.prod(map) > 0.85 * SHARED_BYTES[capability]
            continue
        assert strip.bytes <= SHARED_BYTES[capability]
        assert max(strip.planes, 32) <= strip.threads <= 1024
        assert strip.planes * math.prod(strip.map) % strip.vector == 0
        assert {start % 16 for start in (strip.mask, strip.zeros, strip.parts, strip.factors)} == {0}


def test_backward_finds_the_plane_of_an_element_of_the_largest_tensor_that_it_takes():
    pick, most = random.Random(0), 2**30 - 1
    for size in (
        4,
        5,
        49,
        196,
        2**15 + 1,
        most,
        *(pick.randint(4, 2 ** pick.randint(3, 29)) for _ in range(500)),
    ):
        division = launch._division_by(size)
        assert division["reciprocal"] < 2**31
        last_start = most // size * size
        for number in (0, size - 1, size, last_start - 1, last_start, most):
            assert number * division["reciprocal"] >> 32 + division["shift"] == number // size
