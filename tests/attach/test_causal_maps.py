"""ProbDropBlock looks at a map's whole plane, so `attach` needs evidence that the model is not causal."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import structdrop as sd
from tests.attach_models import calls_in, dropped, seeded

C = 8
LAYER = sd.ProbDropBlock(0.3, 3)
REFUSAL = r"may be causal; use DropBlock.*layout="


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


class Chomped(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(C, C, 3, padding=(2, 1))

    def forward(self, x):
        return self.conv(x)[:, :, :-2]


class Same(nn.Conv2d):
    """TensorFlow's padding, which puts any odd pixel at the end."""

    def forward(self, x):
        total = 2 if self.stride[0] == 1 or x.shape[2] % 2 else 1
        return super().forward(F.pad(x, (total // 2, total - total // 2) * 2))


class Residual(nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.first, self.second = conv(), conv()

    def forward(self, x):
        return x + self.second(self.first(x).relu())


class Conditioned(Residual):
    def forward(self, x, condition):
        return super().forward(x + condition.view(-1, C, 1, 1))


class StartsAtZero(Residual):
    def __init__(self, conv):
        super().__init__(conv)
        for weight in self.second.parameters():
            nn.init.zeros_(weight)


class PadsItself(Residual):
    def forward(self, x, condition):
        return x + self.second(self.first(F.pad(x + condition.view(-1, C, 1, 1), (2, 2, 4, 0))).relu())


class Shifted(Residual):
    def forward(self, x):
        y = self.first(x).relu()
        return x + self.second(torch.cat([0 * y[:, :, :2], y[:, :, :-2]], 2))


class PadsOnce(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Unpadded(), Unpadded(), Unpadded())

    def forward(self, x):
        return self.blocks(F.pad(x, (6, 6, 12, 0)))


def blocks(block, conv):
    return nn.Sequential(block(conv), block(conv), block(conv))


def plain_list(*layers):
    return nn.Sequential(
        *(each() for _ in range(3) for each in (*layers, partial(nn.BatchNorm2d, C), nn.ReLU))
    )


def on_meta(build):
    with torch.device("meta"):
        return build()


UNPADDED, POINTWISE, CENTRED = (partial(nn.Conv2d, C, C, *each) for each in ([3], [1], [3, 1, 1]))
ABOVE = partial(nn.ZeroPad2d, (1, 1, 2, 0))


def one_sided():
    return nn.Sequential(ABOVE(), UNPADDED())


CAUSAL = {
    "pixels": lambda: blocks(Residual, Masked),
    "pixels-bfloat16": lambda: blocks(Residual, Masked).bfloat16(),
    "pixels-plain-list": lambda: plain_list(Masked),
    "pixels-meta": lambda: on_meta(lambda: blocks(Residual, Masked)),
    "frames": lambda: blocks(Residual, InTime),
    "frames-looks-ahead": lambda: blocks(Residual, partial(InTime, (0, 2))),
    "frames-starts-at-zero": lambda: blocks(StartsAtZero, InTime),
    "rows-chomped": lambda: blocks(Residual, Chomped),
    "rows-meta": lambda: on_meta(lambda: blocks(Residual, one_sided)),
    "rows-starts-at-zero": lambda: blocks(StartsAtZero, one_sided),
    "rows-conditioned": lambda: blocks(Conditioned, one_sided),
    "rows-conditioned-pads-itself": lambda: blocks(PadsItself, UNPADDED),
    "rows-plain-list": lambda: plain_list(ABOVE, UNPADDED),
    "outside-the-blocks": lambda: nn.Sequential(one_sided(), blocks(Residual, POINTWISE)),
    "shifted-after-a-centred-convolution": lambda: blocks(Shifted, CENTRED),
    "padded-once-outside": PadsOnce,
    "no-evidence": lambda: blocks(Residual, POINTWISE),
    "no-evidence-on-one-axis": lambda: blocks(Residual, partial(nn.Conv2d, C, C, (1, 3), padding=(0, 1))),
}
NOT_CAUSAL = {
    "centred": CENTRED,
    "dilated": partial(nn.Conv2d, C, C, 3, padding=40, dilation=40),
    "same": partial(Same, C, C, 3),
    "reflected": lambda: nn.Sequential(nn.ReflectionPad2d(1), UNPADDED()),
    "frames": partial(InTime, (1, 1)),
}


@pytest.mark.parametrize("name", CAUSAL)
def test_prob_drop_block_is_refused_and_the_model_is_as_it_was(name):
    model = CAUSAL[name]()
    before = {key: value.clone() for key, value in model.state_dict().items()}
    with pytest.raises(ValueError, match=REFUSAL):
        sd.attach(model, LAYER)
    if "meta" not in name:
        torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)


def test_a_layout_is_the_users_word():
    assert len(sd.attach(CAUSAL["no-evidence"](), sd.ProbDropBlock(layout="NCHW"))) == 3


def test_emu3s_temporal_blocks_are_refused():
    from transformers.models.emu3.modeling_emu3 import Emu3VQVAETemporalResnetBlock

    with pytest.raises(ValueError, match=REFUSAL):
        sd.attach(nn.Sequential(*(Emu3VQVAETemporalResnetBlock(C, C) for _ in range(2))), LAYER)


@pytest.mark.parametrize(("name", "shape"), [("pixels", (2, C, 8, 8)), ("frames", (2, C, 8, 6, 6))])
def test_drop_block_lets_no_later_position_through(name, shape):
    model, x = CAUSAL[name](), torch.randn(shape)
    sd.attach(model, sd.DropBlock(0.3, 3))
    assert_no_leak(model, x, 2)


def assert_no_leak(model, x, axis):
    other = x.index_fill(axis, torch.arange(4, x.shape[axis]), 1.0)
    first, second = (seeded(lambda model, x=each: model(x), model) for each in (x, other))
    assert torch.equal(first.narrow(axis, 0, 4), second.narrow(axis, 0, 4))
    assert not torch.equal(first, model.eval()(x))


@pytest.mark.parametrize("meta", [False, True])
@pytest.mark.parametrize("block", [Residual, Conditioned, StartsAtZero])
@pytest.mark.parametrize("name", NOT_CAUSAL)
def test_other_convolutions_are_served(name, block, meta):
    build = partial(blocks, block, NOT_CAUSAL[name])
    assert len(sd.attach(on_meta(build) if meta else build(), LAYER)) == 3


class Unpadded(nn.Module):
    """A level of the first U-Net."""

    def __init__(self, takes=C):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(takes, C, 3), nn.ReLU(), UNPADDED(), nn.ReLU())

    def forward(self, x):
        return self.body(x)


class Up(Unpadded):
    def forward(self, x, skip):
        margin = (skip.shape[2] - x.shape[2]) // 2
        return self.body(torch.cat([x, skip[:, :, margin:-margin, margin:-margin]], 1))


@pytest.mark.parametrize(
    "build",
    [
        lambda: plain_list(partial(nn.Conv2d, C, C, 5)),
        lambda: plain_list(partial(nn.Conv2d, C, C, 5, padding=1)),
        lambda: plain_list(partial(nn.LazyConv2d, C, 3, padding=1)),
        lambda: plain_list(partial(nn.ReflectionPad2d, 1), UNPADDED),
        lambda: nn.Sequential(Unpadded(), Unpadded(), Up(2 * C), Up(2 * C)),
        lambda: nn.Sequential(*(nn.Sequential(Same(C, C, 3, step), nn.ReLU()) for step in (2, 1, 2))),
        lambda: nn.Sequential(CENTRED(), blocks(Residual, POINTWISE)),
    ],
    ids=["LeNet", "less-padding", "lazy", "reflected", "U-Net", "same-with-a-stride", "evidence-before"],
)
def test_whole_models_that_are_served(build):
    assert len(sd.attach(build(), LAYER)) >= 3


def test_a_plain_list_is_neither_copied_nor_run(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "clone", None)
    for conv in (CENTRED, UNPADDED):
        assert len(sd.attach(plain_list(conv), LAYER)) == 3


def test_the_causal_part_can_be_left_out():
    model = nn.ModuleDict({"encoder": blocks(Residual, CENTRED), "prior": CAUSAL["pixels"]()})
    with pytest.raises(ValueError, match="prior"):
        sd.attach(model, LAYER)
    assert len(sd.attach(model, LAYER, exclude="prior")) == 3


class CausalAttention(nn.Module):
    """Along axis 1, of `(N, T, C)` or `(N, T, S, C)`. Its gate starts at zero."""

    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(C), nn.Linear(C, 3 * C), nn.Linear(C, C)
        self.gate = nn.Parameter(torch.zeros(C))

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).transpose(1, -2).chunk(3, -1)
        return x + self.gate * self.out(
            F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, -2)
        )


