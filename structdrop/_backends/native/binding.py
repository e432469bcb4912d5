"""Hands the records of `interface` to a native module, which reads their fields by name."""

from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..interface import Backend, Job, Launch, Lottery, Operands, PaddingJob, TokenCopy

_NO_WORKSPACE = 0


class Native(Backend):
    def __init__(self, module: ModuleType) -> None:
        self._module = module
        self._on_cpu = cache(lambda threads: module.Executor(threads=threads, device=-1, stream=0))

    def draw_mask(self, job: Job) -> Launch:
        return self._drop(job, applies=False)

    def apply_mask(self, job: Job) -> Launch:
        apply_mask = self._module.Prepared(job).apply_mask
        return lambda operands: self._call(apply_mask, operands.x, operands)

    def drop(self, job: Job) -> Launch:
        return self._drop(job, applies=True)

    # The kernels read the job's source, and fill the gate as they write y.
    add_relu = drop

    def drop_rows(self, job: Job) -> Launch:
        return self._with_workspace(self._module.PreparedCausal(job).drop_rows)

    def drop_signals(self, job: Job) -> Launch:
        drop_signals = self._module.PreparedCausal(job).drop_signals
        return lambda operands: self._call(drop_signals, operands.x, operands)

    def find_padding(self, job: PaddingJob) -> None:
        self._call(self._module.find_padding, job.real, job)

    def copy_tokens(self, job: TokenCopy) -> None:
        self._call(self._module.copy_tokens, job.x, job)

    def choose_tokens(self, lottery: Lottery) -> None:
        self._call(self._module.choose_tokens, lottery.y, lottery)

    def _drop(self, job: Job, applies: bool) -> Launch:
        return self._with_workspace(self._module.Prepared(job).drop, applies)

    def _with_workspace(self, drop: Callable[..., int], *options: bool) -> Launch:
        def launch(operands: Operands) -> None:
            # If it needs a workspace and is given none, it does nothing but return the size.
            if needed := self._call(drop, operands.x, operands, _NO_WORKSPACE, *options):
                workspace = operands.x.new_empty(needed, dtype=torch.uint8)
                self._call(drop, operands.x, operands, workspace.data_ptr(), *options)

        return launch

    def _call(self, function: Callable[..., Any], x: Tensor, *arguments: Any) -> Any:
        """`function(executor, *arguments)`, for the device that `x` is on."""
        if not x.is_cuda:
            return function(self._on_cpu(torch.get_num_threads()), *arguments)
        with torch.cuda.device_of(x):
            stream = torch.cuda.current_stream().cuda_stream
            return function(
                self._module.Executor(threads=1, device=x.get_device(), stream=stream), *arguments
            )
