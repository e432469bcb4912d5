"""The ways in which each backend can run, and how to compare one with the reference."""

from collections.abc import Callable
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import pytest
import torch

import structdrop as sd
from structdrop._backends import first_use
from structdrop._commands.comparison import channels_last as channels_last
from tools import ptx, shim
from tools.offline.triton_kernels import standing_in

HAS_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="torch sees no GPU")


class Target(NamedTuple):
    backend: str
    device: str
    emulator: Callable | None = None

    @property
    def emulated(self):
        return self.emulator is not None

    @contextmanager
    def active(self):
        with self.emulator() if self.emulated else nullcontext(), sd.use_backend(self.backend):
            yield self

    def planes(self, full, few):
        """How many planes a test can afford."""
        return few if self.emulated else full

    def ones(self, *shape, dtype=torch.float32):
        return torch.ones(shape, dtype=dtype, device=self.device)

    def randn(self, *shape, dtype=torch.float32):
        return torch.randn(shape).to(self.device, dtype)


ALL = {
    "reference": Target("reference", "cpu"),
    "cpu": Target("cpu", "cpu"),
    "triton-ptx": Target("triton", "cpu", ptx.running),
    "cuda-on-fibers": Target("cuda", "cpu", lambda: standing_in("cuda", shim.backend())),
    "reference-gpu": Target("reference", "cuda"),
    "triton-gpu": Target("triton", "cuda"),
    "cuda-gpu": Target("cuda", "cuda"),
}


def parameter(name):
    marks = [needs_gpu, pytest.mark.gpu] if ALL[name].device == "cuda" else []
    if name == "triton-ptx":  # each new kernel takes seconds to compile
        marks = [pytest.mark.slow]
    return pytest.param(name, marks=marks)


def outcome(layer, x, dy, seed=1):
    """The output, the gradient, and the mask that backward was left, with its scale if it has one."""
    torch.manual_seed(seed)
    x = x.detach().requires_grad_()
    y = layer(x)
    mask, scale, _ = y.grad_fn.saved_tensors
    kept = {"mask": mask} if mask.dtype == torch.bool else {"mask": mask, "scale": scale}
    return {"y": y.detach(), "dx": torch.autograd.grad(y, x, dy)[0], **kept}


def assert_agrees(layer, x, dy=None):
    """The backend in use gives the reference's mask exactly, and its values but for the last bit."""
    dy = torch.randn_like(x) if dy is None else dy
    before = x.clone()
    with first_use.unchecked():
        actual = outcome(layer, x, dy)
    torch.testing.assert_close(x, before, rtol=0, atol=0, equal_nan=True)
    with sd.use_backend("reference"):
        expected = outcome(layer, x.contiguous(), dy.contiguous())
    for name, value in actual.items():
        tolerance = torch.finfo(value.dtype).eps if value.is_floating_point() else 0
        torch.testing.assert_close(
            value,
            expected[name],
            rtol=tolerance,
            atol=0,
            equal_nan=True,
            msg=lambda text, name=name: f"{name}: {text}",
        )
    return actual
