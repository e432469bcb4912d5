"""What attach refuses, and that the model is then as it was."""

import re
import sys

import pytest
import torch
from torch import nn

import structdrop as sd
from tests import attach_models as m
from tests.attach_models import HEADS, IDS, MASK, WIDTH
from tests.support.processes import ROOT


def bert(**options):
    return m.transformer("bert", **options)


def gpt2():
    return m.transformer("gpt2", "AutoModelForCausalLM", bos_token_id=0, eos_token_id=0)


def decoder():
    return nn.TransformerDecoder(nn.TransformerDecoderLayer(WIDTH, HEADS, WIDTH), 1)


def attached():
    model = m.torch_encoder()
    sd.attach(model.layers[1], sd.DropBlock())
    return model


def with_attention():
    model = bert()
    sd.attach(model, sd.DropBlock(), after=[], attention=True)
    return model


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def mlp():
    return nn.Sequential(*(Residual(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(3)))


def with_flash_attention():
    model = bert()
    model.config._attn_implementation = "flash_attention_2"
    return model


BLOCK, SALIENT, RANKED = sd.DropBlock(), sd.ProbDropBlock(causal=False), sd.AttentionDropout(WIDTH)
REFUSALS = [
    (lambda: nn.Linear(2, 2), BLOCK, {}, "no site found: Linear has no block.*after="),
    (mlp, BLOCK, {}, r"no site found.*classes that repeat are Residual \(3\), Linear \(6\)$"),
    (mlp, BLOCK, {"after": "Residue"}, r"matches nothing.*Residual \(3\)"),
    (m.bart, SALIENT, {"after": "**.encoder_attn.k_proj"}, "the encoder's tokens"),
    (lambda: m.transformer("mpnet"), RANKED, {"after": nn.Dropout}, "returns attention probabilities"),
    (with_attention, BLOCK, {"attention": True}, "already attached, at 'encoder.layer.0.attention.self'"),
    (m.timm_resnet, BLOCK, {"after": ["layer1.*", "layer5.*"]}, r"no site found: after='layer5\.\*'"),
    (m.timm_resnet, BLOCK, {"after": nn.GRU}, "no site found: .*GRU"),
    (m.timm_resnet, BLOCK, {"after": []}, "no site found: after= is empty"),
    (bert, BLOCK, {"after": "encoder.layer"}, r"has no forward.*'encoder\.layer\.\*'"),
    (bert, BLOCK, {"after": "**.self.dropout"}, "never calls; pass attention=True"),
    (m.torch_encoder, BLOCK, {"after": "**.out_proj"}, "never calls"),
    (attached, BLOCK, {}, "already attached, at 'layers.1.dropout1'; call detach"),
    (lambda: torch.compile(m.torch_encoder(), backend="eager"), BLOCK, {}, "attach before torch.compile"),
    (m.timm_resnet, sd.DropBlock(inplace=True), {}, "inplace=False"),
    (lambda: bert(is_decoder=True), SALIENT, {}, "ProbDropBlock .* causal; leave out causal=False"),
    (lambda: bert(is_decoder=True), RANKED, {}, "AttentionDropout .* causal"),
    (lambda: bert(is_decoder=True), SALIENT, {"after": [], "attention": True}, "causal"),
    (gpt2, SALIENT, {}, "causal"),
    (gpt2, RANKED, {"after": "transformer.h.*.mlp"}, "causal"),
    (gpt2, RANKED, {"after": "transformer.drop"}, "causal"),
    (decoder, RANKED, {"after": "**.linear2"}, "causal"),
    (m.timm_resnet, BLOCK, {"attention": True}, "no attention that it can replace"),
    (m.Patches, BLOCK, {"attention": True}, "no attention that it can replace in 'blocks.0'"),
    (lambda: m.transformer("gemma2"), BLOCK, {"attention": True}, "no attention .* .Gemma2DecoderLayer"),
    (bert, BLOCK, {"where": "branches"}, "where='branches'"),
    (bert, BLOCK, {"exclude": "encoder.layer.2"}, "exclude='encoder.layer.2' matches nothing"),
    (bert, BLOCK, {"exclude": "encoder"}, "exclude= leaves out every one"),
    (with_flash_attention, BLOCK, {"attention": True}, "'flash_attention_2'.*set_attn_implementation"),
    (bert, RANKED, {"attention": True}, "leave out attention=True"),
    (bert, sd.AttentionDropout(768), {}, r"hidden_size=768.*AttentionDropout\(16\)"),
    (m.timm_swin, RANKED, {}, "returns NHWC; use a block layer"),
    (m.timm_swin, sd.DropBlock(layout="NCHW"), {}, "layout='NCHW' would misread.*NHWC"),
    (bert, sd.DropBlock(layout="NCL"), {}, r"would misread.*\(N, T, C\)"),
    (bert, sd.DropBlock(layout=sd.Tokens(3)), {}, "cannot split the 16 channels"),
    (bert, sd.DropBlock(block_size=(2, 2, 2)), {}, "block_size.*3 axes"),
    (m.timm_swin, BLOCK, {"after": "layers.0"}, "cannot tell the order.*'layers.0.blocks.0'"),
    (m.timm_convnext, BLOCK, {"after": "**.norm"}, "cannot tell the order"),
    (lambda: m.transformer("mpnet").encoder, SALIENT, {}, "padding mask.*attach to the whole model"),
]


@pytest.mark.parametrize(("build", "layer", "options", "message"), REFUSALS, ids=[row[3] for row in REFUSALS])
def test_refusal_leaves_the_model_as_it_was(build, layer, options, message):
    model = build()
    before = m.fingerprint(model)
    with pytest.raises(ValueError, match=message):
        sd.attach(model, layer, **options)
    assert m.fingerprint(model) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "roberta-base"}, "model is a str"),
        ({"layer": sd.DropBlock}, "layer is the class DropBlock"),
        ({"layer": nn.Dropout()}, "layer is a torch.nn.*Dropout; pass a structdrop layer"),
        ({"after": nn.ReLU()}, "after= holds a ReLU"),
        ({"after": [3]}, "after= holds a int"),
        ({"attention": "yes"}, "attention='yes'"),
    ],
)
def test_wrong_types(arguments, message):
    with pytest.raises(TypeError, match=message):
        sd.attach(**{"model": m.torch_encoder(), "layer": BLOCK} | arguments)


