"""`fused.attention` under torch's other features, within its memory bounds, and on bad arguments."""

import io
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import structdrop as sd
from bench.memory import peak_bytes, saved_bytes
from structdrop._ops.attention import chunked
from structdrop._ops.method import Method
from tests.support.attention_cases import (
    CASES,
    LAYERS,
    MAP,
    Case,
    assert_agrees,
    outcome,
    plain_steps,
    probabilities,
)
from tests.support.processes import ROOT

EVERYTHING = Case(heads=4, key_heads=2, queries=9, head=4, padded=True, mask="learned", mask_axes="HTS")


class Attention(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, query, key, value, attn_mask=None, attention_mask=None, enable_gqa=False):
        return sd.fused.attention(
            self.layer, query, key, value, attn_mask, attention_mask=attention_mask, enable_gqa=enable_gqa
        )


def _called(module, **arguments):
    return module(**arguments)


def _assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_it_compiles_once_for_a_schedule_and_every_length(backend):
    torch.compiler.reset()
    model = Attention(LAYERS["ProbDropBlock"]())
    schedule = sd.LinearSchedule(model, total_steps=3)
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    with torch._inductor.config.patch(fallback_random=True):
        for step, length in enumerate([11, 13, 40, 17]):
            arguments = Case(3, 4, length, head=8, key_heads=2, padded=True, mask="learned").arguments()
            with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
                actual = outcome(_called, compiled, arguments)
            torch.testing.assert_close(actual, outcome(_called, model, arguments))
            schedule.step()
    assert model.layer.p == 0.3


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("autocast", [False, True])
def test_it_is_traced_as_one_graph(training, autocast):
    torch.compiler.reset()
    model, arguments = Attention(LAYERS["causal"]()).train(training), EVERYTHING.arguments()
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    with torch.autocast("cpu", enabled=autocast):
        actual, expected = (outcome(_called, each, arguments) for each in (compiled, model))
    _assert_same(actual, expected)
    assert actual["out"].dtype == (torch.bfloat16 if autocast else torch.float32)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("layer", ["DropBlock", "causal"])
def test_the_operators_are_as_they_tell_the_compiler(layer, dtype):
    """Their fakes give the real shapes, dtypes and strides."""
    q, k, v, attn_mask, real, _ = EVERYTHING.arguments(dtype).values()
    method = Method(LAYERS[layer]()._spec(), MAP, None).as_keywords()
    arguments = (q, k, v, attn_mask, real, torch.tensor(1), 0.3, None)
    keywords = method | {"softmax_scale": None, "causal": True}
    checks = ("test_schema", "test_faketensor")
    torch.library.opcheck(torch.ops.structdrop.attention.default, arguments, keywords, test_utils=checks)
    with torch.no_grad():
        results = torch.ops.structdrop.attention(*arguments, **keywords)
        saved = (results[0], *(each.detach() for each in (q, k, v, attn_mask)), real, *results)
    for learns_mask in (False, True):
        backward = torch.ops.structdrop.attention_backward.default
        torch.library.opcheck(backward, (*saved, None, None, True, learns_mask), test_utils=checks)


