"""Estimates BatchNorm's statistics for the model as it is in eval mode."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from ._checks import check_model
from ._torch import BatchNorm


def recalibrate(model: nn.Module, loader: Iterable[Any]) -> None:
    """Replace BatchNorm's running statistics with their means over `loader`, with every dropout off.

    Modes, rates and weights stay as they were. After an error, so do the statistics.

    Args:
        model: a module with BatchNorm layers. Any that eval mode does not run keep their statistics.
        loader: batches of training data. Each is a tensor, a tuple or list that begins with the input, or
            a dict of keyword arguments. Tensors are moved to the model's device.

    Example:
        >>> model = torch.nn.Sequential(sd.ProbDropBlock(0.3), torch.nn.BatchNorm2d(3))
        >>> sd.recalibrate(model, torch.randn(64, 3, 8, 8).split(16))
    """
    modes = {module: module.training for module in check_model(model).modules()}
    norms = [each for each in modes if isinstance(each, BatchNorm) and each.track_running_stats]
    if not norms:
        raise ValueError(f"{type(model).__name__} has no BatchNorm with running statistics; leave this out")
    if isinstance(loader, Tensor):
        raise TypeError("loader is one tensor; pass its batches, as in x.split(256)")
    before = {norm: (norm.momentum, copy.deepcopy(norm.state_dict())) for norm in norms}
    estimated = []
    try:
        with torch.compiler.set_stance("force_eager"):  # or each change of mode would compile again
            update_bn(loader, _OnlyNormsTrain(model, norms))
        estimated = [norm for norm in norms if norm.num_batches_tracked]
        if not estimated:
            raise ValueError("no batch reached a BatchNorm; pass a loader that is neither empty nor used up")
    finally:
        for norm, (momentum, state) in before.items():
            norm.momentum = momentum
            if norm not in estimated:
                norm.load_state_dict(state)
        for module, mode in modes.items():
            module.training = mode


class _OnlyNormsTrain(nn.Module):
    """What `update_bn` sees. It would put every module in training mode, and so turn the layers on."""

    def __init__(self, model: nn.Module, norms: list[BatchNorm]) -> None:
        super().__init__()
        self.model, self.norms = model, norms

    def train(self, mode: bool = True) -> "_OnlyNormsTrain":
        # Not through `train()`, which some modules override to change their weights.
        for module in self.model.modules():
            module.training = module in self.norms
        return self

    def forward(self, batch: Any) -> None:
        if isinstance(batch, Mapping):
            self.model(**{name: self._moved(value) for name, value in batch.items()})
        else:
            self.model(self._moved(batch))

    def _moved(self, value: Any) -> Any:
        return value.to(next(self.model.buffers()).device) if isinstance(value, Tensor) else value
