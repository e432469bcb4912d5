"""Sites and layouts that are found from a model's structure."""

import warnings

import pytest
import torch
from torch import nn

import structdrop as sd
from tests import attach_models as m
from tests.attach_models import HEADS, IDS, MASK, WIDTH

pytestmark = pytest.mark.filterwarnings("error:(attach|site) ")

BLOCK = sd.DropBlock(0.3, 2)


class Convolutions(nn.Module):
    def __init__(self, takes, gives, kind=nn.Conv2d):
        super().__init__()
        self.body = nn.Sequential(kind(takes, gives, 1), nn.Tanh(), kind(gives, gives, 1))

    def forward(self, x):
        return self.body(x)


class ChannelsLast(Convolutions):
    def forward(self, x):
        return self.body(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class Stage(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.widen = nn.Conv2d(3, width, 1)
        self.units = nn.ModuleList(Convolutions(width, width) for _ in range(2))

    def forward(self, x):
        return self.units[1](self.units[0](self.widen(x[:, :3])))


class RunsItsChildren(Convolutions):
    def forward(self, x):
        for child in self.children():
            x = child(x)
        return x


class Returns(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.pack = pack
        self.layer = nn.Conv2d(3, 3, 1)
        self.norm = nn.BatchNorm2d(3)

    def forward(self, x):
        return self.pack(self.norm(self.layer(x)), x)


class TimeFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, HEADS)
        self.feed = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.feed(self.attention(x, x, x)[0])


def layouts(model, run):
    return [call.layout for call in m.calls_in(model, run)]


def runs_along(call, axis):
    """Whether every dropped element has a dropped neighbour on the axis, short of its end."""
    gone = (call.y == 0).movedim(axis, 0)
    return bool(gone.any() and not (gone[1:-1] & ~gone[:-2] & ~gone[2:]).any())


def test_the_blocks_of_stages_are_sites_and_a_head_is_not():
    model = nn.Sequential(Stage(4), Stage(8))
    model.head = Convolutions(8, 8)
    assert sd.attach(model, BLOCK) == ["0.units.0", "0.units.1", "1.units.0", "1.units.1"]
    assert layouts(model, m.on_images) == ["NCHW"] * 4


@pytest.mark.parametrize(("kind", "layout"), [(nn.Conv1d, "NCL"), (nn.Conv3d, "NCDHW")])
def test_a_map_has_the_axes_of_its_convolutions(kind, layout):
    model = nn.Sequential(Convolutions(3, 4, kind), Convolutions(4, 4, kind))
    sd.attach(model, BLOCK)
    assert layouts(model, lambda model: model(torch.randn(2, 3, *[6] * (len(layout) - 2)))) == [layout] * 2


def test_plain_lists_of_layers():
    def unit():
        return nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.ReLU()

    head = nn.Flatten(), nn.Linear(3, 3), nn.ReLU(), nn.Linear(3, 3)
    assert sd.attach(nn.Sequential(*unit(), *unit(), *head), BLOCK) == ["2", "5"]
    assert sd.attach(nn.Sequential(nn.Sequential(*unit()), nn.Sequential(*unit())), BLOCK) == ["0", "1"]


def test_a_module_that_runs_its_children_does_not_run_the_layer():
    model = nn.Sequential(RunsItsChildren(3, 4), RunsItsChildren(4, 4))
    sd.attach(model, BLOCK)
    assert len(m.calls_in(model, m.on_images)) == 2


def test_the_channels_are_told_by_their_number_or_a_layout_is_demanded():
    model = nn.Sequential(ChannelsLast(8, 8), ChannelsLast(8, 8))
    sd.attach(model, BLOCK)
    assert layouts(model, lambda model: model(torch.randn(2, 6, 7, 8))) == ["NHWC"] * 2
    with pytest.raises(ValueError, match=r"cannot tell which axis .* site '0'.*layout="):
        model(torch.randn(2, 8, 8, 8))


@pytest.mark.parametrize("side", [12, WIDTH])
def test_blocks_lie_on_the_map_of_torchvisions_swin_and_convnext(side):
    from torchvision.models.convnext import CNBlock
    from torchvision.models.swin_transformer import SwinTransformerBlock

    for block, x, axes in [
        (SwinTransformerBlock(WIDTH, HEADS, [4, 4], [0, 0]), torch.randn(2, side, side, WIDTH), {1, 2}),
        (CNBlock(WIDTH, 1.0, 0.0), torch.randn(2, WIDTH, side, side), {2, 3}),
    ]:
        model = nn.Sequential(block, nn.BatchNorm2d(x.shape[1]))
        sd.attach(model, BLOCK, after=type(block))
        (call,) = m.calls_in(model, lambda model, x=x: model(x))
        assert {axis for axis in (1, 2, 3) if runs_along(call, axis)} == axes


def test_an_activation_has_the_order_of_the_layer_before_it():
    from torchvision.models.convnext import CNBlock

    block = CNBlock(8, 1.0, 0.0)
    sd.attach(block, BLOCK, after=nn.GELU)
    assert layouts(block, lambda block: block(torch.randn(2, 8, 8, 8))) == ["NHWC"]


def test_channels_last_video():
    model = nn.Sequential(m.Mixer(), m.Mixer())
    sd.attach(model, BLOCK, where="block")
    y = model(torch.randn(2, 6, 6, 6, WIDTH))
    assert {axis for axis in (1, 2, 3, 4) if runs_along(m.Call("", y, y, None, None), axis)} == {1, 2, 3}


def test_a_users_transformer_gets_no_grid_but_its_padding():
    model = m.Patches()
    assert sd.attach(model, BLOCK) == ["blocks.0.feed", "blocks.1.feed"]
    assert layouts(model, m.on_images) == [sd.Tokens(HEADS)] * 2

    blocks = nn.ModuleList([m.Mixer(), m.Mixer()])
    sd.attach(blocks, m.PAPERS_FORM)
    (call,) = m.calls_in(blocks, lambda blocks: blocks[0](m.tokens(), MASK))
    assert (call.layout, call.mask.tolist()) == (sd.Tokens(HEADS), MASK.bool().tolist())


def test_a_librarys_block_with_other_code_in_it_gets_no_grid():
    model = m.timm_vit()
    model.blocks[0].attn = m.Mixer()  # code of the user's own
    sd.attach(model, BLOCK, after="blocks.0")
    model.blocks[0].forward = model.blocks[0].attn.forward
    assert layouts(model, m.on_images) == [sd.Tokens(HEADS)]


@pytest.mark.parametrize(("form", "mask"), [("real", MASK), ("padded", MASK == 0)])
def test_a_mask_of_unknown_form_is_an_error_until_the_plan_names_its_form(form, mask):
    class Masked(m.Tagger):
        def forward(self, x, mask):
            return self.blocks(x)

    model = Masked()
    plan = sd.plan(model, sd.ProbDropBlock(0.3, layout=sd.Tokens(), causal=False), after="blocks.0").to_dict()
    sd.attach(model, plan)
    with pytest.raises(ValueError, match=r"argument mask of Masked.*attention_mask"):
        model(m.tokens(), mask)
    sd.detach(model)
    plan["sites"][0]["mask"] = form
    sd.attach(model, plan)
    (call,) = m.calls_in(model, lambda model: model(m.tokens(), mask))
    assert torch.equal(call.mask, MASK.bool())


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("after", [None, "**.fc2", "**.layernorm_embedding"])
def test_an_encoder_beside_a_decoder_gets_its_own_padding(after, implementation):
    model = m.bart(attn_implementation=implementation)
    sd.attach(model, m.PAPERS_FORM, after=after, exclude="decoder")
    calls = m.calls_in(model, lambda model: model(IDS, MASK, IDS, MASK.flip(0)))
    assert {call.name.partition(".")[0] for call in calls} == {"encoder"}
    assert all(torch.equal(call.mask, MASK.bool()) for call in calls)


@pytest.mark.parametrize("after", [None, "feature_projection.projection", "**.feed_forward"])
def test_an_audio_model_gets_the_padding_of_its_frames(after):
    convolutions = {"conv_dim": [8] * 2, "conv_stride": [5, 4], "conv_kernel": [5, 4]}
    model = m.transformer("wav2vec2", **convolutions, num_conv_pos_embedding_groups=2, mask_time_prob=0.0)
    sd.attach(model, m.PAPERS_FORM, after=after)
    heard = torch.arange(200) < torch.tensor([[200], [120]])
    calls = m.calls_in(model, lambda model: model(torch.randn(2, 200), heard.long()))
    assert {str(call.mask.sum(1).tolist()) for call in calls} == {"[10, 6]"}


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_model_that_pads_further_and_a_tuned_prefix():
    model = m.transformer("longformer", attention_window=8)
    sd.attach(model, m.PAPERS_FORM)
    assert [call.mask.tolist() for call in m.calls_in(model, m.on_text)] == [
        nn.functional.pad(MASK, (0, 6)).bool().tolist()
    ] * 4

    model = m.transformer("bert", "AutoModelForSequenceClassification")
    sd.attach(model, m.PAPERS_FORM)
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(model, peft.PrefixTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=3))
    assert [torch.equal(call.mask, MASK.bool()) for call in m.calls_in(model, m.on_text)] == [True] * 4


@pytest.mark.parametrize("after", ["BasicBlock", "resnet.BasicBlock", "timm.models.resnet.BasicBlock"])
def test_after_takes_the_name_of_a_class(after):
    assert sd.attach(m.timm_resnet(), BLOCK, after=after) == sd.attach(m.timm_resnet(), BLOCK, where="block")


def test_stages_get_layers_of_their_own():
    model = m.timm_resnet()
    before = m.fingerprint(model)
    sd.attach(model, sd.DropBlock(0.1, 3), after="layer3.*")
    sd.attach(model, sd.ProbDropBlock(0.2, 2), after="layer4.*")
    attached = m.fingerprint(model)
    with pytest.raises(ValueError, match=r"already attached, at 'layer3\.0'"):
        sd.attach(model, BLOCK, where="block")
    assert m.fingerprint(model) == attached
    assert [(layer.p, layer.block_size) for layer in m.layers(model).values()] == [
        (0.1, 3),
        (0.1, 3),
        (0.2, 2),
    ]
    assert len(m.calls_in(model, m.on_images)) == 3
    sd.detach(model)
    assert m.fingerprint(model) == before


def test_a_second_attach_shares_masks_and_grids_with_the_first():
    model = m.transformer("vit")
    for site in ("layers.0", "layers.1"):
        sd.attach(model, BLOCK, after=site)
    assert layouts(model, m.on_images) == [sd.TokenGrid((4, 6), 1)] * 2

    model = m.transformer("bert")
    for site in ("**.output.dropout", "**.intermediate", "embeddings", "BertLayer"):
        sd.attach(model, m.PAPERS_FORM, after=site)
    assert [torch.equal(call.mask, MASK.bool()) for call in m.calls_in(model, m.on_text)] == [True] * 9


def test_predictions_are_left_out_or_warned_of():
    def build():
        return nn.Sequential(Convolutions(3, 8), Convolutions(8, 8), Convolutions(8, 2))

    assert sd.attach(build(), BLOCK) == ["0", "1"]
    with pytest.warns(UserWarning, match=r"site '2' \(Convolutions\) ends the model.*logits") as caught:
        sd.attach(build(), BLOCK, after=Convolutions)
    assert len(caught) == 1


@pytest.mark.parametrize(
    "pack",
    [lambda y, x: {"out": y, "given": x}, lambda y, x: [y, x], lambda y, x: m.Case(y, x)],
    ids=["dict", "list", "named-tuple"],
)
def test_the_first_of_several_outputs_is_dropped(pack):
    model = Returns(pack)
    sd.attach(model, BLOCK, after=Returns)
    output = m.on_images(model)
    assert type(output) is type(pack(0, 0))
    y, x = output.values() if isinstance(output, dict) else output
    assert 0.2 < (y == 0).float().mean() < 0.4
    assert torch.equal(x, m.images())


def test_a_dict_may_begin_with_other_things():
    model = Returns(lambda y, x: {"name": "a", "labels": torch.ones(2).long(), "loss": y.sum(), "out": y})
    sd.attach(model, BLOCK, after=Returns)
    assert not m.on_images(model)["out"].all()


def test_an_additive_mask_of_two_axes_is_refused():
    model = m.Mixer()
    sd.attach(model, m.PAPERS_FORM, after=m.Mixer)
    with pytest.raises(ValueError, match="attention_mask"):
        model(m.tokens(), torch.zeros(MASK.shape).masked_fill(MASK == 0, -torch.inf))


@pytest.mark.parametrize("layer", [BLOCK, sd.AttentionDropout(WIDTH)], ids=["blocks", "tokens"])
def test_the_batch_may_come_second(layer):
    model = nn.Sequential(TimeFirst(), TimeFirst())
    sd.attach(model, layer)
    calls = m.calls_in(model, lambda model: model(m.tokens().transpose(0, 1)))
    assert [call.x.shape for call in calls] == [(3, 10, WIDTH)] * 2


def test_the_papers_form_needs_a_layout_in_a_block_that_may_turn_its_tokens():
    class Turned(TimeFirst):
        def forward(self, x):
            return super().forward(x.transpose(0, 1)).transpose(0, 1)

    model = nn.Sequential(Turned(), Turned())
    with pytest.raises(ValueError, match=r'batch second.*where="block"'):
        sd.attach(model, m.PAPERS_FORM)
    sd.attach(model, m.PAPERS_FORM, where="block")
    with pytest.raises(ValueError, match=r"\(N, T, C\) or \(T, N, C\).*layout=Tokens"):
        model(m.tokens())
    sd.detach(model)
    sd.attach(model, sd.ProbDropBlock(0.3, layout=sd.Tokens(), causal=False), where="block")
    assert [call.x.shape for call in m.calls_in(model, lambda model: model(m.tokens()))] == [
        (3, 10, WIDTH)
    ] * 2


def test_a_site_may_return_one_of_transformers_outputs():
    model = m.transformer("bert")
    sd.attach(model, m.PAPERS_FORM, after="encoder")
    output = model(IDS, MASK).last_hidden_state
    assert (output[MASK == 1] == 0).any()
    assert output[MASK == 0].all()


def test_a_site_that_never_runs_is_warned_of_once():
    model = m.transformer("albert")
    sd.attach(model, BLOCK, after=nn.Dropout)
    with pytest.warns(UserWarning, match=r"site '.*albert_layers\.0\.dropout' dropped nothing") as caught:
        m.on_text(model)
    assert len(caught) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        m.on_text(model)


@pytest.mark.parametrize("kind", ["deberta-v2", "mpnet"])
def test_a_dropout_on_attention_probabilities_is_a_site(kind):
    model = m.transformer(kind)
    sd.attach(model, m.PAPERS_FORM, after=nn.Dropout)
    calls = m.calls_in(model, m.on_text)
    assert [call.x.dim() for call in calls if call.layout == sd.AttentionMap()] == [4, 4]
    assert all(torch.equal(call.mask, MASK.bool()) and m.dropped(call) > 0 for call in calls)
