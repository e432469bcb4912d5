"""Makes a model's own dropout cheaper, without changing what it computes."""

import warnings

from torch import nn

from .._core.checks import check_flag, check_model
from . import attention, layers


def accelerate(model: nn.Module, *, dropout: bool = False) -> dict[str, nn.Module]:
    """Swap torchvision's, timm's and `dropblock`'s layers in `model` for those of `structdrop.compat`.

    The model keeps its method and its rates. Each layer stays the same object and changes its class, so its
    hooks, its mode and every reference to it hold. If one cannot be swapped, none is.

    Args:
        model: a module that holds such layers, or is one. It is changed in place.
        dropout: also turn each `nn.Dropout` into a `structdrop.Dropout`, and on a CPU run torch's attention
            with dropout as `fused.attention` does, at the rate that the model passes in each call. Both keep
            one bit per element for backward. On a GPU, torch's attention stays.

    Returns:
        The swapped layers and the attention modules, by name.

    Example:
        >>> import torchvision
        >>> list(sd.accelerate(torch.nn.Sequential(torchvision.ops.DropBlock2d(0.1, 3))))
        ['0']
        >>> list(sd.accelerate(torch.nn.TransformerEncoderLayer(64, 4), dropout=True))
        ['dropout', 'dropout1', 'dropout2', 'self_attn']
    """
    swapped = layers.find(check_model(model), check_flag("dropout", dropout))
    attentions = attention.find(model) if dropout else {}
    if not swapped and not attentions:
        wanted = "nn.Dropout, attention or " * dropout + "DropBlock of torchvision, timm or dropblock"
        warnings.warn(f"{type(model).__name__} has no {wanted} to swap", stacklevel=2)
    layers.swap(swapped, model)
    for module in attentions.values():
        attention.take_over(module)
    return swapped | attentions
