"""The cases of `fused.attention` in `python -m structdrop check`."""

import importlib
import itertools
import pkgutil
import typing

import pytest
import torch

from structdrop._backends import native
from structdrop._backends.triton import attention
from structdrop._backends.triton.attention import launch, tuning
from structdrop._commands import check
from structdrop._commands.attention_cases import ATTENTION_CASES
from structdrop._commands.attention_comparison import compare_attention, outcome
from tools import ptx
from tools.offline.triton_kernels import compiling_nothing

CPU = torch.device("cpu")


@pytest.mark.parametrize("case", ATTENTION_CASES, ids=str)
def test_case(on_native_or_gpu, case):
    compare_attention(case, on_native_or_gpu.backend, torch.device(on_native_or_gpu.device))


@pytest.mark.slow
@pytest.mark.parametrize("case", ATTENTION_CASES, ids=str)
def test_case_as_ptx(case):
    with ptx.running(capability=80):
        compare_attention(case, "triton", CPU)


def test_the_cases_take_every_kernel_and_every_tile(monkeypatch):
    tiles, choose = set(), tuning.choose

    def note_tile(step, capability, head, biased):
        tiles.add((step, head > 64, biased))
        return choose(step, capability, head, biased)

    monkeypatch.setattr(tuning, "choose", note_tile)
    launch._launcher.cache_clear()
    with compiling_nothing() as compiled:
        for case in ATTENTION_CASES:
            outcome(case, "triton", CPU)
    files = pkgutil.iter_modules(attention.__path__, f"{attention.__name__}.")
    names = {name for file in files for name in vars(importlib.import_module(file.name))}
    kernels = {name for name in names if name.endswith("_kernel")}
    assert "attend_kernel" in kernels
    assert kernels <= {name for name, _ in compiled}
    assert tiles == set(itertools.product(typing.get_args(tuning.KernelName), (False, True), (False, True)))


@pytest.mark.parametrize("result", ["query", "key", "value"])
def test_check_fails_if_one_tokens_gradient_is_lost(result, monkeypatch, capsys):
    backward = native.attention._Kernels.backward

    def faulty(*arguments):
        gradients = backward(*arguments)
        getattr(gradients, result)[0, 0, -1] = 0
        return gradients

    monkeypatch.setattr(native.attention._Kernels, "backward", faulty)
    monkeypatch.setattr(check, "cases", list)
    assert not check._check_device(CPU)
    out = capsys.readouterr().out
    assert "MISMATCH with the reference: fused.attention, no mask" in out
    assert f"gradient of {result}" in out
