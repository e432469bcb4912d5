"""ProbDropBlock under other launch settings, so that one run on a GPU is enough to choose the defaults.

With no GPU, TRITON_INTERPRET=1 rehearses it on small inputs: Triton is interpreted, and CUDA is only built.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from unittest import mock

import pytest
import torch

import structdrop as sd
from structdrop._backends.native import build, recipes
from structdrop._backends.native.binding import Native

from .timing import forward_and_backward, measure
from .workloads import Workload, workloads

# Triton's are constants in its tiling.py, and CUDA's are macros in tiling.h.
SETTINGS = [
    ("triton", {}),
    ("triton", {"_LEAST_THREADS": 64, "_SWEEP_THREADS": 256, "_TILE_THREADS": 256}),
    ("triton", {"_LEAST_THREADS": 128, "_SWEEP_THREADS": 512, "_TILE_THREADS": 64}),
    ("triton", {"_MOST_CHUNKS": 4}),
    ("cuda", {}),
    ("cuda", {"SD_THREADS": 64}),
    ("cuda", {"SD_THREADS": 256}),
    ("cuda", {"SD_GROUPS_A_THREAD": 4}),
]


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    chosen = [
        each
        if metafunc.config.getoption("device") == "cuda"
        else each._replace(shape=(1, 16, *each.shape[2:]))
        for each in workloads(metafunc.config.getoption("batch"))
        if each.group == "ResNet-50" and each.dtype == torch.bfloat16
    ]
    cases = [
        pytest.param(each, *setting, id=f"{each}-{_label(*setting)}")
        for each in chosen
        for setting in SETTINGS
    ]
    metafunc.parametrize(("workload", "backend", "setting"), cases)


def _label(backend: str, setting: dict[str, int]) -> str:
    return " ".join([backend, *(f"{name}={value}" for name, value in setting.items())])


@contextmanager
def _triton(setting: dict[str, int], device: str) -> Iterator[None]:
    from structdrop._backends.triton import tiling

    empty_caches = {name: cache(getattr(tiling, name).__wrapped__) for name in ("fused", "tiled")}
    with mock.patch.multiple(tiling, **empty_caches, **setting):
        yield


@contextmanager
def _cuda(setting: dict[str, int], device: str) -> Iterator[None]:
    recipe = recipes.cuda(recipes.architecture_of(0) if device == "cuda" else 90)
    (source, step), bindings = recipe.sources
    step = step._replace(flags=(*step.flags, *(f"-D{name}={value}" for name, value in setting.items())))
    backend = Native(build.load(recipe._replace(sources=((source, step), bindings))))
    if device != "cuda":
        pytest.skip("it builds, and needs a GPU to run")

    def load(*_: object) -> Native:  # a Mock's own time would be measured
        return backend

    with mock.patch("structdrop._backends.try_load", load):
        yield


def test_setting(
    benchmark: Any, record: Any, device: str, workload: Workload, backend: str, setting: dict[str, int]
) -> None:
    if device != "cuda" and not os.environ.get("TRITON_INTERPRET"):
        pytest.skip("it needs a GPU")
    x, layer = workload.activations(device), sd.ProbDropBlock(workload.p, workload.block)
    dy = torch.randn_like(x)
    step, floor = (forward_and_backward(each, x, dy) for each in (layer, lambda x: x * 2))

    def dropped() -> torch.Tensor:
        torch.manual_seed(0)
        return layer(x[:2]) == 0

    with sd.use_backend("reference"):
        expected = dropped()
    benchmark.group = str(workload)
    with {"triton": _triton, "cuda": _cuda}[backend](setting, device), sd.use_backend(backend):
        # A draw within rounding of its threshold may go either way.
        assert (dropped() != expected).float().mean() < 1e-4
        if results := measure(benchmark, step, floor, device):
            record("Launch settings", workload, _label(backend, setting), **results)
