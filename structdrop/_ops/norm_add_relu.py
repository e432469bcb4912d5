"""`add_relu` of a BatchNorm's output, which is then never written. It serves compiled graphs only.

Inductor fuses a BatchNorm's scale and shift with what follows, unless that is an operator. So this operator
takes the BatchNorm's input, and applies them itself. The BatchNorm stays in the graph, for its statistics and
its derivative. The compiler merges our statistics with its own, and drops the output that nothing reads.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._backends import on_backend
from .._backends.interface import Backend, Epilogue, Job, Operands
from .._core.frames import frame_for
from .._core.geometry import geometry_for
from .._core.layouts import PLANES, resolve_layout
from .._core.masks import Saved, storage_for
from .._core.torch_internals import is_dtensor
from . import add_relu
from .blocks import Request
from .draw import DRAW_SCHEMA, Draw, new_draw
from .mask import SAVED_SCHEMA, as_outputs
from .method import METHOD_SCHEMA, Method, Prepared, method_from, operator_gradient, setup_operator
from .placement import Placement, is_aligned, placement_of, stand_ins
from .registry import define

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class Norm(NamedTuple):
    """A call of `batch_norm`, on the batch's own statistics."""

    input: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: float

    def affine(self) -> Tensor:
        """`(2, C)`: what each channel is multiplied by, and what is then added."""
        # The compiler breaks a BatchNorm into just these steps, and so finds ours to be the same.
        variance, mean = torch.var_mean(self.input.detach().float(), (0, 2, 3), correction=0, keepdim=True)
        gain = (variance + self.eps).rsqrt().flatten()
        if self.weight is not None:
            gain = gain * self.weight.detach()
        shift = -mean.flatten() * gain
        return torch.stack([gain, shift if self.bias is None else shift + self.bias.detach()]).float()


def suits(norm: Norm, x: Tensor, residual: Tensor, request: Request, epilogue: Epilogue = None) -> bool:
    """Whether a kernel may do all the steps at once. `x` is the BatchNorm's output."""
    if x.dim() != 4 or x.dtype not in _DTYPES or is_dtensor(x):
        return False
    # Inductor mostly runs an NCHW model in channels_last too. If not, the operator applies the norm first.
    if not (x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)):
        return False
    if not (add_relu.are_alike(x, residual) and add_relu.are_alike(x, norm.input)):
        return False
    spec = request.spec
    # With an epilogue, the kernel also takes a batch's scale from a launch before it.
    in_strips = (
        spec.share == "none" and max(spec.block) > 1
        if epilogue
        else spec.salient and spec.has_independent_planes
    )
    name, _ = resolve_layout(request.layout, request.spec.block, x)._for_operators()
    return in_strips and not spec.causal and request.training is True and name == "NCHW"


def norm_add_relu(norm: Norm, x: Tensor, residual: Tensor, request: Request) -> Tensor:
    return affine_add_relu(norm.input.detach(), norm.affine(), _SharesItsGradient.apply(residual, x), request)


def affine_add_relu(x: Tensor, affine: Tensor, residual: Tensor, request: Request) -> Tensor:
    """Its derivative is in the residual only."""
    method = Method(request.spec, PLANES, None).as_keywords()
    y, *_ = operator(x, affine, residual, *new_draw(x, request.settings), **method)
    return y


class _SharesItsGradient(torch.autograd.Function):
    """The first term of a sum. The second is not read, but gets the same gradient."""

    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor) -> Tensor:
        return first.view_as(first)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient, gradient


def _real(
    x: Tensor, affine: Tensor, residual: Tensor, key: Tensor, p: float, live_p: Tensor | None, **keywords: Any
) -> tuple[Tensor, ...]:
    method = method_from(**keywords)
    y, saved = on_backend(
        method.backend, affine_add_relu_of, x, affine.contiguous(), residual, Draw(key, p, live_p), method
    )
    return y, *as_outputs(saved)


def _fake(x: Tensor, affine: Tensor, residual: Tensor, *_: Any, **keywords: Any) -> tuple[Tensor, ...]:
    y = torch.empty_like(x)
    return y, *as_outputs(add_relu.allocate(y, residual, method_from(**keywords)))


def _differentiate_operator(ctx: Any, dy: Tensor, *_: Tensor) -> Any:
    if any(ctx.needs_input_grad[:2]):
        raise RuntimeError("structdrop::affine_add_relu has a derivative only in its residual")
    return None, None, operator_gradient(ctx, dy), None, None, None


operator = define(
    f"affine_add_relu(Tensor x, Tensor affine, Tensor residual, {DRAW_SCHEMA}, {METHOD_SCHEMA})"
    f" -> (Tensor y, {SAVED_SCHEMA})",
    _real,
    _fake,
    any_strides=True,
)
torch.library.register_autograd(operator, _differentiate_operator, setup_context=setup_operator)


def affine_add_relu_of(
    backend: Backend, x: Tensor, affine: Tensor, residual: Tensor, draw: Draw, method: Method
) -> tuple[Tensor, Saved]:
    y = torch.empty_like(x)
    if (prepared := prepare_affine(backend, x, y, residual, method)) is None:
        return y, add_relu.add_relu_into(backend, apply_affine(x, affine), y, residual, draw, method)
    storage, geometry, launch = prepared
    gate, scale, _ = saved = storage.allocate(y)
    drawn = Operands(x, y, gate, scale, key=draw.key, seed_rate=geometry.seed_rate(draw.chance()))
    launch(drawn._replace(residual=residual, gate=gate, affine=affine))
    return y, saved


def apply_affine(x: Tensor, affine: Tensor) -> Tensor:
    gain, shift = affine
    zeros, ones = torch.zeros_like(gain), torch.ones_like(gain)
    return torch.batch_norm(x, gain, shift, zeros, ones, False, 0.0, 0.0, False)


def prepare_affine(
    backend: Backend, x: Tensor, y: Tensor, residual: Tensor, method: Method, epilogue: Epilogue = None
) -> Prepared | None:
    """None unless the backend has a kernel for it."""
    alike = x.numel() > 0 and add_relu.are_alike(x, residual)
    return _prepare(backend, method, placement_of(x, y, residual), epilogue) if alike else None


@lru_cache(maxsize=4096)
def _prepare(backend: Backend, method: Method, placement: Placement, epilogue: Epilogue) -> Prepared | None:
    x, y = stand_ins(placement)
    frame = frame_for(method.layout, x, y)
    if frame is None or not (epilogue or method.spec.has_independent_planes):
        return None
    storage = storage_for(y, method.layout, method.spec, padded=False, gated=True)
    geometry = geometry_for(method.spec, tuple(y.shape[2:]))
    job = Job(
        frame, x.dtype, is_aligned(x), storage.masks, storage.scales, False, geometry, epilogue=epilogue
    )
    launch = backend.affine_add_relu(job if epilogue else job._replace(source="relu(x + residual)"))
    return None if launch is None else Prepared(storage, geometry, launch)
