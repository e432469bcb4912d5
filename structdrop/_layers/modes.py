"""Tells a change of a model's mode from one that is meant for a BatchNorm alone.

`bn.eval()` is how a BatchNorm's statistics are frozen, and `bn.train()` how they are estimated again. Neither
is meant to switch dropout. But a residual branch usually ends in a BatchNorm, which then holds the attached
layer, and torch hands a mode on to a module's children in the same way each time. Only the callers differ.
"""

import inspect

from torch import nn

from .._core.torch_internals import BatchNorm


def is_switching_a_norm(mode: bool) -> bool:
    """Whether the caller's `train(mode)` comes from a BatchNorm, which did not get it from its parent."""
    frame = inspect.currentframe()
    for _ in range(2):  # past this function and the layer's `train`
        frame = frame.f_back if frame else None
    norm = caller = frame.f_locals.get("self") if frame else None
    if not isinstance(norm, BatchNorm):
        return False
    while frame and caller is norm:
        frame = frame.f_back
        caller = frame.f_locals.get("self") if frame else None
    # A module sets its own mode before its children's.
    is_parent = isinstance(caller, nn.Module) and any(child is norm for child in caller.children())
    return not (is_parent and getattr(caller, "training", None) == mode)
