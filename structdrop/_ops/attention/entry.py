"""The ways into attention: torch's own in eval mode, a Function, an operator, or the plain steps."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..._backends import backend_for, on_backend
from ..._backends.attention import Gradients, Inputs, Results
from ..._core.layouts import AttentionMap, real_tokens
from ..._core.spec import DROPOUT
from ..._core.torch_internals import has_tangents, is_dtensor, is_ordinary, is_transforming
from ..blocks import Request
from ..draw import DRAW_SCHEMA, Draw, new_draw
from ..method import METHOD_SCHEMA, Method, method_from
from ..registry import backend_of, define
from . import evaluation, launch, steps
from .axes import with_batch
from .sharded import local_inputs

_LAYOUT = AttentionMap()


def attend(inputs: Inputs, request: Request) -> Tensor:
    """For checked inputs, outside any transform."""
    if type(inputs.query) is not Tensor and is_dtensor(inputs.query):
        return with_batch(_attend_in_shards(inputs, request), inputs.batch)
    return with_batch(_attend(inputs, request), inputs.batch)


def _attend_in_shards(inputs: Inputs, request: Request) -> Tensor:
    shards, local = local_inputs(inputs, request.spec)
    if request.training:
        request = request._replace(settings=shards.local_settings(request.settings, local.query))
    return shards.output(_attend(local, request), _output_shape(inputs))


def _attend(inputs: Inputs, request: Request) -> Tensor:
    spec, _, settings, training, _ = request
    query, key, value, attn_mask, attention_mask, scale, causal, *_ = inputs
    if not training:
        return evaluation.attend(with_real_tokens(inputs))
    if settings.is_off():
        # As the layer would, this draws no key. torch's own attention would have no second derivative.
        spec, draw = DROPOUT, Draw(query.new_zeros((), dtype=torch.int64), 0.0, None)
    else:
        draw = new_draw(query, settings)
    tensors = (query, key, value, attn_mask, attention_mask)
    if _are_ordinary(*tensors):
        return _AttendDirectly.apply(*tensors, scale, causal, draw, Method(spec, _LAYOUT, backend_for(query)))
    method = Method(spec, _LAYOUT, None if is_compiling() else backend_of(query))
    out, *_ = operator(*tensors, *draw, **method.as_keywords(), softmax_scale=scale, causal=causal)
    return out


def attend_in_steps(inputs: Inputs, drop: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """The output, and all the weights that `drop` made of the probabilities."""
    if is_dtensor(inputs.query):
        return _steps_in_shards(inputs, drop)
    dtype = inputs.query.dtype
    with launch.without_autocast(inputs.query):
        inputs = steps.widened(with_real_tokens(inputs))
        weights = drop(steps.probabilities_of(inputs))
        out = weights @ inputs.value
    return with_batch(out.to(dtype), inputs.batch), with_batch(weights.to(dtype), inputs.batch)


def _steps_in_shards(inputs: Inputs, drop: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """`drop` is given a `DTensor`, and gathers what its layer needs."""
    shards, local = local_inputs(inputs, DROPOUT)
    out, weights = attend_in_steps(local, lambda x: shards.local(drop(shards.joined(x, inputs.shape))))
    out, weights = shards.output(out, _output_shape(inputs)), shards.output(weights, inputs.shape)
    return with_batch(out, inputs.batch), with_batch(weights, inputs.batch)


def _output_shape(inputs: Inputs) -> tuple[int, ...]:
    return *inputs.query.shape[:3], inputs.value.shape[3]


def with_real_tokens(inputs: Inputs) -> Inputs:
    """With its attention mask turned into flags. A tracer's values cannot be checked."""
    if inputs.real is None:
        return inputs
    is_readable = not is_compiling() and is_ordinary(inputs.real)
    return inputs._replace(real=real_tokens(inputs.real) if is_readable else inputs.real.bool())


def _are_ordinary(*tensors: Tensor | None) -> bool:
    return not is_compiling() and all(each is None or is_ordinary(each) for each in tensors)


def _remember(ctx: Any, inputs: Inputs, results: Results, backend: str | None) -> None:
    """Both ways in save the same tensors, since a checkpoint may take one and then the other."""
    query, key, value, attn_mask, real, ctx.softmax_scale, ctx.causal, *_ = inputs
    ctx.save_for_backward(query, key, value, attn_mask, real, *results)
    ctx.backend = backend


def _gradients(ctx: Any, d_out: Tensor) -> Gradients:
    query, key, value, attn_mask, attention_mask, out, log_sums, mask, scale = saved = ctx.saved_tensors
    inputs = Inputs(query, key, value, attn_mask, attention_mask, ctx.softmax_scale, ctx.causal)
    results = Results(out, log_sums, mask, scale)
    learns_mask = attn_mask is not None and ctx.needs_input_grad[3]
    if torch.is_grad_enabled() or is_transforming() or has_tangents():
        with launch.without_autocast(d_out):
            return launch.fitted(steps.gradients_of(_with_flags(inputs), results, d_out, learns_mask), inputs)
    if _are_ordinary(d_out, *saved):
        return on_backend(ctx.backend, launch.backward, d_out, _with_flags(inputs), results, learns_mask)
    *gradients, d_mask = backward_operator(
        d_out, *saved, ctx.backend, ctx.softmax_scale, ctx.causal, learns_mask
    )
    return Gradients(*gradients)._replace(attn_mask=d_mask if learns_mask else None)


