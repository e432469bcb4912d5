"""Finds out, while a block is compiled, whether a term of its last sum comes straight from a BatchNorm."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._ops.norm_add_relu import Norm
from .._tracers import is_exporting

# The types of device on which a kernel can apply a BatchNorm's scale and shift.
DEVICES = ("cuda",)


def is_worth_watching(args: tuple[Any, ...]) -> bool:
    """An exported program keeps the model's own steps, since it may never be compiled."""
    if not torch.compiler.is_dynamo_compiling() or is_exporting():
        return False
    return any(isinstance(each, Tensor) and each.device.type in DEVICES for each in args)


class Norms(TorchFunctionMode):
    """Notes each BatchNorm in training, until any other call is given its input or its output.

    Such a call might change them in place.
    """

    def __init__(self) -> None:
        super().__init__()
        self._untouched: list[tuple[Norm, Tensor]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        given = _tensors_in([args, kwargs])
        self._untouched = [
            (norm, output)
            for norm, output in self._untouched
            if not any(each is output or each is norm.input for each in given)
        ]
        result = func(*args, **kwargs)
        if func is F.batch_norm and (norm := _in_training(*args, **kwargs)) is not None:
            self._untouched.append((norm, result))
        return result

    def that_made(self, x: Tensor) -> Norm | None:
        for norm, output in self._untouched:
            if output is x:
                return norm
        return None


def _in_training(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Norm | None:
    """It takes the arguments of `F.batch_norm`."""
    return Norm(input, weight, bias, eps) if training else None


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return [tensor for each in value for tensor in _tensors_in(each)]
    return [value] if isinstance(value, Tensor) else []
