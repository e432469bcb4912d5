"""Host time of a training step of a tiny padded BERT of 12 layers, over the stock model's.

python -m bench.host_step > bench/results/host_step.csv

The tensors are so small that nearly all the time is Python's and the dispatcher's. That is the time which
limits an eager step on a GPU when the batch is small.
"""

import copy
import statistics
import sys
import time
from collections.abc import Callable

import pandas as pd
import torch
from torch import nn
from transformers import BertConfig, BertModel

import structdrop as sd

from .machine import describe

ROUNDS = 101
P, WIDTH, HEADS = 0.1, 32, 4
LENGTHS = (16, 10)  # of the samples, which are padded to the longer
STOCK = "The stock model"


def by_hand(model: BertModel) -> None:
    """The same layers at the same sites, with none of `attach`'s hooks."""
    for block in model.encoder.layer:
        for part in (block.attention.output, block.output):
            part.dropout = sd.ProbDropBlock(P, layout=sd.Tokens(HEADS))


CONTENDERS: dict[str, Callable[[BertModel], object]] = {
    STOCK: lambda model: None,
    "ProbDropBlock, placed by hand": by_hand,
    "ProbDropBlock": lambda model: sd.attach(model, sd.ProbDropBlock(P)),
    "ProbDropBlock, attention=True": lambda model: sd.attach(model, sd.ProbDropBlock(P), attention=True),
}


def models() -> dict[str, nn.Module]:
    sizes = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "intermediate_size": 2 * WIDTH}
    stock = BertModel(BertConfig(vocab_size=100, num_hidden_layers=12, **sizes), add_pooling_layer=False)
    found = {name: copy.deepcopy(stock) for name in CONTENDERS}
    for name, add_layers in CONTENDERS.items():
        add_layers(found[name])
    return found


def milliseconds(model: nn.Module) -> float:
    """Of forward and backward, in this thread's CPU time. As in training, a like step comes just before."""
    mask = (torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]).long()
    ids = torch.randint(1, 100, mask.shape)
    for _ in range(2):
        model.zero_grad()
        start = time.thread_time()
        model(ids, attention_mask=mask).last_hidden_state.square().mean().backward()
    return (time.thread_time() - start) * 1e3


def main() -> None:
    torch.set_num_threads(1)
    every = models()
    rounds = [{name: milliseconds(model) for name, model in every.items()} for _ in range(ROUNDS)]
    rows = [
        {
            "contender": name,
            "milliseconds": round(statistics.median(times[name] for times in rounds), 2),
            "times_stock": round(statistics.median(times[name] / times[STOCK] for times in rounds), 2),
            **describe("cpu"),
        }
        for name in every
    ]
    pd.DataFrame(rows, dtype=object).to_csv(sys.stdout, index=False)


if __name__ == "__main__":
    main()