def _with_flags(inputs: Inputs) -> Inputs:
    """`with_real_tokens`, for an attention mask that forward has checked."""
    return inputs if inputs.real is None else inputs._replace(real=inputs.real.bool().contiguous())


class _AttendDirectly(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None,
        attention_mask: Tensor | None,
        softmax_scale: float | None,
        causal: bool,
        draw: Draw,
        method: Method,
    ) -> Tensor:
        inputs = Inputs(query, key, value, attn_mask, attention_mask, softmax_scale, causal)
        results = on_backend(
            method.backend, launch.forward, query, with_real_tokens(inputs), draw, method.spec
        )
        _remember(ctx, inputs, results, method.backend)
        return results.out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        return *_gradients(ctx, d_out), None, None, None, None, None


def _real(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None,
    attention_mask: Tensor | None,
    key: Tensor,
    p: float,
    live_p: Tensor | None,
    *,
    softmax_scale: float | None,
    causal: bool,
    **keywords: Any,
) -> tuple[Tensor, ...]:
    real = None if attention_mask is None else real_tokens(attention_mask)
    inputs = Inputs(q, k, v, attn_mask, real, softmax_scale, causal)
    method = method_from(**keywords)
    return tuple(on_backend(method.backend, launch.forward, q, inputs, Draw(key, p, live_p), method.spec))


def _fake(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None,
    attention_mask: Tensor | None,
    *_: Any,
    softmax_scale: float | None,
    causal: bool,
    **keywords: Any,
) -> tuple[Tensor, ...]:
    inputs = Inputs(q, k, v, attn_mask, attention_mask, softmax_scale, causal)
    return tuple(launch.empty_results(inputs, method_from(**keywords).spec))


def _setup_operator(
    ctx: Any, inputs: tuple[Any, ...], keyword_only_inputs: dict[str, Any], output: tuple[Tensor, ...]
) -> None:
    q, k, v, attn_mask, attention_mask, *_ = inputs
    keywords = keyword_only_inputs
    results = Results(*output)
    ctx.mark_non_differentiable(results.log_sums, results.mask, results.scale)
    given = Inputs(q, k, v, attn_mask, attention_mask, keywords["softmax_scale"], keywords["causal"])
    _remember(ctx, given, results, keywords["backend"])


def _differentiate_operator(ctx: Any, d_out: Tensor, *_: Tensor) -> Any:
    return *_gradients(ctx, d_out), None, None, None, None


def _real_backward(
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None,
    attention_mask: Tensor | None,
    out: Tensor,
    log_sums: Tensor,
    mask: Tensor,
    scale: Tensor,
    backend: str | None,
    softmax_scale: float | None,
    causal: bool,
    learns_mask: bool,
) -> tuple[Tensor, ...]:
    inputs = _with_flags(Inputs(q, k, v, attn_mask, attention_mask, softmax_scale, causal))
    results = Results(out, log_sums, mask, scale)
    return _as_outputs(on_backend(backend, launch.backward, d_out, inputs, results, learns_mask))


def _fake_backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None, *rest: Any
) -> tuple[Tensor, ...]:
    *_, learns_mask = rest
    return _as_outputs(launch.empty_gradients(Inputs(q, k, v, attn_mask, None, None, False), learns_mask))


def _as_outputs(gradients: Gradients) -> tuple[Tensor, ...]:
    """An operator cannot return None, so no gradient is an empty tensor."""
    d_query, d_key, d_value, d_mask = gradients
    return d_query, d_key, d_value, d_query.new_empty(0) if d_mask is None else d_mask


_INPUTS_SCHEMA = "Tensor q, Tensor k, Tensor v, Tensor? attn_mask, Tensor? attention_mask"
_RESULTS_SCHEMA = "Tensor out, Tensor log_sums, Tensor mask, Tensor scale"
_SCORES_SCHEMA = "float? softmax_scale, bool causal"

operator = define(
    f"attention({_INPUTS_SCHEMA}, {DRAW_SCHEMA}, {METHOD_SCHEMA}, {_SCORES_SCHEMA}) -> ({_RESULTS_SCHEMA})",
    _real,
    _fake,
)
backward_operator = define(
    f"attention_backward(Tensor d_out, {_INPUTS_SCHEMA}, {_RESULTS_SCHEMA}, str? backend, {_SCORES_SCHEMA}, "
    "bool learns_mask) -> (Tensor d_q, Tensor d_k, Tensor d_v, Tensor d_attn_mask)",
    _real_backward,
    _fake_backward,
)
torch.library.register_autograd(operator, _differentiate_operator, setup_context=_setup_operator)
