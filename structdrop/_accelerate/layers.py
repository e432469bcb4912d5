"""Turns other libraries' layers into their twins, which compute the same with structdrop's kernels."""

import warnings

from torch import nn

from .._core.checks import full_name
from .._layers.modules import Dropout, Layer
from .._layers.rates import is_replaced, rate_name
from ..compat import dropblock, timm, torchvision

_DROPOUT = full_name(nn.Dropout)

# By name, so that none of these libraries is imported.
_TWINS: dict[str, type[Layer]] = {
    _DROPOUT: Dropout,
    "torchvision.ops.drop_block.DropBlock2d": torchvision.DropBlock2d,
    "torchvision.ops.drop_block.DropBlock3d": torchvision.DropBlock3d,
    "timm.layers.drop.DropBlock2d": timm.DropBlock2d,
    "timm.models.layers.drop.DropBlock2d": timm.DropBlock2d,
    "dropblock.dropblock.DropBlock2D": dropblock.DropBlock2D,
    "dropblock.dropblock.DropBlock3D": dropblock.DropBlock3D,
}


def find(model: nn.Module, dropout: bool) -> dict[str, nn.Module]:
    """The layers that have a twin, by name. `nn.Dropout` counts only if `dropout` is set."""
    kinds = _TWINS.keys() - (set() if dropout else {_DROPOUT})
    found = {}
    for name, layer in model.named_modules():
        if is_replaced(layer):
            continue  # `attach` has turned it off, and `detach` will restore that attribute
        if full_name(type(layer)) in kinds:
            found[name] = layer
        elif not isinstance(layer, Layer) and any(full_name(base) in kinds for base in type(layer).__mro__):
            twin = "structdrop.Dropout" if isinstance(layer, nn.Dropout) else "the class in structdrop.compat"
            warnings.warn(
                f"{name!r} is not swapped, since its class {type(layer).__name__} may behave differently "
                f"from its base class; derive it from {twin} instead",
                stacklevel=3,
            )
    return found


def swap(layers: dict[str, nn.Module], model: nn.Module) -> None:
    """Change each layer's class to its twin's. If one cannot be swapped, none is."""
    twins = [_twin(name, layer) for name, layer in layers.items()]
    for layer, twin in zip(layers.values(), twins, strict=True):
        twin._settle_beside([model])
        if isinstance(twin, Dropout):
            twin._is_models_own = True
        delattr(layer, rate_name(layer))
        layer.__class__ = type(twin)
        vars(layer).update(vars(twin) | vars(layer))


def _twin(name: str, layer: nn.Module) -> Layer:
    kind = _TWINS[full_name(type(layer))]
    if missing := [option for option in kind._options if not hasattr(layer, option)]:
        raise ValueError(
            f"{name!r} lacks {missing}, so it is from a release that draws other masks; "
            f"upgrade {type(layer).__module__.partition('.')[0]} and build the model again"
        )
    try:
        return kind(**{option: getattr(layer, option) for option in kind._options})
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name!r} cannot be swapped: {error}") from None
