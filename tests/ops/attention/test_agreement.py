"""`fused.attention` gives the mask, the output and the gradients of the plain steps, on every path."""

import itertools
from functools import partial

import pytest
import torch

import structdrop as sd
from structdrop._ops.attention import chunked
from tests.support.attention_cases import (
    CASES,
    LAYERS,
    MAP,
    PAPER,
    Case,
    assert_agrees,
    assert_as_accurate_as_torch,
    can_run,
    outcome,
    probabilities,
    torchs_own,
)

PAIRS = [pair for pair in itertools.product(LAYERS, CASES) if can_run(pair[0], CASES[pair[1]])]


@pytest.mark.parametrize(("layer", "case"), PAIRS)
def test_it_agrees_with_the_plain_steps(on_hardware, layer, case):
    assert_agrees(LAYERS[layer](), CASES[case].arguments(device=on_hardware.device))


@pytest.mark.slow
@pytest.mark.parametrize("layer", ["ProbDropBlock-batch", "BatchDropBlock-batch", "Dropout"])
def test_it_agrees_on_every_backends_block_kernels(on_kernels, layer, monkeypatch):
    monkeypatch.setattr(chunked, "_CPU_PIECE", 300)
    arguments = Case(queries=17, padded=True).arguments(torch.float64, on_kernels.device)
    assert_agrees(LAYERS[layer](), arguments, 1e-12)


@pytest.mark.parametrize("piece", [1, 70 * 70 * 2, 70 * 70 * 8])
@pytest.mark.parametrize("layer", ["ProbDropBlock", "ProbDropBlock-batch", "BatchDropBlock", "causal"])
def test_the_size_of_a_piece_changes_nothing(layer, piece, monkeypatch):
    """Bands of rows, some heads of a sample, and some samples."""
    monkeypatch.setattr(chunked, "_CPU_PIECE", piece)
    options = {"is_causal": not layer.startswith("ProbDropBlock")}
    case = Case(3, 3, 70, key_heads=1, padded=True, mask="learned", mask_axes="HTS", options=options)
    assert_agrees(LAYERS[layer](), case.arguments(torch.float64), 1e-12)


BLOCK_LAYERS = {
    "causal": sd.ProbDropBlock,
    "paper": partial(sd.ProbDropBlock, **PAPER),
    "DropBlock": partial(sd.DropBlock, rescale="plane"),
    "BatchDropBlock": partial(sd.BatchDropBlock, share="batch"),
}


@pytest.mark.parametrize("layer", BLOCK_LAYERS)
@pytest.mark.parametrize("block", [1, 4, 9, (30, 3), (75, 1), (2, 90), 500])
@pytest.mark.parametrize(
    "case", [Case(1, 2, 203, padded=True), Case(1, 2, 290, 64, mask="boolean")], ids=["a", "b"]
)
def test_blocks_cross_the_bands_of_the_cpus_kernels(case, block, layer):
    assert_agrees(BLOCK_LAYERS[layer](0.6, block, layout=MAP), case.arguments())


@pytest.mark.parametrize("layer", BLOCK_LAYERS)
def test_rows_of_thousands_of_keys(layer):
    assert_agrees(BLOCK_LAYERS[layer](0.3, layout=MAP), Case(1, 1, 5, 4201).arguments())


