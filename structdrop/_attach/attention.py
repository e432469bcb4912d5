"""Brings a layer to the attention probabilities, which fused attention never forms.

Both switches here are read on each call, and follow the layer's mode. So in eval mode a model runs its own
attention, fused if it was.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._modules import BlockLayer
from .arguments import Args, Argument, Kwargs, real_tokens

_NAME = "structdrop"


@dataclass(eq=False)
class FusedInEval:
    """Stands in for the `fused_attn` flag of one of timm's attention modules."""

    layer: nn.Module

    def __bool__(self) -> bool:
        return not self.layer.training


@dataclass(eq=False)
class AdditiveMask:
    """A forward pre-hook for timm's attention, whose unfused code adds a boolean mask as it is in 1.0.23."""

    layer: nn.Module
    mask: Argument

    def __call__(self, module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
        mask = self.mask.read(args, kwargs)
        if not (self.layer.training and isinstance(mask, Tensor) and mask.dtype == torch.bool):
            return None
        dtype = args[0].dtype
        additive = torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, -torch.inf)
        return self.mask.replaced(args, kwargs, additive)


class RoutingConfig:
    """Stands in for the `config` of one of transformers' attention modules, and names `attend` in training.

    The model's own config is left alone: it is saved with the model, may be shared with other models, and
    decides the form of the masks.
    """

    def __init__(self, config: Any, layer: nn.Module) -> None:
        from transformers import AttentionInterface

        AttentionInterface.register(_NAME, attend)
        self.config, self.layer = config, layer

    def __reduce__(self) -> tuple[Any, ...]:
        # Through the constructor, so that a process that only unpickles has `attend` registered too.
        return RoutingConfig, (self.config, self.layer)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.config, name)

    @property
    def _attn_implementation(self) -> str:
        if not self.layer.training:
            return self.config._attn_implementation
        check_implementation(self.config)
        return _NAME


def check_implementation(config: Any) -> None:
    """The others describe windows and packed sequences outside the mask, where `attend` would miss them."""
    if config._attn_implementation not in ("sdpa", "eager"):
        raise ValueError(
            f"attention=True cannot stand in for attn_implementation={config._attn_implementation!r}; "
            "call model.set_attn_implementation('sdpa') first"
        )


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """Self-attention on `(N, heads, T, C / heads)`, with the layer in the place of the model's dropout."""
    if (group := query.shape[1] // key.shape[1]) > 1:  # grouped-query heads share their keys and values
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    scores = (query * (query.shape[-1] ** -0.5 if scaling is None else scaling)) @ key.mT
    mask, real = attention_mask, None
    if mask is not None:
        real = real_tokens(mask, key.shape[2]).expand(query.shape[0], -1)
    elif module.is_causal if is_causal is None else is_causal:
        mask = torch.ones_like(scores[0, 0], dtype=torch.bool).tril(key.shape[2] - query.shape[2])
    if mask is not None and mask.dtype == torch.bool:
        # Not -inf, which would give NaN where a query may see no key.
        scores = scores.masked_fill(~mask, torch.finfo(scores.dtype).min)
    elif mask is not None:
        scores = scores + mask
    layer, weights = module.config.layer, scores.softmax(-1)
    weights = layer(weights, real) if isinstance(layer, BlockLayer) else layer(weights)
    return (weights.to(value.dtype) @ value).transpose(1, 2).contiguous(), weights
