"""Which kernels a job takes, and in what order."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

from ..attention import AttentionKernels, HasAttention, Inputs
from ..interface import Backend, Job, Launch, Lottery, Operands, PaddingJob, TokenCopy
from . import token_launch
from .attention import launch as attention
from .causal import launch as causal
from .general import tuning
from .general.job_steps import JobSteps, Step
from .launcher import Gpu, chance_arguments, describe
from .sizes import Sizes


class Triton(Backend, HasAttention):
    def __init__(self, device: int | None) -> None:
        """`device` is the GPU's index, or None for Triton's interpreter."""
        self.device = device
        self._sizes = Sizes()
        self._mask_of_seeds = lru_cache(maxsize=4096)(lambda job: _in_turn(self._steps(job).mask_of_seeds()))

    @cached_property
    def _gpu(self) -> Gpu:
        """Asked at the first job, since the driver can fail to start, as a launch can."""
        return describe(self.device)

    def draw_mask(self, job: Job) -> Launch:
        return self._drop(job, applies=False)

    def apply_mask(self, job: Job) -> Launch:
        # A mask's planes may be a sequence's rows, which say nothing of whether maps change their size.
        return _in_turn([JobSteps(job, self._gpu, self._sizes.was_varying(job.frame)).apply_mask()])

    def drop(self, job: Job) -> Launch:
        return self._drop(job, applies=True)

    def _drop(self, job: Job, applies: bool) -> Launch:
        steps = self._steps(job)
        spec = steps.geometry.spec
        if spec.share == "none" and not (steps.geometry.passes or spec.counts_drops or spec.salient):
            return _in_turn(steps.draw_seeds(applies))
        if spec.share == "none" and spec.rescale != "batch" and tuning.fits_one_program(job.frame):
            return _in_turn([steps.whole_layer(applies)])
        return _in_turn(steps.draw_mask() + [steps.apply_mask()] * applies)

    # Every kernel that reads x reads the job's source, and every one that writes y also fills the gate.
    add_relu = drop

    def affine_add_relu(self, job: Job) -> Launch | None:
        step = self._steps(job).affine_layer()
        return None if step is None else _in_turn([step])

    def drop_rows(self, job: Job) -> Launch:
        return _in_turn(causal.drop_rows(job, self._gpu))

    def drop_signals(self, job: Job) -> Launch:
        return _in_turn(causal.drop_signals(job, self._gpu))

    def find_padding(self, job: PaddingJob) -> None:
        token_launch.find_padding(job, self.device)

    def copy_tokens(self, job: TokenCopy) -> None:
        token_launch.copy_tokens(job, self.device)

    def choose_tokens(self, lottery: Lottery) -> None:
        token_launch.choose_tokens(lottery, self.device)

    def attention(self, inputs: Inputs, learns_mask: bool, by_rows: bool) -> AttentionKernels | None:
        return attention.kernels_for(inputs, self.device, self._mask_of_seeds)

    def _steps(self, job: Job) -> JobSteps:
        return JobSteps(job, self._gpu, self._sizes.is_varying(job.frame))


def _in_turn(steps: list[Step]) -> Callable[..., None]:
    def launch(operands: Operands, **more: Any) -> None:
        arguments = more | {
            "x_ptr": operands.x,
            "residual_ptr": operands.residual,
            "affine_ptr": operands.affine,
            "y_ptr": operands.y,
            "mask_ptr": operands.mask,
            "gate_ptr": operands.gate,
            "scale_ptr": operands.scale,
            "padding_ptr": operands.padding,
            "real_ptr": operands.real,
            "counts_ptr": operands.counts,
            "key_ptr": operands.key,
            "first_plane": operands.first_plane,
            "first_sample": operands.first_sample,
        }
        if operands.key is not None:
            arguments |= chance_arguments(operands.seed_rate, operands.key)
        for step in steps:
            step(arguments)

    return launch
