"""What one module's attributes and code show of it."""

import functools
import inspect
import re
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import nn

from .._core.checks import full_name

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)

cache: Any = functools.cache  # whose own annotations refuse a class as a key

_HEADS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "nhead", "heads")
_MOVES_AXES = {"einsum", "mT", "moveaxis", "movedim", "permute", "rearrange", "swapaxes", "transpose"}


class Weights(NamedTuple):
    """A module whose weights lie along one axis of its input, which is therefore the channels'."""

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
    if isinstance(module, (nn.Embedding, nn.MultiheadAttention)):
        width = module.embedding_dim if isinstance(module, nn.Embedding) else module.embed_dim
        return Weights(True, width, width)
    if isinstance(module, nn.RNNBase):
        directions = 2 if module.bidirectional else 1
        return Weights(True, module.input_size, (module.proj_size or module.hidden_size) * directions)
    if isinstance(module, nn.GroupNorm):
        return Weights(False, module.num_channels, module.num_channels, is_norm=True)
    name = type(module).__name__
    if "Norm" not in name:
        return None
    if width := getattr(module, "num_features", None):
        return Weights(False, width, width, is_norm=True)
    if isinstance(weight := getattr(module, "weight", None), nn.Parameter) and weight.dim() == 1:
        on_maps = re.search("[23]d", name) or getattr(module, "data_format", "") == "channels_first"
        return Weights(not on_maps, len(weight), len(weight), is_norm=True)
    return None


def own_heads(module: object) -> int | None:
    """The number of attention heads that a module or a config states."""
    counts = (getattr(module, name, None) for name in _HEADS)
    return next((count for count in counts if type(count) is int and count > 0), None)


@cache
def class_names(kind: type) -> list[str]:
    """The full names of the class, and then of its bases."""
    return [full_name(base) for base in kind.__mro__]


def has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def runs_its_children(module: nn.Module) -> bool:
    """Whether it may run, count or index its children, whatever they are."""
    walks = names_in_forward(type(module)) & {"_modules", "children", "named_children"}
    return isinstance(module, CONTAINERS) or bool(walks)


@cache
def names_in_forward(kind: Any) -> set[str]:
    """The functions, attributes, keywords and strings that the class's `forward` names."""
    code = getattr(inspect.unwrap(kind.forward), "__code__", None)
    groups = (each if isinstance(each, tuple) else (each,) for each in getattr(code, "co_consts", ()))
    strings = {name for group in groups for name in group if isinstance(name, str)}
    return strings | set(getattr(code, "co_names", ()))


def moves_axes(module: nn.Module, helpers: bool, other_names: set[str]) -> bool:
    """Whether its `forward`, or a child that does nothing else, may change the order of the axes.

    With `helpers`, the functions and methods that those name are read too.
    """
    bare = [child for child in module.children() if next(child.parameters(), None) is None]
    kinds = [type(each) for each in (module, *bare) if not weights_of(each)]
    names = set().union(*map(names_in_forward, kinds), *map(names_with_helpers, kinds if helpers else ()))
    return bool(names & (_MOVES_AXES | other_names))


@cache
def names_with_helpers(kind: Any, method: str = "forward") -> set[str]:
    """The names in the method, and in the functions and methods that it names, other than torch's."""
    waiting, seen = [getattr(kind, method)], set()
    while waiting:
        function = inspect.unwrap(waiting.pop())
        is_new = isinstance(function, FunctionType) and function not in seen
        if is_new and not str(function.__module__).startswith("torch."):
            seen.add(function)
            named, closure = function.__code__.co_names, inspect.getclosurevars(function).nonlocals
            found = [*map(function.__globals__.get, named), *closure.values()]
            scopes = [*kind.__mro__, *(each for each in found if isinstance(each, ModuleType))]
            found += [vars(scope).get(name) for scope in scopes for name in named]
            waiting += [each for each in found if isinstance(each, (FunctionType, staticmethod))]
    return {name for function in seen for name in function.__code__.co_names}


@cache
def parameters(kind: Any) -> dict[str, inspect.Parameter]:
    """The named parameters of the class's `forward`. One with `*args` is taken to hand them to its base's."""
    found: dict[str, inspect.Parameter] = {}
    for base in kind.__mro__:
        if "forward" in vars(base):
            _, *listed = inspect.signature(vars(base)["forward"]).parameters.values()
            named = (each for each in listed if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
            found |= {each.name: each for each in named if each.name not in found}
            if not any(each.kind is each.VAR_POSITIONAL for each in listed):
                break
    return found
