"""Reads padding and grids from the arguments of a module's call."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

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
    """`(N, T)`, from a mask over `(N, heads, T, keys)`. Under any pattern, only padding may not see itself.

    With a cache there are more keys than tokens, and the tokens are the last of them.
    """
    mask = mask[(None,) * (4 - mask.dim())][:, 0]
    if mask.shape[1] == 1:
        return may_attend(mask[:, 0].expand(-1, length))
    return may_attend(mask.expand(-1, -1, length).diagonal(length - mask.shape[1], dim1=1, dim2=2))


def read_padding(name: str, mask: Any) -> Tensor | None:
    """`(N, T)`, nonzero for a real token. The argument's name tells its convention."""
    if mask is None:
        return None
    if not isinstance(mask, Tensor):
        raise TypeError(
            f"attach cannot read padding from {name}, a {type(mask).__name__}; pass a tensor, or "
            "load the model with attn_implementation='sdpa'"
        )
    if name.endswith("key_padding_mask"):
        return may_attend(mask) if mask.is_floating_point() else mask == 0
    if name.endswith("attention_mask") and mask.dim() < 3:
        # Floats stay, so that the layer can refuse an additive mask.
        return mask if mask.is_floating_point() else mask.to(torch.bool)
    if name.endswith("attention_mask") and mask.dim() == 3:
        mask = mask[:, None]
    return real_tokens(mask, mask.shape[-1])


torch.fx.wrap("read_padding")


class Argument:
    """One argument of a module's `forward`, whether it is passed by name or by position."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.name = name
        self.index = position(module, name)

    def read(self, args: Args, kwargs: Kwargs) -> Any:
        if self.name in kwargs or self.index is None or self.index >= len(args):
            return kwargs.get(self.name)
        return args[self.index]

    def replaced(self, args: Args, kwargs: Kwargs, value: Any) -> tuple[Args, Kwargs]:
        if self.name in kwargs or self.index is None or self.index >= len(args):
            return args, kwargs | {self.name: value}
        return (*args[: self.index], value, *args[self.index + 1 :]), kwargs


class Padding(Argument):
    """A mask argument, read as `(N, T)`."""

    def read(self, args: Args, kwargs: Kwargs) -> Tensor | None:
        return read_padding(self.name, super().read(args, kwargs))


class BinaryPadding(Argument):
    """A mask over `(N, 1, T, T)` that is nonzero where attention is allowed, whatever its dtype."""

    def read(self, args: Args, kwargs: Kwargs) -> Tensor | None:
        mask = super().read(args, kwargs)
        return None if mask is None else read_padding(self.name, mask != 0)


class Sides(Argument):
    """A grid that is passed as two arguments, its height and then its width."""

    def __init__(self, module: nn.Module, height: str, width: str) -> None:
        super().__init__(module, height)
        self.width = Argument(module, width)

    def read(self, args: Args, kwargs: Kwargs) -> tuple[int, int]:
        return super().read(args, kwargs), self.width.read(args, kwargs)


class InputMask(NamedTuple):
    """The mask of a model's input, where the model makes of that a sequence of another length."""

    mask: Tensor
    convert: Callable[[int, Tensor], Tensor]

    def for_length(self, length: int) -> Tensor:
        return self.mask if self.mask.shape[1] == length else self.convert(length, self.mask.long())


class WaveformPadding(Padding):
    """The `attention_mask` of one of transformers' audio models, which can each work out their frames'."""

    def __init__(self, model: Any, **options: bool) -> None:
        super().__init__(model, "attention_mask")
        self.model = model
        self.options = options

    def read(self, args: Args, kwargs: Kwargs) -> Any:
        mask = super().read(args, kwargs)
        return None if mask is None else InputMask(mask, self._convert)

    def _convert(self, frames: int, mask: Tensor) -> Tensor:
        return self.model._get_feature_vector_attention_mask(frames, mask, **self.options)


class WindowPadding(Padding):
    """The `attention_mask` of a model that pads its input further, to a whole number of windows."""

    def read(self, args: Args, kwargs: Kwargs) -> Any:
        mask = super().read(args, kwargs)
        return None if mask is None else InputMask(mask, self._convert)

    def _convert(self, length: int, mask: Tensor) -> Tensor:
        return nn.functional.pad(mask, (0, max(length - mask.shape[1], 0)))
