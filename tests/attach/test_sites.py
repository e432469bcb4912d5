"""Where the layers go, and what they are given there."""

import pytest
import torch
from torch import nn

import structdrop as sd
from tests import attach_models as m
from tests.attach_models import HEADS, IDS, MASK, WIDTH


class Residual(nn.Sequential):
    def forward(self, x):
        return x + self[-1](self[0](x))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(WIDTH, WIDTH // 2, batch_first=True, bidirectional=True)

    def forward(self, x, attention_mask=None):
        return self.rnn(x)[0]


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        ("layer[34].*", ["layer3.0", "layer3.1", "layer4.0"]),
        (["layer4.0", "layer1.0", "layer4.*"], ["layer1.0", "layer4.0"]),
        ("layer3", ["layer3"]),
        ("layer3.**.conv2", ["layer3.0.conv2", "layer3.1.conv2"]),
        ("**.maxpool", ["maxpool"]),
        (nn.MaxPool2d, ["maxpool"]),
        ((nn.MaxPool2d, "layer2.0"), ["maxpool", "layer2.0"]),
    ],
)
def test_after(after, expected):
    model = m.timm_resnet()
    model.set_grad_checkpointing()  # which runs a stage's blocks, and never the stage
    assert sd.attach(model, sd.DropBlock(0.3, 2), after=after) == expected
    calls = m.calls_in(model, m.on_images)
    assert [call.name.startswith(site) for call, site in zip(calls, expected, strict=True)] == [True] * len(
        calls
    )
    assert all(m.dropped(call) > 0.1 for call in calls)


@pytest.mark.parametrize("kind", [Residual, nn.Sequential])
def test_a_sequential_keeps_its_members_and_drops_once(kind):
    shared = nn.Tanh()
    model = nn.Sequential(kind(nn.Conv2d(3, 3, 1), shared), shared)
    expected = m.on_images(model)
    sd.attach(model, sd.DropBlock(0.3), after="0")
    assert (len(model), len(model[0])) == (2, 2)
    (call,) = m.calls_in(model, m.on_images)
    assert torch.equal(call.x.tanh(), expected)
    assert torch.equal(m.on_images(model.eval()), expected)


def test_attention_is_replaced_only_in_the_chosen_blocks():
    sites = sd.attach(m.transformer("bert"), sd.DropBlock(), after="encoder.layer.1", attention=True)
    assert sites == ["encoder.layer.1", "encoder.layer.1.attention.self"]
    assert sd.attach(m.timm_swin(), sd.DropBlock(), after="layers.1.blocks", attention=True) == [
        "layers.1.blocks",
        "layers.1.blocks.0.attn",
    ]


@pytest.mark.parametrize(
    "case",
    [
        m.Case(lambda: m.transformer("bert", attention_probs_dropout_prob=0.5), m.on_text),
        m.Case(lambda: m.timm_vit(attn_drop_rate=0.5), m.on_images),
    ],
    ids=["transformers", "timm"],
)
def test_the_models_own_attention_dropout_is_off(case):
    model = case.build()
    sd.attach(model, sd.Dropout(0.0), after=[], attention=True)
    torch.testing.assert_close(case.run(model), case.run(model.eval()))


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_every_dropout_of_roberta_is_replaced_and_gets_the_padding(implementation):
    model = m.transformer("roberta", "AutoModelForSequenceClassification", attn_implementation=implementation)
    own = sum(isinstance(module, nn.Dropout) for module in model.modules())
    assert len(sd.attach(model, m.PAPERS_FORM, after=nn.Dropout, attention=True)) == own == 8
    *calls, pooled, projected = m.calls_in(model, m.on_text)
    assert len(calls) == 7
    assert all(torch.equal(call.mask, MASK.bool()) and m.dropped(call) > 0.1 for call in calls)
    assert [(call.x.shape, call.mask) for call in (pooled, projected)] == [((3, 1, WIDTH), None)] * 2

    # No call gets the mask of the one before.
    assert [call.mask for call in m.calls_in(model, lambda model: model.roberta.embeddings(IDS))] == [None]
    assert all(call.mask is None or call.mask.all() for call in m.calls_in(model, lambda model: model(IDS)))


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_what_padding_holds_changes_no_real_token(implementation):
    model = m.transformer("bert", attn_implementation=implementation)
    sd.attach(model, sd.ProbDropBlock(0.3, 2), attention=True)
    other = IDS.masked_fill(MASK == 0, 2)
    outputs = [
        m.seeded(lambda model, ids=ids: model(ids, MASK)[0], model)[MASK.bool()] for ids in (IDS, other)
    ]
    torch.testing.assert_close(*outputs)


