"""ProbDropBlock looks at a map's whole plane, so `attach` refuses it where convolutions are causal."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import structdrop as sd
from tests.attach_models import seeded

C = 8


class Masked(nn.Conv2d):
    """PixelCNN's convolution, which is usually written to change its own weights."""

    def __init__(self):
        super().__init__(C, C, 3, padding=1)
        self.register_buffer("mask", (torch.arange(9) <= 4).view(3, 3).float())

    def forward(self, x):
        self.weight.data *= self.mask
        return super().forward(x)


class InTime(nn.Module):
    def __init__(self, frames=(2, 0)):
        super().__init__()
        self.frames, self.conv = frames, nn.Conv3d(C, C, 3, padding=(0, 1, 1))

    def forward(self, x):
        return self.conv(F.pad(x, (0, 0, 0, 0, *self.frames)))


class Residual(nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.first, self.second = conv(), conv()

    def forward(self, x):
        return x + self.second(self.first(x).relu())


class Conditioned(Residual):
    def forward(self, x, condition):
        return super().forward(x + condition)


class StartsAtZero(Residual):
    def __init__(self, conv):
        super().__init__(conv)
        for weight in self.second.parameters():
            nn.init.zeros_(weight)


def blocks(block, conv):
    return nn.Sequential(block(conv), block(conv), block(conv))


def plain_list(conv):
    return nn.Sequential(*(each for _ in range(3) for each in (conv(), nn.BatchNorm2d(C), nn.ReLU())))


CAUSAL = {
    "pixels": lambda: blocks(Residual, Masked),
    "pixels-bfloat16": lambda: blocks(Residual, Masked).bfloat16(),
    "pixels-plain-list": lambda: plain_list(Masked),
    "frames": lambda: blocks(Residual, InTime),
    "frames-conditioned": lambda: blocks(Conditioned, InTime),
    "frames-starts-at-zero": lambda: blocks(StartsAtZero, InTime),
}
NOT_CAUSAL = {
    "centred": partial(nn.Conv2d, C, C, 3, padding=1),
    "pointwise": partial(nn.Conv2d, C, C, 1),
    "rows": partial(nn.Conv2d, C, C, (1, 3), padding=(0, 1)),
    "dilated": partial(nn.Conv2d, C, C, 3, padding=4, dilation=4),
    "frames": partial(InTime, (1, 1)),
    "looks-ahead": partial(InTime, (0, 2)),
}


@pytest.mark.parametrize("name", CAUSAL)
def test_prob_drop_block_is_refused_and_the_model_is_as_it_was(name):
    model = CAUSAL[name]()
    before = {key: value.clone() for key, value in model.state_dict().items()}
    with pytest.raises(ValueError, match="causal; use DropBlock"):
        sd.attach(model, sd.ProbDropBlock(0.3, 3))
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)


@pytest.mark.parametrize(("name", "shape"), [("pixels", (2, C, 8, 8)), ("frames", (2, C, 8, 6, 6))])
def test_drop_block_lets_no_later_position_through(name, shape):
    model, x = CAUSAL[name](), torch.randn(shape)
    sd.attach(model, sd.DropBlock(0.3, 3))
    other = torch.cat([x[:, :, :4], -x[:, :, 4:]], 2)
    first, second = (seeded(lambda model, x=each: model(x), model) for each in (x, other))
    assert torch.equal(first[:, :, :4], second[:, :, :4])
    assert not torch.equal(first, model.eval()(x))


@pytest.mark.parametrize("block", [Residual, Conditioned, StartsAtZero])
@pytest.mark.parametrize("name", NOT_CAUSAL)
def test_other_convolutions_are_served(name, block):
    assert len(sd.attach(blocks(block, NOT_CAUSAL[name]), sd.ProbDropBlock(0.3, 3))) == 3


def test_the_causal_part_can_be_left_out():
    model = nn.ModuleDict({"encoder": blocks(Residual, NOT_CAUSAL["centred"]), "prior": CAUSAL["pixels"]()})
    with pytest.raises(ValueError, match="prior"):
        sd.attach(model, sd.ProbDropBlock(0.3, 3))
    assert len(sd.attach(model, sd.ProbDropBlock(0.3, 3), exclude="prior")) == 3
