"""Finds a model's BatchNorm layers, and says how long their statistics take to settle."""

import math

from torch import nn

from .._core.torch_internals import BatchNorm

# Statistics count as settled once this share, or less, comes from before the layers were turned off.
_STALE_SHARE = 0.05


def learning_norms(model: nn.Module) -> list[BatchNorm]:
    """The BatchNorm layers whose running statistics follow the training data."""
    # Not `model.training`: a wrapper, such as DDP, has a mode of its own.
    model_trains = any(module.training and list(module.parameters(False)) for module in model.modules())
    return [
        module
        for module in model.modules()
        if isinstance(module, BatchNorm)
        and module.track_running_stats
        and not _is_frozen(module, model_trains)
    ]


def _is_frozen(norm: BatchNorm, model_trains: bool) -> bool:
    """Eval mode alone does not tell, since the whole model may be in it for the moment."""
    weights = list(norm.parameters())
    weights_frozen = bool(weights) and not any(weight.requires_grad for weight in weights)
    return norm.momentum == 0 or (not norm.training and (model_trains or weights_frozen))


def batches_to_settle(momentum: float | None) -> float:
    """Each batch leaves `1 - momentum` of the old statistics. With no momentum, they never fade."""
    if momentum is None:
        return math.inf
    if momentum >= 1:
        return 1
    return math.ceil(math.log(_STALE_SHARE) / math.log1p(-momentum))