@pytest.mark.parametrize("form", ["bool", "additive"])
def test_a_mask_of_four_axes(form):
    model = m.transformer("bert")
    sd.attach(model, m.PAPERS_FORM, after=nn.Dropout, attention=True)
    mask = MASK.bool()[:, None, None] if form == "bool" else (1.0 - MASK[:, None, None]) * -1e4
    calls = m.calls_in(model, lambda model: m.on_text(model, mask))
    assert [torch.equal(call.mask, MASK.bool()) for call in calls] == [True] * 7


@pytest.mark.parametrize(
    ("options", "sites"), [({}, 2), ({"where": "block"}, 1), ({"after": "**.linear2"}, 1)]
)
def test_torch_layers_with_the_batch_second_or_absent(options, sites):
    model = m.torch_encoder(batch_first=False)
    sd.attach(model, m.PAPERS_FORM, **options)
    x, padding = m.tokens().transpose(0, 1), MASK == 0
    calls = m.calls_in(model, lambda model: model(x, src_key_padding_mask=padding))
    assert [(call.x.shape, call.mask.tolist()) for call in calls] == [
        ((3, 10, WIDTH), (~padding).tolist())
    ] * 2 * sites
    *_, call = m.calls_in(model, lambda model: model.layers[0](x[:, 0], None, padding[0]))
    assert (call.x.shape, call.mask.tolist()) == ((1, 10, WIDTH), (~padding[:1]).tolist())


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_torch_encoder_infers_on_nested_tensors():
    model = m.torch_encoder().eval()
    with torch.no_grad():
        expected = model(m.tokens()[:2], src_key_padding_mask=MASK[:2] == 0)
        sd.attach(model, sd.ProbDropBlock(0.3))
        torch.testing.assert_close(model(m.tokens()[:2], src_key_padding_mask=MASK[:2] == 0), expected)


@pytest.mark.parametrize("layer", [m.PAPERS_FORM, sd.AttentionDropout(WIDTH, 0.3)])
def test_any_model_passes_on_its_attention_mask(layer):
    model = Tagger()
    sd.attach(model, layer, after=nn.GRU)
    (call,) = m.calls_in(model, lambda model: model(m.tokens(), MASK))
    assert torch.equal(call.mask, MASK.bool())
    assert m.dropped(call) > 0.1


def test_a_layout_that_was_given_is_kept():
    model = m.timm_vit()
    sd.attach(model, sd.DropBlock(0.3, layout=sd.Tokens(4)), attention=True)
    assert [call.layout for call in m.calls_in(model, m.on_images)] == [
        sd.AttentionMap(),
        *[sd.Tokens(4)] * 2,
    ] * 2


def test_timm_passes_on_its_mask():
    model = m.timm_vit()
    sd.attach(model, sd.ProbDropBlock(0.3, layout=sd.Tokens(HEADS), causal=False), attention=True)
    real = torch.arange(25) < torch.tensor([[20], [25]])
    calls = m.calls_in(model, lambda model: model(m.images(), attn_mask=real[:, None, None]))
    assert [torch.equal(call.mask, real) for call in calls] == [True] * 6


