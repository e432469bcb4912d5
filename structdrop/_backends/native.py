"""The C++ backends. Tensors go to them as pointers and strides."""

from typing import Any

import torch
from torch import Tensor

from .._layouts import is_interleaved
from .._plan import Plan
from .._spec import DTYPES, Rate
from . import build, recipes
from .interface import Backend, Unavailable

# Numbered as in csrc/job.h, as are `DTYPES`.
_RESCALES = ("plane", "batch", "none", "expected")


def load(name: str, device: torch.device) -> Backend:
    if device.type != name:
        raise Unavailable(f"it needs a {name.upper()} tensor. Move the input, or choose another backend.")
    return Native(build.load(recipes.cpu()))


class Native:
    def __init__(self, module: Any) -> None:
        self._module = module

    def drop(self, x: Tensor, y: Tensor, mask: Tensor, scale: Tensor, key: Tensor, rate: Rate, plan: Plan) -> None:
        spec = plan.spec
        rates = (0.0, rate.data_ptr()) if isinstance(rate, Tensor) else (rate, 0)
        options = (spec.salient, spec.rate == "fraction", _RESCALES.index(spec.rescale), spec.share != "none")
        self._module.drop(self._job(x, y, mask, scale), (key.data_ptr(), *rates, *options), plan.passes)

    def apply_mask(self, x: Tensor, y: Tensor, mask: Tensor, scale: Tensor) -> None:
        self._module.apply_mask(self._job(x, y, mask, scale))

    def _job(self, x: Tensor, y: Tensor, mask: Tensor, scale: Tensor) -> tuple[Any, ...]:
        views = ((x.data_ptr(), *x.stride()), (y.data_ptr(), *y.stride()), _broadcast(mask), _broadcast(scale))
        return DTYPES.index(x.dtype), is_interleaved(x), x.shape, views, torch.get_num_threads()


def _broadcast(tensor: Tensor) -> tuple[int, int, int, int]:
    shape, strides = tensor.shape, tensor.stride()
    return tensor.data_ptr(), strides[0] * (shape[0] > 1), strides[1] * (shape[1] > 1), strides[-1]
