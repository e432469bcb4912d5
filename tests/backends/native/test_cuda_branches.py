"""The CUDA backend's own branches against the reference, on GPUs with each amount of shared memory."""

import pytest
import torch

import structdrop as sd
from structdrop._commands.comparison import compare
from tests.backends.native.cuda_cases import cases
from tests.support.targets import ALL, assert_agrees, parameter

on_cuda = pytest.mark.parametrize("on", [parameter("cuda-on-fibers"), parameter("cuda-gpu")], indirect=True)
CPU = torch.device("cpu")


@on_cuda
@pytest.mark.parametrize("name", dict.fromkeys(case.name for case in cases()))
def test_each_case(on, name):
    for case in cases():
        if case.name == name:
            compare(case, "cuda", torch.device(on.device))


@on_cuda
@pytest.mark.usefixtures("gigabytes")
@pytest.mark.parametrize(
    ("layout", "strides"),
    [(sd.Tokens(2), (2**31, 64, 1)), (sd.Tokens(2), (64, 2**29 + 64, 1)), ("NCL", (64, 2**29 + 64, 1))],
)
def test_causal_offsets_past_2_to_the_31(on, layout, strides):
    x = torch.empty_strided((2, 6, 64), strides, dtype=torch.bfloat16, device=on.device)
    assert_agrees(sd.ProbDropBlock(0.3, layout=layout), x.copy_(on.randn(2, 6, 64)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"SHIM_SHARED_BYTES": 64 * 1024, "SHIM_REVERSED": 1},
        {"SHIM_SHARED_BYTES": 99 * 1024},
        {"SHIM_SHARED_BYTES": 16, "SHIM_REVERSED": 1},
        {"SHIM_SHARED_BYTES": 16, "SHIM_FAR": 0},
    ],
    ids=["sm_75", "sm_86 and sm_120", "a launch for each step", "64-bit dilation"],
)
def test_every_case_with_less_shared_memory(monkeypatch, settings):
    """The shim refuses a launch that asks for more than it has."""
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
    with ALL["cuda-on-fibers"].active():
        for case in cases():
            compare(case, "cuda", CPU)