def test_detach_needs_something_attached_and_allows_attaching_again():
    model = attached()
    sd.detach(model)
    with pytest.raises(ValueError, match="nothing is attached"):
        sd.detach(model)
    assert sd.attach(model, BLOCK, where="block") == ["layers.0", "layers.1"]


FUTURE = torch.ones(10, 10, dtype=torch.bool).triu(1)


@pytest.mark.parametrize(
    ("build", "run"),
    [
        (m.torch_encoder, lambda model: model(m.tokens(), FUTURE)),
        (m.torch_encoder, lambda model: model.layers[0](m.tokens(), FUTURE)),
        (m.timm_vit, lambda model: model(m.images(), is_causal=True)),
        (m.timm_vit, lambda model: model(m.images(), attn_mask=torch.ones(25, 25, dtype=torch.bool).tril())),
        (bert, lambda model: model(IDS, is_causal=True)),
    ],
)
def test_a_causal_call_is_refused_in_training(build, run):
    model = build()
    sd.attach(model, SALIENT)
    run(model.eval())
    with pytest.raises(ValueError, match=r"this call of .* is causal"):
        run(model.train())
    sd.detach(model)
    sd.attach(model, BLOCK)
    assert m.calls_in(model, run)


def test_a_mask_that_is_not_causal_is_served():
    model = m.torch_encoder()
    sd.attach(model, SALIENT)
    far = FUTURE.triu(3) | FUTURE.triu(3).T
    assert len(m.calls_in(model, lambda model: model(m.tokens(), far))) == 4


def test_padding_on_a_grid_is_refused():
    model = m.transformer("vit")
    sd.attach(model, sd.ProbDropBlock())
    with pytest.raises(ValueError, match=r"got padding.*layout=Tokens"):
        model(m.images(), attention_mask=(torch.arange(25) < 20).expand(2, -1))


def test_a_site_must_return_a_tensor():
    class Counter(nn.Module):
        def forward(self, x):
            return len(x)

    model = nn.Sequential(Counter())
    sd.attach(model, BLOCK, after="0")
    with pytest.raises(TypeError, match="site '0' returns a int"):
        model(m.images())


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("additive", [False, True])
def test_a_causal_mask_of_four_axes_is_refused(implementation, additive):
    model = bert(attn_implementation=implementation)
    sd.attach(model, SALIENT)

    def run(allowed):
        return model(IDS, attention_mask=torch.where(allowed, 0, -1e4) if additive else allowed)

    padding = MASK.bool()[:, None, None].expand(-1, 1, 10, -1)
    with pytest.raises(ValueError, match=r"this call of BertModel, which is causal"):
        run(padding & ~FUTURE)
    one_real_token = (torch.arange(10) == 0).expand(3, 1, 10, 10)
    for allowed in (padding, one_real_token):
        assert len(m.calls_in(model, lambda _, allowed=allowed: run(allowed))) == 4


def _clip():
    from transformers import CLIPConfig, CLIPModel

    tower = {"hidden_size": WIDTH, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    return CLIPModel(CLIPConfig(text_config=tower | {"vocab_size": 40}, vision_config=tower))


@pytest.mark.parametrize(
    ("build", "causal", "other"),
    [(m.bart, "decoder", "encoder"), (_clip, "text_model", "vision_model.encoder")],
    ids=["bart", "clip"],
)
def test_a_causal_part_is_named_and_can_be_left_out(build, causal, other):
    model = build()
    with pytest.raises(ValueError, match=f"in '{causal}.*causal.*exclude="):
        sd.attach(model, SALIENT)
    sites = sd.attach(model, SALIENT, where="block", exclude=causal)
    assert sites == [f"{other}.layers.0", f"{other}.layers.1"]


@pytest.mark.parametrize("version", ["4.57.1", "5.0.0", "5.12.1"])
def test_an_old_transformers_is_refused(version, monkeypatch):
    model = bert()
    monkeypatch.setattr(sys.modules["transformers"], "__version__", version)
    with pytest.raises(ValueError, match=rf"needs transformers (\S+) or later, but {version}") as error:
        sd.attach(model, BLOCK)
    least = re.search(r"transformers>=[\d.]+", str(error.value))[0]
    assert f'transformers = ["{least}"]' in (ROOT / "pyproject.toml").read_text()
    assert sd.attach(m.torch_encoder(), BLOCK)


def test_a_mask_that_is_not_the_sites_own_is_refused():
    model = m.Tagger()
    sd.attach(model, sd.ProbDropBlock(0.3, layout=sd.Tokens(), causal=False), after="blocks.0")
    with pytest.raises(ValueError, match=r"site 'blocks.0.1' .* mask of \(3, 7\) is not its own"):
        model(m.tokens(), MASK[:, :7])
