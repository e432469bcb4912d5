"""Attached models that a release pickled open in every later one. Never remake these files; add new ones."""

import io
import json
import pickle
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint_sequential

import structdrop as sd
from tests import attach_models as m
from tests.attach_models import MASK


@pytest.fixture(params=[1, 2, 3], ids="version-{}".format)
def stored(request):
    models = torch.load(Path(__file__).parent / f"attached-{request.param}.pt", weights_only=False)
    return models if request.param > 1 else pickle.loads(pickle.dumps(models))  # it can be saved again


def test_sites_keep_their_layouts(stored):
    calls = m.calls_in(stored["tagger"], lambda model: model(m.tokens(), MASK))
    assert [call.mask for call in calls] == [None] * 2  # its layers need none
    calls += m.calls_in(stored["patches"], m.on_images)
    assert [call.layout for call in calls[2:]] == [sd.TokenGrid((4, 6), 1)] * 2
    calls += m.calls_in(stored["convolution"], m.on_images)
    assert [m.dropped(call) > 0.1 for call in calls] == [True] * 5
    for model in stored.values():
        sd.detach(model)
        assert not m.layers(model)


def test_checkpointed_sites_keep_their_grid(stored):
    model = stored["patches"]

    def run(model):
        return model(m.images(32, 64)) + model(m.images(64, 32))

    expected = m.gradients(model, run)
    blocks = list(model.blocks)
    model.blocks.forward = lambda x: checkpoint_sequential(blocks, 2, x, use_reentrant=False)
    torch.testing.assert_close(m.gradients(model, run), expected)


def test_version_3_of_attention_of_a_fused_block_and_of_a_plan():
    folder = Path(__file__).parent
    models = torch.load(folder / "attached-3.pt", weights_only=False)
    assert "is fused" in repr(models["fused"])
    assert (m.on_images(models["fused"]) == 0).sum() > (m.on_images(models["fused"].eval()) == 0).sum()

    again = m.torch_encoder()
    assert len(sd.attach(again, json.loads((folder / "plan-1.json").read_text()))) == 8
    again.load_state_dict(again.state_dict() | _without_vectors(models["encoder"].state_dict()))
    assert sd.plan(again) == sd.plan(models["encoder"])
    assert torch.equal(m.seeded(m.on_tokens, again), m.seeded(m.on_tokens, models["encoder"]))


def test_the_causal_form_of_version_3_becomes_the_per_token_form():
    folder = Path(__file__).parent
    models = torch.load(folder / "causal-3.pt", weights_only=False)
    planned = m.torch_encoder()
    sd.attach(planned, json.loads((folder / "plan-2.json").read_text()))
    for stored, new, options, run in [
        (models["tagger"], m.Tagger(), {"after": "blocks.*"}, lambda model: model(m.tokens(), MASK)),
        (models["encoder"], m.torch_encoder(), {"attention": True}, m.on_tokens),
        (planned, m.torch_encoder(), {"attention": True}, m.on_tokens),
    ]:
        new.load_state_dict(stored.state_dict())
        sd.attach(new, sd.ProbDropBlock(0.3, 2, max_saliency=2), **options)
        assert torch.equal(m.seeded(run, stored), m.seeded(run, new))
        assert torch.equal(m.seeded(run, pickle.loads(pickle.dumps(stored))), m.seeded(run, new))
    calls = m.calls_in(models["paper"], m.on_tokens)
    assert [torch.equal(call.mask, MASK.bool()) for call in calls] == [True] * 4


def test_version_3_keeps_its_sites_and_the_models_own_dropout():
    folder = Path(__file__).parent
    stored = torch.load(folder / "own-dropout-3.pt", weights_only=False)
    models = [stored["encoder"], m.torch_encoder(dropout=0.2), m.torch_encoder(dropout=0.2)]
    sd.attach(models[1], stored["plan"])
    sd.attach(models[2], json.loads((folder / "plan-3.json").read_text()))
    for model in models:
        assert sd.plan(model) == sd.plan(m.torch_encoder(dropout=0.2), sd.DropBlock(0.3, 2), replace=False)
        assert [block.dropout1.p for block in model.layers] == [0.2] * 2

    from torchvision.models.resnet import BasicBlock

    again = torch.nn.Sequential(BasicBlock(4, 4), BasicBlock(4, 4))
    assert sd.attach(again, stored["plan of blocks"]) == sd.plan(stored["blocks"]).sites == ["0", "1"]


