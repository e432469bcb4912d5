"""One layer of each kind, and all in one model, so that one compilation or launch tests them all."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

import structdrop as sd

P, WIDTH = 0.4, 8


def _images(side):
    return WIDTH, side, side


def _tokens(side):
    return 4 * side, WIDTH


class Kind(NamedTuple):
    make: Callable
    sample_shape: Callable = _images
    padded: bool = False


KINDS = {
    "ProbDropBlock": Kind(partial(sd.ProbDropBlock, P)),
    "DropBlock": Kind(partial(sd.DropBlock, P)),
    "BatchDropBlock": Kind(partial(sd.BatchDropBlock, P)),
    "Dropout": Kind(partial(sd.Dropout, P)),
    "Tokens": Kind(partial(sd.ProbDropBlock, P, 2, layout=sd.Tokens(heads=2)), _tokens, padded=True),
    "TokenGrid": Kind(
        partial(sd.DropBlock, P, 2, layout=sd.TokenGrid((6, 6), prefix=1)), lambda _: (37, WIDTH)
    ),
    "AttentionMap": Kind(
        partial(sd.ProbDropBlock, P, 2, layout=sd.AttentionMap()), lambda side: (2, side, side), padded=True
    ),
    "AttentionDropout": Kind(partial(sd.AttentionDropout, WIDTH, P), _tokens, padded=True),
    "torchvision": Kind(partial(sd.compat.torchvision.DropBlock2d, P, 3)),
    "timm": Kind(partial(sd.compat.timm.DropBlock2d, P, 4, gamma_scale=0.5)),
    "dropblock": Kind(partial(sd.compat.dropblock.DropBlock2D, P, 2)),
}


class Site(nn.Module):
    """A layer that takes one tensor. Where it can, it treats the last two tokens as padding."""

    def __init__(self, name):
        super().__init__()
        self.layer, self.padded = KINDS[name].make(), KINDS[name].padded

    def forward(self, x):
        if not self.padded:
            return self.layer(x)
        tokens = x.shape[-2]
        return self.layer(x, (torch.arange(tokens, device=x.device) < tokens - 2).expand(x.shape[0], -1))


class EveryLayer(nn.ModuleDict):
    """Takes a dict with an input for each layer, and gives a dict of outputs."""

    def __init__(self):
        super().__init__({name: Site(name) for name in KINDS})

    def forward(self, inputs):
        return {name: site(inputs[name]) for name, site in self.items()}


class Network(nn.Module):
    """`EveryLayer` behind weights. It gives a loss."""

    def __init__(self):
        super().__init__()
        self.gains = nn.Parameter(torch.rand(len(KINDS)) + 0.5)
        self.layers = EveryLayer()

    def forward(self, inputs):
        outputs = self.layers(
            {name: x * gain for (name, x), gain in zip(inputs.items(), self.gains, strict=True)}
        )
        return sum((y - 1).square().mean() for y in outputs.values())


def batch(fill, samples=4, side=12, **options):
    return {name: fill(samples, *kind.sample_shape(side), **options) for name, kind in KINDS.items()}


def ones(samples=4, side=12, device="cpu"):
    return batch(torch.ones, samples, side, device=device, requires_grad=True)


def outputs_and_gradients(model, inputs):
    outputs = model(inputs)
    gradients = torch.autograd.grad(sum(y.sum() for y in outputs.values()), list(inputs.values()))
    return {name: y.detach() for name, y in outputs.items()}, dict(zip(inputs, gradients, strict=True))


def checked_outputs(model, inputs):
    """The inputs are all ones, so each output is its mask times its scale, and so must its gradient be."""
    outputs, gradients = outputs_and_gradients(model, inputs)
    torch.testing.assert_close(gradients, outputs)
    return outputs


def shares(outputs):
    return {name: (y == 0).double().mean().item() for name, y in outputs.items()}


def alike(first, second):
    """The layers that dropped the same elements twice."""
    return [name for name in first if torch.equal(first[name] == 0, second[name] == 0)]


def assert_draws_as_eager(run, model, inputs):
    """From one seed, `run()` gives what `model` gives at its present rates. It then goes on to new masks."""
    torch.manual_seed(1)
    expected = model(inputs)
    torch.manual_seed(1)
    torch.testing.assert_close(run(), expected)
    assert alike(run(), expected) == [name for name, y in expected.items() if y.all()]
