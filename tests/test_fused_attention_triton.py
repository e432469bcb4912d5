"""Triton's attention kernels: on a GPU if there is one, and as sm_80 PTX on the CPU."""

import pytest
import torch

import structdrop as sd
from bench.offline.triton_kernels import compiling_nothing, on_triton
from structdrop._backends.triton.attention import launch

from . import ptx, targets
from .attention_cases import LAYERS, MAP, Case, assert_as_accurate_as_torch, outcome, probabilities

KERNELS = {"attend_kernel", "attention_seed_kernel", "query_gradient_kernel", "key_gradient_kernel"}
SMALLEST_SHARED_MEMORY = 99 * 1024  # of sm_86 and sm_89

CAUSAL = {"is_causal": True}

# Each is one set of compilations. Together they reach every row of the tuning table, and every option.
VARIANTS = {
    "plain": ("ProbDropBlock", torch.bfloat16, Case(1, 2, 139, 75, head=64)),
    "padded": ("ProbDropBlock", torch.float16, Case(2, 1, 70, head=80, padded=True)),
    "learned": ("ProbDropBlock", torch.bfloat16, Case(2, 2, 49, head=32, mask="learned", mask_axes="HTS")),
    "causal": ("Dropout", torch.float16, Case(1, 2, 133, head=16, key_heads=1, options=CAUSAL)),
    "everything": (
        "DropBlock",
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
        assert "attend_kernel" in {each.name for each in launches}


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
    ],
    ids=[
        "narrow heads",
        "odd heads",
        "wide values",
        "one query",
        "boolean",
        "lowest float",
        "learned by key",
    ],
)
def test_other_inputs_take_the_same_kernels(device, layer, case, monkeypatch):
    monkeypatch.setattr(launch, "_SCORE_GRADIENTS", 1)
    assert_as_accurate_as_torch(LAYERS[layer](), case.arguments(torch.bfloat16, device))


@pytest.mark.parametrize(("queries", "keys"), [(70, 64), (9, 57), (67, 62), (130, 60)])
def test_the_mask_is_the_plain_steps_wherever_rows_begin(device, queries, keys):
    """Rows begin on a group every 1, 8, 4 and 2 rows."""
    query, key, _ = Case(1, 2, queries, keys, head=64).arguments(torch.bfloat16, device).values()
    identity = torch.eye(keys, 64).to(key).expand_as(key)
    layer = sd.ProbDropBlock(0.5, layout=MAP)
    torch.manual_seed(1)
    weights = sd.fused.attention(layer, query, key, identity)[..., :keys]
    torch.manual_seed(1)
    with sd.use_backend("reference"):
        expected = layer(probabilities(query.double(), key.double()))
    assert torch.equal(weights == 0, expected == 0)


def test_strides_change_no_bit(device):
    arguments = Case(1, 2, 20, head=64).arguments(torch.bfloat16, device)
    strided = {
        "query": arguments["query"].mT.contiguous().mT,
        "key": torch.cat([arguments["key"][..., :1], arguments["key"]], 3)[..., 1:],
        "value": arguments["value"].contiguous(),
    }
    results = [outcome(sd.fused.attention, LAYERS["ProbDropBlock"](), each) for each in (arguments, strided)]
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


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_kernels_compile_with_no_spills(variant, capability):
    layer, dtype, case = VARIANTS[variant]
    kernels = []
    with on_triton(capability, lambda kernel, *_: kernels.append(kernel)):
        sd.fused.attention(LAYERS[layer](), **case.arguments(dtype)).sum().backward()
    assert {kernel.name for kernel in kernels} | {"attention_seed_kernel"} >= KERNELS
    assert [kernel.name for kernel in kernels if kernel.resources()["STACK"]] == []
    assert max(kernel.metadata.shared for kernel in kernels) <= SMALLEST_SHARED_MEMORY


def test_lengths_share_compilations():
    with compiling_nothing() as compiled:
        for samples, heads, length in [(1, 1, 1), (2, 3, 16), (1, 16, 197), (3, 2, 512), (1, 1, 1030)]:
            arguments = Case(samples, heads, length, head=64).arguments(torch.bfloat16)
            sd.fused.attention(LAYERS["ProbDropBlock"](), **arguments).sum().backward()
    # The forward is compiled twice: with values, and without them for the rows' sums.
    assert sorted(name for name, _ in compiled if name in KERNELS) == sorted([*KERNELS, "attend_kernel"])
