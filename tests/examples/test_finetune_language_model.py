"""The example in one file."""

import re

import pytest

from tests.support.processes import ROOT, python

EXAMPLE = ROOT / "examples/finetune_language_model.py"


@pytest.mark.slow
def test_the_example_in_one_file_lowers_the_held_out_loss():
    out, _ = python(str(EXAMPLE), "--steps=4", "--device=cpu")
    assert out.count("  branch  ") == 12
    before, after = map(float, re.search(r"from ([\d.]+) to ([\d.]+)\n$", out).groups())
    assert after < before
    assert len(EXAMPLE.read_text(encoding="utf-8").splitlines()) < 80
