"""What a module's layers and code show of the tensors that pass through it."""

import inspect
import re
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

from torch import nn

from .._layers.modules import Layer

CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)

_MOVES_AXES = {
    "einsum",
    "mT",
    "moveaxis",
    "movedim",
    "nchw_to",
    "permute",
    "rearrange",
    "swapaxes",
    "transpose",
}
_HEADS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "heads")


class Weights(NamedTuple):
    """A layer with weights along one axis, which is therefore the channels'."""

    channels_last: bool
    takes: int  # channels
    gives: int
    is_norm: bool = False
    map_axes: int = 0  # of a convolution


def weights_of(module: nn.Module) -> Weights | None:
    if isinstance(module, CONVOLUTIONS):
        return Weights(False, module.in_channels, module.out_channels, map_axes=len(module.kernel_size))
    if isinstance(module, nn.Linear):
        return Weights(True, module.in_features, module.out_features)
    if isinstance(module, nn.Embedding):
        return Weights(True, module.embedding_dim, module.embedding_dim)
    if isinstance(module, nn.RNNBase):
        directions = 2 if module.bidirectional else 1
        return Weights(True, module.input_size, (module.proj_size or module.hidden_size) * directions)
    name, weight = type(module).__name__, getattr(module, "weight", None)
    if name == "Conv1D" and weight is not None:  # GPT-2's linear layer
        return Weights(True, *weight.shape)
    if width := getattr(module, "num_features" if "Norm" in name else "", None):
        return Weights(False, width, width, is_norm=True)
    if isinstance(module, nn.GroupNorm):
        return Weights(False, module.num_channels, module.num_channels, is_norm=True)
    if "Norm" in name and isinstance(weight, nn.Parameter) and weight.dim() == 1:
        on_maps = re.search("[23]d", name) or getattr(module, "data_format", "") == "channels_first"
        return Weights(not on_maps, len(weight), len(weight), is_norm=True)
    return None


def has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def runs_its_children(module: nn.Module) -> bool:
    """Whether it may run, count or index its children, whatever they are."""
    walks = names_in_forward(module) & {"_modules", "children", "named_children"}
    return isinstance(module, CONTAINERS) or bool(walks)


def parts(module: nn.Module) -> Iterator[nn.Module]:
    """The module and all that it holds, short of the insides of layers."""
    if isinstance(module, Layer):
        return
    yield module
    if not weights_of(module):
        for child in module.children():
            yield from parts(child)


def _code(module: nn.Module) -> CodeType | None:
    return getattr(inspect.unwrap(type(module).forward), "__code__", None)


def names_in_forward(module: nn.Module) -> set[str]:
    """The functions and attributes that its `forward` names."""
    return set(getattr(_code(module), "co_names", ()))


def keywords_in_forward(module: nn.Module) -> set[str]:
    """The strings in its `forward`, among which are the names of the keyword arguments that it passes."""
    constants = getattr(_code(module), "co_consts", ())
    groups = (each if isinstance(each, tuple) else (each,) for each in constants)
    return {name for group in groups for name in group if isinstance(name, str)}


def moves_axes(module: nn.Module) -> bool:
    """Whether its own code, or a member that does nothing else, may change the order of the axes."""
    bare = [child for child in module.children() if next(child.parameters(), None) is None]
    codes = (names_in_forward(each) for each in (module, *bare) if not weights_of(each))
    return any(_MOVES_AXES & names for names in codes)


def own_heads(module: object) -> int | None:
    counts = (getattr(module, name, None) for name in _HEADS)
    return next((count for count in counts if type(count) is int and count > 0), None)


def heads(module: nn.Module) -> int | None:
    """Of the first attention in the module. Some of transformers' keep the number only in their config."""
    configs = (getattr(part, "config", None) for part in parts(module))
    counts = (own_heads(each) for each in (*parts(module), *configs))
    return next(filter(None, counts), None)


def batch_first(module: nn.Module) -> bool | None:
    """The flag of the first of torch's attentions or RNNs in the module, if there is one."""
    kinds = (nn.MultiheadAttention, nn.RNNBase)
    return next((part.batch_first for part in parts(module) if isinstance(part, kinds)), None)
