"""Which kernels a job takes, and in what order."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

from ..attention import AttentionKernels, HasAttention, Inputs
from ..interface import Backend, Job, Launch, Operands, PaddingJob, TokenCopy, TokenSampling
from . import token_launch
from .attention import launch as attention
from .causal import launch as causal
from .general import tuning
from .general.job_steps import JobSteps, Step
from .launcher import Gpu, chance_arguments, describe
from .sizes import Sizes
from .strips import launch as strips


class Triton(Backend, HasAttention):
    def __init__(self, device: int | None, sizes: Sizes | None = None, **choices: bool) -> None:
        """`device` is the GPU's index, or None for Triton's interpreter. `choices` are fields of `Gpu`."""
        self.device = device
        self._sizes = sizes or Sizes()
        self._choices = choices
        self._mask_of_seeds = lru_cache(maxsize=4096)(lambda job: _in_turn(self._steps(job).mask_of_seeds()))

    @cached_property
    def _gpu(self) -> Gpu:
        """Asked at the first job, since the driver can fail to start, as a launch can."""
        return describe(self.device)._replace(**self._choices)

    @cached_property
    def simpler(self) -> Backend | None:
        return Triton(self.device, self._sizes, tuned=False) if self._choices.get("tuned", True) else None

    def stand_ins(self, channels: int, size: int) -> list[Backend]:
        sizes = self._sizes.frozen_at(channels, size)
        choices = (self._choices, {"tuned": False}, {"tuned": False, "far": True})
        return [Triton(self.device, sizes, **each) for each in choices]

    def draw_mask(self, job: Job) -> Launch:
        return _in_turn(self._drop(job, applies=False))

    def apply_mask(self, job: Job) -> Launch:
        # A mask's planes may be a sequence's rows, which say nothing of whether maps change their size.
        return _in_turn([self._apply_mask(JobSteps(job, self._gpu, self._sizes.was_varying(job.frame)))])

    def drop(self, job: Job) -> Launch:
        return _in_turn(self._drop(job, applies=True))

    # Every kernel that reads x reads the job's source, and every one that writes y also fills the gate.
    add_relu = drop

    def drop_add_relu(self, job: Job) -> Launch:
        """Only the strip kernel has this epilogue."""
        return self._in_strips(job) or super().drop_add_relu(job)

    def affine_add_relu(self, job: Job) -> Launch | None:
        """Only the interleaved strip kernel takes an `affine`."""
        return self._in_strips(job) if job.frame.interleaved else None

    def apply_gate_and_mask(self, job: Job) -> Launch | None:
        step = strips.apply_mask(job, self._gpu)
        return None if step is None else _in_turn([step])

    def _in_strips(self, job: Job) -> Launch | None:
        """A batch's scale takes a launch of its own. The second then draws the same mask again."""
        general = self._steps(job)
        last = None if general.geometry.is_elementwise else self._strips(general, applies=True)
        first = [] if general.geometry.spec.has_independent_planes else self._strips(general, applies=False)
        return None if first is None or last is None else _in_turn(first + last)

    def _drop(self, job: Job, applies: bool) -> list[Step]:
        general = self._steps(job)
        if general.geometry.is_elementwise:
            return general.draw_seeds(applies)
        is_small = tuning.fits_one_program(job.frame)
        if applies and general.geometry.spec.has_independent_planes:
            if tuned := self._strips(general, applies):
                return tuned
            if is_small:
                return [general.whole_layer(applies)]
        tuned = self._strips(general, applies=False)
        if tuned is None and not is_small:
            tuned = strips.in_bands(job, self._gpu)
        return (tuned or general.draw_mask()) + ([self._apply_mask(general)] if applies else [])

    def _strips(self, general: JobSteps, applies: bool) -> list[Step] | None:
        return None if general.varying else strips.whole_planes(general.job, self._gpu, applies)

    def _apply_mask(self, general: JobSteps) -> Step:
        return strips.apply_mask(general.job, self._gpu) or general.apply_mask()

    def drop_rows(self, job: Job) -> Launch:
        return _in_turn(causal.drop_rows(job, self._gpu))

    def draw_rows(self, job: Job) -> Launch:
        return _in_turn(causal.drop_rows(job, self._gpu, applies=False))

    def drop_signals(self, job: Job) -> Launch:
        return _in_turn(causal.drop_signals(job, self._gpu))

    def find_padding(self, job: PaddingJob) -> None:
        token_launch.find_padding(job, self.device)

    def copy_tokens(self, job: TokenCopy) -> None:
        token_launch.copy_tokens(job, self.device)

    def choose_tokens(self, sampling: TokenSampling) -> None:
        token_launch.choose_tokens(sampling, self.device)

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
            "passed_ptr": operands.passed,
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
