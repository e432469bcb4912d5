"""A whole model's training step with each contender where `attach` puts it, beside the stock model's."""

import copy
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import pytest
import timm.layers
import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from transformers import RobertaConfig, RobertaForSequenceClassification

import structdrop as sd
from structdrop._commands.naive import naive_prob_drop_block

from .contenders import Layer, by_heads, naive_attention_dropout
from .memory import is_not_among, saved_bytes
from .timing import Step, measure

P, BLOCK = 0.1, 5
NAIVE = partial(naive_prob_drop_block, p=P, block_size=BLOCK)


def _hook(layer: Layer, model: nn.Module, where: str | None = None) -> None:
    """Put another library's layer wherever `attach` would put ours, in place of the model's dropout there."""
    for site in map(model.get_submodule, sd.plan(model, sd.Dropout(), where=where).sites):
        if isinstance(site, nn.Dropout):  # as each of RoBERTa's branches ends
            site.p = 0.0
        site.register_forward_hook(lambda module, inputs, output: layer(output))


def _naive_tokens(x: Tensor) -> Tensor:
    return naive_attention_dropout(x, torch.full_like(x[0, 0], 0.03), P)


SHARED: dict[str, Callable[[nn.Module], object]] = {
    "none": lambda model: None,
    "ProbDropBlock": partial(sd.attach, layer=sd.ProbDropBlock(P, BLOCK)),
    "DropBlock": partial(sd.attach, layer=sd.DropBlock(P, BLOCK)),
    "F.dropout": partial(_hook, nn.Dropout(P)),
}
CONTENDERS = {
    "ResNet-50": SHARED
    | {
        "ProbDropBlock, fuse=False": partial(sd.attach, layer=sd.ProbDropBlock(P, BLOCK), fuse=False),
        "ProbDropBlock, where=block": partial(sd.attach, layer=sd.ProbDropBlock(P, BLOCK), where="block"),
        "torchvision": partial(_hook, torchvision.ops.DropBlock2d(P, BLOCK)),
        "timm": partial(_hook, timm.layers.DropBlock2d(P, BLOCK)),
        "naive": partial(_hook, NAIVE),
    },
    "RoBERTa-base": SHARED
    | {
        "ProbDropBlock, attention too": partial(sd.attach, layer=sd.ProbDropBlock(P, BLOCK), attention=True),
        "AttentionDropout": partial(sd.attach, layer=sd.AttentionDropout(768, P)),
        "naive": partial(_hook, partial(by_heads, NAIVE)),
        "naive Attention Dropout": partial(_hook, _naive_tokens, where="block"),
    },
}
HEADLINE = ("none", "ProbDropBlock", "DropBlock", "ProbDropBlock, fuse=False", "torchvision")
COMPILED = ("none", "ProbDropBlock", "DropBlock")


@lru_cache(maxsize=1)
def _model_and_input(name: str, batch: int, device: str) -> tuple[nn.Module, Tensor]:
    with torch.device(device):
        if name == "Two bottlenecks":
            blocks = (torchvision.models.resnet.Bottleneck(64, 16) for _ in range(2))
            model, x = nn.Sequential(*blocks, nn.Flatten()), torch.randn(batch, 64, 7, 7)
            return model.to(memory_format=torch.channels_last), x.to(memory_format=torch.channels_last)
        if name == "ResNet-50":
            images = torch.randn(batch if device == "cuda" else batch // 2, 3, 224, 224)
            model, x = (
                each.to(memory_format=torch.channels_last) for each in (torchvision.models.resnet50(), images)
            )
            return model, x
        config = RobertaConfig(max_position_embeddings=514)
        ids = torch.randint(3, config.vocab_size, (32 if device == "cuda" else 1, 512))
        return RobertaForSequenceClassification(config), ids


def _autocast(x: Tensor) -> torch.autocast:
    return torch.autocast(x.device.type, torch.bfloat16, enabled=x.is_cuda)


def _training_step(model: nn.Module, x: Tensor) -> Step:
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    labels = torch.zeros(len(x), dtype=torch.int64, device=x.device)

    def step() -> None:
        with _autocast(x):
            output = model(x)
            loss = F.cross_entropy(getattr(output, "logits", output), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


@pytest.mark.parametrize(
    ("name", "contender"),
    [
        pytest.param(name, each, marks=[pytest.mark.headline] * (name == "ResNet-50" and each in HEADLINE))
        for name in CONTENDERS
        for each in CONTENDERS[name]
    ],
)
def test_model(
    benchmark: Any, record: Any, pytestconfig: pytest.Config, device: str, name: str, contender: str
) -> None:
    plain, x = _model_and_input(name, pytestconfig.getoption("batch"), device)
    model = _with(CONTENDERS[name][contender], plain).to(device)
    benchmark.group = name
    if results := _measure(benchmark, model, plain, x, least_rounds=15 if name == "ResNet-50" else 7):
        record("Models", f"{name} {'x'.join(map(str, x.shape))}", contender, **results)


@lru_cache(maxsize=1)
def _compiled(model: nn.Module) -> Any:
    return torch.compile(model, dynamic=False, fullgraph=True)


@pytest.mark.parametrize("contender", COMPILED)
def test_compiled_step(
    benchmark: Any, record: Any, pytestconfig: pytest.Config, device: str, contender: str
) -> None:
    """With no GPU it is only a rehearsal, on a network that compiles sooner."""
    name = "ResNet-50" if device == "cuda" else "Two bottlenecks"
    plain, x = _model_and_input(name, pytestconfig.getoption("batch"), device)
    model = torch.compile(_with(SHARED[contender], plain), dynamic=False, fullgraph=True)
    benchmark.group = f"{name}, compiled"
    if results := _measure(benchmark, model, _compiled(plain), x, least_rounds=15):
        record("Compiled models", f"{name} {'x'.join(map(str, x.shape))}", contender, **results)


def _with(add_layers: Callable[[nn.Module], object], plain: nn.Module) -> nn.Module:
    model = copy.deepcopy(plain)
    add_layers(model)
    return model


def _measure(benchmark: Any, model: Any, plain: Any, x: Tensor, least_rounds: int) -> dict[str, float]:
    steps = _training_step(model, x), _training_step(plain, x)
    if results := measure(benchmark, *steps, x.device.type, least_rounds):
        with _autocast(x):
            results["saved_bytes"] = saved_bytes(partial(model, x), is_not_among(model.parameters()))
    return results
