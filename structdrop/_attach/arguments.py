"""Reads padding and grids from the arguments of a module's call."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

# Additive masks shut a key out with -1e4, the dtype's least value or -inf. A learned bias is far above this.
_SHUT_OUT = -1e3

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


def position(module: nn.Module, name: str) -> int | None:
    """Of an argument of the module's `forward`. One with `*args` is taken to hand them to its base's."""
    for kind in type(module).__mro__:
        if "forward" in vars(kind):
            parameters = list(inspect.signature(vars(kind)["forward"]).parameters.values())[1:]
            names = [parameter.name for parameter in parameters]
            if name in names:
                return names.index(name)
            if not any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
                break
    return None


def may_attend(mask: Tensor) -> Tensor:
    """Of a mask that is either added to the scores or nonzero where attention is allowed."""
    return mask > _SHUT_OUT if mask.is_floating_point() else mask != 0


def real_tokens(mask: Tensor, length: int) -> Tensor:
    """`(N, T)`, from a mask over `(N, heads, T, T)`. Under any pattern, only padding may not see itself."""
    mask = mask[(None,) * (4 - mask.dim())]
    return may_attend(mask[:, 0].expand(-1, length, length).diagonal(dim1=1, dim2=2))


class Argument:
    """One argument of a module's `forward`, whether it is passed by name or by position."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.name = name
        self.index = position(module, name)

    def read(self, args: Args, kwargs: Kwargs) -> Any:
        if self.name in kwargs or self.index is None or self.index >= len(args):
            return kwargs.get(self.name)
        return args[self.index]


class Padding(Argument):
    """A mask argument, read as `(N, T)` and True for a real token. Its name tells its convention."""

    def read(self, args: Args, kwargs: Kwargs) -> Tensor | None:
        mask = super().read(args, kwargs)
        if mask is None:
            return None
        if not isinstance(mask, Tensor):
            raise TypeError(
                f"attach cannot read padding from {self.name}, a {type(mask).__name__}; pass a tensor, or "
                "load the model with attn_implementation='sdpa'"
            )
        if self.name.endswith("key_padding_mask"):
            return may_attend(mask) if mask.is_floating_point() else mask == 0
        if self.name == "attention_mask" and mask.dim() < 4:
            return mask.to(torch.bool)
        return real_tokens(mask, mask.shape[-1])