@pytest.mark.parametrize(
    ("layer", "hidden"),
    [
        *itertools.product(["causal", "DropBlock"], ["is_causal"]),
        *itertools.product(["causal", "DropBlock", "ProbDropBlock"], ["later", "earlier", "jagged"]),
    ],
)
def test_the_cpus_kernels_skip_only_what_is_hidden(layer, hidden):
    index = torch.arange(203)
    ends = {"later": index + 1, "earlier": 203 - index, "jagged": index * 37 % 150 * (index // 99 != 1)}
    options = {"attn_mask": index < ends[hidden][:, None]} if hidden in ends else {"is_causal": True}
    assert_agrees(LAYERS[layer](), Case(1, 2, 203, options=options).arguments())


@pytest.mark.parametrize("bias", [-65.0, -68.0, -69.0, -75.0])
def test_a_key_counts_as_seen_down_to_a_probability_of_2_to_the_minus_100(on_hardware, bias):
    """Two keys share the mass, so the others each have `exp(bias) / 2`. The limit is a bias of -68.6."""
    arguments = Case().arguments(device=on_hardware.device)
    arguments["attn_mask"] = torch.tensor([0, 0] + 35 * [bias], device=on_hardware.device)
    assert_agrees(LAYERS["causal"](), arguments | {"scale": 0.0})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("layer", ["ProbDropBlock", "causal", "DropBlock"])
@pytest.mark.parametrize("mask", [None, "learned"])
def test_its_error_is_within_twice_torchs(on_hardware, layer, dtype, mask):
    arguments = Case(queries=130, head=64, mask=mask).arguments(dtype, on_hardware.device)
    assert_as_accurate_as_torch(LAYERS[layer](), arguments)


STRIDED = {
    "contiguous": lambda x: x.contiguous(),
    "channels apart": lambda x: x.mT.contiguous().mT,
    "offset": lambda x: torch.cat([x[..., :1], x], 3)[..., 1:],
    "expanded": lambda x: x[:1, :1].expand_as(x),
}


@pytest.mark.parametrize("strides", STRIDED)
def test_inputs_may_have_any_strides(on_hardware, strides):
    arguments = Case(mask="additive").arguments(device=on_hardware.device)
    strided = {name: STRIDED[strides](each) for name, each in arguments.items()}
    assert_agrees(LAYERS["ProbDropBlock"](), strided)


def test_the_gradient_may_be_expanded():
    arguments, layer = Case().arguments(), LAYERS["DropBlock"]()
    out = sd.fused.attention(layer, **arguments)
    expanded = torch.autograd.grad(out.sum(), list(arguments.values()), retain_graph=True)
    dense = torch.autograd.grad(out, list(arguments.values()), torch.ones_like(out))
    torch.testing.assert_close(expanded, dense, rtol=0, atol=0)


def test_a_hand_worked_case():
    """Each key gets a quarter. A block covers the whole map, so a plane is kept or dropped as one."""
    query = torch.zeros(1, 200, 4, 2)
    value = torch.tensor([1.0, 2.0, 3.0, 6.0]).view(4, 1).expand(1, 200, 4, 1)
    out = sd.fused.attention(sd.ProbDropBlock(0.5, 9, **PAPER), query, query, value)
    assert (out == out[:, :, :1]).all()
    assert out.unique().tolist() == [0, 3]
    assert 0.35 < (out == 0).float().mean() < 0.65


def test_a_hand_worked_case_of_the_causal_form(on_hardware):
    """Query `t` gives `1 / (t + 1)` to each key that it sees, so after its own scale a row still sums to 1.

    Every saliency is 1, and the bound halves it. So single elements are dropped with a chance of 0.2.
    """
    zeros = torch.zeros(1, 8, 100, 2, device=on_hardware.device)
    identity = torch.eye(100, device=on_hardware.device)
    layer = sd.ProbDropBlock(0.4, 1, max_saliency=0.5)
    weights = sd.fused.attention(layer, zeros, zeros, identity, is_causal=True)
    kept = weights != 0
    assert not kept.triu(1).any()
    torch.testing.assert_close(weights, kept / kept.sum(3, keepdim=True).clamp(min=1))
    assert kept.sum().item() / (8 * 5050) == pytest.approx(0.8, abs=0.01)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("training", [True, False])
def test_a_query_that_sees_no_key_gives_zeros(on_hardware, layer, training):
    arguments = Case(mask="boolean").arguments(device=on_hardware.device)
    arguments["attention_mask"] = torch.tensor([[1], [0]], device=on_hardware.device).expand(2, 37)
    results = outcome(sd.fused.attention, LAYERS[layer]().train(training), arguments)
    assert not results["out"][:, :, 1::3].any()
    assert results["out"][0].any()
    assert all(each.isfinite().all() and not each[1].any() for each in results.values())


@pytest.mark.parametrize("layer", ["ProbDropBlock", "causal"])
def test_a_nan_stays_in_its_row_and_stops_the_seeds_that_share_its_mean(on_hardware, layer):
    query, key, _ = (each.detach() for each in Case(heads=3).arguments(device=on_hardware.device).values())
    query[0, 0, 5] = key[1, 0, 30] = torch.nan
    identity = torch.eye(37, device=on_hardware.device).expand(2, 3, 37, 37)
    layer = LAYERS[layer]()
    torch.manual_seed(1)
    weights = sd.fused.attention(layer, query, key, identity)
    torch.manual_seed(1)
    torch.testing.assert_close(weights, layer(probabilities(query, key)) @ identity, equal_nan=True)
    assert weights[0, 0].isnan().any(1).tolist() == [row == 5 for row in range(37)]
    assert weights[0, 0].all() == (layer.causal is False)  # the causal form's other rows have seeds


@pytest.mark.parametrize("layer", ["ProbDropBlock", "causal", "DropBlock", "Dropout"])
def test_the_ends_of_p(on_hardware, layer):
    layer, arguments = LAYERS[layer](), CASES["padded"].arguments(device=on_hardware.device)
    layer.p = 1
    assert not any(each.any() for each in outcome(sd.fused.attention, layer, arguments).values())
    layer.p = 0
    assert_agrees(layer, arguments)
    before = torch.get_rng_state()
    sd.fused.attention(layer, **arguments)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("case", CASES)
def test_in_eval_mode_it_is_torchs_attention(case):
    arguments, layer = CASES[case].arguments(), LAYERS["DropBlock"]().eval()
    torch.testing.assert_close(
        outcome(sd.fused.attention, layer, arguments), outcome(torchs_own, None, arguments)
    )


@pytest.mark.parametrize(
    ("samples", "heads", "queries", "keys"), [(0, 2, 3, 3), (2, 0, 3, 3), (2, 2, 0, 3), (2, 2, 3, 0)]
)
def test_empty_inputs(samples, heads, queries, keys):
    query, key = (torch.ones(samples, heads, length, 4, requires_grad=True) for length in (queries, keys))
    out = sd.fused.attention(LAYERS["ProbDropBlock"](), query, key, key)
    out.sum().backward()
    assert torch.equal(out, torch.zeros_like(query))
    assert torch.equal(key.grad, torch.zeros_like(key))


@pytest.mark.parametrize("layer", ["ProbDropBlock-batch", "causal", "DropBlock"])
def test_the_number_of_threads_changes_no_bit(layer):
    arguments, threads = Case(3, 3, 100).arguments(), torch.get_num_threads()
    results = []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(outcome(sd.fused.attention, LAYERS[layer](), arguments))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(*results, rtol=0, atol=0)
