"""What users saved with a release must open in every later one. Never remake these files; add new ones."""

import json
import math
import pickle
from functools import partial
from pathlib import Path

import pytest
import torch

import structdrop as sd
from tests.attach_models import MASK, calls_in, dropped, on_tokens, tokens

STORED = Path(__file__).parent


def test_version_1():
    model = torch.load(STORED / "model-1.pt", weights_only=False)
    built = [
        sd.ProbDropBlock(0.1, (2, 3), rate="seed", rescale="none"),
        sd.DropBlock(0.2, 5, layout="NHWC"),
        sd.BatchDropBlock(0.3, share="batch"),
        sd.Dropout(0.4, inplace=True),
    ]
    for layer, expected in zip(model, built, strict=True):
        assert repr(layer) == repr(expected)
        assert (layer(torch.ones(4, 24, 24, 24)) == 0).any()

    schedule = sd.LinearSchedule(model, 7)
    schedule.load_state_dict(json.loads((STORED / "schedule-1.json").read_text()))
    schedule.step()
    assert [layer.p for layer in model] == [0.05, 0.1, 0.15, 0.2]


def test_version_1_of_a_pickled_schedule():
    model, schedule = torch.load(STORED / "schedule-1.pt", weights_only=False)
    schedule.step()
    assert [layer.p for layer in model] == [0.1, 0.2]
    assert schedule.state_dict()["cooldown"] == 0


def test_version_3_of_a_schedule():
    layer = sd.DropBlock(0.5)
    schedule = sd.LinearSchedule(layer, 7)
    schedule.load_state_dict(json.loads((STORED / "schedule-3.json").read_text()))
    rates = [layer.p]
    for step in (27, 30):
        schedule.step(step)
        rates.append(layer.p)
    assert rates == pytest.approx([0.2 * 3 / 27, 0, 0.2])


def test_version_2_of_a_schedule_and_of_layers_in_its_cooldown():
    model, pickled = torch.load(STORED / "schedule-2.pt", weights_only=False)
    state = json.loads((STORED / "schedule-2.json").read_text())
    assert type(pickled) is sd.LinearSchedule
    assert pickled.state_dict() == state | {"format": 3, "cooldown_steps": 1}
    pickled.step(9)
    assert [layer.p for layer in model] == [0, 0]
    schedule = sd.LinearSchedule(model, 1, include=torch.nn.Dropout)
    schedule.step()
    assert [layer.p for layer in model] == [0.2, 0.4]
    schedule.load_state_dict(state)
    assert [layer.p for layer in model] == [0, 0]


@pytest.mark.parametrize("name", ["model-1.pt", "compat-1.pt"])
def test_old_layers_open_with_weights_only(name):
    with torch.serialization.safe_globals([torch.nn.Sequential, torch.nn.ModuleList]):
        assert repr(torch.load(STORED / name)) == repr(torch.load(STORED / name, weights_only=False))


def test_version_1_of_token_layers():
    layers = torch.load(STORED / "tokens-1.pt", weights_only=False)["layers"]
    built = [
        sd.ProbDropBlock(0.3, layout=sd.Tokens(2), causal=False, max_saliency=math.inf),
        sd.DropBlock(0.3, 2, layout=sd.TokenGrid((3, 3), 1)),
        sd.BatchDropBlock(0.3, layout=sd.AttentionMap()),
        sd.AttentionDropout(16, 0.3, prefix=1),
    ]
    for layer, expected, x in zip(layers, built, (tokens(), tokens(), tokens()[None], tokens()), strict=True):
        assert repr(layer) == repr(expected)
        assert (layer(x) == 0).any()
    assert torch.equal(layers[3].weight, torch.arange(16) / 16)


