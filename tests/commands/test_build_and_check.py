"""`python -m structdrop build` and `check`."""

import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

from structdrop import _backends
from structdrop._backends import native
from structdrop._backends.native import toolchain
from structdrop._commands import build, check
from tests.support.processes import python
from tests.support.targets import HAS_GPU, standing_in
from tools.offline import sass

needs_nvcc = pytest.mark.skipif(not toolchain.find_nvcc(), reason="nvcc is not installed")


@pytest.fixture(scope="module")
def binaries():
    out, _ = python("-m", "structdrop", "build", TORCH_CUDA_ARCH_LIST="8.0;9.0+PTX")
    return {name: Path(path) for name, path in (line.split(": ") for line in out.splitlines())}


@pytest.mark.slow
@needs_nvcc
@pytest.mark.parametrize("target", ["sm80", "sm90"])
def test_cuda_compiles_and_links_with_no_spills(binaries, target):
    kernels = sass.resources(binaries[f"cuda for {target}"])
    assert sum("whole_layer_kernel" in name for name in kernels) == 16
    assert [name for name, used in kernels.items() if used.stack] == []
    assert binaries["cpu for portable"].is_file()


@pytest.mark.slow
@needs_nvcc
def test_binaries_built_ahead_serve_their_gpu_and_newer_ones_with_no_nvcc(binaries, tmp_path, monkeypatch):
    for target in ("sm80", "sm90"):
        shutil.copy(binaries[f"cuda for {target}"], tmp_path)
    monkeypatch.setenv("STRUCTDROP_CACHE", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert [native.load_cuda(gpu).__name__.split("_")[1] for gpu in (80, 86, 90, 120)] == [
        "sm80",
        "sm80",
        "sm90",
        "sm90",
    ]
    with pytest.raises(_backends.Unavailable, match="nvcc was not found"):
        native.load_cuda(75)


@pytest.mark.slow
@needs_nvcc
@pytest.mark.skipif(HAS_GPU, reason="it takes a machine on which launches fail")
def test_a_launch_that_fails_is_reported(binaries):
    backend = native.Native(native.load_cuda(90))
    with pytest.raises(_backends.Unavailable, match=r"CUDA error: .* The advice\."):
        native.try_a_launch(backend, torch.device("cpu"), "The advice.")


def test_the_architecture_list_as_users_write_it():
    assert build.architectures(" 8.6 9.0a;12.0+PTX, Ampere;") == [80, 86, 90, 120]


def test_a_bad_architecture_stops_the_build_before_it_starts(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0;sm_90")
    monkeypatch.setenv("STRUCTDROP_CACHE", str(tmp_path))
    monkeypatch.setattr(toolchain, "find_nvcc", lambda: "nvcc")
    assert build.run() == 2
    assert "'sm_90'" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_build_fails_with_no_compiler(monkeypatch, tmp_path, capsys):
    for name in ("STRUCTDROP_CACHE", "CUDA_HOME", "CXX"):
        monkeypatch.setenv(name, str(tmp_path))
    assert build.run() == 1
    out, err = capsys.readouterr()
    assert "cuda: skipped" in out
    assert "no C++ compiler" in err


@pytest.mark.slow
def test_check_reports_versions_states_and_times():
    out, _ = python("-m", "structdrop", "check")
    for expected in (
        torch.__version__,
        "Triton",
        "cpu        ready, agrees with the reference",
        "as fast as naive",
    ):
        assert expected in out


def test_check_fails_on_a_mismatch(capsys):
    wrong_backward = mock.Mock(
        drop=_backends.Reference().drop, apply_mask=lambda job: lambda given: given.y.copy_(given.x)
    )
    with standing_in("cpu", wrong_backward):
        assert check.run() == 1
    assert "cpu        MISMATCH" in capsys.readouterr().out


def test_check_takes_the_gpu_first(monkeypatch):
    checked = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(check, "_facts", list)
    monkeypatch.setattr(check, "_check_device", lambda device: checked.append(str(device)) or True)
    assert check.run() == 0
    assert checked == ["cuda:1", "cpu"]
