"""Makes a model's own dropout cheaper, without changing what it computes."""

import warnings

from torch import nn

from .._core.checks import check_flag, check_model
from . import attention, layers


def accelerate(model: nn.Module, *, dropout: bool = False) -> dict[str, nn.Module]:
    """Replace a model's dropout layers with faster equivalents, keeping their method and their rates.

    The DropBlock layers of torchvision, timm and the `dropblock` package become those of `structdrop.compat`.
    Each layer remains the same object and only its class changes, so its hooks, its training mode and all
    references to it are preserved. If a layer cannot be converted, this raises an error and leaves the model
    unchanged.

    Args:
        model: a module that contains such layers, or a single layer. It is modified in place.
        dropout: if `True`, also convert each `nn.Dropout` to a `structdrop.Dropout`. On a CPU, PyTorch's
            attention with dropout then runs as in `fused.attention`, at the rate that the model passes in
            each call. Both save one bit per element for the backward pass. On a GPU, attention is unchanged.

    Returns:
        A dict of the converted layers and attention modules, by name.

    Examples:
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
