"""Counts the bytes that a compiled ResNet bottleneck, or a transformer's residual joint, reads and writes.

    python -m bench.compiled_bytes

The count is per element of the block's output, and leaves out convolutions and matrix products. Inductor is
stopped once it has decided which steps share a kernel, so nothing is built or run, and no GPU is needed. The
tensors are on the CPU. Unless a CPU's count is asked for, both passes are traced in the form that a GPU gets,
and scheduled as Triton kernels.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import product
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch._functorch.config
import torch._inductor.config
from torch import Tensor, nn
from torch._inductor import scheduler
from torch._inductor.graph import GraphLowering
from torchvision.models.resnet import Bottleneck

import structdrop as sd
from structdrop._attach.tail import call as twins_call
from structdrop._ops import fusible_mask

SHAPE = (128, 512, 28, 28)  # ResNet-50's second stage
TOKENS = (32, 512, 768)  # RoBERTa-base's
HEADS = 12
JOINTS = 6
BLOCKS = 2


class Bytes(NamedTuple):
    forward: float
    backward: float


class _Stage(nn.Module):
    """Bottlenecks, and the two uses that a next block would make of their output."""

    def __init__(self) -> None:
        super().__init__()
        channels = SHAPE[1]
        self.blocks = nn.Sequential(*(Bottleneck(channels, channels // 4) for _ in range(BLOCKS)))
        self.next = nn.Conv2d(channels, channels // 4, 1, bias=False)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        y = self.blocks(x)
        return self.next(y), y


class _Joints(nn.Module):
    """Branches of one linear layer, each with the layer, the residual add and a LayerNorm."""

    def __init__(self, layer: nn.Module, norm_first: bool) -> None:
        super().__init__()
        width = TOKENS[2]
        self.layer, self.norm_first = layer, norm_first
        self.linears = nn.ModuleList(nn.Linear(width, width) for _ in range(JOINTS + 1))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(JOINTS))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        stream = x
        for linear, norm in zip(self.linears, self.norms, strict=False):
            stream = stream + self.layer(linear(x))
            x = norm(stream)
            stream = stream if self.norm_first else x
        return self.linears[-1](x), stream


class _Counted(BaseException):
    """Stops the compiler, which would catch an `Exception`, once both graphs are counted."""


@contextmanager
def fusing_backward_on(*devices: str) -> Iterator[None]:
    """What is compiled within it has a GPU's fusible forms on these types of device, and on no others."""
    with (
        patch.object(fusible_mask, "DEVICES", devices),
        patch.object(fusible_mask, "_is_for_cpu", lambda _: False),
        # This cache is keyed by forward's graph alone, so it could return the other backward.
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


@contextmanager
def in_a_gpus_form() -> Iterator[None]:
    with fusing_backward_on("cpu"), patch.object(twins_call, "NORM_DEVICES", ("cpu",)):
        yield


def count(
    layer: nn.Module | None,
    as_on_a_gpu: bool = True,
    where: str = "block",
    memory_format: torch.memory_format = torch.channels_last,
) -> Bytes:
    """For blocks with `layer` attached, or plain ones."""
    model = _Stage().to(memory_format=memory_format)
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.bfloat16()
    if layer is not None:
        sd.attach(model, layer, where=where)
    x = torch.empty(SHAPE, dtype=torch.bfloat16, memory_format=memory_format, requires_grad=True)
    return _count(model, x, BLOCKS, as_on_a_gpu)


def count_joint(layer: nn.Module, norm_first: bool, autocast: bool) -> Bytes:
    """For a transformer's residual joints, in bfloat16, or under autocast with the stream in float32."""
    dtype = torch.float32 if autocast else torch.bfloat16
    model = _Joints(layer, norm_first).to(dtype)
    for module in model.modules():
        if isinstance(module, nn.Linear):  # so that no cast of a weight is counted
            module.bfloat16()
    with torch.autocast("cpu", enabled=autocast):
        return _count(model, torch.empty(TOKENS, dtype=dtype, requires_grad=True), JOINTS, as_on_a_gpu=True)


def _count(model: nn.Module, x: Tensor, sites: int, as_on_a_gpu: bool) -> Bytes:
    totals = []

    def count_instead_of_compiling(graph: GraphLowering) -> SimpleNamespace:
        graph.init_wrapper_code()
        graph._update_scheduler()
        totals.append(sum(map(_bytes_of, graph.scheduler.nodes)) / sites / x.numel())
        if graph.is_backward:
            raise _Counted
        graph.cache_key, graph.cache_path, graph.cache_linemap = "", __file__, []
        return SimpleNamespace(call=print, key="", __file__="")

    torch.compiler.reset()
    with (
        in_a_gpus_form() if as_on_a_gpu else nullcontext(),
        patch.object(GraphLowering, "compile_to_module", count_instead_of_compiling),
        torch._inductor.config.patch(fx_graph_cache=False, cpu_backend="triton" if as_on_a_gpu else "cpp"),
        torch._inductor.config.patch(fallback_random=False),  # or torch's dropout is a call that counts as 0
        torch._functorch.config.patch(enable_autograd_cache=False, force_non_lazy_backward_lowering=True),
        suppress(_Counted),
    ):
        torch.compile(model, fullgraph=True, dynamic=False)(x)
    torch.compiler.reset()
    return Bytes(*totals)


def _bytes_of(step: Any) -> int:
    """What one of Inductor's kernels, or one of our operators, reads and writes. Convolutions count as 0."""
    if isinstance(step, scheduler.NopKernelSchedulerNode):
        return 0
    if not isinstance(step, scheduler.ExternKernelSchedulerNode):
        return step.get_read_write_buffers_sizes()
    if "structdrop" not in str(getattr(step.node, "op_overload", "")):
        return 0
    tensors = [*step.node.inputs, *(step.node.outputs or [step.node])]
    return sum(int(tensor.get_numel()) * tensor.get_dtype().itemsize for tensor in tensors)


def _print(title: str, counts: dict[str, Bytes]) -> None:
    """The first is the baseline."""
    baseline = sum(next(iter(counts.values())))
    print(f"{title:36}  Forward  Backward  In all  Ratio")
    for name, each in counts.items():
        total = sum(each)
        print(
            f"  {name:34}  {each.forward:7.1f}  {each.backward:8.1f}  {total:6.1f}  {total / baseline:5.3f}"
        )


def main() -> None:
    for name, memory_format in {
        "channels_last": torch.channels_last,
        "NCHW": torch.contiguous_format,
    }.items():
        counts = {"No layer": count(None, memory_format=memory_format)}
        for where, kind in product(("branch", "block"), (sd.ProbDropBlock, sd.DropBlock)):
            counts[f"{kind.__name__}, {where}"] = count(kind(0.1), where=where, memory_format=memory_format)
        _print(f"Bottleneck, {name}", counts)
    counts = {"No layer": count(None, as_on_a_gpu=False)}
    for where in ("branch", "block"):
        counts[f"ProbDropBlock, {where}"] = count(sd.ProbDropBlock(0.1), as_on_a_gpu=False, where=where)
    _print("Bottleneck, channels_last, on a CPU", counts)
    layers = {
        "nn.Dropout": nn.Dropout(0.1),
        "sd.Dropout": sd.Dropout(0.1),
        "ProbDropBlock": sd.ProbDropBlock(0.1, layout=sd.Tokens(HEADS)),
    }
    for norm_first, autocast in product((False, True), repeat=2):
        _print(
            f"Joint, {'pre' if norm_first else 'post'}-norm, {'autocast' if autocast else 'bfloat16'}",
            {name: count_joint(layer, norm_first, autocast) for name, layer in layers.items()},
        )


if __name__ == "__main__":
    main()
