"""The tracer behind the instruction counts, held against what a kernel must move."""

import csv

import pytest

from structdrop._backends import toolchain

from .processes import python


@pytest.mark.skipif(not toolchain.find_nvcc(), reason="nvcc is not installed")
def test_backward_moves_two_elements_and_one_bit():
    out, _ = python("-m", "bench.instructions", "Tiny", TRITON_INTERPRET=None)
    rows = {(row["backend"], row["direction"]): row for row in csv.DictReader(out.splitlines())}
    assert len(rows) == 4
    for (_, direction), row in rows.items():
        assert row["launches"] == "1"
        if direction == "backward":  # float32 in and out, the mask, and a scale for each plane of 64
            assert float(row["bytes_an_element"]) == pytest.approx(4 + 4 + 1 / 8 + 4 / 64, abs=0.01)
