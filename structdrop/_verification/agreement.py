"""What it means for a backend to agree with the reference, and the hard values on which that is tried.

Both the trials and `python -m structdrop check` compare in this way.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

Outcome = Mapping[str, Tensor | None]

# The error allowed in attention, as a share of a result's largest element. Tensor cores round the
# probabilities to the inputs' dtype, and each backend sums in its own order.
_ATTENTION_ERRORS = {torch.bfloat16: 2**-6, torch.float16: 2**-9, torch.float32: 1e-5, torch.float64: 1e-12}


def assert_same(actual: Outcome, expected: Outcome) -> None:
    """Masks must be equal, and values may differ in their last bit."""
    for name, value in expected.items():
        last_bit = torch.finfo(value.dtype).eps if value is not None and value.is_floating_point() else 0
        torch.testing.assert_close({name: actual[name]}, {name: value}, rtol=last_bit, atol=0, equal_nan=True)


def assert_sums_agree(actual: Outcome, expected: Outcome, dtype: torch.dtype) -> None:
    """For long sums of elements of `dtype`, whose order is the backend's own."""
    _assert_within(actual, expected, max(torch.finfo(dtype).eps, 1e-5))


def assert_attention_agrees(actual: Outcome, expected: Outcome, dtype: torch.dtype) -> None:
    _assert_within(actual, expected, _ATTENTION_ERRORS[dtype])


def _assert_within(actual: Outcome, expected: Outcome, share: float) -> None:
    for name, value in expected.items():
        error = 0 if value is None else share * float(value.nan_to_num(0, 0, 0).abs().max())
        torch.testing.assert_close({name: actual[name]}, {name: value}, rtol=0, atol=error)


def spoil(x: Tensor) -> Tensor:
    """Put NaN and infinities in the first planes, if others are left."""
    if x.dim() > 2 and x.shape[1] > 3:
        for channel, value in enumerate((math.nan, math.inf, -math.inf)):
            x[0, channel].view(-1)[channel - 1 if x[0, 0].numel() > 1 else 0] = value
    return x


def exact_affine(channels: int) -> Tensor:
    """Products with these gains are exact, so it does not matter who fuses the multiply with the add."""
    channel = torch.arange(channels, dtype=torch.float32, device="cpu")
    return torch.stack([(-2.0) ** (channel % 3 - 1), channel % 7 / 4 - 0.5])


def real_tokens_for(samples: int, tokens: int) -> Tensor:
    """Samples are padded in turn on the right, all over, not at all, on the left, and wholly."""
    token = torch.arange(tokens, device="cpu")
    kinds = [token < 0.7 * tokens, token % 5 % 3 == 0, token >= 0, token >= 0.4 * tokens, token < 0]
    return torch.stack([kinds[sample % len(kinds)] for sample in range(samples)])
