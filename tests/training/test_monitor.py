import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import structdrop as sd
from tests import attach_models as m
from tests.support.every_layer import KINDS, EveryLayer, Network, batch


def test_figures_are_those_of_the_real_calls_with_zeros_in_the_input():
    model = nn.Sequential(sd.ProbDropBlock(0.3, 3, inplace=True))
    xs = [(torch.randn(samples, 8, 12, 12).relu() * samples).requires_grad_() for samples in (2, 5)]
    with sd.monitor(model) as report:
        ys = [model(x * 1) for x in xs]
        model.eval()(xs[0])
    x, y = torch.cat(xs).detach(), torch.cat(ys)
    dropped = torch.cat(torch.autograd.grad(y.sum(), xs)) == 0
    expected = dropped.float().mean(), x[dropped].sum() / x.sum(), y.detach().sum() / x.sum()
    assert report["0"] == pytest.approx([each.item() for each in expected], rel=1e-5)
    assert report["0"].dropped < 0.35 < (y == 0).float().mean()
    assert report["0"].mass_dropped > report["0"].dropped
    assert report.as_dict() == {f"{field}/0": value for field, value in report["0"]._asdict().items()}
    assert str(report).splitlines()[1].split()[:3] == ["0", "0.3", f"{report['0'].dropped:.1%}"]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_every_layer_is_measured_without_its_padding(mode):
    model = EveryLayer()
    with mode(), sd.monitor(model) as report:
        outputs = model(batch(torch.ones))
    for name, y in outputs.items():
        y = y[..., :-2, : -2 if name == "AttentionMap" else None] if KINDS[name].padded else y
        share = (y == 0).float().mean().item()
        assert report[f"{name}.layer"] == pytest.approx((share, share, y.mean().item()), rel=1e-5)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    ("layout", "shape", "real_part"),
    [
        ("NCL", (4, 8, 32), lambda x: x[..., :20]),
        (sd.Tokens(2), (4, 32, 16), lambda x: x[:, :20]),
        (sd.AttentionMap(), (4, 2, 32, 32), lambda x: x[..., :20, :20]),
    ],
)
def test_prob_drop_block_is_measured_on_padded_sequences_in_both_forms(layout, shape, real_part, causal):
    layer, x = sd.ProbDropBlock(0.3, 2, layout=layout, causal=causal), torch.rand(shape) + 0.1
    with sd.monitor(layer) as report:
        y = layer(x, torch.arange(32).expand(4, 32) < 20)
    x, y = real_part(x), real_part(y)
    expected = (y == 0).float().mean(), x[y == 0].sum() / x.sum(), y.sum() / x.sum()
    assert report[""] == pytest.approx([each.item() for each in expected], rel=1e-5)


@pytest.mark.parametrize("is_causal", [True, False])
def test_the_per_token_form_is_measured_within_fused_attention(is_causal):
    layer, (query, key) = sd.ProbDropBlock(0.3, 2), torch.randn(2, 2, 2, 16, 8)
    value = torch.eye(16).expand(2, 2, 16, 16)  # so the output is the weights
    with sd.monitor(layer) as report:
        weights = sd.fused.attention(layer, query, key, value, is_causal=is_causal)
    clean = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=is_causal)
    dropped = (weights[clean > 0] == 0).float().mean()  # hidden keys do not count
    expected = dropped, clean[weights == 0].sum() / clean.sum(), weights.sum() / clean.sum()
    assert report[""] == pytest.approx([each.item() for each in expected], rel=1e-4)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_training_is_unchanged_and_nothing_stays(checkpointed):
    network, inputs = Network(), batch(torch.randn)

    def outcome():
        torch.manual_seed(1)
        loss = checkpoint(network, inputs, use_reentrant=False) if checkpointed else network(inputs)
        return loss, torch.autograd.grad(loss, list(network.parameters())), torch.rand(2)

    before = m.fingerprint(network)
    with sd.monitor(network) as report:
        watched = outcome()
    figures = report.as_dict()
    torch.testing.assert_close(watched, outcome(), rtol=0, atol=0)
    assert m.fingerprint(network) == before
    assert report.as_dict() == figures
    assert len(report) == len(KINDS)


def test_an_attached_model_that_is_already_compiled():
    model = m.timm_vit(depth=1)
    sd.attach(model, sd.DropBlock(0.3, 2))
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    m.on_images(compiled)
    with sd.monitor(model) as report:
        m.on_images(compiled)
    assert 0.2 < report["blocks.0.mlp.structdrop"].dropped < 0.4


def test_layers_that_are_off_or_get_only_zeros():
    model = nn.ModuleDict({"off": sd.DropBlock(0.0), "zeros": sd.Dropout(1.0), "idle": sd.Dropout()})
    with sd.monitor(model) as report:
        model["off"](x=torch.ones(1, 1, 4, 4))
        model["zeros"](torch.zeros(3).expand(2, 3))
    assert dict(report) == {"off": (0, 0, 1), "zeros": (1, 0, 1)}
    assert str(report).splitlines()[3].split(None, 1) == ["idle", "did not run in training mode"]
    with pytest.raises(KeyError, match=r"model\.train"):
        report["idle"]


