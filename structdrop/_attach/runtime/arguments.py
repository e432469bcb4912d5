"""Reads padding and grids from the arguments of a module's call."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn

from ..introspection import parameters
from .hooks import Stored

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
_Argument = TypeVar("_Argument", bound="Argument")

# Additive masks hide a key with -1e4, the dtype's least value or -inf. A learned bias is far above this.
HIDDEN = -1e3


class Source(Protocol):
    """Gives a site its padding or its grid, from the arguments of the site's own call or from elsewhere."""

    def read(self, args: Args, kwargs: Kwargs) -> Any: ...


@dataclass(eq=False)
class Argument(Stored):
    """One argument of a module's `forward`, whether it is passed by name or by position."""

    name: str
    index: int | None
    owner: str = ""  # the name of the module's class

    @classmethod
    def of(cls: type[_Argument], module: nn.Module, name: str, **options: Any) -> _Argument:
        names = list(parameters(type(module)))
        return cls(name, names.index(name) if name in names else None, type(module).__name__, **options)

    def __str__(self) -> str:
        return f"{self.name} of {self.owner}" if self.owner else self.name

    def read(self, args: Args, kwargs: Kwargs) -> Any:
        if self.name in kwargs or self.index is None or self.index >= len(args):
            return kwargs.get(self.name)
        return args[self.index]


@dataclass(eq=False)
class Sides(Argument):
    """A grid that is passed as two arguments: this one is its height."""

    width: Any = None  # an Argument

    def read(self, args: Args, kwargs: Kwargs) -> Any:
        return super().read(args, kwargs), self.width.read(args, kwargs)


class Shape(Argument):
    """The input of a block that is given a map, and flattens it to tokens for a branch."""

    def read(self, args: Args, kwargs: Kwargs) -> Any:
        return getattr(super().read(args, kwargs), "shape", None)


@dataclass(eq=False)
class Padding(Argument):
    """An argument that marks padding."""

    # What it holds: nonzero for a "real" token or for a "padded" one, each sample's "lengths", or "unknown".
    # But a float is added to the scores, unless the mask is (N, T) and "real", or it is "binary".
    marks: str = "real"

    def read(self, args: Args, kwargs: Kwargs) -> "Mask | None":
        value = super().read(args, kwargs)
        if value is None:
            return None
        tensors = (each for each in (*args, *kwargs.values()) if isinstance(each, Tensor) and each.dim() > 1)
        return Mask(self, value, next((each for each in tensors if each is not value), None))

    def real_keys(self, mask: Tensor, length: int) -> Tensor | None:
        """For an output of that length: `(N, T)`, nonzero for a real token, or None for no padding."""
        if self.marks == "lengths":
            return torch.arange(length, device=mask.device) < mask[:, None]
        if self.marks == "unknown" and not self._is_additive(mask, length):
            return None
        if self.marks == "padded":
            return may_attend(mask) if mask.is_floating_point() else mask == 0
        if mask.dim() < 3 and not self.name.endswith("attn_mask"):
            return mask if mask.is_floating_point() else mask != 0  # the layer refuses an additive one
        mask = mask[:, None] if mask.dim() == 3 and not self.name.endswith("attn_mask") else mask
        mask = mask != 0 if self.marks == "binary" else mask
        allowed = may_attend(mask[(None,) * (4 - mask.dim())][:, 0])
        return allowed.any(1)  # padding is what no query may see

    def _is_additive(self, mask: Tensor, length: int) -> bool:
        """Whether a mask of unknown form is additive. False if it holds no padding. Unclear is an error."""
        is_square = mask.dim() > 1 and mask.shape[-2] == mask.shape[-1]
        if (mask.dim() > 1 and mask.shape[-1] < length) or (is_square and mask.shape[:-2].numel() == 1):
            return False
        if can_look() and mask.dim() > 2 and mask.is_floating_point() and not (mask > 0).any():
            return True
        if can_look() and mask.dim() > 2 and is_square and (mask == mask[:1]).all():
            return False  # one pattern for all samples, such as a causal one
        raise self.unreadable()

    def unreadable(self) -> ValueError:
        return ValueError(
            f"attach cannot tell how the argument {self} marks padding; call it attention_mask if it is "
            "nonzero for a real token, or key_padding_mask if it is true for padding, or attach a plan whose "
            'sites have "mask" set to "real", "padded", "lengths" or "none"'
        )


class Mask(NamedTuple):
    """The padding of one call. It is decoded only for a layer that needs it."""

    argument: Padding
    value: Any
    input: Tensor | None  # the call's, for its length; the compiler would fix a number in its graph

    def real_tokens(self, length: int) -> Tensor | None:
        """`(N, T)`, for the site's output of that length. The caller checks that it fits."""
        mask = self.value
        if not isinstance(mask, Tensor):
            if self.argument.marks == "unknown":
                raise self.argument.unreadable()
            raise TypeError(
                f"attach cannot read padding from {self.argument}, a {type(mask).__name__}; pass a tensor, "
                "or load the model with attn_implementation='sdpa'"
            )
        real = self.argument.real_keys(mask, length)
        # The mask may also cover keys before the call's own tokens, as it does under prefix tuning.
        is_whole = self.input is not None and self.input.shape[1] == length
        return real[..., -length:] if real is not None and is_whole else real


def may_attend(mask: Tensor) -> Tensor:
    """True where attention is allowed, from a mask that is either additive or nonzero there."""
    return mask > HIDDEN if mask.is_floating_point() else mask != 0


def can_look() -> bool:
    """Whether Python may branch on a tensor's values."""
    if torch.compiler.is_compiling():
        return False
    return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
