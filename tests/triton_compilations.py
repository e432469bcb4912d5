"""Prints how many Triton compilations sequences of 1 to 512 tokens cause, forward and backward, as JSON."""

import json
from functools import partial

import torch

import structdrop as sd
from bench.offline.triton_kernels import count_compilations

LAYERS = {
    "ProbDropBlock, 12 heads": sd.ProbDropBlock(layout=sd.Tokens(12)),
    "ProbDropBlock, 1 head": sd.ProbDropBlock(layout=sd.Tokens()),
    "DropBlock, 1 head": sd.DropBlock(layout=sd.Tokens()),
    "ProbDropBlock, attention": sd.ProbDropBlock(layout=sd.AttentionMap()),
    "BatchDropBlock, attention": sd.BatchDropBlock(layout=sd.AttentionMap()),
    "AttentionDropout": sd.AttentionDropout(768),
}


def every_length(name):
    for tokens in range(1, 513):
        shape = (2, 4, tokens, tokens) if name.endswith("attention") else (2, tokens, 768)
        x = torch.empty(shape, dtype=torch.bfloat16, requires_grad=True)
        torch.autograd.grad(LAYERS[name](x, torch.ones(2, tokens)), x, x)


if __name__ == "__main__":
    print(json.dumps({name: count_compilations(partial(every_length, name)) for name in LAYERS}))
