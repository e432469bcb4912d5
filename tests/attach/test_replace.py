"""The layer takes the place of the model's own dropout at its site, and of no other."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import structdrop as sd
from tests import attach_models as m
from tests.attach_models import HEADS, IDS, WIDTH

pytestmark = pytest.mark.filterwarnings("error:the model's own dropout")

OFF = sd.ProbDropBlock(0.0)


def whisper(**options):
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": WIDTH, "decoder_ffn_dim": WIDTH}
    sizes |= {"decoder_attention_heads": HEADS, "max_source_positions": 5, "use_cache": False}
    return m.transformer("whisper", **sizes | options)


def on_speech(model):
    features = torch.linspace(0, 1, 2400).view(3, 80, 10)
    return model(features, decoder_input_ids=IDS)[0]


def without_embeddings_dropout(model):
    """These families use one rate there and on their branches."""
    for name, module in model.named_modules():
        if name.endswith("embeddings.dropout"):
            module.p = 0.0
        elif name in ("encoder", "decoder") and hasattr(module, "dropout"):
            module.dropout = 0.0
    return model


# Each has dropout at the ends of its branches.
MODELS = {
    "bert": m.Case(lambda: m.transformer("bert", hidden_dropout_prob=0.3), m.on_text),
    "gpt2": m.Case(lambda: m.transformer("gpt2", resid_pdrop=0.3), m.on_text),
    "modernbert": m.Case(lambda: m.transformer("modernbert", attention_dropout=1e-9), m.on_text),
    "bart": m.Case(lambda: m.bart(dropout=0.3), m.on_text),
    "opt": m.Case(lambda: m.transformer("opt", dropout=0.3, ffn_dim=8, word_embed_proj_dim=WIDTH), m.on_text),
    "whisper": m.Case(lambda: whisper(dropout=0.3), on_speech),
    "vit": m.Case(lambda: m.transformer("vit", hidden_dropout_prob=0.3), m.on_pixels),
}


@pytest.mark.parametrize("name", MODELS)
def test_each_branchs_dropout_is_off_until_detach(name):
    build, run = MODELS[name]
    model = without_embeddings_dropout(build())
    before, stock, clean = m.fingerprint(model), m.seeded(run, model), run(model.eval())
    plan = sd.plan(model, OFF)
    assert m.fingerprint(model) == before
    replaced = str(plan).count("(1e-09)" if name == "modernbert" else "(0.3)")
    assert replaced == (2 if name == "modernbert" else len(plan))
    assert "stays" not in str(plan)

    sd.attach(model.train(), OFF)
    assert str(sd.plan(model)) == str(plan)
    torch.testing.assert_close(run(model), clean)
    sd.detach(model)
    assert m.fingerprint(model) == before

    sd.attach(model, OFF, replace=False)
    assert torch.equal(m.seeded(run, model), stock)
    assert "stays" in str(sd.plan(model))
    assert "replaces" not in str(sd.plan(model))


@pytest.mark.parametrize(("replace", "share"), [(True, 0.1), (False, 0.19)])
def test_bert_loses_the_share_that_monitor_shows(replace, share):
    model = m.transformer("bert", hidden_size=128, hidden_dropout_prob=0.1)
    sites = sd.attach(model, sd.ProbDropBlock(0.1), replace=replace)
    zeros = []
    for site in map(model.get_submodule, sites):
        site.register_forward_hook(lambda *call: zeros.append((call[2] == 0).float().mean()))
    with sd.monitor(model) as report:
        model(torch.randint(2, 40, (8, 64)))
    assert torch.stack(zeros).mean().item() == pytest.approx(share, abs=0.015)
    if replace:
        shown = [report[f"{site}.structdrop"].dropped for site in sites]
        assert shown == pytest.approx([each.item() for each in zeros], abs=1e-3)


def test_dropout_elsewhere_stays_and_the_plan_shows_drop_path():
    model = m.timm_vit(proj_drop_rate=0.2, attn_drop_rate=0.3, drop_path_rate=0.5)
    sd.attach(model, OFF)
    block = model.blocks[1]
    assert (block.attn.proj_drop.p, block.mlp.drop2.p) == (0, 0)
    assert (block.attn.attn_drop.p, block.mlp.drop1.p, block.drop_path2.drop_prob) == (0.3, 0.2, 0.5)
    heading, *_, last = str(sd.plan(model)).splitlines()
    assert last[heading.index("replaces") :].startswith("mlp.drop2 (0.2)")
    assert last[heading.index("stays") :] == "drop_path2 (DropPath)"

    model = m.bart(dropout=0.1, activation_dropout=0.2, attention_dropout=0.3)
    sd.attach(model, OFF)
    block = model.decoder.layers[0]
    assert (block.dropout, block.activation_dropout, block.self_attn.dropout) == (0, 0.2, 0.3)
    assert model.decoder.dropout == 0.1


def test_a_saved_config_has_the_models_own_rates_and_its_plan_replaces_them_again(tmp_path):
    model = m.bart(dropout=0.3)
    sd.attach(model, sd.ProbDropBlock(0.1))
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["dropout"] == 0.3
    loaded = type(model).from_pretrained(tmp_path)
    assert loaded.encoder.layers[0].dropout == 0.3
    sd.attach(loaded, loaded.config.structdrop)
    assert loaded.encoder.layers[0].dropout == 0


@pytest.mark.parametrize("how", ["attached", "flex_attention"])
def test_the_dropout_inside_an_attention_is_found_whatever_computes_that(how):
    model = m.transformer("gpt2", resid_pdrop=0.3)
    if how == "attached":
        sd.attach(model, OFF, after=[], attention=True)
    else:
        vars(model.config)["_attn_implementation_internal"] = how
    implementation = model.config._attn_implementation
    sd.attach(model, OFF)
    assert [block.attn.resid_dropout.p for block in model.h] == [0, 0]
    assert model.config._attn_implementation == implementation


class Block(nn.Module):
    def __init__(self, code, drop=nn.Dropout):
        super().__init__()
        self.code, self.rate, self.drop = code, 0.25, drop(0.5)
        self.norm, self.first, self.second = nn.LayerNorm(8), nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.code(self, x)


def attach_to_branches(block, **options):
    sd.attach(block, OFF, after=Block, where="branch", **options)
    return block.drop.p, block.rate


def two_branches(self, x):
    x = x + self.drop(self.first(self.norm(x)))
    return x + self.drop(self.second(x))


@pytest.mark.parametrize(
    ("code", "rates"),
    [
        (two_branches, (0, 0.25)),
        (lambda self, x: x + 0.5 * F.dropout(self.first(x), self.rate, self.training), (0.5, 0)),
        (lambda self, x: x + torch.dropout(self.first(x).view(x.shape), self.rate, self.training), (0.5, 0)),
        (
            lambda self, x: x + (F.dropout(self.first(x), self.rate) if self.training else self.first(x)),
            (0.5, 0),
        ),
        (lambda self, x: x + self.second(self.drop(self.first(x))), (0.5, 0.25)),
        (lambda self, x: self.drop(x + self.first(x)), (0.5, 0.25)),
        (lambda self, x: x + self.norm(self.drop(self.first(x))), (0.5, 0.25)),
        (lambda self, x: x + F.dropout1d(self.first(x), self.rate), (0.5, 0.25)),
    ],
    ids=[
        "shared",
        "scaled",
        "reshaped",
        "in training",
        "inside",
        "on the stream",
        "before a norm",
        "channels",
    ],
)
def test_hand_written_blocks(code, rates):
    assert attach_to_branches(Block(code)) == rates


def test_a_models_own_sd_dropout_is_replaced():
    block = Block(two_branches, sd.Dropout)
    assert attach_to_branches(block) == (0, 0.25)
    sd.detach(block)
    assert block.drop.p == 0.5


@pytest.mark.parametrize(
    ("code", "options", "name"),
    [
        (lambda self, x: x + self.drop(self.second(self.drop(self.first(x)))), {}, "drop (0.5)"),
        (lambda self, x: x + F.dropout(self.first(x), 0.1, self.training), {}, "F.dropout (0.1)"),
        (two_branches, {"exclude": "second"}, "drop (0.5)"),
    ],
    ids=["used inside too", "no attribute", "used on a branch with no site"],
)
def test_dropout_that_cannot_be_turned_off_alone_stays_with_a_warning(code, options, name):
    block = Block(code)
    with pytest.warns(UserWarning, match="the model's own dropout stays at 1 of the sites"):
        assert attach_to_branches(block, **options) == (0.5, 0.25)
    heading, row = str(sd.plan(block)).splitlines()
    assert row[heading.index("stays") :] == name
    sd.detach(block)
    assert attach_to_branches(block, replace=False, **options) == (0.5, 0.25)


@pytest.mark.parametrize("after", [nn.Dropout, "nn.Dropout", nn.ReLU])
def test_named_sites_replace_the_dropout_that_they_are_or_that_follows(after):
    placed = sd.DropBlock(0.2)
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.Dropout(0.5), nn.Conv2d(4, 4, 1), placed)
    assert len(sd.attach(model, sd.DropBlock(0.1), after=after)) == 1
    assert (model[2].p, placed.p) == (0, 0.2)


def test_a_block_without_a_branch_keeps_its_output():
    with torch.device("meta"):
        model = m.timm_model("efficientnet_b0")
    sites = {site["name"]: site for site in sd.plan(model, sd.DropBlock()).to_dict()["sites"]}
    assert sites["blocks.1.0"]["at"] == "output"
    assert sites["blocks.1.1.bn3"]["at"] == "branch"
    assert not any(site["note"] for site in sites.values())


def rates_in(plan):
    return [site["layer"]["p"] for site in plan.to_dict()["sites"]]


@pytest.mark.parametrize(
    ("options", "rates"),
    [
        ({}, [0.1, 0.1, 0.2, 0.2, 0.3, 0.3]),
        ({"where": "block", "attention": True}, [0.1, 0.2, 0.3] * 2),
        ({"after": [], "attention": True}, [0.1, 0.2, 0.3]),
        ({"after": "**.linear2"}, [0.1, 0.2, 0.3]),
        ({"exclude": "layers.0"}, [0.15, 0.15, 0.3, 0.3]),
    ],
    ids=str,
)
def test_by_depth_gives_all_of_a_blocks_sites_its_share(options, rates):
    model, layer = nn.TransformerEncoder(m.torch_encoder().layers[0], 3), sd.DropBlock(0.3)
    sd.attach(model, layer, by_depth=True, **options)
    sd.LinearSchedule(model, 10)
    assert rates_in(sd.plan(model)) == pytest.approx(rates)
    assert layer.p == 0.3


@pytest.mark.parametrize("option", ["replace", "by_depth"])
def test_the_options_are_flags_and_do_not_go_with_a_plan(option):
    model = m.torch_encoder()
    with pytest.raises(TypeError, match=option):
        sd.attach(model, OFF, **{option: "yes"})
    with pytest.raises(TypeError, match=f"leave out {option}="):
        sd.attach(model, sd.plan(model, OFF), **{option: option == "by_depth"})


@pytest.mark.parametrize(
    "layer",
    [sd.ProbDropBlock(0.3), sd.DropBlock(0.3), sd.BatchDropBlock(0.3), sd.AttentionDropout(WIDTH, 0.3)],
    ids=lambda layer: type(layer).__name__,
)
def test_a_loop_that_turns_dropout_off_reaches_every_layer(layer):
    model = m.transformer("bert", hidden_dropout_prob=0.1)
    clean = m.on_text(copy.deepcopy(model).eval())
    sd.attach(model, layer)
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0
    torch.testing.assert_close(m.on_text(model), clean)


def test_include_and_after_mean_the_models_own_dropout():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), sd.DropBlock(0.2))
    with pytest.raises(ValueError, match="has no Dropout; take it out of include"):
        sd.LinearSchedule(model, 10, include=[nn.Dropout])
    with pytest.raises(ValueError, match="matches nothing"):
        sd.attach(model, OFF, after=nn.Dropout)
