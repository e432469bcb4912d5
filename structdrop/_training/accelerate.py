"""Turns other libraries' DropBlock layers into their twins in `compat`."""

import warnings

from torch import nn

from .._core.checks import check_model, full_name
from .._layers.modules import Layer
from .._layers.rates import rate_name
from ..compat import dropblock, timm, torchvision

# By name, so that none of these libraries is imported.
_TWINS: dict[str, type[Layer]] = {
    "torchvision.ops.drop_block.DropBlock2d": torchvision.DropBlock2d,
    "torchvision.ops.drop_block.DropBlock3d": torchvision.DropBlock3d,
    "timm.layers.drop.DropBlock2d": timm.DropBlock2d,
    "timm.models.layers.drop.DropBlock2d": timm.DropBlock2d,
    "dropblock.dropblock.DropBlock2D": dropblock.DropBlock2D,
    "dropblock.dropblock.DropBlock3D": dropblock.DropBlock3D,
}


def accelerate(model: nn.Module) -> dict[str, nn.Module]:
    """Swap torchvision's, timm's and `dropblock`'s layers in `model` for those of `structdrop.compat`.

    Each layer stays the same object and changes its class, so its hooks, its mode and every reference to it
    hold. If one cannot be swapped, none is.

    Args:
        model: a module that holds such layers, or is one. It is changed in place.

    Returns:
        The swapped layers, by name.

    Example:
        >>> import torchvision
        >>> list(sd.accelerate(torch.nn.Sequential(torchvision.ops.DropBlock2d(0.1, 3))))
        ['0']
    """
    found = {}
    for name, layer in check_model(model).named_modules():
        if full_name(type(layer)) in _TWINS:
            found[name] = layer
        elif any(full_name(base) in _TWINS for base in type(layer).__mro__):
            warnings.warn(
                f"{name!r} is not swapped, since its class {type(layer).__name__} may compute something else "
                "than its base; derive it from the class in structdrop.compat instead",
                stacklevel=2,
            )
    if not found:
        warnings.warn(
            f"{type(model).__name__} has no DropBlock of torchvision, timm or dropblock to swap", stacklevel=2
        )
    twins = [_twin(name, layer) for name, layer in found.items()]
    for layer, twin in zip(found.values(), twins, strict=True):
        twin._settle_beside([model])
        delattr(layer, rate_name(layer))
        layer.__class__ = type(twin)
        vars(layer).update(vars(twin) | vars(layer))
    return found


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
