"""Puts `fused.attention` in the place of a model's own attention.

Each switch here is read on each call, and follows the layer's mode. So in eval mode a model runs its own
attention.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from .._backends.attention import Inputs
from .._core.torch_internals import call_with_passing_effects
from .._layers import attention as _attention
from .._layers.modules import BlockLayer
from .arguments import Args, Argument, Kwargs, may_attend
from .hooks import Source

_NAME = "structdrop"


class RoutingConfig:
    """Stands in for the `config` of one of transformers' attention modules, and names `attend` in training.

    The model's own config is left alone: it is saved with the model, may be shared with other models, and
    decides the form of the masks.
    """

    def __init__(self, config: Any, layer: nn.Module, asked: Source | None = None) -> None:
        """`asked` reads `output_attentions`, for a model that does not hand it on to its attention."""
        from transformers import AttentionInterface

        AttentionInterface.register(_NAME, attend)
        self.config, self.layer, self.asked = config, layer, asked

    def __reduce__(self) -> tuple[Any, ...]:
        # Through the constructor, so that a process that only unpickles has `attend` registered too.
        return RoutingConfig, (self.config, self.layer, self.asked)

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
    output_attentions: bool | None = None,
    **_: Any,
) -> tuple[Tensor, Tensor | None]:
    """transformers' attention on `(N, heads, T, C / heads)`, with the layer in the place of its dropout."""
    layer, mask = module.config.layer, attention_mask
    queries, keys = query.shape[2], key.shape[2]
    causal = mask is None and bool(module.is_causal if is_causal is None else is_causal)
    if causal and queries != keys:  # with a cache the queries are the last tokens, and for torch the first
        mask, causal = query.new_ones(queries, keys, dtype=torch.bool).tril_(keys - queries), False
    real = _real_tokens(layer, query, key, mask)
    inputs = _attention.checked_inputs(query, key, value, mask, real, causal, scaling, enable_gqa=True)
    if output_attentions is None and module.config.asked is not None:
        output_attentions = module.config.asked.read((), {})
    if module.config.output_attentions if output_attentions is None else output_attentions:
        out, weights = _attention.attend_in_steps(layer, inputs)
    else:
        out, weights = _attention.attend(layer, inputs), None
    return out.transpose(1, 2).contiguous(), weights


def _real_tokens(layer: nn.Module, query: Tensor, key: Tensor, mask: Tensor | None) -> Tensor | None:
    """Padding is what no query may see. So hiding it, as `fused.attention` does, changes no score."""
    if mask is None or query.shape[2] != key.shape[2] or not isinstance(layer, BlockLayer):
        return None
    seen = may_attend(mask.detach()[(None,) * (4 - mask.dim())].amax((1, 2)))
    return seen.expand(query.shape[0], key.shape[2])


def routed_forward(
    module: Any, path: str, reads_padding: bool, /, *args: Any, _called: Any = None, **kwargs: Any
) -> Any:
    """Runs one of timm's attention modules, and takes over its call of torch's attention.

    A module that makes no such call gives its probabilities to its `nn.Dropout`, where the layer's site is.

    A `partial` of this stands in for the module's `forward`. The compiler would tell any other object by its
    identity, and so compile each block anew.

    Args:
        path: from the module to the layer.
        reads_padding: whether the module's mask may mark padding. A window's does not.
    """
    module = module if _called is None else _called
    forward, layer = type(module).forward, module.get_submodule(path)
    if args and isinstance(args[0], torch.fx.Proxy):  # a graph can hold the site, but no mode
        fused, module.fused_attn = module.fused_attn, False
        try:
            return forward(module, *args, **kwargs)
        finally:
            module.fused_attn = fused
    if not layer.training:
        return forward(module, *args, **kwargs)

    def with_the_layer() -> Any:
        with _AttendWith(layer, reads_padding):
            return forward(module, *args, **kwargs)

    return call_with_passing_effects(with_the_layer)


def name_the_module(module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """A forward pre-hook. DataParallel's replicas share a `routed_forward`, but each has its own weights."""
    return args, kwargs | {"_called": module}


class _AttendWith(TorchFunctionMode):
    def __init__(self, layer: nn.Module, reads_padding: bool) -> None:
        super().__init__()
        self.layer = layer
        self.reads_padding = reads_padding

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        if function is scaled_dot_product_attention:
            return _attention.attend(self.layer, self._inputs(*args, **(kwargs or {})))
        return function(*args, **(kwargs or {}))

    def _inputs(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Inputs:
        """From the arguments of torch's attention. The layer replaces `dropout_p`."""
        real = _real_tokens(self.layer, query, key, attn_mask) if self.reads_padding else None
        return _attention.checked_inputs(query, key, value, attn_mask, real, is_causal, scale, enable_gqa)


@dataclass(eq=False)
class FusedInEval:
    """Stands in for the `fused_attn` flag of a timm module whose `forward` another library has replaced.

    In training the module then forms its probabilities. Pickles from before `routed_forward` have this too.
    """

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
