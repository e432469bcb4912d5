"""The tracer behind the instruction counts, held against what a kernel must move."""

import csv

import pytest

from .processes import python


@pytest.mark.slow
def test_backward_moves_two_elements_and_one_bit():
    out, _ = python("-m", "bench.instructions", "Tiny", "triton")
    forward, backward = csv.DictReader(out.splitlines())
    assert forward["launches"] == backward["launches"] == "1"
    # float32 in and out, the mask, and a scale for each plane of 64. Each warp may read the last two again.
    kept = 1 / 8 + 4 / 64
    assert 8 + kept - 0.01 <= float(backward["bytes_an_element"]) <= 8 + 4 * kept
    assert float(forward["instructions_an_element"]) > float(backward["instructions_an_element"]) > 1