def test_version_4_has_replaced_the_models_own_dropout_and_restores_it():
    folder = Path(__file__).parent
    stored, planned = torch.load(folder / "replaced-4.pt", weights_only=False), m.torch_encoder(dropout=0.2)
    sd.attach(planned, json.loads((folder / "plan-4.json").read_text()))
    assert str(sd.plan(stored)) == str(sd.plan(planned))
    for model in (stored, planned):
        assert [layer.p for layer in m.layers(model).values()] == [0.15, 0.15, 0.3, 0.3]
        assert [(block.dropout.p, block.dropout1.p) for block in model.layers] == [(0.2, 0)] * 2
        sd.detach(model)
        assert [block.dropout1.p for block in model.layers] == [0.2] * 2


@pytest.mark.parametrize(
    ("name", "run", "sites"),
    [
        ("encoder", m.on_tokens, 6),
        ("blocks", lambda model: model(torch.randn(2, 4, 8, 8)), 2),
        ("patches", m.on_images, 2),
        ("paper", m.on_images, 2),
    ],
)
def test_version_5_was_saved_before_its_first_call(name, run, sites):
    model = torch.load(Path(__file__).parent / "attached-5.pt", weights_only=False)[name]
    assert len(sd.plan(model)) == sites
    assert [m.dropped(call) > 0.1 for call in m.calls_in(model, run)] == [True] * sites
    sd.detach(model)
    assert not m.layers(model)


def _without_vectors(state):
    return {key: value for key, value in state.items() if "structdrop" not in key}


@pytest.fixture(scope="module")
def of_libraries():
    """Made by release 0.2.0. The libraries' own classes open only in the releases that pickled them."""
    if not (version("transformers").startswith("5.27.") and version("timm") == "1.0.32"):
        pytest.skip("these models need transformers 5.27 and timm 1.0.32")
    return (Path(__file__).parent / "libraries-2.pt").read_bytes()


@pytest.mark.parametrize(
    ("name", "run"),
    [
        ("bert", m.on_text),
        ("deberta", m.on_text),
        ("vit", lambda model: model(m.images(16, 24))),
        ("vit with another forward", lambda model: model(m.images(16, 24))),
        ("ranked", m.on_tokens),
        ("batch second", lambda model: model(m.tokens().transpose(0, 1), src_key_padding_mask=MASK == 0)),
    ],
)
def test_the_libraries_models_keep_their_sites(of_libraries, name, run):
    model = torch.load(io.BytesIO(of_libraries), weights_only=False)[name]
    expected, layers = m.seeded(run, model), m.layers(model)
    assert torch.equal(m.seeded(run, pickle.loads(pickle.dumps(model))), expected)
    calls = m.calls_in(model, run)
    assert {call.name for call in calls} == layers.keys()
    for call in calls:
        assert m.dropped(call) > 0.05
        needs_padding = name in ("bert", "ranked", "batch second")
        assert torch.equal(call.mask, MASK.bool()) if needs_padding else call.mask is None
    assert len(sd.plan(model)) == len(layers)
    sd.detach(model)
    assert not m.layers(model)
    assert torch.equal(run(model), run(model))


@pytest.mark.usefixtures("of_libraries")
def test_version_3_of_a_model_of_transformers_still_saves_its_plan_and_loads_its_vector(tmp_path):
    model = torch.load(Path(__file__).parent / "saving-3.pt", weights_only=False)
    model.load_state_dict({"renamed.0.structdrop.weight": torch.ones(8)}, strict=False)
    model.save_pretrained(tmp_path)
    again = type(model).from_pretrained(tmp_path)
    sd.attach(again, again.config.structdrop)
    assert again.encoder.layer[0].structdrop.weight.tolist() == [1] * 8
    sd.detach(model)
    assert not vars(model).keys() & {"save_pretrained", "load_state_dict"}
