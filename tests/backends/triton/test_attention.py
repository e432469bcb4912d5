"""Triton's attention kernels: on a GPU if there is one, and as sm_80 PTX on the CPU."""

import pytest
import torch

import structdrop as sd
from structdrop._backends.triton.attention import launch
from structdrop._ops.attention import chunked
from tests.support import targets
from tests.support.attention_cases import (
    LAYERS,
    MAP,
    Case,
    assert_as_accurate_as_torch,
    outcome,
    probabilities,
)
from tools import ptx
from tools.offline.occupancy import occupancy
from tools.offline.triton_kernels import compiling_nothing, on_triton

BACKWARD = ["query_gradient_kernel", "key_gradient_kernel"]
ATTENDING = {"attend_kernel", "row_attend_kernel"}
SMALLEST_SHARED_MEMORY = 99 * 1024  # of sm_86 and sm_89

CAUSAL = {"is_causal": True}

# Each is one set of compilations. Together they reach every row of the tuning table, and every option.
VARIANTS = {
    "plain": ("ProbDropBlock", torch.bfloat16, Case(1, 2, 139, 75, head=64)),
    "padded": ("ProbDropBlock", torch.float16, Case(2, 1, 70, head=80, padded=True)),
    "learned": (
        "ProbDropBlock-bounded",
        torch.bfloat16,
        Case(2, 2, 49, head=32, mask="learned", mask_axes="HTS"),
    ),
    "wide and masked": ("ProbDropBlock", torch.bfloat16, Case(2, 1, 70, 40, head=128, mask="boolean")),
    "causal": ("Dropout", torch.float16, Case(1, 2, 133, head=16, key_heads=1, options=CAUSAL)),
    "rows": ("causal", torch.bfloat16, Case(1, 2, 139, 75, head=64)),
    "rows of a decoder": ("causal-unbounded", torch.float16, Case(1, 2, 133, head=80, options=CAUSAL)),
    "masked rows": ("causal-seeds", torch.bfloat16, Case(2, 1, 70, head=32, mask="boolean")),
    "everything": (
        "causal",
        torch.bfloat16,
        Case(2, 1, 70, head=128, padded=True, mask="learned", options=CAUSAL),
    ),
}


@pytest.fixture(
    params=[
        pytest.param("cpu", marks=pytest.mark.slow, id="ptx"),
        pytest.param("cuda", marks=[pytest.mark.gpu, targets.needs_gpu], id="gpu"),
    ]
)
def device(request):
    if request.param == "cuda":
        with sd.use_backend("triton"):
            yield "cuda"
    else:
        with ptx.running(capability=80) as launches:
            yield "cpu"
        assert ATTENDING & {each.name for each in launches}


@pytest.mark.parametrize("variant", VARIANTS)
def test_its_error_is_within_twice_torchs(device, variant):
    layer, dtype, case = VARIANTS[variant]
    assert_as_accurate_as_torch(LAYERS[layer](), case.arguments(dtype, device))


@pytest.mark.parametrize(
    ("layer", "case"),
    [
        ("BatchDropBlock", Case(2, 2, 20, 33, head=61, value_head=20, options={"scale": 0.3})),
        ("DropBlock", Case(2, 2, 20, 33, head=57)),
        ("ProbDropBlock", Case(2, 2, 20, 33, head=32, value_head=64)),
        ("BatchDropBlock-batch", Case(2, 2, 1, 40, head=64)),
        ("ProbDropBlock", Case(2, 1, 37, head=32, mask="boolean", mask_axes="NTS")),
        ("ProbDropBlock", Case(1, 1, 40, head=32, mask="lowest")),
        ("DropBlock", Case(2, 2, 20, 40, head=32, mask="learned", mask_axes="NS")),
        ("causal", Case(2, 2, 20, 33, head=61, key_heads=1, options={"scale": 0.3})),
        ("causal", Case(2, 2, 20, 33, head=61, value_head=20)),
        ("causal", Case(2, 2, 1, 40, head=64)),
        ("causal-seeds", Case(1, 1, 40, 70, head=32, mask="lowest")),
    ],
    ids=[
        "narrow heads",
        "odd heads",
        "wide values",
        "one query",
        "boolean",
        "lowest float",
        "learned by key",
        "rows of shared heads",
        "rows of narrow values",
        "one row",
        "rows with the lowest float",
    ],
)
def test_other_inputs_take_the_same_kernels(device, layer, case, monkeypatch):
    monkeypatch.setattr(launch, "_SCORE_GRADIENTS", 1)
    assert_as_accurate_as_torch(LAYERS[layer](), case.arguments(torch.bfloat16, device))


