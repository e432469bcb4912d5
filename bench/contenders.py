"""What is timed, and on what."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import timm.layers
import torch
import torchvision.ops
from torch import Tensor

import structdrop as sd
from structdrop._naive import naive_prob_drop_block

Layer = Callable[[Tensor], Tensor]

# torchvision refuses even blocks.
P, BLOCK = 0.1, 5

RESNET50_STAGES = ((256, 56, 56), (512, 28, 28), (1024, 14, 14), (2048, 7, 7))
FORMATS = {"NCHW": torch.contiguous_format, "channels_last": torch.channels_last}
FLOOR = "x * 2"


class Workload(NamedTuple):
    shape: tuple[int, ...]
    format: str
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"{'x'.join(map(str, self.shape))} {self.format} {str(self.dtype).removeprefix('torch.')}"

    def activations(self, device: str) -> Tensor:
        """Half zeros, as after a ReLU."""
        x = torch.randn(self.shape, device=device).relu_()
        return x.to(self.dtype).contiguous(memory_format=FORMATS[self.format]).requires_grad_()


def workloads(batch: int, dtypes: tuple[torch.dtype, ...]) -> list[Workload]:
    return [
        Workload((batch, *stage), format, dtype)
        for dtype in dtypes
        for format in FORMATS
        for stage in RESNET50_STAGES
    ]


def _on(backend: str, layer: Layer) -> Layer:
    def run(x: Tensor) -> Tensor:
        with sd.use_backend(backend):
            return layer(x)

    return run


def _compiled(layer: Layer) -> Layer:
    torch.compiler.reset()  # or torch would stop compiling at the ninth workload
    return torch.compile(layer, dynamic=False, fullgraph=True)


def contenders(device: str) -> dict[str, Callable[[], Layer]]:
    """Each makes its layer only when its turn comes."""
    naive = partial(naive_prob_drop_block, p=P, block_size=BLOCK)
    ours = {
        "ProbDropBlock": sd.ProbDropBlock(P, BLOCK),
        "DropBlock": sd.DropBlock(P, BLOCK),
        "BatchDropBlock": sd.BatchDropBlock(P, BLOCK),
        "Dropout": sd.Dropout(P),
    }
    backends = ("triton", "cuda") if device == "cuda" else ("cpu",)
    return {
        FLOOR: lambda: lambda x: x * 2,
        **{f"{name} ({backend})": partial(_on, backend, ours[name]) for backend in backends for name in ours},
        "F.dropout": partial(torch.nn.Dropout, P),
        "torchvision": partial(torchvision.ops.DropBlock2d, P, BLOCK),
        "timm": partial(timm.layers.DropBlock2d, P, BLOCK, couple_channels=False),
        "timm, shared mask": partial(timm.layers.DropBlock2d, P, BLOCK, couple_channels=True),
        "naive": lambda: naive,
        "naive, compiled": partial(_compiled, naive),
    }