def test_the_table_marks_a_shift_that_is_far_from_1_and_gives_the_cure():
    model = nn.ModuleDict({"uniform": sd.DropBlock(0.1), "salient": sd.ProbDropBlock(0.3, 2)})
    model["norm"] = nn.BatchNorm2d(32)
    x = torch.randn(16, 32, 14, 14).relu()
    with sd.monitor(model) as report:
        model["uniform"](x)
        assert "*" not in str(report)
        model["salient"](x)
    _, uniform, salient, *note = str(report).splitlines()
    assert (uniform.endswith("*"), salient.endswith("*")) == (False, True)
    assert "cool-down" in note[-1]


@pytest.mark.parametrize("norm", [nn.RMSNorm(14), nn.BatchNorm2d(4).eval().requires_grad_(False)])
def test_a_model_without_a_learning_batch_norm_gets_no_advice_about_it(norm):
    model = nn.Sequential(sd.ProbDropBlock(0.3, 2), norm)
    with sd.monitor(model) as report:
        model(torch.randn(4, 4, 14, 14).relu())
    assert report["0"].shift < 0.9
    assert len(str(report).splitlines()) == 2
    assert "*" not in str(report)


@pytest.mark.parametrize(
    ("target", "step", "p", "note"),
    [
        (0.2, 0, "0", "A schedule holds p at 0% of its target"),
        (0.2, 1, "0.0002", "A schedule holds p at 0.1% of its target"),
        (0.2, 1000, "0.2", None),
        (0.0, 1000, "0", "Every layer has p=0"),
    ],
)
def test_the_table_has_the_rate_of_the_calls_and_says_why_it_is_low(target, step, p, note):
    layer = sd.DropBlock(target)
    schedule = sd.LinearSchedule(layer, 1000)
    schedule.step(step)
    with sd.monitor(layer) as report:
        layer(torch.ones(2, 2, 8, 8))
    schedule.step(500)
    _, row, *notes = str(report).splitlines()
    assert row.removeprefix("(the model)").split()[0] == p
    assert notes[0].startswith(note) if note else not notes


def test_padding_is_left_out_where_only_the_site_knows_the_layout():
    sizes = {"hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    convolution = {"conv_dim": [8], "conv_stride": [2], "conv_kernel": [2], "num_conv_pos_embeddings": 4}
    config = transformers.Wav2Vec2Config(**sizes, **convolution, layerdrop=0, mask_time_prob=0)
    model = transformers.Wav2Vec2Model(config)
    sd.attach(model, sd.ProbDropBlock(0.3, 2, causal=False))
    real = torch.arange(400) < torch.tensor([[400], [40]])
    with sd.monitor(model) as report:
        model(torch.randn(2, 400), attention_mask=real.long())
    # With its padding counted, the share would be 0.165.
    assert [effect.dropped for effect in report.values()] == pytest.approx(
        [0.3] * len(m.layers(model)), abs=0.05
    )


def test_a_model_with_no_layer_is_an_error():
    with pytest.raises(ValueError, match="Linear has no structdrop layer"), sd.monitor(nn.Linear(1, 1)):
        pass


def test_the_table_says_why_nothing_is_dropped_from_a_branch_that_starts_at_zero():
    layer = sd.ProbDropBlock(0.3)
    for x, is_noted in ((torch.zeros(2, 4, 8, 8), True), (torch.ones(2, 4, 8, 8), False)):
        with sd.monitor(layer) as report:
            layer(x)
        assert ("saw only zeros" in repr(report)) == is_noted == (report[""].dropped == 0)


@pytest.mark.parametrize(
    ("build", "options"),
    [(m.timm_resnet, {}), (m.timm_resnet, {"where": "block"}), (m.timm_convnext, {})],
)
def test_the_report_takes_the_plans_names(build, options):
    sites = sd.attach(model := build(), sd.DropBlock(0.3, 1), **options)
    with sd.monitor(model) as report:
        m.on_images(model)
    assert [report[site] for site in sites] == list(report.values())
    assert "no such site" not in report


def test_a_name_that_two_sites_share_gives_that_on_the_output():
    model = m.timm_vit(depth=1)
    sd.attach(model, sd.Dropout(0.0), after=[], attention=True)
    with sd.monitor(model) as report:
        m.on_images(model)
    assert report["blocks.0.attn"].dropped == 0
    sd.attach(model, sd.Dropout(1.0), after="blocks.0.attn")
    with sd.monitor(model) as report:
        m.on_images(model)
    assert report["blocks.0.attn"].dropped == 1