@pytest.mark.parametrize("layer", ["ProbDropBlock", "ProbDropBlock-bounded", "causal"])
@pytest.mark.parametrize(("queries", "keys"), [(70, 64), (9, 57), (67, 62), (130, 60)])
def test_the_mask_is_the_plain_steps_wherever_rows_begin(device, layer, queries, keys):
    """In the paper's form, rows begin on a group every 1, 8, 4 and 2 rows."""
    query, key, _ = Case(1, 2, queries, keys, head=64).arguments(torch.bfloat16, device).values()
    identity = torch.eye(keys, 64).to(key).expand_as(key)
    layer = LAYERS[layer]()
    torch.manual_seed(1)
    weights = sd.fused.attention(layer, query, key, identity)[..., :keys]
    torch.manual_seed(1)
    with sd.use_backend("reference"):
        expected = layer(probabilities(query.double(), key.double()))
    assert torch.equal(weights == 0, expected == 0)


@pytest.mark.parametrize(
    ("block", "queries", "keys"), [(4, 290, 290), (1, 40, 70), ((2, 63), 100, 140), ((70, 3), 140, 50)]
)
def test_blocks_cross_words_and_tiles_of_a_decoder(device, block, queries, keys):
    arguments = Case(1, 1, queries, keys, head=80, options=CAUSAL).arguments(torch.float16, device)
    assert_as_accurate_as_torch(sd.ProbDropBlock(0.5, block, layout=MAP), arguments)


@pytest.mark.slow
@pytest.mark.parametrize(("block", "scale"), [((2, 64), None), (4, -0.2)], ids=["wide", "negative scale"])
def test_what_the_kernel_cannot_draw_goes_through_the_row_kernels(block, scale, monkeypatch):
    """Each plane is a piece, so its draws are numbered from `first_sample` and `first_plane`."""
    monkeypatch.setattr(chunked, "_CPU_PIECE", 20 * 75)
    arguments = Case(3, 2, 20, 75, head=64, options={"scale": scale}).arguments(torch.bfloat16)
    with ptx.running(capability=80) as launches:
        assert_as_accurate_as_torch(sd.ProbDropBlock(0.5, block, layout=MAP), arguments)
    names = [each.name for each in launches]
    assert names.count("rows_kernel") + names.count("row_output_kernel") == 6
    assert names[-2:] == BACKWARD
    assert not ATTENDING & set(names)


def test_no_other_query_changes_a_querys_output(device):
    """The others' scores grow so far apart that the whole tile counts its visible keys another way."""
    layer, dtype, case = VARIANTS["rows"]
    arguments = case.arguments(dtype, device)
    others = torch.arange(case.queries) % 3 != 1

    def attend():
        torch.manual_seed(1)
        return sd.fused.attention(LAYERS[layer](), **arguments)

    before = attend()
    arguments["query"].detach()[:, :, others] *= 40
    after = attend()
    assert torch.equal(before[:, :, ~others], after[:, :, ~others])
    assert not torch.equal(before, after)


def test_keys_too_faint_to_be_seen_count_in_no_mean_and_no_scale(device):
    """Scores are hundreds apart, so a row's peak comes after keys that it then hides."""
    arguments = Case(1, 2, 70, 139, head=64, options={"scale": 2.5}).arguments(torch.bfloat16, device)
    visible = probabilities(arguments["query"].double(), arguments["key"].double(), scale=2.5) >= 2**-100
    assert 0.2 < visible.double().mean() < 0.9
    assert_as_accurate_as_torch(sd.ProbDropBlock(0.7, layout=MAP), arguments)


@pytest.mark.parametrize("hidden", [-torch.inf, -1e4, torch.finfo(torch.bfloat16).min])
def test_a_bias_may_hide_whole_tiles_on_either_side(device, hidden):
    arguments = Case(1, 1, 40, 150, head=32).arguments(torch.bfloat16, device)
    bias = torch.full((40, 150), hidden).to(device, torch.bfloat16)
    bias[:, 70:100] = 0
    layer = sd.ProbDropBlock(0.1, layout=MAP, rate="seed", block_size=(1, 2))
    assert_as_accurate_as_torch(layer, arguments | {"attn_mask": bias})


def test_large_scores_leave_a_rows_sum_at_one(device):
    """Scores are near a million, where float32 holds a log-sum-exp only to a tenth."""
    query, key, value = Case(1, 1, 20, head=64).arguments(torch.bfloat16, device).values()
    layer = sd.ProbDropBlock(1e-9, layout=MAP)
    out = sd.fused.attention(layer, 1000 * query, 1000 * key, torch.ones_like(value))
    torch.testing.assert_close(out, torch.ones_like(out))


@pytest.mark.parametrize("variant", ["rows of a decoder", "everything"])
@pytest.mark.parametrize("cut", [1, 37, 64])
def test_no_later_token_changes_an_earlier_output(device, variant, cut):
    """The later scores grow so far apart that their tile of queries has its visible keys counted again."""
    layer, dtype, case = VARIANTS[variant]
    arguments = case.arguments(dtype, device)

    def attend():
        torch.manual_seed(1)
        return sd.fused.attention(LAYERS[layer](), **arguments)

    before = attend()
    for name in ("query", "key", "value"):
        arguments[name].detach()[:, :, cut:].normal_(0, 10)
    if case.padded:
        arguments["attention_mask"][:, cut:].logical_not_()
    after = attend()
    assert torch.equal(before[:, :, :cut], after[:, :, :cut])
    assert not torch.equal(before, after)