def test_version_1_of_an_attached_model():
    stored = torch.load(STORED / "tokens-1.pt", weights_only=False)
    calls = calls_in(stored["attached"], on_tokens)
    assert len(calls) == 3
    for call in calls:
        assert dropped(call) > 0
        assert torch.equal(call.mask, MASK == 1)
    sd.detach(stored["attached"])
    assert not calls_in(stored["attached"], on_tokens)

    layer, fused, config = stored["stand-ins"]
    assert (bool(fused), config._attn_implementation) == (False, "structdrop")
    layer.eval()
    assert (bool(fused), config._attn_implementation) == (True, "sdpa")


def test_a_program_exported_with_version_1_gives_what_it_gave():
    """It has each kind of layer, in training mode, with the peers' rules named in its operators."""
    stored = torch.load(STORED / "exported-1-results.pt")
    program = torch.export.load(STORED / "exported-1.pt2").module()
    x, tokens, attention_mask = stored["inputs"]
    torch.manual_seed(1)
    outputs = program(x.requires_grad_(), tokens, attention_mask)
    torch.testing.assert_close(outputs, stored["outputs"])
    for y in outputs[:6]:
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y / x)


def _on_sequences(layers, x, real):
    """What the programs `exported-2.pt2` and `exported-3.pt2` were exported from."""
    heads = x.unflatten(2, (2, 8)).transpose(1, 2)
    return (
        layers["tokens"](x, real),
        layers["signals"](x),
        layers["map"]((heads @ heads.mT).softmax(3), real),
        sd.fused.attention(layers["any"], heads, heads, heads, attention_mask=real),
        sd.fused.add_relu(layers["signals"], x, x.flip(0)),
        sd.fused.add_relu(layers["any"], heads, heads.flip(0)),
    )


@pytest.mark.parametrize("kind", ["pickled", "pickled again", "exported"])
def test_version_2_on_sequences_keeps_the_papers_form(kind):
    stored = torch.load(STORED / "sequences-2.pt", weights_only=False)
    if kind == "exported":
        program = torch.export.load(STORED / "exported-2.pt2").module()
    else:
        layers = stored["layers"] if kind == "pickled" else pickle.loads(pickle.dumps(stored["layers"]))
        program = partial(_on_sequences, layers)
    x, real = stored["inputs"]
    torch.manual_seed(1)
    outputs = program(x.requires_grad_(), real)
    torch.testing.assert_close(outputs, stored["outputs"])
    (gradient,) = torch.autograd.grad(sum(y.square().sum() for y in outputs), x)
    torch.testing.assert_close(gradient, stored["gradient"], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("kind", "bound"), [("pickled", 2), ("exported", 4)])
def test_version_3_on_sequences_takes_the_per_token_form(kind, bound):
    """An exported program holds the bound as a number, so it keeps the default of its release."""
    if kind == "exported":
        program = torch.export.load(STORED / "exported-3.pt2").module()
    else:
        program = partial(_on_sequences, torch.load(STORED / "causal-3.pt", weights_only=False)["layers"])
    layer = partial(sd.ProbDropBlock, max_saliency=bound)
    built = {
        "tokens": layer(0.3, (3, 2), layout=sd.Tokens(2)),
        "signals": layer(0.3, 2, layout="NCL"),
        "map": layer(0.05, 2, layout=sd.AttentionMap(), rate="seed"),
        "any": layer(0.3, 2),
    }

    def results(run):
        x = tokens().requires_grad_()
        torch.manual_seed(1)
        outputs = run(x, MASK.bool())[:-1]  # the last is on a map, which has no bound by default
        return outputs, torch.autograd.grad(sum(y.square().sum() for y in outputs), x)

    torch.testing.assert_close(results(program), results(partial(_on_sequences, built)))


@pytest.mark.parametrize(
    "layer",
    [
        sd.ProbDropBlock(layout=sd.Tokens(2)),
        sd.DropBlock(layout=sd.TokenGrid((2, 2))),
        sd.AttentionDropout(4),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_todays_pickles_name_no_private_module(layer):
    assert b"structdrop._" not in pickle.dumps(sd.LinearSchedule(layer, 10))
