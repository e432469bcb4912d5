import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import structdrop as sd

from . import attach_models as m
from .every_layer import KINDS, EveryLayer, Network, batch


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
    assert str(report).splitlines()[1].split()[:2] == ["0", f"{report['0'].dropped:.1%}"]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_every_layer_is_measured_without_its_padding(mode):
    model = EveryLayer()
    with mode(), sd.monitor(model) as report:
        outputs = model(batch(torch.ones))
    for name, y in outputs.items():
        y = y[..., :-2, : -2 if name == "AttentionMap" else None] if KINDS[name].padded else y
        share = (y == 0).float().mean().item()
        assert report[f"{name}.layer"] == pytest.approx((share, share, y.mean().item()), rel=1e-5)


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
    assert 0.2 < report["blocks.0.structdrop"].dropped < 0.4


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
    x = torch.randn(16, 32, 14, 14).relu()
    with sd.monitor(model) as report:
        model["uniform"](x)
        assert "*" not in str(report)
        model["salient"](x)
    _, uniform, salient, *note = str(report).splitlines()
    assert (uniform.endswith("*"), salient.endswith("*")) == (False, True)
    assert "cooldown, or call recalibrate" in note[-1]


def test_a_model_with_no_layer_is_an_error():
    with pytest.raises(ValueError, match="Linear has no structdrop layer"), sd.monitor(nn.Linear(1, 1)):
        pass
