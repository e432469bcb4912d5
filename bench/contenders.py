"""The layers that are timed."""

from collections.abc import Callable
from functools import partial

import timm.layers
import torch
import torchvision.ops
from torch import Tensor

import structdrop as sd
from structdrop._commands.naive import naive_prob_drop_block

from .workloads import HEADS, Workload

Layer = Callable[[Tensor], Tensor]

FLOOR = "x * 2"
PLAIN_TAIL = "add and ReLU"


def by_heads(layer: Layer, x: Tensor) -> Tensor:
    """A layer for NCHW, on each head of `(N, T, C)`."""
    return layer(x.unflatten(2, (HEADS, -1)).transpose(1, 2)).transpose(1, 2).flatten(2)


def naive_attention_dropout(x: Tensor, weight: Tensor, p: float) -> Tensor:
    """Its vector does not learn."""
    with torch.no_grad():
        chosen = torch.multinomial((-(x @ weight)).float().softmax(1), max(int(p * x.shape[1]), 1))
        kept = x.new_ones(x.shape[:2]).scatter_(1, chosen, 0)
    return x * kept[..., None]


def ours(workload: Workload) -> dict[str, torch.nn.Module]:
    p, block, layout = workload.p, workload.block, workload.layout
    layers = {
        kind.__name__: kind(p, block, layout=layout)
        for kind in (sd.ProbDropBlock, sd.DropBlock, sd.BatchDropBlock)
    } | {"Dropout": sd.Dropout(p)}
    if workload.form == "tokens":
        layers["AttentionDropout"] = sd.AttentionDropout(workload.shape[2], p, learn=False)
        layers["AttentionDropout, learning"] = sd.AttentionDropout(workload.shape[2], p)
    return layers


def contenders(workload: Workload, device: str) -> dict[str, Callable[[], Layer]]:
    """Each makes its layer only when its turn comes. A peer is left out where it has no such layer."""
    p, block = workload.p, workload.block
    peers: dict[str, Layer] = {}
    if block % 2:
        kind = torchvision.ops.DropBlock3d if workload.form == "NCDHW" else torchvision.ops.DropBlock2d
        peers["torchvision"] = kind(p, block)
    if workload.form != "NCDHW":
        peers["timm"] = timm.layers.DropBlock2d(p, block)  # one mask for a sample, as in BatchDropBlock
        peers["timm, a mask a channel"] = timm.layers.DropBlock2d(p, block, couple_channels=False)
    peers["naive"] = partial(naive_prob_drop_block, p=p, block_size=block)
    if workload.form == "tokens":
        peers = {name: partial(by_heads, layer) for name, layer in peers.items()}
        weight = ours(workload)["AttentionDropout"].weight.to(device, workload.dtype)
        peers["naive Attention Dropout"] = partial(naive_attention_dropout, weight=weight, p=p)
    return {
        FLOOR: lambda: lambda x: x * 2,
        **{
            f"{name} ({backend})": partial(layer.to, device)
            for backend in _backends(device)
            for name, layer in ours(workload).items()
        },
        "F.dropout": partial(torch.nn.Dropout, p),
        **{name: lambda layer=layer: layer for name, layer in peers.items()},
        "naive, compiled": partial(_compiled, peers["naive"]),
    }


def tails(workload: Workload, device: str) -> dict[str, Callable[[], Callable[[Tensor, Tensor], Tensor]]]:
    """The end of a residual block: with no layer, with one fused at either site, and with one after it."""

    def plain(x: Tensor, residual: Tensor) -> Tensor:
        return (x + residual).relu_()

    layers = ours(workload)
    steps = {PLAIN_TAIL: plain}
    for backend in _backends(device):
        for name in ("ProbDropBlock", "DropBlock"):
            steps[f"{name}, fused ({backend})"] = partial(sd.fused.add_relu, layers[name])
            steps[f"{name}, fused on the branch ({backend})"] = partial(
                sd.fused.add_relu, layers[name], where="branch"
            )
        steps[f"ProbDropBlock, unfused ({backend})"] = lambda *both: layers["ProbDropBlock"](plain(*both))
    makers = {name: lambda step=step: step for name, step in steps.items()}
    return makers | {f"{PLAIN_TAIL}, compiled": partial(_compiled, plain)}


def is_headline(contender: str) -> bool:
    name = contender.partition(" (")[0]
    alone = (FLOOR, "ProbDropBlock", "DropBlock", "torchvision", "naive")
    return name in (*alone, PLAIN_TAIL, "ProbDropBlock, fused", "ProbDropBlock, fused on the branch")


def _backends(device: str) -> tuple[str, ...]:
    return ("triton", "cuda") if device == "cuda" else ("cpu",)


def backend_of(contender: str) -> str:
    """The one in its name. Those without use none."""
    return contender.partition("(")[2].removesuffix(")") or "reference"


def _compiled(layer: Callable[..., Tensor]) -> Callable[..., Tensor]:
    torch.compiler.reset()  # or torch would stop compiling at the ninth workload
    return torch.compile(layer, dynamic=False, fullgraph=True)