def test_copies_are_apart_and_follow_their_sites():
    model, layer = m.timm_pvt().double(), sd.AttentionDropout(WIDTH, learn=False)
    model.stages[0].eval()
    sd.attach(model, layer)
    first, second = m.layers(model).values()
    assert (first.training, second.training) == (False, True)
    assert [(copy.weight.shape, copy.weight.dtype) for copy in (first, second)] == [
        ((16,), torch.float64),
        ((32,), torch.float64),
    ]
    assert [first.weight.requires_grad, second.weight.requires_grad] == [False, False]
    assert torch.equal(first.weight, layer.weight.double())
    assert layer.weight.dtype == torch.float32

    model = m.torch_encoder().to("meta")
    sd.attach(model, layer)
    assert all(weight.is_meta for weight in model.parameters())


def test_a_schedule_reaches_every_site():
    model = m.transformer("bert")
    sd.attach(model, sd.ProbDropBlock(0.4, 2), attention=True)
    schedule = sd.LinearSchedule(model, 1)
    assert [m.dropped(call) for call in m.calls_in(model, m.on_text)] == [0] * 6
    schedule.step()
    assert [m.dropped(call) > 0.1 for call in m.calls_in(model, m.on_text)] == [True] * 6


@pytest.mark.parametrize("mask", [None, MASK[:1].expand(3, -1)], ids=["full", "padded"])
def test_a_decoder_stays_causal(mask):
    model = m.transformer("bert", is_decoder=True)
    sd.attach(model, sd.DropBlock(0.3, 2), attention=True)
    other = IDS.index_fill(1, torch.tensor(4), 2)
    first, second = (m.seeded(lambda model, ids=ids: model(ids, mask)[0], model) for ids in (IDS, other))
    assert torch.equal(first[:, :4], second[:, :4])
    assert not torch.equal(first[:, 5], second[:, 5])


def test_the_encoder_of_an_encoder_decoder_is_not_causal():
    model = nn.Transformer(WIDTH, HEADS, 1, 1, WIDTH, batch_first=True)
    assert sd.attach(model, sd.AttentionDropout(WIDTH), exclude="decoder") == ["encoder.layers.0"]
    causal = model.generate_square_subsequent_mask(10)
    assert len(m.calls_in(model, lambda model: model(m.tokens(), m.tokens(), tgt_mask=causal))) == 1


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("mask", [None, MASK], ids=["full", "padded"])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "clip_text_model"])
def test_attention_in_decoders_and_with_grouped_query_heads(kind, mask, implementation):
    groups = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4} if kind == "llama" else {}
    model = m.transformer(kind, attn_implementation=implementation, **groups)
    expected, real = m.on_text(model, mask), ... if mask is None else MASK.bool()
    assert len(sd.attach(model, sd.DropBlock(0.0, 2), after=[], attention=True)) == 2
    torch.testing.assert_close(m.on_text(model, mask)[real], expected[real])
    for layer in m.layers(model).values():
        layer.p = 0.3
    assert not torch.allclose(m.on_text(model, mask)[real], expected[real])


def test_timms_boolean_mask_holds():
    model = m.timm_vit()
    model.blocks[0].attn.forward = model.blocks[0].attn.forward  # as another library may do
    sd.attach(model, sd.DropBlock(0.0), after=[], attention=True)
    mask = (torch.arange(25) < torch.tensor([[20], [25]]))[:, None, None]
    torch.testing.assert_close(model(m.images(), attn_mask=mask), model.eval()(m.images(), attn_mask=mask))


def test_deberta_may_be_given_a_mask_of_floats():
    model = m.transformer("deberta-v2")
    sd.attach(model, m.PAPERS_FORM)
    calls = m.calls_in(model, lambda model: m.on_text(model, MASK.float()))
    assert [torch.equal(call.mask, MASK.bool()) for call in calls] == [True] * 4
