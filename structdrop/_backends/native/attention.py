"""Hands attention to the CPU's kernels, which work in float32."""

from types import ModuleType

import torch
from torch import Tensor

from ..attention import (
    AttentionKernels,
    Gradients,
    HasAttention,
    Inputs,
    Results,
    SalientDraw,
    as_bias,
    fill_scale,
    new_gradients,
)
from ..interface import Job, Launch, Operands
from .binding import Native


class Cpu(Native, HasAttention):
    # The kernels that write y read the job's epilogue.
    drop_add_relu = Native.drop
    apply_gate_and_mask = Native.apply_mask

    def attention(self, inputs: Inputs, learns_mask: bool, by_rows: bool) -> AttentionKernels | None:
        # Threads have no way to share the sums of a learned bias's gradient.
        return None if inputs.query.dtype == torch.float64 or learns_mask else _Kernels(self._module)

    def draw_attention_blocks(self, job: Job) -> Launch:
        def launch(operands: Operands) -> None:
            dropped = operands.mask.new_empty(job.masks, dtype=torch.int64)
            self._module.draw_uniform_blocks(torch.get_num_threads(), job, operands, dropped)
            fill_scale(job, operands, dropped)

        return launch


class _Kernels(AttentionKernels):
    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def forward(self, inputs: Inputs, results: Results, salient: SalientDraw | None) -> None:
        out = results.out
        if out.dtype != torch.float32:
            out = torch.empty_like(out, dtype=torch.float32)
        scales_last = salient is not None and not results.by_rows  # a plane's scale needs its whole mask
        dropped = out.new_empty(inputs.shape[:2], dtype=torch.int64) if scales_last else None
        self._module.attend(
            torch.get_num_threads(), _in_float32(inputs), results._replace(out=out), salient, dropped
        )
        if salient is not None and dropped is not None:
            fill_scale(salient.job, salient.operands, dropped)
            torch.mul(out, results.scale[:, :, None, None], out=results.out)
        elif out is not results.out:
            results.out.copy_(out)

    def backward(self, inputs: Inputs, results: Results, d_out: Tensor, learns_mask: bool) -> Gradients:
        gradients = new_gradients(inputs, torch.float32)
        results = results._replace(out=_rows(results.out))
        self._module.attend_backward(
            torch.get_num_threads(), _in_float32(inputs), results, _rows(d_out), gradients
        )
        return gradients


def _rows(x: Tensor) -> Tensor:
    """In float32, with adjacent channels."""
    if x.stride(3) != 1:
        return x.new_empty(x.shape, dtype=torch.float32).copy_(x)
    return x if x.dtype is torch.float32 else x.float()


def _in_float32(inputs: Inputs) -> Inputs:
    """With `attn_mask` as a bias."""
    bias, keys = inputs.attn_mask, inputs.shape[3]
    if bias is not None and (bias.dtype, bias.shape[3], bias.stride(3)) != (torch.float32, keys, 1):
        bias = as_bias(bias, keys, torch.float32)
    return Inputs(_rows(inputs.query), _rows(inputs.key), _rows(inputs.value), bias, *inputs[4:])
