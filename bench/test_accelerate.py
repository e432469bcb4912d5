"""A transformer's training step after `accelerate(model, dropout=True)`, beside the stock model's.

Both have their own dropout on, at 0.1.
"""

import copy
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import pytest
import torch
import transformers
from torch import nn

import structdrop as sd

from .memory import is_not_among, saved_bytes
from .timing import Step, measure

TOKENS = 512

MODELS: dict[str, Callable[[], nn.Module]] = {
    "RoBERTa-base": lambda: transformers.RobertaModel(
        transformers.RobertaConfig(max_position_embeddings=TOKENS + 2)
    ),
    "GPT-2": lambda: transformers.GPT2Model(transformers.GPT2Config(use_cache=False)),
    "GPT-2, with its language model's head": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(use_cache=False)
    ),
}


@lru_cache(maxsize=1)
def _stock(name: str, device: str) -> nn.Module:
    with torch.device(device):
        return MODELS[name]().train()


def _loss(model: nn.Module, ids: torch.Tensor) -> torch.Tensor:
    with torch.autocast(ids.device.type, torch.bfloat16, enabled=ids.is_cuda):
        return model(ids, labels=ids).loss if hasattr(model, "lm_head") else model(ids)[0][:, -1, 0].sum()


def _step(model: nn.Module, ids: torch.Tensor) -> Step:
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)

    def step() -> None:
        _loss(model, ids).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


@pytest.mark.parametrize("contender", ["stock", "accelerate"])
@pytest.mark.parametrize("name", MODELS)
def test_accelerate(benchmark: Any, record: Any, device: str, name: str, contender: str) -> None:
    stock = _stock(name, device)
    model = copy.deepcopy(stock)
    if contender == "accelerate":
        sd.accelerate(model, dropout=True)
    ids = torch.randint(3, 30000, (32 if device == "cuda" else 1, TOKENS), device=device)
    benchmark.group = name
    if results := measure(benchmark, _step(model, ids), _step(stock, ids), device, least_rounds=7):
        results["saved_bytes"] = saved_bytes(partial(_loss, model, ids), is_not_among(model.parameters()))
        record("Accelerated", f"{name} {len(ids)}x{TOKENS}", contender, **results)
