"""A block layer on `relu(x + residual)`, with neither the sum nor the ReLU's output written.

What is saved is a gate: the layer's mask, and a set bit wherever the ReLU gave zero. The derivative of all
three steps, in either input, is then `apply_mask`.
"""

import torch
from torch import Tensor

from .._backends.interface import Backend, LayerInput, Operands
from .._core.checks import check_flag, check_input
from .._core.layouts import Layout, resolve_layout
from .._core.masks import Saved, storage_for
from .._core.torch_internals import is_dtensor
from .blocks import Request, drop_blocks
from .draw import Draw, new_draw
from .masking import MaskingOperation
from .method import Method, prepare
from .placement import placement_of


def add_relu(x: Tensor, residual: Tensor | None, request: Request) -> Tensor:
    spec, _, settings, training, _ = request
    if not check_flag("training", training) or settings.is_off():
        return drop_blocks(plain_add_relu(x, residual), request)
    if residual is not None and not are_alike(x, residual):
        # torch broadcasts and promotes, or raises. The other two steps are still fused.
        x, residual = x + residual, None
    if (layout := fusable_layout(x, request)) is None:
        return drop_blocks(plain_add_relu(x, residual), request._replace(inplace=False))
    return _operation.run(x, residual, new_draw(x, settings), spec, layout, False)


def fusable_layout(x: Tensor, request: Request) -> Layout | None:
    """The layout of `x`, or None if the kernels have no ReLU for it."""
    check_input(x)
    if type(x) is not Tensor and is_dtensor(x):
        return None
    layout = resolve_layout(request.layout, request.spec.block, x)
    return None if request.spec.causal or layout._is_sequence or layout._prefix() else layout


def plain_add_relu(x: Tensor, residual: Tensor | None) -> Tensor:
    if residual is None:
        return x.relu()
    total = x + residual
    # A partial sum must be added up before its ReLU, which cannot be done in place.
    return total.relu() if type(total) is not Tensor and is_dtensor(total) else total.relu_()


def are_alike(x: Tensor, residual: Tensor) -> bool:
    if not (x.layout == residual.layout == torch.strided) or x.is_nested or residual.is_nested:
        return False
    if x.dtype != residual.dtype or x.device != residual.device:
        return False
    return x.shape == residual.shape and x.stride() == residual.stride()


def allocate(y: Tensor, residual: Tensor | None, method: Method) -> Saved:
    return storage_for(y, method.layout, method.spec, padded=False, gated=True).allocate(y)


def add_relu_into(
    backend: Backend, x: Tensor, y: Tensor, residual: Tensor | None, draw: Draw, method: Method
) -> Saved:
    """Write the output to `y`, which is new."""
    if x.numel() == 0:
        saved = allocate(y, residual, method)
        saved.scale.fill_(1)
        return saved
    if residual is not None and not are_alike(x, residual):  # as `vmap` or a compiler may leave them
        x, residual = torch.add(x, residual, out=torch.empty_like(y)), None
    spec, layout, _ = method
    source: LayerInput = "relu(x)" if residual is None else "relu(x + residual)"
    storage, geometry, launch = prepare(backend, spec, layout, placement_of(x, y, residual), False, source)
    gate, scale, _ = saved = storage.allocate(y)
    mask = gate if spec.share == "none" else gate.new_empty(*storage.masks, gate.shape[2])
    seed_rate = geometry.seed_rate(draw.chance())
    launch(Operands(x, y, mask, scale, key=draw.key, seed_rate=seed_rate, residual=residual, gate=gate))
    return saved


_operation = MaskingOperation("add_relu", "residual", add_relu_into, allocate, has_relu=True)
operator = _operation.operator
