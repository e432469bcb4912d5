"""The C++ and CUDA kernels' source under AddressSanitizer, and the CUDA kernels in each order of threads."""

import ctypes
import subprocess

import pytest
import torch

import structdrop as sd
from structdrop._backends.native import build, toolchain
from tests.support.processes import python
from tests.support.samples import PATHS, path_input
from tests.support.targets import ALL, assert_agrees
from tools import shim

# An H100's shared memory, and so little that most planes take the tiled path.
ALL_OF_IT, LITTLE = 227 * 1024, 2048


@pytest.mark.slow
@pytest.mark.parametrize(("reverse", "shared_bytes"), [(0, LITTLE), (1, LITTLE), (1, ALL_OF_IT)])
def test_each_path_in_each_order_of_threads(monkeypatch, reverse, shared_bytes):
    """Forward with all the memory is the default, which test_agreement.py runs."""
    monkeypatch.setenv("SHIM_REVERSED", str(reverse))
    monkeypatch.setenv("SHIM_SHARED_BYTES", str(shared_bytes))
    with ALL["cuda-on-fibers"].active():
        for layer, shape, dtype in PATHS.values():
            for interleaved in (False, True):
                assert_agrees(layer, path_input(shape, dtype, "cpu", interleaved))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("side", [7, 56, 64, 100])
def test_a_plane_that_fits_in_shared_memory_takes_one_launch(side, interleaved):
    launches = ctypes.c_int.in_dll(ctypes.CDLL(build.ensure_built(shim.recipe())), "shim_launches")
    before = launches.value
    with ALL["cuda-on-fibers"].active():
        sd.ProbDropBlock()(path_input((1, 16, side, side), torch.float32, "cpu", interleaved))
    assert launches.value == before + 1


@pytest.mark.slow
def test_under_address_sanitizer():
    def library(name):
        return subprocess.check_output([*toolchain.cxx(), f"-print-file-name={name}"], text=True).strip()

    preload = f"{library('libasan.so')} {library('libstdc++.so')}"
    out, _ = python(
        "-m",
        "tests.backends.native.sanitized",
        LD_PRELOAD=preload,
        ASAN_OPTIONS="detect_leaks=0:protect_shadow_gap=0",
    )
    assert out == "clean\n"
