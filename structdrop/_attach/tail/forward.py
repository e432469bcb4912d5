"""Stands in for the `forward` of a block that ends in an add and a ReLU, to fuse its layer with both.

A site's hook runs after the ReLU, which is too late. So in training the stand-in runs the block's twin, and
hands the terms of the sum to the site. The hook then has nothing left to do.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._core.layouts import Layout
from ..._core.torch_internals import base_of, first_forward_hook, hooks_of
from ..._core.tracers import is_exporting
from ..._layers.fusion import observers_if_fusable
from ..._ops.norm_add_relu import Norm
from ..runtime.arguments import Args, Kwargs
from ..runtime.calls import is_traced
from ..runtime.hooks import OfModule, replace
from ..runtime.site import FUSED, OutputSite
from .twin import ADD, ADD_IN_PLACE, RELU, Tail, note_the_maker, tail_of

# The types of device on which a kernel can apply a BatchNorm's scale and shift.
NORM_DEVICES = ("cuda",)

_RELUS = (F.relu, F.relu_, torch.relu, torch.relu_)
_UNFUSED = "_structdrop_unfused_block"


class FusedForward(OfModule):
    """The `forward` attribute of one block. Each call looks at what may have changed since `attach`."""

    _FUSED = FUSED  # the keyword by which `offer` names a block that may be fused

    def __init__(self, block: nn.Module, site: OutputSite) -> None:
        super().__init__(block)
        self.fused_site = site
        self._tail = tail_of(type(block).forward, note_the_maker)

    def arguments(self) -> dict[str, Any]:
        return {"block": self.module, "site": self.fused_site}

    def put_on(self, block: nn.Module) -> None:
        block.register_forward_pre_hook(self.offer, with_kwargs=True)
        replace(block, "forward", self)
        replace(block, "extra_repr", self.extra_repr)

    def offer(self, block: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
        """A forward pre-hook. It names the block, since replicas and shallow copies share this object."""
        if block.forward is not self:
            return None
        fuses = self._may_fuse(block) and block.get_submodule(self._layer_path).training
        fuses = fuses and self._tail is not None and ends_in_a_relu(block, self._tail)
        return args, kwargs | {self._FUSED if fuses and not is_traced(args, kwargs) else _UNFUSED: block}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (block := kwargs.pop(self._FUSED, None)) is None:
            if (block := kwargs.pop(_UNFUSED) if _UNFUSED in kwargs else self.module) is None:
                raise ReferenceError(
                    "this is a shallow copy of a block that is gone; call it, not its forward"
                )
            return type(block).forward(block, *args, **kwargs)
        return self._run(block, args, kwargs)

    @property
    def _layer_path(self) -> str:
        return self.fused_site.path

    def _may_fuse(self, block: nn.Module) -> bool:
        """Only a call that would run the site's hook first may run the layer earlier."""
        return first_forward_hook(block) is self.fused_site

    def _run(self, block: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        assert self._tail is not None
        output = self._tail.twin(block, *args, **kwargs)
        if not is_marked(output, RELU):
            return self.fused_site.finish(block, args, kwargs, output)
        _, operand, maker, activation = output
        x, residual = _terms(operand, _is_unshared(block, operand, maker))
        if residual is None and not is_marked(operand, ADD):  # the ReLU may work in place, and be seen to
            return self.fused_site.finish(block, args, kwargs, activation(x))
        child = None if maker is None else getattr(block, maker[0])
        norm = norm_of(child, maker[1]) if isinstance(child, nn.Module) and not hooks_of(child) else None
        return self.fused_site.finish_sum(block, args, kwargs, x, residual, norm)

    def is_fused(self, block: nn.Module) -> bool:
        """Whether the block's next call in training will be."""
        is_first = block.forward is self and self._may_fuse(block)
        return is_first and can_fuse(block, block.get_submodule(self.fused_site.path))

    def extra_repr(self) -> str:
        if (block := self.module) is None:
            return ""
        fused = f"{self._layer_path} is fused with the last add and ReLU" if self.is_fused(block) else ""
        return "\n".join(filter(None, [type(block).extra_repr(block), fused]))


def is_fusable(layer: nn.Module) -> bool:
    return observers_if_fusable(layer) is not None and not isinstance(getattr(layer, "layout", None), Layout)


def can_fuse(block: nn.Module, layer: nn.Module) -> bool:
    tail = tail_of(type(block).forward, note_the_maker) if is_fusable(layer) else None
    return tail is not None and ends_in_a_relu(block, tail)


def ends_in_a_relu(block: nn.Module, tail: Tail) -> bool:
    """Whether the block's last call is, right now, a ReLU that nothing watches."""
    if type(block).forward is not tail.original:
        return False
    if not tail.activation:
        return True
    first, *rest = tail.activation
    activation = getattr(block, first, None) if tail.of_block else tail.original.__globals__.get(first)
    for name in rest:
        activation = getattr(activation, name, None)
    if type(activation) is nn.ReLU:
        return not hooks_of(activation) and "forward" not in vars(activation)
    return any(activation is relu for relu in _RELUS)


def is_marked(value: Any, mark: str) -> bool:
    return type(value) is tuple and len(value) > 1 and isinstance(value[0], str) and value[0] == mark


def _is_unshared(block: nn.Module, operand: Any, maker: tuple[str, Any] | None) -> bool:
    """Whether nothing else can hold the first term of a sum: a child has just made it, and no hook saw it."""
    if maker is None or not is_marked(operand, ADD_IN_PLACE):
        return False
    child, x, given = getattr(block, maker[0]), operand[1], maker[1]
    if not (isinstance(child, nn.Module) and isinstance(x, Tensor) and isinstance(given, Tensor)):
        return False
    return x is not given and base_of(x) is x and not getattr(child, "inplace", False) and not hooks_of(child)


def _terms(operand: Any, is_unshared: bool) -> tuple[Tensor, Tensor | None]:
    """Two tensors whose sum is the operand, or else that sum and None."""
    in_place = is_marked(operand, ADD_IN_PLACE)
    if not in_place and not is_marked(operand, ADD):
        return operand, None
    _, x, residual = operand
    alike = isinstance(x, Tensor) and isinstance(residual, Tensor)
    alike = alike and x.dtype == residual.dtype and x.shape == residual.shape
    if not in_place:
        return (x, residual) if alike else (x + residual, None)
    # In place, the sum has the strides of x, and whoever else holds x sees it.
    if alike and is_unshared and x.stride() == residual.stride():
        return x, residual
    x += residual
    return x, None


def norm_of(child: nn.Module, x: object) -> Norm | None:
    """The call `child(x)` that made a term, if it is a BatchNorm's and the block is being compiled."""
    # An exported program keeps the model's own steps, since it may never be compiled.
    if not torch.compiler.is_compiling() or is_exporting():
        return None
    if (
        not isinstance(x, Tensor)
        or x.device.type not in NORM_DEVICES
        or not isinstance(child, nn.BatchNorm2d)
    ):
        return None
    is_plain = type(child).forward is nn.BatchNorm2d.forward and "forward" not in vars(child)
    if not is_plain or not child.training:
        return None
    return Norm(x, child.weight, child.bias, child.eps)
