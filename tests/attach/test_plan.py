"""`plan`, `where=` and `exclude=`."""

import json
import math
import pickle

import pytest
import torch
from torch import nn

import structdrop as sd
from tests import attach_models as m
from tests.attach.test_leaks import Block, Stack
from tests.attach_models import HEADS, IDS, MASK, WIDTH

CASES = {
    "resnet": (m.Case(m.timm_resnet, m.on_images), sd.BatchDropBlock(0.3, (2, 3), share="batch"), {}),
    "branches": (m.Case(m.timm_convnext, m.on_images), sd.Dropout(0.3), {"where": "branch"}),
    "vit": (m.Case(m.timm_vit, m.on_images), sd.DropBlock(0.3, 2), {"attention": True}),
    "ranked": (m.Case(m.torch_encoder, m.on_tokens), sd.AttentionDropout(WIDTH, 0.3, learn=False), {}),
    "bert": (
        m.Case(lambda: m.transformer("bert"), m.on_text),
        sd.ProbDropBlock(0.3, layout=sd.Tokens(4), causal=False, max_saliency=math.inf),
        {"exclude": "encoder.layer.0", "attention": True},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_plan_changes_nothing_and_does_what_attach_would(name):
    (build, run), layer, options = CASES[name]
    model, direct = m.seeded(lambda _: build(), None), m.seeded(lambda _: build(), None)
    before, state = m.fingerprint(model), torch.get_rng_state()
    plan = sd.plan(model, layer, **options)
    assert m.fingerprint(model) == before
    assert torch.equal(torch.get_rng_state(), state)

    assert sd.attach(direct, layer, **options) == plan.sites
    for form in (
        plan,
        pickle.loads(pickle.dumps(plan)),
        json.loads(json.dumps(plan.to_dict(), allow_nan=False)),
    ):
        assert sd.attach(model, form) == plan.sites
        assert sd.plan(model) == plan
        model.load_state_dict(direct.state_dict())
        assert torch.equal(m.seeded(run, model), m.seeded(run, direct))
        sd.detach(model)


def test_the_table_and_what_a_call_fills_in():
    model = m.timm_vit(depth=1)
    assert str(sd.plan(model)) == "Nothing is attached."
    sd.attach(model, sd.DropBlock(0.2, 2))
    sd.LinearSchedule(model, 10)
    heading, *rows = (line.split("  ") for line in str(sd.plan(model)).splitlines())
    assert "".join(heading).replace(" ", "") == "siteatlayerlayoutpaddingfused"
    assert [cell.strip() for cell in rows[1] if cell] == [
        *("blocks.0.mlp", "branch", "DropBlock(p=0.2, block_size=2)"),
        *("(a call will tell)", "none", "no"),
    ]
    assert str(sd.plan(m.timm_vit(depth=1), sd.ProbDropBlock())).count("attn_mask of Block") == 2
    m.on_images(model)
    assert str(sd.plan(model)).count("TokenGrid(size=(4, 6), prefix=1)") == 2
    assert str(sd.plan(m.timm_resnet(), sd.DropBlock())).count(" yes") == 5


def test_a_block_with_no_branch_keeps_its_output_and_the_plan_says_so():
    model = m.Tagger()
    plan = sd.plan(model, sd.DropBlock(layout=sd.Tokens()), after="blocks.0", where="branch")
    assert plan.sites == ["blocks.0"]
    assert "no branch was found" in str(plan)


def torchvision_vit():
    from torchvision.models import VisionTransformer

    return VisionTransformer(64, 16, 1, HEADS, WIDTH, WIDTH)


def t5():
    return m.transformer("t5", d_ff=WIDTH, d_kv=8, num_hidden_layers=1, num_decoder_layers=1, use_cache=False)


@pytest.mark.parametrize(
    ("build", "options", "sites"),
    [
        (torchvision_vit, {}, "encoder.layers.encoder_layer_0.{dropout,mlp}"),
        (lambda: Stack(lambda: Block("flag")), {"exclude": "blocks.0"}, "blocks.1.{attn,mlp}"),
        (lambda: m.transformer("gpt2", num_hidden_layers=1), {}, "h.0.{attn,mlp}"),
        (lambda: m.transformer("vit", num_hidden_layers=1), {}, "layers.0.{attention,mlp}"),
        (t5, {"exclude": "encoder"}, "decoder.block.0.layer.{0,1,2}.dropout"),
        (m.timm_vit, {"exclude": ["Attention", "blocks.0"]}, "blocks.1.{mlp}"),
        (m.timm_vit, {"after": "blocks.1"}, "blocks.{1}"),
        (m.timm_vit, {"after": "blocks.1", "where": "branch"}, "blocks.1.{attn,mlp}"),
        (lambda: m.torchvision_resnet("Bottleneck"), {"where": "branch"}, "layer{1,2,3,4}.0.bn3"),
    ],
)
def test_sites(build, options, sites):
    start, parts, end = sites.replace("}", "{").split("{")
    assert sd.attach(build(), sd.DropBlock(), **options) == [start + part + end for part in parts.split(",")]


def test_a_hand_worked_branch():
    """The skip path passes whole, and the branch is dropped before the add."""

    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 1)
            nn.init.zeros_(self.second.weight)
            nn.init.ones_(self.second.bias)

        def forward(self, x):
            return x + self.second(self.first(x))

    block = Residual()
    sd.attach(block, sd.DropBlock(0.5, 2, rescale="none"), after=Residual, where="branch")
    assert block(torch.full((4, 2, 8, 8), 10.0)).unique().tolist() == [10, 11]


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_attention_in_t5(implementation):
    def run(model):
        return model(IDS, MASK, IDS[:, :7])[0]

    model = t5()
    model.set_attn_implementation(implementation)
    expected = m.gradients(model, run)
    assert len(sd.attach(model, sd.ProbDropBlock(1e-9, 2), after=[], attention=True)) == 3
    torch.testing.assert_close(m.gradients(model, run), expected, rtol=1e-3, atol=1e-4)
    for layer in m.layers(model).values():
        layer.p = 0.5
        assert not torch.allclose(run(model), expected[0], atol=1e-4)
        layer.p = 0


def test_a_schedules_state_for_blocks_loads_into_branches():
    def scheduled(where):
        model = m.torch_encoder()
        sd.attach(model, sd.DropBlock(0.2), where=where)
        return model, sd.LinearSchedule(model, 10)

    _, old = scheduled("block")
    old.step(5)
    model, new = scheduled(None)
    new.load_state_dict(old.state_dict())
    assert [layer.p for layer in m.layers(model).values()] == [0.1] * 4
    with pytest.raises(ValueError, match='where="block"'):
        new.load_state_dict(old.state_dict() | {"targets": [0.1, 0.2]})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda plan: plan.update(format=2), "format 2.*upgrade"),
        (lambda plan: plan.pop("format"), "has the keys"),
        (lambda plan: plan["sites"].clear(), "the plan is empty"),
        (lambda plan: plan["sites"][-1].update(name="layers.9"), "'layers.9'.*no such module"),
        (lambda plan: plan["sites"][-1].update(colour="red"), "cannot read.*colour"),
        (lambda plan: plan["sites"][-1]["layer"].update(p=2), "cannot read.*p"),
        (lambda plan: plan["sites"][-1]["layer"].update({"class": "Linear"}), "class='Linear'"),
        (lambda plan: plan["sites"].append(plan["sites"][0]), "already attached"),
    ],
)
def test_a_bad_plan_is_named_and_changes_nothing(change, message):
    model = m.torch_encoder()
    plan, before = sd.plan(model, sd.DropBlock()).to_dict(), m.fingerprint(model)
    change(plan)
    with pytest.raises(ValueError, match=message):
        sd.attach(model, plan)
    assert m.fingerprint(model) == before


def test_keywords_go_with_a_layer_alone():
    model = m.torch_encoder()
    with pytest.raises(TypeError, match="leave out where="):
        sd.attach(model, sd.plan(model, sd.DropBlock()), where="block")
    with pytest.raises(TypeError, match="leave out after="):
        sd.plan(model, after="layers.0")
