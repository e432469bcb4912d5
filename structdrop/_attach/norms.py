"""Finds out, while a block is compiled, whether the first term of its last sum comes from a BatchNorm."""

import torch
from torch import Tensor, nn

from .._core.torch_internals import hooks_of
from .._core.tracers import is_exporting
from .._ops.norm_add_relu import Norm

# The types of device on which a kernel can apply a BatchNorm's scale and shift.
DEVICES = ("cuda",)


def norm_of(block: nn.Module, maker: tuple[str, object] | None) -> Norm | None:
    """`maker` is the name of a child and its input, as the block's twin gives them."""
    # An exported program keeps the model's own steps, since it may never be compiled.
    if maker is None or not torch.compiler.is_compiling() or is_exporting():
        return None
    name, x = maker
    child = getattr(block, name)
    if not isinstance(x, Tensor) or x.device.type not in DEVICES or not isinstance(child, nn.BatchNorm2d):
        return None
    is_plain = type(child).forward is nn.BatchNorm2d.forward and "forward" not in vars(child)
    if not is_plain or not child.training or hooks_of(child):
        return None
    return Norm(x, child.weight, child.bias, child.eps)
