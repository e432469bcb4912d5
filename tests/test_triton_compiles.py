"""The Triton kernels, compiled for real GPUs by Triton's own launcher, with none at hand."""

import json

import pytest

from .processes import python

KERNELS = {"fused_kernel", "mean_kernel", "seed_kernel", "dilate_kernel", "scale_kernel", "apply_kernel"}
KERNELS |= {"padding_kernel", "copy_tokens_kernel", "choose_tokens_kernel"}


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_with_no_spills_and_the_fused_path_is_one_launch(capability):
    out, _ = python(
        "-m", "tests.triton_launches", capability, TRITON_INTERPRET=None, TRITON_DISABLE_LINE_INFO=1
    )
    cases = json.loads(out)
    assert {name for case in cases.values() for name, _ in case["launches"]} == KERNELS
    assert [name for name, case in cases.items() if any(stack for _, stack in case["launches"])] == []
    fused = {name: case for name, case in cases.items() if name.startswith("fused")}
    assert fused
    for name, case in fused.items():
        assert [kernel for kernel, _ in case["launches"]] == ["fused_kernel", "apply_kernel"], name
        # The output and the gradient, and then only the mask and the scales: no temporary, and no copy.
        assert case["peak_over_input"] < 2.15, name


def test_all_lengths_up_to_512_take_a_dozen_compilations_at_most():
    counts = json.loads(python("-m", "tests.triton_compilations", TRITON_INTERPRET=None)[0])
    assert all(0 < count <= 12 for count in counts.values()), counts
