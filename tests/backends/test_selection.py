"""Which backend runs, and what is said when one cannot."""

import sys
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode

import structdrop as sd
from structdrop import _backends
from structdrop._backends.native import recipes
from structdrop._backends.smoke_test import try_a_launch
from tests.support.processes import python
from tests.support.targets import standing_in


def forget():
    _backends.try_load.cache_clear()
    _backends._defaults.clear()
    _backends._warned.clear()


@pytest.fixture
def forgetful():
    """Backends are loaded, and warned about, once in a process."""
    forget()
    yield
    forget()


def test_defaults():
    assert sd.backend_for(torch.ones(1)) == "cpu"
    assert sd.backend_for(torch.ones(1, device="meta")) == "reference"


def test_the_context_overrides_the_variable_and_nests(monkeypatch):
    x = torch.ones(1)
    monkeypatch.setenv("STRUCTDROP_BACKEND", "reference")
    assert sd.backend_for(x) == "reference"
    with sd.use_backend("cpu"):
        with pytest.raises(KeyError), sd.use_backend("reference"):
            raise KeyError
        assert sd.backend_for(x) == "cpu"
    assert sd.backend_for(x) == "reference"


def test_a_misspelt_name(monkeypatch):
    with pytest.raises(ValueError, match=r"backend='gpu' .* 'triton', 'cuda'"), sd.use_backend("gpu"):
        pass
    monkeypatch.setenv("STRUCTDROP_BACKEND", "CPU")
    with pytest.raises(ValueError, match="STRUCTDROP_BACKEND='CPU'"):
        sd.Dropout()(torch.ones(1))


def test_a_backend_asked_for_by_name_raises(forgetful, monkeypatch, tmp_path):
    monkeypatch.setenv("STRUCTDROP_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    for name, cause in [("cuda", "needs a CUDA tensor"), ("cpu", "no-such-compiler")]:
        with sd.use_backend(name), pytest.raises(RuntimeError, match=cause):
            sd.Dropout()(torch.ones(1))


def test_backward_runs_where_forward_did():
    spy = mock.Mock(wraps=_backends.Reference())
    with standing_in("reference", spy):
        with sd.use_backend("reference"):
            y = sd.Dropout()(torch.ones(9, requires_grad=True))
        y.sum().backward()
    assert (spy.drop.call_count, spy.apply_mask.call_count) == (1, 1)


def test_a_gpu_with_no_triton_and_no_nvcc(forgetful, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("STRUCTDROP_CACHE", str(tmp_path))
    monkeypatch.setattr(recipes, "architecture_of", lambda _: 90)
    x = mock.Mock(device=torch.device("cuda", 0))
    with pytest.warns(
        UserWarning, match=r"(?s)pip install 'triton.*nvcc was not found.*set CUDA_HOME"
    ) as caught:
        assert [sd.backend_for(x), sd.backend_for(x)] == ["reference"] * 2
    assert len(caught) == 1


def test_a_missing_dependency_is_a_cause_like_any_other():
    code = "import sys, torch, structdrop; sys.modules['ninja'] = None\n"
    code += "print(structdrop.backend_for(torch.ones(1)))"
    out, err = python("-c", code)
    assert out == "reference\n"
    assert "ninja" in err


def test_a_first_launch_from_within_a_transform_or_a_tracer_gets_real_memory():
    pointers = []
    backend = mock.Mock(drop=lambda job: lambda operands: pointers.append(operands.x.data_ptr()))

    def first_call(x):
        try_a_launch(backend, torch.device("cpu"), "")
        return x

    torch.func.grad(first_call)(torch.ones(()))
    with FakeTensorMode():
        first_call(None)
    assert len(pointers) == 2
    assert all(pointers)
