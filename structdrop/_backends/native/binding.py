"""Hands the records of `interface` to a native module, which reads their fields by name."""

from array import array
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..first_use import Kernel, admit
from ..interface import Backend, Job, Launch, Operands, PaddingJob, TokenCopy, TokenSampling

_NO_WORKSPACE = 0


class Native(Backend):
    def __init__(self, module: ModuleType, gpu: int | None = None, far: bool = False) -> None:
        """With the index of a `gpu`, kernels run only once verified. With `far`, offsets take 64 bits."""
        self._module, self._gpu, self._far = module, gpu, far
        self._on_cpu = cache(lambda threads: module.Executor(threads, -1, 0, 0, far))
        # As `Executor` takes it. It is replaced and never changed, since other threads may be reading it.
        self._admitted = array("q", [0])

    def stand_ins(self, channels: int, size: int) -> list[Backend]:
        return [self, Native(self._module, self._gpu, far=True)]

    def draw_mask(self, job: Job) -> Launch:
        return self._drop(job, applies=False)

    def apply_mask(self, job: Job) -> Launch:
        apply_mask = self._module.PreparedJob(job).apply_mask
        return lambda operands: self._call(apply_mask, operands.x, operands)

    def drop(self, job: Job) -> Launch:
        return self._drop(job, applies=True)

    # The kernels read the job's source, and fill the gate as they write y.
    add_relu = drop

    def drop_rows(self, job: Job) -> Launch:
        return self._with_workspace(self._module.PreparedCausalJob(job).drop_rows)

    def drop_signals(self, job: Job) -> Launch:
        drop_signals = self._module.PreparedCausalJob(job).drop_signals
        return lambda operands: self._call(drop_signals, operands.x, operands)

    def find_padding(self, job: PaddingJob) -> None:
        self._call(self._module.find_padding, job.real, job)

    def copy_tokens(self, job: TokenCopy) -> None:
        self._call(self._module.copy_tokens, job.x, job)

    def choose_tokens(self, sampling: TokenSampling) -> None:
        self._call(self._module.choose_tokens, sampling.y, sampling)

    def _drop(self, job: Job, applies: bool) -> Launch:
        return self._with_workspace(self._module.PreparedJob(job).drop, applies)

    def _with_workspace(self, drop: Callable[..., int], *options: bool) -> Launch:
        def launch(operands: Operands) -> None:
            # If it needs a workspace and is given none, it does nothing but return the size.
            if needed := self._call(drop, operands.x, operands, _NO_WORKSPACE, *options):
                workspace = operands.x.new_empty(needed, dtype=torch.uint8)
                self._call(drop, operands.x, operands, workspace.data_ptr(), *options)

        return launch

    def _call(self, function: Callable[..., Any], x: Tensor, *arguments: Any) -> Any:
        """`function(executor, *arguments)`, for the device that `x` is on."""
        if self._gpu is None:
            return function(self._on_cpu(torch.get_num_threads()), *arguments)
        admitted = self._admitted
        with torch.cuda.device_of(x):
            stream = torch.cuda.current_stream().cuda_stream if x.is_cuda else 0
            while True:
                executor = self._module.Executor(
                    1, x.get_device(), stream, admitted.buffer_info()[0], self._far
                )
                try:
                    return function(executor, *arguments)
                except LookupError as refusal:
                    (number,) = refusal.args
                admitted = array("q", [number, *admitted])
                # A binary's file is named for its checksum.
                name = f"kernel {number} of {Path(str(self._module.__file__)).name}"
                if admit(Kernel(name, self._gpu, name.encode())):
                    self._admitted = array("q", [number, *self._admitted])
