"""`fused.attention` takes what torch's attention takes, and with nothing dropped gives what it gives."""

from functools import partial

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention

import structdrop as sd
from structdrop._ops.attention import evaluation
from tests.support.attention_cases import LAYERS, outcome

GQA = {"enable_gqa": True}

# The shapes of the query, the key, the value and the mask, and any options.
SHAPES = {
    "two axes": ((5, 8), (6, 8), (6, 3), (6,), {}),
    "three axes": ((2, 5, 8), (2, 6, 8), (2, 6, 3), (2, 1, 6), {}),
    "five axes": ((2, 3, 2, 5, 8), (2, 3, 2, 6, 8), (2, 3, 2, 6, 3), (3, 1, 5, 6), {}),
    "six axes": ((2, 1, 3, 2, 5, 8), (2, 1, 1, 6, 8), (2, 6, 3), (2, 1, 1, 1, 5, 6), {}),
    "a key for all samples": ((2, 3, 5, 8), (1, 3, 6, 8), (3, 6, 3), None, {}),
    "a query for all samples and heads": ((1, 1, 5, 8), (2, 3, 6, 8), (2, 3, 6, 3), (2, 3, 5, 6), {}),
    "more values than scores": ((2, 5, 8), (6, 8), (4, 1, 6, 3), (), {}),
    "one key head": ((2, 6, 5, 8), (2, 1, 6, 8), (2, 6, 6, 3), None, {}),
    "unlike heads": ((2, 6, 5, 8), (2, 2, 6, 8), (2, 3, 6, 3), None, GQA),
    "groups of three axes": ((6, 5, 8), (2, 6, 8), (2, 6, 3), None, GQA),
    "groups of five axes": ((2, 3, 4, 5, 8), (3, 2, 6, 8), (2, 1, 2, 6, 3), None, GQA | {"is_causal": True}),
    "no heads": ((2, 0, 5, 8), (2, 1, 6, 8), (2, 1, 6, 3), None, {}),
    "no heads in groups": ((2, 0, 5, 8), (2, 2, 6, 8), (2, 2, 6, 3), None, GQA),
    "a head size of 0": ((2, 2, 5, 0), (2, 2, 6, 0), (2, 2, 6, 3), None, {}),
    "values of size 0": ((2, 2, 5, 8), (2, 2, 6, 8), (2, 2, 6, 0), None, {}),
    "all of size 0": ((2, 2, 5, 0), (2, 2, 6, 0), (2, 2, 6, 0), None, {}),
    "a tensor as the scale": ((2, 2, 5, 8), (2, 2, 6, 8), (2, 2, 6, 3), None, {"scale": torch.tensor(-0.5)}),
}


def _arguments(*shapes, device="cpu"):
    named = zip(("query", "key", "value", "attn_mask"), shapes, strict=False)
    return {
        name: torch.randn(shape).to(device).requires_grad_() for name, shape in named if shape is not None
    }


def _torchs(_, **arguments):
    """Where an input is empty, torch leaves the others out of the graph. Their gradient is zero."""
    unused = sum(each.sum() for name, each in arguments.items() if name in ("query", "key", "value"))
    return scaled_dot_product_attention(**arguments) + 0 * unused


def _dropping_nothing(way):
    """A layer that takes one of the three ways through `fused.attention`."""
    layer = sd.ProbDropBlock(1e-12).train(way != "eval")
    if way == "plain steps":
        layer.register_forward_hook(lambda *_: None)
    return layer


WAYS = ["fused", "plain steps", "eval"]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("shapes", SHAPES)
def test_it_takes_the_shapes_that_torch_takes(on_hardware, shapes, way):
    *shapes, options = SHAPES[shapes]
    arguments = _arguments(*shapes, device=on_hardware.device) | options
    actual = outcome(sd.fused.attention, _dropping_nothing(way), arguments)
    torch.testing.assert_close(actual, outcome(_torchs, None, arguments))


@pytest.mark.parametrize("layer", ["causal", "BatchDropBlock"])
@pytest.mark.parametrize(("batch", "planes"), [((), (1, 1)), ((3,), (3, 1)), ((2, 3, 2), (2, 6))])
def test_the_first_axis_holds_the_samples_and_the_others_the_heads(layer, batch, planes):
    x, real = torch.randn(*batch, 20, 8), torch.rand(planes[0], 20) < 0.8

    def attend(x):
        torch.manual_seed(1)
        return sd.fused.attention(LAYERS[layer](), x, x, x, attention_mask=real)

    assert torch.equal(attend(x), attend(x.view(*planes, 20, 8)).reshape(x.shape))


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("queries", "keys"), [(5, 5), (3, 7), (7, 3)])
@pytest.mark.parametrize("bias", [causal_lower_right, causal_upper_left])
def test_a_causal_bias_gives_torchs_result(bias, queries, keys, way):
    arguments = _arguments((2, 2, queries, 8), (2, 2, keys, 8), (2, 2, keys, 3))
    arguments["attn_mask"] = bias(queries, keys)
    actual = outcome(sd.fused.attention, _dropping_nothing(way), arguments)
    torch.testing.assert_close(actual, outcome(_torchs, None, arguments))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("bias", [causal_lower_right, causal_upper_left])
def test_a_causal_bias_refuses_a_layer_that_would_leak(bias, training):
    x = torch.ones(1, 1, 7, 8)
    with pytest.raises(ValueError, match="leak later tokens"):
        sd.fused.attention(sd.ProbDropBlock(causal=False).train(training), x[:, :, :3], x, x, bias(3, 7))


@pytest.mark.parametrize("case", ["five axes", "unlike heads", "a head size of 0", "lower", "upper"])
def test_these_are_traced_as_one_graph(case):
    torch.compiler.reset()
    *shapes, options = SHAPES.get(case, SHAPES["a key for all samples"])
    arguments = _arguments(*shapes) | options
    if case not in SHAPES:
        arguments["attn_mask"] = (causal_lower_right if case == "lower" else causal_upper_left)(5, 6)
    compiled, layer = torch.compile(sd.fused.attention, backend="eager", fullgraph=True), LAYERS["causal"]()
    torch.testing.assert_close(*(outcome(each, layer, arguments) for each in (compiled, sd.fused.attention)))


def _with_alibi(dtype, device):
    """Up to 255, where bfloat16 keeps only whole numbers."""
    query, key, value = torch.randn(3, 1, 2, 512, 16).to(device, dtype)
    return query, key, value, torch.arange(512, device=device) * 0.4999


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_float32_bias_is_not_rounded(on_hardware, dtype, training):
    arguments = _with_alibi(dtype, on_hardware.device)
    out = sd.fused.attention(sd.Dropout(0.0).train(training), *arguments)
    exact = scaled_dot_product_attention(*(torch.atleast_2d(each.double()) for each in arguments))
    assert out.dtype == dtype
    assert (out - exact).abs().max() < 2 * torch.finfo(dtype).eps


def test_off_the_cpu_torch_is_given_one_dtype_and_it_is_the_wider(monkeypatch):
    def kernel(given, *tensors, **options):
        given.extend(each.dtype for each in tensors)
        return scaled_dot_product_attention(*tensors, **options)

    monkeypatch.setattr(evaluation, "scaled_dot_product_attention", partial(kernel, given := []))
    out = sd.fused.attention(sd.Dropout().eval(), *_with_alibi(torch.bfloat16, "meta"))
    assert (given, out.dtype) == ([torch.float32] * 4, torch.bfloat16)