@pytest.mark.parametrize("layer", ["ProbDropBlock", "causal"])
def test_strides_change_no_bit(device, layer):
    arguments = Case(1, 2, 20, head=64).arguments(torch.bfloat16, device)
    strided = {
        "query": arguments["query"].mT.contiguous().mT,
        "key": torch.cat([arguments["key"][..., :1], arguments["key"]], 3)[..., 1:],
        "value": arguments["value"].contiguous(),
    }
    results = [outcome(sd.fused.attention, LAYERS[layer](), each) for each in (arguments, strided)]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_hard_values(device):
    """A sample that is all padding, a NaN, and p == 1."""
    arguments = Case(2, 2, 20, head=80).arguments(torch.float16, device)
    arguments["attention_mask"] = torch.tensor([[1], [0]], device=device).expand(2, 20)
    layer = LAYERS["ProbDropBlock"]()
    assert not any(each[1].any() for each in outcome(sd.fused.attention, layer, arguments).values())
    layer.p = 1
    assert not any(each.any() for each in outcome(sd.fused.attention, layer, arguments).values())

    layer.p = 0.9
    arguments["query"].detach()[0, 0, 3] = torch.nan
    out = sd.fused.attention(layer, **arguments | {"value": torch.ones_like(arguments["value"])})
    assert out[0, 0, 3].isnan().all()
    torch.testing.assert_close(out[0, 0, 4:], torch.ones_like(out[0, 0, 4:]))  # its plane has no seeds
    assert out[0, 1].isfinite().all()


def test_hard_values_in_rows(device):
    """A sample that is all padding, p == 1, and a NaN, which stays in its row."""
    _, dtype, case = VARIANTS["everything"]
    arguments = case.arguments(dtype, device)
    arguments["attention_mask"] = torch.tensor([[1], [0]], device=device).expand(2, case.queries)
    layer = LAYERS["causal"]()
    assert not any(each[1].any() for each in outcome(sd.fused.attention, layer, arguments).values())
    layer.p = 1
    assert not any(each.any() for each in outcome(sd.fused.attention, layer, arguments).values())

    layer.p = 0.5
    arguments["query"].detach()[0, 0, 30] = torch.nan
    torch.manual_seed(1)
    out = sd.fused.attention(layer, **arguments)
    torch.manual_seed(1)
    with sd.use_backend("reference"):
        expected = sd.fused.attention(layer, **arguments)
    assert out.isnan().any(3).nonzero().tolist() == [[0, 0, 30]]
    others = torch.arange(case.queries) != 30
    torch.testing.assert_close(out[:, :, others], expected[:, :, others], rtol=2**-6, atol=2**-6)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_kernels_compile_with_no_spills_and_share_an_sm(variant, capability):
    layer, dtype, case = VARIANTS[variant]
    kernels = []
    with on_triton(capability, lambda kernel, *_: kernels.append(kernel)):
        sd.fused.attention(LAYERS[layer](), **case.arguments(dtype)).sum().backward()
    assert ATTENDING & {kernel.name for kernel in kernels}
    assert [kernel.name for kernel in kernels[-2:]] == BACKWARD
    assert [kernel.name for kernel in kernels if kernel.resources()["STACK"]] == []
    assert max(kernel.metadata.shared for kernel in kernels) <= SMALLEST_SHARED_MEMORY
    if capability == 90:
        for kernel in (each for each in kernels if each.name in (*ATTENDING, *BACKWARD)):
            warps, registers = kernel.metadata.num_warps, kernel.resources()["REG"]
            assert occupancy(1, 32 * warps, registers, kernel.metadata.shared + 1024).warps >= 2 * warps


@pytest.mark.parametrize(
    ("layer", "forward"),
    [
        # The forward is compiled twice: with values, and without them for the rows' sums.
        ("ProbDropBlock", ["attend_kernel", "attend_kernel", "attention_seed_kernel"]),
        ("causal", ["row_attend_kernel"]),
    ],
)
def test_lengths_share_compilations(layer, forward):
    with compiling_nothing() as compiled:
        for samples, heads, length in [(1, 1, 1), (2, 3, 16), (1, 16, 197), (3, 2, 512), (1, 1, 1030)]:
            arguments = Case(samples, heads, length, head=64).arguments(torch.bfloat16)
            sd.fused.attention(LAYERS[layer](), **arguments).sum().backward()
    expected = sorted(forward + BACKWARD)
    assert sorted(name for name, _ in compiled if name in expected) == expected


@pytest.mark.parametrize("divisor", [1, 2, 3, 7, 12, 641, 2**16 + 1, 2**31 - 1])
def test_a_reciprocal_divides_exactly(divisor):
    shift, factor = divmod(launch._reciprocal(divisor), 2**32)
    highest = (2**31 - 1) // divisor * divisor
    for number in (0, divisor - 1, divisor, highest - 1, highest, 2**31 - 1):
        assert number * factor >> shift == number // divisor
