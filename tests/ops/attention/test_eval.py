"""In eval mode, a query that may see no key gives zeros, whichever kernel torch picks."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import structdrop as sd
from bench.memory import peak_bytes
from structdrop._ops.attention import evaluation
from tests.support.attention_cases import Case, outcome, plain_steps
from tests.support.targets import needs_gpu

LAYER = sd.Dropout(0.3).eval()

# In each, some queries see no key: by their mask, or as the first tokens of a sample padded on the left.
BLIND = {
    "boolean": Case(queries=64, head=64, mask="boolean", mask_axes="NTS"),
    "additive": Case(queries=64, head=64, mask="additive"),
    "causal and padded": Case(queries=64, head=64, padded=True, options={"is_causal": True}),
    "padded and masked": Case(queries=64, head=64, padded=True, mask="additive", mask_axes="TS"),
}
LEARNED = Case(mask="learned", mask_axes="HTS")


def _assert_blind_queries_give_zeros(arguments, tolerance):
    expected = plain_steps(LAYER, **arguments)
    blind = (expected == 0).all(3)
    assert blind.any()
    assert not sd.fused.attention(LAYER, **arguments)[blind].any()
    actual = outcome(sd.fused.attention, LAYER, arguments)
    exact = outcome(plain_steps, LAYER, arguments, torch.float64)
    torch.testing.assert_close(actual, exact, rtol=tolerance, atol=tolerance, check_dtype=False)
    assert not actual["query"][blind].any()


@pytest.mark.parametrize("hidden", [-65504.0, -torch.inf], ids=["attends as cuDNN does", "gives NaN"])
@pytest.mark.parametrize("case", [*BLIND.values(), LEARNED], ids=[*BLIND, "learned"])
def test_with_a_kernel_that_gives_no_zeros(case, hidden, monkeypatch):
    def kernel(query, key, value, mask, **_):
        bias = torch.where(mask, 0.0, hidden) if mask.dtype == torch.bool else mask.clamp(min=hidden)
        return (query @ key.mT * query.shape[3] ** -0.5 + bias).softmax(3) @ value

    monkeypatch.setattr(evaluation, "scaled_dot_product_attention", kernel)
    _assert_blind_queries_give_zeros(case.arguments(), 1e-5)


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["CUDNN_ATTENTION", "EFFICIENT_ATTENTION", "MATH"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("case", BLIND)
def test_with_each_kernel_that_takes_a_mask_on_a_gpu(case, dtype, kernel):
    # The math kernel steps in on a GPU that lacks the first choice.
    with sdpa_kernel(list(dict.fromkeys([getattr(SDPBackend, kernel), SDPBackend.MATH])), set_priority=True):
        _assert_blind_queries_give_zeros(BLIND[case].arguments(dtype, "cuda"), 4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_an_expanded_mask_is_not_written_out(dtype):
    x = torch.randn(2, 8, 512, 2)
    mask = (torch.rand(2, 1, 1, 512) > 0.5).to(dtype)
    expanded = mask.expand(2, 8, 512, 512)
    assert peak_bytes(lambda: sd.fused.attention(LAYER, x, x, x, expanded), "cpu") < expanded.numel()
    torch.testing.assert_close(*(sd.fused.attention(LAYER, x, x, x, each) for each in (expanded, mask)))
