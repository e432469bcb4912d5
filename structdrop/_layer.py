"""One call of a layer, as functions and modules both make it: check, draw a key, drop."""

import torch
from torch import Tensor
from torch._functorch import config as compiler_config
from torch.utils.checkpoint import checkpoint

from . import _autograd, _token_autograd
from ._layouts import ELEMENTS, Layout, LayoutOption, check_attention_mask, resolve_layout
from ._spec import DROPOUT, Spec, check_count, check_flag, check_input


def run_layer(
    x: Tensor,
    p: float,
    spec: Spec,
    layout: LayoutOption,
    training: bool,
    inplace: bool,
    generator: torch.Generator | None = None,
    live_p: Tensor | None = None,
    attention_mask: Tensor | None = None,
) -> Tensor:
    check_input(x)
    check_flag("inplace", inplace)
    resolved = ELEMENTS if spec == DROPOUT else resolve_layout(layout, spec.block, x)
    if attention_mask is not None:
        check_attention_mask(attention_mask, x, resolved)
        attention_mask = attention_mask.detach()
    if not check_flag("training", training) or _is_off(p, live_p):
        return x
    if inplace and not torch.compiler.is_compiling():
        _check_writable(x)
    return _autograd.drop(x, attention_mask, *_randomness(x, p, live_p, generator), resolved, spec, inplace)


def run_attention_dropout(
    x: Tensor,
    weight: Tensor,
    attention_mask: Tensor | None,
    p: float,
    prefix: int,
    training: bool,
    generator: torch.Generator | None = None,
    live_p: Tensor | None = None,
) -> Tensor:
    check_tokens(x, weight, attention_mask)
    prefix = check_count("prefix", prefix, 0)
    # DDP waits for a gradient of a vector that learns, even at p == 0.
    learns = weight.requires_grad and torch.is_grad_enabled()
    if not check_flag("training", training) or (_is_off(p, live_p) and not learns):
        return x
    real = None if attention_mask is None else attention_mask.detach()
    return _token_autograd.drop_tokens(x, weight, real, *_randomness(x, p, live_p, generator), prefix)


def check_tokens(x: Tensor, weight: Tensor, attention_mask: Tensor | None) -> None:
    check_input(x)
    if not isinstance(weight, Tensor) or not weight.is_floating_point():
        raise TypeError("weight is not a floating-point tensor; pass the layer vector, of shape (C,)")
    if x.dim() != 3 or weight.shape != x.shape[2:] or weight.numel() == 0:
        raise ValueError(
            f"x has shape {tuple(x.shape)} and the layer vector {tuple(weight.shape)}; "
            "pass (N, T, C), where C is the vector's hidden_size"
        )
    if weight.device != x.device:
        raise ValueError(f"the layer vector is on {weight.device}; move it to {x.device}, where x is")
    if attention_mask is not None:
        check_attention_mask(attention_mask, x, Layout("tokens"))


def _is_off(p: float, live_p: Tensor | None) -> bool:
    """A graph may not branch on p, since a schedule will change it."""
    return not torch.compiler.is_compiling() and live_p is None and p == 0


def _randomness(
    x: Tensor, p: float, live_p: Tensor | None, generator: torch.Generator | None
) -> tuple[Tensor, float, Tensor | None]:
    """The operators' `key`, `p` and `live_p`."""
    if not torch.compiler.is_compiling():
        return _draw_key(x, generator), p, live_p
    if _may_recompute():
        # To save memory the compiler may draw the key again in backward. A checkpoint makes it the same key.
        key = checkpoint(_draw_key, x, generator, use_reentrant=False)
    else:
        key = _draw_key(x, generator)
    # As a float argument, each value of p would be a new graph.
    return key, 0.0, torch.ones((), dtype=torch.float64, device=x.device if x.is_cuda else "cpu") * p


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
