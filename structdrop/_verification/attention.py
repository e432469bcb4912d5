"""The trials of attention's kernels."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor

from .._backends.attention import Gradients, Inputs, Results
from .._backends.interface import Backend
from .._backends.reference import Reference
from .._core.layouts import AttentionMap
from .._core.spec import Spec, block_spec, salient_spec
from .._ops.attention import launch
from .._ops.draw import Draw
from . import generated
from .agreement import assert_attention_agrees, real_tokens_for
from .generated import copied, normal, on_cpu, placed_like, shortened

# Samples, the key's heads, queries and keys.
Shape = tuple[int, int, int, int]

# No length is compiled in, so sequences are made about this long: more than any tile, and no multiple of one.
_LENGTH = 144
_LARGEST_COMPARED_PLANE = 2**22

_REFERENCE = Reference()


def of_forward(
    work: Callable[..., Any], backend: Backend, _: Tensor, model: Inputs, model_draw: Draw, spec: Spec
) -> Iterator[Callable[[], None]]:
    def compare(shape: Shape, generator: Generator) -> None:
        given, draw = _new_inputs(model, shape, generator), generated.new_draw(generator)
        inputs = _on_cpu(given)
        results = work(_REFERENCE, inputs.query, inputs, draw, spec)
        d_out = _new_gradient(inputs, generator)

        def outcome(results: Results) -> dict[str, Tensor | None]:
            """What is saved is judged by the gradients that the reference works out from it."""
            gradients = launch.backward(_REFERENCE, d_out, inputs, results, False)
            return {"output": _without_padding(results.out, inputs), **_named(gradients)}

        expected = outcome(results)
        for each in generated.both_ways(draw, model_draw):
            actual = Results(*map(copied, work(backend, given.query, given, each, spec)))
            assert_attention_agrees(outcome(actual), expected, model.query.dtype)

    yield from _comparisons(compare, model, f"{spec}")


def of_backward(
    work: Callable[..., Any],
    backend: Backend,
    d_model: Tensor,
    model: Inputs,
    saved: Results,
    learns_mask: bool,
) -> Iterator[Callable[[], None]]:
    # Any layer will do whose masks have the form of those that were saved.
    spec = block_spec(4, "fraction", "plane")
    if saved.by_rows:
        spec = salient_spec(4, "fraction", "plane", AttentionMap(), None, None)

    def compare(shape: Shape, generator: Generator) -> None:
        given = _new_inputs(model, shape, generator)
        inputs = _on_cpu(given)
        results = launch.forward(_REFERENCE, inputs.query, inputs, generated.new_draw(generator), spec)
        d_out = placed_like(d_model, _new_gradient(inputs, generator))
        if given.real is not None and 0 in d_out.stride():  # an expanded gradient cannot spare the padding
            d_out = _new_gradient(inputs, generator).to(d_out.device)
        on_device = Results(*(placed_like(like, each) for like, each in zip(saved, results, strict=True)))
        actual = _named(work(backend, d_out, given, on_device, learns_mask))
        expected = _named(work(_REFERENCE, copied(d_out), inputs, results, learns_mask))
        assert_attention_agrees(actual, expected, model.query.dtype)

    yield from _comparisons(compare, model, "backward")


def _comparisons(compare: Callable[..., None], model: Inputs, what: str) -> Iterator[Callable[[], None]]:
    """At a standard length, and in case that selects other kernels, at the call's own."""
    samples, _, queries, keys = model.shape
    # The kernels that draw uniform masks take up to four heads together.
    planes = (min(samples, 2), shortened(model.key.shape[1], 4 // math.gcd(model.group, 4), 4))
    attempts = [(_LENGTH + queries % 16, _LENGTH + keys % 16)]
    attempts += [(queries, keys)] * (queries * keys <= _LARGEST_COMPARED_PLANE)
    tensors = {name: each for name, each in model._asdict().items() if isinstance(each, Tensor)}
    shapes = ", ".join(f"{name} {tuple(each.shape)}" for name, each in tensors.items())
    description = f"{what}, for {model.query.dtype} attention with {shapes} and is_causal={model.causal}"
    for lengths in attempts:
        shape = (*planes, *lengths)
        yield partial(generated.compare_in_rounds, partial(compare, shape), math.prod(shape), description)


def _new_inputs(model: Inputs, shape: Shape, generator: Generator) -> Inputs:
    samples, key_heads, queries, keys = shape

    def tokens(like: Tensor, heads: int, length: int) -> Tensor:
        return placed_like(like, normal((samples, heads, length, like.shape[3]), like.dtype, generator))

    attn_mask, heads = model.attn_mask, key_heads * model.group
    if attn_mask is not None:
        lengths = zip((samples, heads, queries, keys), attn_mask.shape, strict=True)
        values = normal([new if old > 1 else 1 for new, old in lengths], torch.float32, generator)
        attn_mask = placed_like(attn_mask, values > -0.5 if attn_mask.dtype == torch.bool else values)
    return Inputs(
        query=tokens(model.query, heads, queries),
        key=tokens(model.key, key_heads, keys),
        value=tokens(model.value, key_heads, keys),
        attn_mask=attn_mask,
        real=placed_like(model.real, real_tokens_for(samples, keys)),
        softmax_scale=None,
        causal=model.causal,
    )


def _on_cpu(inputs: Inputs) -> Inputs:
    query, key, value = map(copied, inputs[:3])
    return inputs._replace(
        query=query, key=key, value=value, attn_mask=on_cpu(inputs.attn_mask), real=on_cpu(inputs.real)
    )


def _new_gradient(inputs: Inputs, generator: Generator) -> Tensor:
    shape = (*inputs.shape[:3], inputs.value.shape[3])
    return _without_padding(normal(shape, inputs.query.dtype, generator), inputs)


def _without_padding(rows: Tensor, inputs: Inputs) -> Tensor:
    """What a padded query returns is unspecified."""
    return rows if inputs.real is None else rows.where(inputs.real[:, None, :, None], 0)


def _named(gradients: Gradients) -> dict[str, Tensor | None]:
    return {f"gradient of {name}": on_cpu(each) for name, each in gradients._asdict().items()}
