"""No time is recorded for a kernel that gives a wrong result."""

from collections.abc import Callable

import torch
from torch import Tensor

import structdrop as sd

from .timing import Batch, forward_and_backward


def assert_agrees_with_the_reference(layer: Callable[..., Tensor], batch: Batch) -> None:
    """On the first two samples, which take the kernels that the whole batch does."""
    inputs = tuple(each[:2].detach().requires_grad_() for each in batch.inputs)
    step = forward_and_backward(layer, Batch(inputs, batch.gradient[:2]))

    def results() -> list[Tensor]:
        torch.manual_seed(0)
        y, gradients = step()
        return [y, *gradients]

    with sd.use_backend("reference"):
        expected = results()
    for actual, wanted in zip(results(), expected, strict=True):
        wrong = ~torch.isclose(actual, wanted, rtol=2 * torch.finfo(wanted.dtype).eps, atol=0)
        # A draw within rounding of its threshold may go either way, and that changes its plane.
        assert wrong.flatten(2).any(2).sum() <= 1, f"{wrong.float().mean():.1%} of the elements are wrong"
