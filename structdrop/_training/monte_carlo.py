"""Lets a model's layers drop at inference."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from .._core.checks import check_model
from .._layers.modules import Layer


@contextmanager
def monte_carlo(model: nn.Module) -> Iterator[None]:
    """Context manager that puts the structdrop layers of `model` in training mode, for Monte Carlo dropout.

    All other modules keep their mode, so each call of a model in evaluation mode gives one random sample. The
    layers' modes are restored on exit. If the model contains an `nn.TransformerEncoderLayer`, PyTorch's
    inference fast path is disabled for the whole process until then.

    Described in Gal and Ghahramani, "Dropout as a Bayesian Approximation" (2016),
    https://arxiv.org/abs/1506.02142.

    Args:
        model: a module that contains structdrop layers, or a single layer. It is usually in evaluation mode.

    Examples:
        >>> model = torch.nn.Sequential(sd.DropBlock(0.2), torch.nn.BatchNorm2d(3)).eval()
        >>> with sd.monte_carlo(model), torch.no_grad():
        ...     samples = torch.stack([model(torch.ones(1, 3, 8, 8)) for _ in range(20)])
        >>> bool(samples.std(0).mean() > 0)
        True
    """
    layers = [module for module in check_model(model).modules() if isinstance(module, Layer)]
    if not layers:
        raise ValueError(f"{type(model).__name__} has no structdrop layer to sample with; add one first")
    if not any(layer.p for layer in layers):
        warnings.warn(
            "every layer has p=0, as at a schedule's start or after its cool-down, so the samples will be "
            "identical; set the layers' p first",
            stacklevel=3,
        )
    with dropping(model, layers):
        yield


@contextmanager
def dropping(model: nn.Module, layers: list[Layer]) -> Iterator[None]:
    """Within the block, these layers of `model` run in training mode."""
    with ExitStack() as stack:
        if any(isinstance(module, nn.TransformerEncoderLayer) for module in model.modules()):
            # In eval mode such a block may run as one fused call, which leaves out any layer inside it.
            stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)
        for layer in layers:
            stack.callback(layer.train, layer.training)
            layer.train()
        yield
