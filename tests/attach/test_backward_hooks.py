"""Backward hooks, and Opacus's per-sample gradients, are right beside a site, or an error names the site."""

import pytest
import torch
from torch import nn

import structdrop as sd


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 3, padding=1), nn.GroupNorm(2, 4)

    def forward(self, x):
        return torch.relu(x + self.norm(self.conv(x)))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), Block(), Block(), nn.Conv2d(4, 2, 1))


def train(model):
    model(torch.randn(5, 3, 8, 8, requires_grad=True)).square().sum().backward()


@pytest.mark.parametrize("register", ["register_full_backward_hook", "register_full_backward_pre_hook"])
def test_a_backward_hook_on_a_site_with_weights_is_refused_until_it_is_harmless(register):
    model, calls = network(), []
    sd.attach(model, sd.DropBlock(0.3), after="1.conv")
    handle = getattr(model[1].conv, register)(lambda *_: calls.append(None))
    with pytest.raises(RuntimeError, match=r"backward hooks of site '1\.conv'"):
        train(model)
    train(model.eval())
    train(model.train().requires_grad_(False))
    assert len(calls) == 2
    handle.remove()
    train(model.requires_grad_())


def test_a_backward_hook_on_a_block_gets_the_gradient_of_what_the_block_returns():
    model, seen = network(), []
    sd.attach(model, sd.DropBlock(0.3), where="block")
    model[2].register_full_backward_hook(lambda _, inputs, outputs: seen.append(outputs[0]))
    model[3].register_full_backward_hook(lambda _, inputs, outputs: seen.append(inputs[0]))
    train(model)
    assert torch.equal(*seen)


def private(model, attaches_first, layer, **options):
    wrap = pytest.importorskip("opacus").GradSampleModule
    wrapped = None if attaches_first else wrap(model, loss_reduction="sum")
    sd.attach(model, layer, **options)
    return wrapped or wrap(model, loss_reduction="sum")


@pytest.mark.slow
@pytest.mark.parametrize("attaches_first", [True, False])
class TestOpacus:
    @pytest.mark.parametrize("layer", [sd.ProbDropBlock(0.3), sd.DropBlock(0.3), sd.Dropout(0.3)], ids=repr)
    def test_per_sample_gradients_sum_to_the_batchs(self, attaches_first, layer):
        model = private(network(), attaches_first, layer, where="block")
        train(model)
        for weight in model.parameters():
            torch.testing.assert_close(weight.grad_sample.sum(0), weight.grad, rtol=1e-4, atol=1e-3)

    @pytest.mark.parametrize(("options", "site"), [({"after": "2.conv"}, "2.conv"), ({}, "1.norm")])
    def test_a_site_on_a_module_with_weights_is_named(self, attaches_first, options, site):
        model = private(network(), attaches_first, sd.ProbDropBlock(0.3), **options)
        with pytest.raises(RuntimeError, match=f"backward hooks of site '{site}'"):
            train(model)

    @pytest.mark.parametrize("p", [0.0, 0.3])  # a schedule would not reach the rate of Opacus's copy
    @pytest.mark.parametrize("where", ["branch", "block"])
    def test_a_site_in_a_module_that_is_run_again_is_named(self, attaches_first, p, where):
        model = network()
        model.register_parameter("own", nn.Parameter(torch.ones(())))  # for which Opacus has no grad sampler
        with pytest.raises((RuntimeError, ValueError), match=r"site '1(\.norm)?' is in a module that Opacus"):
            train(private(model, attaches_first, sd.DropBlock(p), where=where))