@pytest.mark.slow
def test_an_exported_program_trains():
    model, arguments = Attention(LAYERS["ProbDropBlock"]()), EVERYTHING.arguments()
    file = io.BytesIO()
    torch.export.save(torch.export.export(model, (), arguments), file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    _assert_same(outcome(_called, loaded, arguments), outcome(_called, model, arguments))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_mask(reentrant):
    model, arguments = Attention(LAYERS["ProbDropBlock"]()), EVERYTHING.arguments()
    expected = outcome(_called, model, arguments)
    torch.manual_seed(1)
    out = checkpoint(model, *arguments.values(), use_reentrant=reentrant)
    out = out * arguments["attention_mask"][:, None, :, None]
    out.backward(torch.randn(out.shape, generator=torch.Generator().manual_seed(2)).bfloat16().float())
    gradients = {name: arguments[name].grad for name in expected if name != "out"}
    _assert_same({"out": out, **gradients}, expected)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("training", [True, False])
def test_autocast_casts_the_inputs_and_nothing_within(backend, training):
    layer, arguments = LAYERS["ProbDropBlock"]().train(training), EVERYTHING.arguments()
    arguments["attn_mask"] = arguments["attn_mask"].detach().bfloat16().float().requires_grad_()
    cast = arguments | {name: arguments[name].bfloat16() for name in ("query", "key", "value")}
    with sd.use_backend(backend):
        expected = outcome(sd.fused.attention, layer, cast)["out"]
        with torch.autocast("cpu"):
            actual = outcome(sd.fused.attention, layer, arguments | {"value": cast["value"]})
    torch.testing.assert_close(actual["out"], expected, **({"rtol": 0, "atol": 0} if training else {}))
    assert (actual["query"].dtype, actual["value"].dtype) == (torch.float32, torch.bfloat16)


@pytest.mark.parametrize("layer", ["ProbDropBlock", "BatchDropBlock-batch"])
def test_monitor_reports_what_it_would_of_the_plain_steps(layer, monkeypatch):
    monkeypatch.setattr(chunked, "_CPU_PIECE", 1)
    layer, arguments = LAYERS[layer](), CASES["additive and padded"].arguments()
    with sd.monitor(layer) as expected:
        outcome(plain_steps, layer, arguments)
    with sd.monitor(layer) as report:
        monitored = outcome(sd.fused.attention, layer, arguments)
    assert report[""] == pytest.approx(expected[""], rel=1e-5)
    assert report[""].dropped > 0.1
    _assert_same(monitored, outcome(sd.fused.attention, layer, arguments))


@pytest.mark.parametrize("p", [0.0, 0.3])
@pytest.mark.parametrize("kind", [sd.DropBlock, sd.ProbDropBlock])
def test_second_derivatives(kind, p):
    layer = kind(p, 2)
    arguments = Case(1, 2, 5, head=2, key_heads=1, padded=True, mask="learned", mask_axes="TS").arguments(
        torch.float64
    )
    *learned, real, _ = arguments.values()

    def seeded(*inputs):
        torch.manual_seed(3)
        return sd.fused.attention(layer, *inputs, attention_mask=real)

    assert torch.autograd.gradcheck(seeded, learned, fast_mode=True)
    assert torch.autograd.gradgradcheck(seeded, learned, fast_mode=True)
    out = seeded(*learned).square().sum()
    torch.testing.assert_close(
        torch.autograd.grad(out, learned, create_graph=True), torch.autograd.grad(out, learned)
    )


def test_transforms_take_the_plain_steps():
    layer, (query, key, value) = LAYERS["ProbDropBlock"](), Case(queries=6).arguments().values()

    def derivatives(function):
        def attend(query):
            return function(layer, query=query, key=key, value=value)

        torch.manual_seed(1)
        by_sample = torch.func.vmap(
            torch.func.grad(lambda q: attend(q).square().sum()), randomness="different"
        )
        batched = torch.autograd.functional.jacobian(lambda q: attend(q).sum((2, 3)), query, vectorize=True)
        return torch.func.jvp(attend, (query,), (value,)), by_sample(torch.stack([query, value])), batched

    torch.testing.assert_close(derivatives(sd.fused.attention), derivatives(plain_steps))


def test_a_dispatch_mode_sees_the_operators():
    layer, arguments, seen = LAYERS["ProbDropBlock"](), EVERYTHING.arguments(), set()

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.add(function.name())
            return function(*args, **kwargs or {})

    with Watching():
        within = outcome(sd.fused.attention, layer, arguments)
    assert {"structdrop::attention", "structdrop::attention_backward"} <= seen
    _assert_same(within, outcome(sd.fused.attention, layer, arguments))


def test_a_hook_sees_the_probabilities():
    layer, arguments, seen = sd.ProbDropBlock(0.3, inplace=True), CASES["padded"].arguments(), []
    expected = outcome(sd.fused.attention, layer, arguments)
    layer.register_forward_pre_hook(lambda _, args: seen.append(args[0].clone()))
    torch.testing.assert_close(outcome(sd.fused.attention, layer, arguments), expected)
    torch.testing.assert_close(seen, [probabilities(**arguments)])


@pytest.mark.parametrize("layer", ["ProbDropBlock", "Dropout"])
def test_backward_keeps_little_more_than_a_bit_a_probability(layer):
    query, key, value, real = Case(queries=128, padded=True).arguments().values()
    kept = saved_bytes(lambda: sd.fused.attention(LAYERS[layer](), query, key, value, attention_mask=real))
    assert 8 * (kept - 4 * query.nbytes) / (4 * 128**2) < 1.3


@pytest.mark.parametrize(("layer", "pieces"), [("DropBlock", 4), ("ProbDropBlock", 16 + 2)])
def test_pieces_stay_within_their_bound(layer, pieces, monkeypatch):
    """A piece is a sixteenth of a plane here. ProbDropBlock's forward holds one plane."""
    monkeypatch.setattr(chunked, "_CPU_PIECE", 512**2 // 16)
    arguments = Case(1, 2, 512, head=1, padded=True).arguments(torch.float64)
    peak = peak_bytes(lambda: outcome(sd.fused.attention, LAYERS[layer](), arguments), "cpu")
    assert peak < (pieces + 1) * 8 * chunked._CPU_PIECE


LONG_PLANE = """
import torch, structdrop as sd
from bench.memory import resident_bytes
layers = [sd.DropBlock(), sd.BatchDropBlock(), sd.ProbDropBlock(causal=False), sd.ProbDropBlock()]
for tokens in (50, 30_000):
    x = torch.randn(1, 1, tokens, 1)
    for layer in layers:
        sd.fused.attention(layer, x, x, x)
    print(resident_bytes("VmHWM"))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="a process's peak is read from Linux's /proc")
def test_one_long_plane_takes_its_mask_and_a_band_of_rows():
    """In a new process, since torch does not see what C++ allocates."""
    printed = subprocess.check_output([sys.executable, "-c", LONG_PLANE], cwd=ROOT)
    before, after = map(int, printed.split())
    assert 0.5 < (after - before) / (30_000**2 / 8) < 1.3


def test_a_lone_key_head_broadcasts():
    arguments = Case(key_heads=1).arguments()
    assert_agrees(LAYERS["Dropout"](), arguments | {"enable_gqa": False})


X = torch.ones(2, 4, 5, 8)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"layer": nn.Dropout()}, TypeError, "layer is a torch.nn"),
        ({"layer": sd.AttentionDropout(8)}, TypeError, "pass structdrop's ProbDropBlock"),
        ({"layer": sd.DropBlock(layout=sd.Tokens(4))}, ValueError, "layout=Tokens"),
        ({"layer": sd.DropBlock(0.1, (2, 2, 2))}, ValueError, "has 3 axes"),
        ({"layer": sd.ProbDropBlock(causal=False), "is_causal": True}, ValueError, "leak later tokens"),
        ({"query": X[0, 0, 0]}, ValueError, r"query has shape \(8,\)"),
        ({"key": torch.ones(3, 4, 5, 8)}, ValueError, "must broadcast"),
        ({"value": X[:, :3], "enable_gqa": True}, ValueError, "but value has 3"),
        ({"attn_mask": torch.ones(1, 1, 1, 5, 5)}, ValueError, "does not broadcast"),
        ({"key": None}, TypeError, "key is a NoneType"),
        ({"value": X.long()}, TypeError, "value has dtype torch.int64"),
        ({"key": X.double()}, TypeError, "convert them to the same dtype"),
        ({"key": X.to("meta")}, ValueError, "key is on meta"),
        ({"key": X[..., :4]}, ValueError, "have shapes"),
        ({"value": X[:, :, :4]}, ValueError, "have shapes"),
        ({"key": X[:, :2], "value": X[:, :2]}, ValueError, "enable_gqa=True"),
        ({"key": X[:, :3], "value": X[:, :3], "enable_gqa": True}, ValueError, "a divisor"),
        ({"attn_mask": torch.ones(5, 5, dtype=torch.int64)}, TypeError, "attn_mask .* torch.int64"),
        ({"attn_mask": torch.ones(2, 5)}, ValueError, "as attention_mask instead"),
        ({"attention_mask": torch.ones(2, 1, 5, 5)}, ValueError, r"pass \(N, T\)"),
        ({"attention_mask": -torch.ones(2, 5)}, ValueError, "as an additive mask does"),
        ({"attention_mask": torch.ones(2, 3), "query": X[:, :, :3]}, ValueError, "both queries and keys"),
        ({"is_causal": 1}, TypeError, "is_causal=1"),
        ({"scale": torch.tensor(0.5, requires_grad=True)}, TypeError, "is not a number"),
        ({"scale": float("nan")}, ValueError, "is not finite"),
    ],
)
def test_bad_arguments(changes, error, message, training):
    arguments = {"layer": sd.DropBlock(layout=MAP), "query": X, "key": X, "value": X} | changes
    arguments["layer"].train(training)
    with pytest.raises(error, match=message):
        sd.fused.attention(**arguments)
