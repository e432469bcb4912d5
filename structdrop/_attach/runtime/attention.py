"""Sites on attention's probabilities, in modules that call one of torch's attention functions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from ..._core.layouts import AttentionMap
from ..._core.torch_internals import call_with_passing_effects, whole
from ..._layers import attention
from .arguments import Args, Kwargs, may_attend
from .calls import is_traced
from .hooks import replace
from .reading import needs_padding
from .site import Site

# The keyword by which a pre-hook hands its module to our `forward`, which DataParallel's replicas share.
CALLED = "_structdrop_module"
_SITE = "_structdrop_attention"  # the module's attribute
_LAYOUT = AttentionMap()


@dataclass(eq=False)
class AttentionSite(Site):
    """Stands in for a module's `forward`, and in training takes over its call of torch's attention.

    A subclass may take over another function.
    """

    at: str = "attention"

    def function(self) -> Any:
        return scaled_dot_product_attention

    def put_on(self, module: nn.Module) -> None:
        if not any(hook is self for hook in module._forward_pre_hooks.values()):
            module.register_forward_pre_hook(self, with_kwargs=True)
        # The compiler would tell a method or an argument of ours by its identity, and so compile each block.
        forward = partial(forward_of, module, vars(module).get("forward"))
        vars(forward)["owner"] = self
        replace(module, "forward", forward)
        replace(module, _SITE, self)

    def is_on(self, module: nn.Module) -> bool:
        return isinstance(module.forward, partial) and module.forward.func is forward_of

    def __call__(self, module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
        """A forward pre-hook."""
        return (args, kwargs | {CALLED: module}) if self.is_on(module) else None

    def run(self, module: nn.Module, forward: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        layer = self.layer_in(module)
        if is_traced(args, kwargs):
            return self.trace(module, partial(forward, *args, **kwargs))
        if not layer.training:
            return forward(*args, **kwargs)

        def with_the_layer() -> Any:
            with _TakeOver(self, layer):
                return forward(*args, **kwargs)

        return call_with_passing_effects(with_the_layer)

    def trace(self, module: nn.Module, forward: Callable[[], Any]) -> Any:
        raise TypeError(f"torch.fx cannot hold the site in {self.name!r}; have the tracer take it as a leaf")

    def attend(self, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Takes the arguments of `function`, and returns what that would with the layer as its dropout."""
        names = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")
        given = dict(zip(names, args, strict=False)) | kwargs
        query, key, mask = given["query"], given["key"], given.get("attn_mask")
        real = real_keys(layer, query, key, mask) if self.reads_padding else None
        options = given.get("is_causal", False), given.get("scale"), given.get("enable_gqa", False)
        inputs = attention.checked_inputs(query, key, given["value"], mask, real, *options)
        return attention.attend(layer, inputs)


def forward_of(module: Any, other: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`other` is the `forward` that another library had given the module, if any."""
    module = kwargs.pop(CALLED, module)
    forward = other or partial(type(module).forward, module)
    site = getattr(module, _SITE, None)  # after `detach`, a library that wrapped this may still call it
    return forward(*args, **kwargs) if site is None else site.run(module, forward, args, kwargs)


forward_of.__module__ = "structdrop._attach"  # as pickles name it


def has_attention_site(module: nn.Module) -> bool:
    return getattr(module, _SITE, None) is not None


def real_keys(layer: nn.Module, query: Tensor, key: Tensor, mask: Tensor | None) -> Tensor | None:
    """Returns which keys are real, as `(N, T)`: those that some query may see. None if that is of no use."""
    if mask is None or query.dim() != 4 or query.shape[2] != key.shape[2]:
        return None
    if not needs_padding(layer, _LAYOUT) or type(mask := whole(mask)) is not Tensor:
        return None
    seen = may_attend(mask.detach()[(None,) * (4 - mask.dim())].amax((1, 2)))
    return seen.expand(query.shape[0], key.shape[2])


class _TakeOver(TorchFunctionMode):
    def __init__(self, site: AttentionSite, layer: nn.Module) -> None:
        super().__init__()
        self.site, self.layer, self.with_gradients = site, layer, torch.is_grad_enabled()

    def __torch_function__(self, function: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        if function is not self.site.function():
            return function(*args, **(kwargs or {}))
        if self.with_gradients and not torch.is_grad_enabled():
            raise RuntimeError(
                f"a checkpoint inside {self.site.name!r} would run its attention again without the layer; "
                "checkpoint the whole module"
            )
        self.site.note_run()
        return self.site.attend(self.layer, *args, **(kwargs or {}))