class CausalViT(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.blocks = nn.Conv2d(3, C, 2, 2), nn.Sequential(CausalAttention(), CausalAttention())

    def forward(self, x):
        return (
            self.blocks(self.patches(x).flatten(2).mT)
            .unflatten(1, (8, 8))
            .repeat_interleave(2, 1)
            .movedim(3, 1)
        )


@pytest.mark.parametrize(
    ("build", "shape", "axis"),
    [(lambda: CausalViT().blocks, (2, 8, 6, C), 1), (CausalViT, (2, 3, 16, 16), 2)],
    ids=["video", "patches"],
)
def test_a_hand_written_transformer_takes_the_per_token_form(build, shape, axis):
    model, x = build(), torch.randn(shape)
    sd.attach(model, LAYER)
    calls = calls_in(model, lambda model: model(x))
    assert [(type(call.layout), dropped(call) > 0.1) for call in calls] == [(sd.Tokens, True)] * 2
    for name, weight in model.named_parameters():
        if name.endswith("gate"):
            nn.init.ones_(weight)
    assert_no_leak(model, x, axis)


@pytest.mark.parametrize("layer", [sd.ProbDropBlock(causal=False), sd.AttentionDropout(C)], ids=repr)
def test_closed_gates_do_not_hide_that_a_block_is_causal(layer):
    with pytest.raises(ValueError, match="causal"):
        sd.attach(CausalViT(), layer)
