"""The trials of Attention Dropout's kernels."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor

from .._backends.interface import Backend
from .._backends.reference import Reference
from .._ops.draw import Draw
from . import generated
from .agreement import assert_same, assert_sums_agree, real_tokens_for
from .generated import copied, normal, on_cpu, placed_like, shortened

Shape = tuple[int, int, int]


def of_drop(
    work: Callable[..., Any],
    backend: Backend,
    model: Tensor,
    weight: Tensor,
    attention_mask: Tensor | None,
    model_draw: Draw,
    prefix: int,
) -> Iterator[Callable[[], None]]:
    def compare(shape: Shape, generator: Generator) -> None:
        x = placed_like(model, normal(shape, model.dtype, generator))
        vector = placed_like(weight, normal(shape[2:], weight.dtype, generator) * shape[2] ** -0.5)
        real = placed_like(attention_mask, real_tokens_for(*shape[:2]))
        draw = generated.new_draw(generator)
        y, dropped, logits = work(Reference(), copied(x), copied(vector), on_cpu(real), draw, 1)
        for each in generated.both_ways(draw, model_draw):
            actual = dict(
                zip(("output", "mask", "scores"), work(backend, x, vector, real, each, 1), strict=True)
            )
            actual = {name: copied(value) for name, value in actual.items()}
            assert_same(actual, {"output": y, "mask": dropped})
            assert_sums_agree(actual, {"scores": logits}, logits.dtype)

    yield from _comparisons(compare, model)


def of_apply_choice(
    work: Callable[..., Any],
    backend: Backend,
    model: Tensor,
    model_dropped: Tensor,
    model_other: Tensor | None,
) -> Iterator[Callable[[], None]]:
    def compare(shape: Shape, generator: Generator) -> None:
        x, other = (placed_like(each, normal(shape, model.dtype, generator)) for each in (model, model_other))
        dropped = placed_like(model_dropped, torch.randint(3, shape[:2], generator=generator) == 0)
        y, dots = work(Reference(), on_cpu(x), copied(dropped), on_cpu(other))
        actual = dict(zip(("output", "products"), map(copied, work(backend, x, dropped, other)), strict=True))
        assert_same(actual, {"output": y})
        assert_sums_agree(actual, {"products": dots}, dots.dtype)

    yield from _comparisons(compare, model)


def _comparisons(compare: Callable[..., None], x: Tensor) -> Iterator[Callable[[], None]]:
    """Kernels are specialised on whether strides are multiples of 16, so the number of tokens keeps that."""
    samples, tokens, channels = x.shape
    shape = (min(samples, 2), shortened(tokens, 32, 16), channels)
    description = f"Attention Dropout, for {x.dtype} tokens of {tuple(x.shape)} with strides {x.stride()}"
    yield partial(generated.compare_in_rounds, partial(compare, shape), shape[0] * shape[1] * 64, description)
