"""Runs a model's own attention dropout as `fused.attention` does, on a CPU.

With dropout, torch's CPU attention forms the probabilities, and keeps them three times over for backward. A
module's call of it is taken over with the arguments that the module passed, `dropout_p` included. So nothing
need be known of the model, and a call that is not served goes on to torch unchanged.

Pickles name `forward_of` and `replica_of`.
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._attach.introspection import names_in_forward
from .._attach.libraries import library_of
from .._attach.libraries.torch import MULTIHEAD_ARGUMENTS, MultiheadSite
from .._attach.runtime.arguments import Args
from .._attach.runtime.attention import AttentionSite, has_attention_site
from .._backends import backend_for
from .._core.checks import is_number
from .._core.torch_internals import (
    PLAIN,
    REPLICATE,
    call_with_passing_effects,
    constant_when_compiled,
    is_context_parallel,
    is_transforming,
)
from .._core.tracers import is_exporting
from .._layers.modules import Dropout

# These are on no module. Each knows one of torch's functions, and how to compute it with a layer.
_ATTENTION = AttentionSite("", reads_padding=False)
_MULTIHEAD = MultiheadSite("", reads_padding=False)

# Smaller calls take no longer in torch.
_FEWEST_TOKENS = 8
_FEWEST_SCORES = 2**16

# In torch 2.11, Dynamo fails on some methods of a tensor while a mode is on, such as `unflatten`.
COMPILES = torch.__version__ >= "2.14"


def find(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that may call torch's attention, by name, unless they have been taken over already."""
    return {name: module for name, module in model.named_modules() if _can_be_taken_over(module)}


def _can_be_taken_over(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule) or has_attention_site(module) or REPLICATE in vars(module):
        return False
    names = names_in_forward(type(module))
    # Backward runs a checkpoint's function again outside `forward`, where it would get torch's masks.
    has_checkpoint = any("checkpoint" in name and name.isidentifier() for name in names)
    return bool(names & library_of(type(module)).attention_calls) and not has_checkpoint


def take_over(module: nn.Module) -> None:
    """It adds no hook, which would turn off the fast path of `nn.TransformerEncoderLayer` in eval mode."""
    forward = partial(forward_of, module, vars(module).get("forward"))
    vars(forward)["__wrapped__"] = module.forward  # for `inspect.signature`
    vars(module).update({"forward": forward, REPLICATE: partial(replica_of, module)})


def replica_of(module: nn.Module) -> nn.Module:
    """DataParallel's copy of the module for a GPU. With the class's `forward`, it uses its own weights."""
    replica = getattr(type(module), REPLICATE)(module)
    del vars(replica)[REPLICATE]
    forward = vars(replica)["forward"]
    if getattr(forward, "func", None) is forward_of and forward.args[1] is None:
        del vars(replica)["forward"]
    return replica


def forward_of(module: Any, other: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`other` is the `forward` that another library had given the module, if any."""
    forward = partial(other or partial(type(module).forward, module), *args, **kwargs)
    if not module.training or not _is_on_a_cpu((*args, *kwargs.values())) or has_attention_site(module):
        return forward()
    if not COMPILES and torch.compiler.is_compiling():
        return forward()

    def with_our_attention() -> Any:
        with _TakeOver():
            return forward()

    return call_with_passing_effects(with_our_attention)


def _is_on_a_cpu(arguments: Args) -> bool:
    """The first tensor decides."""
    for each in arguments:
        if isinstance(each, Tensor):
            return each.is_cpu
    return False


class _TakeOver(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is _ATTENTION.function() and (p := _attention_rate(*args, **kwargs)):
            query = args[0] if args else kwargs["query"]
            out = _ATTENTION.attend(Dropout(p), *args, **kwargs)
            # The model may take a view that needs the strides which torch's kernels give: the query's.
            return out if query.dim() == 4 and query.stride(1) < query.stride(2) else out.contiguous()
        if function is _MULTIHEAD.function() and (p := _multihead_rate(*args, **kwargs)):
            return _MULTIHEAD.attend(Dropout(p), *args, **kwargs)
        return function(*args, **kwargs)


def _attention_rate(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: Any = 0.0,
    *_: Any,
    **__: Any,
) -> float:
    """The `dropout_p` of a call of `scaled_dot_product_attention`, or 0 if that call is not served."""
    if not _is_served(dropout_p, query, key, value, attn_mask) or min(query.dim(), key.dim()) < 2:
        return 0.0
    return dropout_p if _is_large(math.prod(query.shape[:-2]), query.shape[-2], key.shape[-2]) else 0.0


def _multihead_rate(*args: Any, **kwargs: Any) -> float:
    """The same, for `multi_head_attention_forward`."""
    given = dict(zip(MULTIHEAD_ARGUMENTS, args, strict=False)) | kwargs
    has_other_keys = any(given.get(name) is not None for name in ("bias_k", "static_k", "static_v"))
    if has_other_keys or given["add_zero_attn"] or given["need_weights"] or not given["training"]:
        return 0.0
    query, key, p = given["query"], given["key"], given["dropout_p"]
    masks = given["attn_mask"], given["key_padding_mask"]
    if not _is_served(p, query, key, given["value"], given["out_proj_weight"], *masks):
        return 0.0
    return p if _is_large(math.prod(query.shape[1:-1]) * given["num_heads"], len(query), len(key)) else 0.0


def _is_served(p: Any, query: Tensor, *others: Tensor | None) -> bool:
    """Whether the CPU's kernels take the call.

    This must not depend on what needs a gradient, since a reentrant checkpoint's two runs differ in that.
    """
    if not is_number(p) or not 0 < p <= 1 or is_exporting() or torch.jit.is_tracing() or is_transforming():
        return False
    for each in (query, *others):
        if each is not None and (type(each) not in PLAIN or each.is_nested or not each.is_cpu):
            return False
    return query.dtype != torch.float64 and not is_context_parallel() and _has_cpu_kernels()


def _is_large(planes: int, queries: int, keys: int) -> bool:
    return queries >= _FEWEST_TOKENS and keys >= _FEWEST_TOKENS and planes * queries * keys >= _FEWEST_SCORES


@constant_when_compiled
def _has_cpu_kernels() -> bool:
    return backend_for(torch.empty(0, device="cpu")) == "cpu"
