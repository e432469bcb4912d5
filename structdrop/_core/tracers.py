"""What the layers do when torch.fx, torch.export or torch.jit records a model."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.fx import Proxy

from .torch_internals import constant_when_compiled

NO_TORCHSCRIPT = (
    "TorchScript cannot hold structdrop's layers. Call model.eval() and use torch.jit.trace or torch.export; "
    "or script the model before structdrop.accelerate, or after structdrop.detach"
)
NO_JIT_TRACE = (
    "torch.jit.trace cannot record a structdrop layer that drops; call model.eval() first, "
    "or train with torch.compile"
)


def as_leaf(layer: nn.Module, x: Proxy, *args: Any, **kwargs: Any) -> Any:
    """Record one call of the layer itself, so that the graph follows its mode and its `p`."""
    if not type(layer).forward.__module__.startswith("structdrop."):
        raise TypeError(
            f"torch.fx is tracing into {type(layer).__name__}, and would freeze its mode and p; "
            "make the tracer treat it as a leaf module"
        )
    tracer: Any = x.tracer
    path = tracer.path_of_module(layer)
    if not path:  # a graph cannot call its own root, so it gets a twin, which fx finds as an attribute
        path = "traced_layer"
        vars(layer).pop(path, None)
        vars(layer)[path] = copy.copy(layer)
    given = {name: value for name, value in kwargs.items() if value is not None}
    return tracer.create_proxy("call_module", path, (x, *(arg for arg in args if arg is not None)), given)


def as_one_call(function: Callable[..., Any], x: Proxy, *args: Any) -> Any:
    """Record one call of a function, with its arguments as they are now."""
    return x.tracer.create_proxy("call_function", function, (x, *args), {})


@constant_when_compiled
def is_exporting() -> bool:
    """Asked outside the graph, since Dynamo 2.11 takes torch's own function to be always true."""
    return torch.compiler.is_exporting()


@constant_when_compiled
def warn_if_exporting() -> None:
    if torch.compiler.is_exporting():
        warnings.warn(
            "a structdrop layer is being exported in training mode, so the program will always drop, even "
            "after move_exported_model_to_eval; put the layers in eval mode first",
            stacklevel=1,
        )
