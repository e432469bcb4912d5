"""The model's own dropout, where `attach` meets `accelerate`, schedules, and a rate that is shared."""

from contextlib import nullcontext

import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import structdrop as sd


def bert():
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    return transformers.BertModel(transformers.BertConfig(vocab_size=20, num_hidden_layers=1, **sizes))


def vit():
    sizes = {"img_size": 32, "embed_dim": 12, "depth": 1}
    return timm.create_model("vit_tiny_patch16_224", attn_drop_rate=0.1, proj_drop_rate=0.1, **sizes)


def own_rates(model):
    return [
        each.p
        for name, each in model.named_modules()
        if isinstance(each, nn.Dropout) and "structdrop" not in name
    ]


@pytest.mark.parametrize(
    ("build", "x", "options"),
    [
        (bert, torch.arange(20).view(2, 10), {}),
        (bert, torch.arange(20).view(2, 10), {"after": "**.output.dropout"}),
        (vit, torch.ones(2, 3, 32, 32), {"attention": True}),
    ],
)
def test_attach_does_the_same_after_accelerate(build, x, options):
    stock, accelerated, resumed = build(), build(), build()
    before = own_rates(stock)
    for model in (accelerated, resumed):
        sd.accelerate(model, dropout=True)
    sites = sd.attach(stock, sd.ProbDropBlock(0.3), **options)
    assert sd.attach(accelerated, sd.ProbDropBlock(0.3), **options) == sites
    assert sd.attach(resumed, sd.plan(stock)) == sites
    assert own_rates(accelerated) == own_rates(resumed) == own_rates(stock) != before
    with sd.monitor(accelerated) as report:
        accelerated(x)
    assert sum(effect.dropped > 0 for name, effect in report.items() if "structdrop" in name) == len(sites)
    sd.detach(accelerated)
    assert own_rates(accelerated) == before


def test_probe_leaves_swapped_dropout_off():
    def probed(accelerated):
        torch.manual_seed(0)
        model, x = (
            nn.Sequential(nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)),
            torch.randn(8, 16, 16),
        )
        if accelerated:
            sd.accelerate(model, dropout=True)
        sd.attach(model, sd.ProbDropBlock(0.1))
        return sd.probe(model, lambda: (model(x) - x).square().mean(), tolerance=0.2)

    stock, accelerated = probed(False), probed(True)
    assert (list(accelerated.sites), accelerated.suggested_p) == (list(stock.sites), stock.suggested_p)


@pytest.mark.parametrize("schedule_first", [False, True])
def test_a_schedule_leaves_replaced_dropout_alone(schedule_first):
    model = bert()
    before = own_rates(model)
    steps = [
        lambda: sd.attach(model, sd.ProbDropBlock(0.3)),
        lambda: sd.Schedule(model, lambda step: 1, include=[nn.Dropout]),
    ]
    results = [step() for step in (steps[::-1] if schedule_first else steps)]
    schedule, replaced = results[not schedule_first], own_rates(model)
    schedule.step()
    assert own_rates(model) == replaced != before
    sd.detach(model)
    with nullcontext() if schedule_first else pytest.raises(RuntimeError, match="detach has taken out"):
        schedule.step()
    assert own_rates(model) == before


class Block(nn.Module):
    """Its attention and its branch share a rate."""

    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)
        self.dropout = nn.Dropout(0.1)

    def forward(self, x):
        rate = self.dropout.p * self.training
        query, key, value = self.qkv(self.norm(x)).chunk(3, -1)
        attended = F.scaled_dot_product_attention(query, key, value, dropout_p=rate)
        return x + self.dropout(self.out(attended))


@pytest.mark.parametrize("options", [{}, {"after": nn.Dropout}])
def test_a_rate_that_attention_computes_with_stays(options):
    model = nn.Sequential(Block(), Block())
    with pytest.warns(UserWarning, match="dropout"):
        sd.attach(model, sd.Dropout(0.3), **options)
    assert own_rates(model) == [0.1, 0.1]
