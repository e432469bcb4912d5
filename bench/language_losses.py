"""Pretrained language models, with their losses on batches of English prose from Python's documentation."""

from collections.abc import Callable
from pydoc_data.topics import topics
from statistics import fmean

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

import structdrop as sd

MASKED = ("FacebookAI/roberta-base",)
CAUSAL = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M")

Loss = Callable[[], Tensor]


def load(name: str, samples: int, length: int) -> tuple[nn.Module, Loss, Loss]:
    """The model, and its loss on each of two batches that share no text."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    text = " ".join(topics["objects"].replace("*", "").split())
    ids = tokenizer(text, add_special_tokens=False, verbose=False, return_tensors="pt").input_ids[0]
    if name in CAUSAL:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        inputs = labels = ids[: 2 * samples * length].view(-1, length)
    else:
        model = AutoModelForMaskedLM.from_pretrained(name)
        words = ids[: 2 * samples * (length - 2)].view(2 * samples, -1)
        first, last = (torch.full((2 * samples, 1), each) for each in tokenizer("").input_ids)
        labels = torch.cat([first, words, last], 1)
        hidden = torch.arange(length) % 6 == 4
        inputs, labels = (
            labels.masked_fill(hidden, tokenizer.mask_token_id),
            labels.masked_fill(~hidden, -100),
        )

    def loss_on(rows: slice) -> Loss:
        return lambda: model(inputs[rows], labels=labels[rows].contiguous()).loss

    return model, loss_on(slice(0, None, 2)), loss_on(slice(1, None, 2))


@torch.no_grad()
def rise(model: nn.Module, loss: Loss, p: float, draws: int = 4) -> float:
    """By what share of itself the loss rises, with every layer at `p` and the model's own dropout off."""
    clean = float(loss())
    for layer in model.modules():
        if isinstance(layer, sd.Layer):
            layer.p = p
    with sd.monte_carlo(model):
        return fmean(float(loss()) for _ in range(draws)) / clean - 1
