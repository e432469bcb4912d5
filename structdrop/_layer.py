"""One call of a layer, as functions and modules both make it: check, draw a key, drop."""

import torch
from torch import Tensor
from torch._functorch import config as compiler_config
from torch.utils.checkpoint import checkpoint

from . import _autograd
from ._layouts import ELEMENTS, resolve_layout
from ._spec import DROPOUT, Spec, check_flag, check_input


def run_layer(
    x: Tensor,
    p: float,
    spec: Spec,
    layout: str | None,
    training: bool,
    inplace: bool,
    generator: torch.Generator | None = None,
    live_p: Tensor | None = None,
) -> Tensor:
    check_input(x)
    check_flag("inplace", inplace)
    layout = ELEMENTS if spec == DROPOUT else resolve_layout(layout, spec.block, x)
    if not check_flag("training", training):
        return x
    if torch.compiler.is_compiling():
        # As a float argument, each value of p would be a new graph. Nor may the graph branch on p == 0.
        p, live_p = 0.0, torch.ones((), dtype=torch.float64, device=x.device if x.is_cuda else "cpu") * p
    elif p == 0 and live_p is None:
        return x
    elif inplace:
        _check_writable(x)
    if torch.compiler.is_compiling() and _may_recompute():
        # To save memory the compiler may draw the key again in backward. A checkpoint makes it the same key.
        key = checkpoint(_draw_key, x, generator, use_reentrant=False)
    else:
        key = _draw_key(x, generator)
    return _autograd.drop(x, key, p, live_p, layout, spec, inplace)


def _may_recompute() -> bool:
    return compiler_config.activation_memory_budget < 1


# What `torch.compiler.assume_constant_result` sets, without its import of the whole compiler.
_may_recompute._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _draw_key(x: Tensor, generator: torch.Generator | None) -> Tensor:
    return torch.randint(-(2**63), 2**63 - 1, (), device=x.device, generator=generator)


def _check_writable(x: Tensor) -> None:
    """Autograd makes the first check too, but only once the kernel has overwritten `x`."""
    base = x if x._base is None else x._base
    if base.requires_grad and base.is_leaf and x.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(
            "inplace=True would overwrite a leaf tensor that requires grad; pass inplace=False"
        )
    reach = 0
    for stride, length in sorted(zip(x.stride(), x.shape, strict=True)):
        if length > 1 and stride <= reach and x.numel():
            raise RuntimeError(
                "inplace=True cannot write to an expanded or overlapping view; pass inplace=False"
            )
        reach += stride * (length - 1)
