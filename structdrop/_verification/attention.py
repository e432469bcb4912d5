"""The trials of attention's kernels.

`torch.set_float32_matmul_precision` may round the factors of any float32 product. So the reference runs in
float64, and the inputs are made so that the scores stay exact where torch's products compute them.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor

from .._backends.attention import Gradients, Inputs, Results, kernels_for
from .._backends.interface import Backend
from .._backends.reference import Reference
from .._core.layouts import AttentionMap
from .._core.spec import Spec, block_spec, salient_spec
from .._ops.attention import launch
from .._ops.draw import Draw
from . import generated
from .agreement import Outcome, assert_attention_agrees, real_tokens_for
from .generated import copied, normal, placed_like, shortened

# Samples, the key's heads, the query's heads for each of those, queries and keys.
Shape = tuple[int, int, int, int, int]

# No length is compiled in, so sequences are made about this long: more than any tile, and no multiple of one.
_LENGTH = 144
_LARGEST_COMPARED_PLANE = 2**22

_REFERENCE = Reference()


def of_forward(
    work: Callable[..., Any], backend: Backend, _: Tensor, model: Inputs, model_draw: Draw, spec: Spec
) -> Iterator[Callable[[], None]]:
    def compare(shape: Shape, generator: Generator) -> None:
        given, draw = _new_inputs(backend, model, shape, generator), generated.new_draw(generator)
        inputs = Inputs(*map(_for_reference, given))
        d_out = _new_gradient(inputs, generator)

        def outcome(results: Results) -> Outcome:
            """What is saved is judged by the gradients that the reference works out from it."""
            gradients = launch.backward(_REFERENCE, d_out, inputs, results, False)
            return {"output": _without_padding(results.out, inputs), **_named(gradients)}

        expected = outcome(work(_REFERENCE, inputs.query, inputs, draw, spec))
        for each in generated.both_ways(draw, model_draw):
            actual = Results(*map(_for_reference, work(backend, given.query, given, each, spec)))
            _assert_agrees(outcome(actual), expected, model)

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
        given = _new_inputs(backend, model, shape, generator)
        inputs = Inputs(*map(_for_reference, given))
        results = launch.forward(_REFERENCE, inputs.query, inputs, generated.new_draw(generator), spec)
        # An expanded gradient could not be zero at the padding. Kernels get a dense copy of one anyway.
        like = d_model.new_empty(0, 0, 0, 0) if 0 in d_model.stride() else d_model
        d_out = placed_like(like, _new_gradient(inputs, generator))
        on_device = Results(*(placed_like(like, each) for like, each in zip(saved, results, strict=True)))
        actual = _named(work(backend, d_out, given, on_device, learns_mask))
        expected = _named(work(_REFERENCE, _for_reference(d_out), inputs, results, learns_mask))
        _assert_agrees(actual, expected, model)

    yield from _comparisons(compare, model, "backward")


def _comparisons(compare: Callable[..., None], model: Inputs, what: str) -> Iterator[Callable[[], None]]:
    """At a standard length, and in case that selects other kernels, at the call's own."""
    samples, _, queries, keys = model.shape
    # The kernels that draw uniform masks take up to four heads together.
    together = 4 // math.gcd(model.group, 4)
    planes = (
        min(samples, 2),
        shortened(model.key.shape[1], together, together),
        shortened(model.group, 2, 4),
    )
    attempts = [(_LENGTH + queries % 16, _LENGTH + keys % 16)]
    attempts += [(queries, keys)] * (queries * keys <= _LARGEST_COMPARED_PLANE)
    tensors = {name: each for name, each in model._asdict().items() if isinstance(each, Tensor)}
    shapes = ", ".join(f"{name} {tuple(each.shape)}" for name, each in tensors.items())
    description = f"{what}, for {model.query.dtype} attention with {shapes} and is_causal={model.causal}"
    for lengths in attempts:
        shape = (*planes, *lengths)
        yield partial(generated.compare_in_rounds, partial(compare, shape), math.prod(shape), description)


def _new_inputs(backend: Backend, model: Inputs, shape: Shape, generator: Generator) -> Inputs:
    samples, key_heads, group, queries, keys = shape

    def tokens(like: Tensor, heads: int, length: int) -> Tensor:
        return placed_like(like, normal((samples, heads, length, like.shape[3]), torch.bfloat16, generator))

    attn_mask, heads = model.attn_mask, key_heads * group
    if attn_mask is not None:
        lengths = zip((samples, heads, queries, keys), attn_mask.shape, strict=True)
        values = normal([new if old > 1 else 1 for new, old in lengths], torch.float32, generator)
        attn_mask = placed_like(attn_mask, values > -0.5 if attn_mask.dtype == torch.bool else values)
    # torch's products take what no kernel does. A power of two leaves their factors exact.
    has_kernels = kernels_for(backend, model, learns_mask=False, by_rows=False) is not None
    return Inputs(
        query=tokens(model.query, heads, queries),
        key=tokens(model.key, key_heads, keys),
        value=tokens(model.value, key_heads, keys),
        attn_mask=attn_mask,
        real=placed_like(model.real, real_tokens_for(samples, keys)),
        softmax_scale=None if has_kernels else 0.125,
        causal=model.causal,
    )


def _for_reference(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return copied(value).double() if value.is_floating_point() else copied(value)


def _new_gradient(inputs: Inputs, generator: Generator) -> Tensor:
    shape = (*inputs.shape[:3], inputs.value.shape[3])
    return _without_padding(normal(shape, torch.float64, generator), inputs)


def _without_padding(rows: Tensor, inputs: Inputs) -> Tensor:
    """What a padded query returns is unspecified."""
    return rows if inputs.real is None else rows.where(inputs.real[:, None, :, None], 0)


def _named(gradients: Gradients) -> Outcome:
    return {f"gradient of {name}": _for_reference(each) for name, each in gradients._asdict().items()}


def _assert_agrees(actual: Outcome, expected: Outcome, model: Inputs) -> None:
    """A float32 product may be taken in TF32, which is as precise as float16."""
    dtype = model.query.dtype
    assert_attention_agrees(actual, expected, torch.float16 if dtype == torch.float32 else dtype)
