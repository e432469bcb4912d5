"""The C++ backends. Tensors go to them as pointers and strides."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .._frames import Frame
from .._plan import Plan
from .._spec import DTYPES, Rate
from . import build, recipes
from .interface import Backend, Choice, Padding, Unavailable, try_a_launch

# Numbered as in csrc/job.h, as are `DTYPES`.
_RESCALES = ("plane", "batch", "none", "expected")
_SHARES = ("none", "channels", "batch")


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
        self, frame: Frame, x: Tensor, y: Tensor, mask: Tensor, scale: Tensor, padding: Padding | None,
        key: Tensor, rate: Rate, plan: Plan,
    ) -> None:  # fmt: skip
        spec, job = plan.spec, _job(frame, x, y, mask, scale, *(padding or (None, None)))
        options = (
            spec.salient,
            spec.rate == "fraction",
            _RESCALES.index(spec.rescale),
            _SHARES.index(spec.share),
        )
        arguments = (job, (key.data_ptr(), _rate(rate), *options), plan.passes)
        if needed := _on_device(x, self._module.drop, *arguments, 0):
            workspace = x.new_empty(needed, dtype=torch.uint8)
            _on_device(x, self._module.drop, *arguments, workspace.data_ptr())

    def apply_mask(
        self, frame: Frame, x: Tensor, y: Tensor, mask: Tensor, scale: Tensor, padding: Tensor | None
    ) -> None:
        _on_device(x, self._module.apply_mask, _job(frame, x, y, mask, scale, padding, None))

    def find_padding(
        self, real: Tensor, square: bool, padding: Padding, rates: Tensor, p: Rate, plan: Plan
    ) -> None:
        geometry = (
            (len(real), *plan.map),
            square,
            plan.reaches,
            plan.covers[1],
            plan.spec.rate == "fraction",
        )
        addresses = [each.data_ptr() for each in (real, *padding, rates)]
        _on_device(real, self._module.find_padding, _call(rates), *geometry, _rate(p), addresses)

    def copy_tokens(
        self, x: Tensor, y: Tensor, dropped: Tensor | None, other: Tensor | None, dots: Tensor | None
    ) -> None:
        products = (_view(other), other is not None and other.dtype != x.dtype, _address(dots))
        _on_device(x, self._module.copy_tokens, _token_job(x, y), *products, _address(dropped))

    def choose_tokens(
        self,
        y: Tensor,
        scores: Tensor,
        real: Tensor | None,
        prefix: int,
        key: Tensor,
        p: Rate,
        choice: Choice,
    ) -> None:
        addresses = [_address(each) for each in (scores, real, key, *choice)]
        _on_device(y, self._module.choose_tokens, _token_job(y, y), prefix, _rate(p), addresses)


def _on_device(x: Tensor, function: Callable[..., Any], *arguments: Any) -> Any:
    if not x.is_cuda:
        return function(*arguments)
    with torch.cuda.device_of(x):
        return function(*arguments)


def _call(x: Tensor) -> tuple[int, int, int, int]:
    stream = torch.cuda.current_stream(x.device).cuda_stream if x.is_cuda else 0
    return DTYPES.index(x.dtype), torch.get_num_threads(), x.get_device(), stream


def _job(
    frame: Frame,
    x: Tensor,
    y: Tensor,
    mask: Tensor,
    scale: Tensor,
    bits: Tensor | None,
    counts: Tensor | None,
) -> tuple[Any, ...]:
    addresses = (
        x.data_ptr(),
        y.data_ptr(),
        mask.data_ptr(),
        scale.data_ptr(),
        _address(bits),
        _address(counts),
    )
    return _call(x), frame, addresses, mask.shape, scale.shape


def _token_job(x: Tensor, y: Tensor) -> tuple[Any, ...]:
    return _call(x), x.shape, _view(x), _view(y)


def _view(tensor: Tensor | None) -> tuple[int, ...]:
    return (0, 0, 0, 0) if tensor is None else (tensor.data_ptr(), *tensor.stride())


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _rate(rate: Rate) -> tuple[float, int]:
    return (rate, 0) if isinstance(rate, float) else (0.0, rate.data_ptr())
