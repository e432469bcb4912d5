"""The C++ backends. Tensors go to them as pointers and strides."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .._layouts import is_interleaved
from .._plan import Plan
from .._spec import DTYPES, Rate
from . import build, recipes
from .interface import Backend, Unavailable, try_a_launch

# Numbered as in csrc/job.h, as are `DTYPES`.
_RESCALES = ("plane", "batch", "none", "expected")


def load(name: str, device: torch.device) -> Backend:
    if device.type != name:
        raise Unavailable(f"it needs a {name.upper()} tensor. Move the input, or choose another backend.")
    if name == "cpu":
        return Native(build.load(recipes.cpu()))
    if torch.version.hip:
        raise Unavailable("it needs an NVIDIA GPU. Install Triton, which serves AMD's too.")
    backend = Native(load_cuda(recipes.architecture_of(device)))
    try_a_launch(
        backend,
        device,
        "The driver must be as new as the nvcc that built it; set CUDA_HOME to an older toolkit.",
    )
    return backend


def load_cuda(architecture: int) -> ModuleType:
    """The binary for this GPU. If none can be built, one built ahead for an older GPU runs here too."""
    try:
        return build.load(recipes.cuda(architecture))
    except Unavailable:
        for older in sorted(build.built_architectures(), reverse=True):
            if older < architecture and build.is_built(recipes.cuda(older)):
                return build.load(recipes.cuda(older))
        raise


class Native:
    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def drop(
        self, x: Tensor, y: Tensor, mask: Tensor, scale: Tensor, key: Tensor, rate: Rate, plan: Plan
    ) -> None:
        spec = plan.spec
        rates = (0.0, rate.data_ptr()) if isinstance(rate, Tensor) else (rate, 0)
        options = (spec.salient, spec.rate == "fraction", _RESCALES.index(spec.rescale), spec.share != "none")
        arguments = (_job(x, y, mask, scale), (key.data_ptr(), *rates, *options), plan.passes)
        with torch.cuda.device_of(x):
            if needed := self._module.drop(*arguments, 0):
                workspace = x.new_empty(needed, dtype=torch.uint8)
                self._module.drop(*arguments, workspace.data_ptr())

    def apply_mask(self, x: Tensor, y: Tensor, mask: Tensor, scale: Tensor) -> None:
        with torch.cuda.device_of(x):
            self._module.apply_mask(_job(x, y, mask, scale))


def _job(x: Tensor, y: Tensor, mask: Tensor, scale: Tensor) -> tuple[Any, ...]:
    views = ((x.data_ptr(), *x.stride()), (y.data_ptr(), *y.stride()), _broadcast(mask), _broadcast(scale))
    stream = torch.cuda.current_stream(x.device).cuda_stream if x.is_cuda else 0
    return (
        DTYPES.index(x.dtype),
        is_interleaved(x),
        x.shape,
        views,
        torch.get_num_threads(),
        x.get_device(),
        stream,
    )


def _broadcast(tensor: Tensor) -> tuple[int, int, int, int]:
    shape, strides = tensor.shape, tensor.stride()
    return tensor.data_ptr(), strides[0] * (shape[0] > 1), strides[1] * (shape[1] > 1), strides[-1]
