"""The inputs that are measured."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

import structdrop as sd

HEADS = 12
DTYPES = (torch.float32, torch.bfloat16)
FORMATS = ("NCHW", "channels_last")


class Workload(NamedTuple):
    group: str
    shape: tuple[int, ...]
    form: str = "NCHW"  # one of FORMATS, "NCDHW", "tokens" or "attention"
    dtype: torch.dtype = torch.float32
    block: int = 5  # torchvision refuses even blocks
    p: float = 0.1

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        p = "" if self.p == self._field_defaults["p"] else f" p={self.p}"
        return f"{'x'.join(map(str, self.shape))} {self.form} {dtype} B={self.block}{p}"

    @property
    def is_headline(self) -> bool:
        """Whether it is among the commonest ways to train on a GPU, which are measured first."""
        return self.group == "ResNet-50" and self.dtype == torch.bfloat16

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def layout(self) -> sd.Tokens | sd.AttentionMap | None:
        return {"tokens": sd.Tokens(HEADS), "attention": sd.AttentionMap()}.get(self.form)

    def empty(self, device: str) -> Tensor:
        order = torch.channels_last if self.form == "channels_last" else torch.contiguous_format
        return torch.empty(self.shape, dtype=self.dtype, device=device, memory_format=order)

    def activations(self, device: str) -> Tensor:
        """Feature maps are half zeros, as after a ReLU."""
        x = self.empty(device).copy_(torch.randn(self.shape, device=device))
        x = x if self.form == "tokens" else x.softmax(-1) if self.form == "attention" else x.relu_()
        return x.requires_grad_()


def workloads(batch: int) -> list[Workload]:
    """`batch` is that of the networks' stages: 256 on a GPU."""

    def stages(group: str, side: int, block: int) -> list[Workload]:
        shapes = [(batch, 256 << stage, side >> stage, side >> stage) for stage in range(4)]
        return [
            Workload(group, shape, form, dtype, block)
            for dtype in DTYPES
            for form in FORMATS
            for shape in shapes
        ]

    def part(divisor: int) -> int:
        return max(batch // divisor, 1)

    large = [
        ((32, 512, 768), "tokens"),
        ((min(part(4), 32), HEADS, 512, 512), "attention"),
        ((2, 64, 512, 512), "NCHW"),
        ((2, 64, 512, 512), "channels_last"),
        ((part(8), 256, 80, 80), "NCHW"),
        ((part(8), 96, 160, 160), "NCHW"),
        ((2, 32, 64, 64, 64), "NCDHW"),
    ]
    varied = Workload("Blocks and rates", (part(2), 128, 56, 56))
    sizes = [(part(8), 128, 56, 56), (10 * part(8), 128, 56, 56), (part(8), 128, 177, 177)]
    return [
        *stages("ResNet-50", 56, 5),
        *stages("CIFAR", 32, 3),
        *(Workload("Tokens and large maps", *each, dtype) for dtype in DTYPES for each in large),
        *(varied._replace(block=block) for block in (1, 4, 7, 31)),
        varied._replace(block=4, p=0.5),
        *(Workload("Ten times the size", shape) for shape in sizes),
        Workload("Tiny", (2, 4, 8, 8)),
    ]
