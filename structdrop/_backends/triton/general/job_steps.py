"""Makes the launches of one job's steps: each kernel with its grid and its fixed arguments."""

import math
from collections.abc import Callable
from typing import Any

import torch
from triton import cdiv

from ...._core.frames import Frame, Strides
from ...._core.geometry import Geometry
from ...._core.masks import WORD, Planes
from ...._core.spec import wide_dtype
from ...interface import Job
from ..launcher import Arguments, Gpu, Launcher, bound_of
from . import bits, stepwise, tuning
from .whole import whole_layer_kernel

# One or more launches. It may add scratch tensors to the arguments, for the steps after it.
Step = Callable[[Arguments], None]

_SCALE_LANES = 256


class JobSteps:
    def __init__(self, job: Job, gpu: Gpu, varying: bool) -> None:
        self.job = job
        self.gpu = gpu
        self.varying = varying

    @property
    def geometry(self) -> Geometry:
        assert self.job.geometry is not None
        return self.job.geometry

    def draw_mask(self) -> list[Step]:
        if not tuning.fits_one_program(self.job.frame):
            return self._scaled([self.dilated(self.draw_seeds(applies=False))])
        steps = [self.whole_layer(applies=False)]
        return self._scaled(steps) if self.geometry.spec.rescale == "batch" else steps

    def mask_of_seeds(self) -> list[Step]:
        """`draw_mask`, with the seeds drawn by a step that each call brings as its `draw_seeds`."""
        return self._scaled([self.dilated([lambda arguments: arguments["draw_seeds"](arguments)])])

    def _scaled(self, steps: list[Step]) -> list[Step]:
        if self.geometry.spec.counts_drops:
            return [start_counting, *steps, self._scales()]
        return [*steps, _scale_by_one]

    def whole_layer(self, applies: bool) -> Step:
        spec, map = self.geometry.spec, self.geometry.map
        shape = self._shape(reads=applies or spec.salient, writes=applies)
        return self._launcher(
            whole_layer_kernel,
            tuning.whole_layer(shape),
            reads=applies or spec.salient,
            writes=applies,
            **({} if spec.rescale == "batch" else {"dropped_ptr": None}),
            width=map[-1],
            area=math.prod(map[-2:]),
            SALIENT=spec.salient,
            PASSES=bits.pass_records(bits.passes_of(self.geometry), len(map)),
            **self._method(),
        )

    def draw_seeds(self, applies: bool) -> list[Step]:
        salient = self.geometry.spec.salient
        shape = self._shape(reads=applies or salient, writes=applies)
        grid = tuning.one_step(shape, tuning.TUNING.step_groups)
        options = {"reads": applies or salient, "writes": applies, **self._method()}
        if not salient:
            return [self._launcher(stepwise.seed_kernel, grid, mean_ptr=None, **options)]
        find_parts = self._launcher(stepwise.partial_mean_kernel, grid, reads=True, writes=False)
        parts_shape = (shape.samples, cdiv(shape.channels, grid.strip), -1, grid.strip)

        def find_means(arguments: Arguments) -> None:
            parts = arguments["x_ptr"].new_empty(grid.programs * grid.strip, dtype=wide_dtype(self.job.dtype))
            find_parts(arguments | {"parts_ptr": parts})
            arguments["mean_ptr"] = parts.view(parts_shape).sum(2)

        return [find_means, self._launcher(stepwise.seed_kernel, grid, **options)]

    def apply_mask(self) -> Step:
        job = self.job
        mask_for, scale_for = _one_for(job.masks, job.frame), _one_for(job.scales, job.frame)
        shape = self._shape(reads=True, writes=True, may_merge="sample" not in (mask_for, scale_for))
        grid = tuning.applying(shape)
        return self._launcher(
            stepwise.apply_kernel, grid, reads=True, writes=True, MASK_FOR=mask_for, SCALE_FOR=scale_for
        )

    def dilated(self, seed_steps: list[Step]) -> Step:
        """Seeds, then passes, which go back and forth between a spare mask and the real one."""
        dilations = self._dilations()

        def draw_and_dilate(arguments: Arguments) -> None:
            mask = arguments["mask_ptr"]
            spare = torch.empty_like(mask)
            source, target = (spare, mask) if len(dilations) % 2 else (mask, spare)
            seeding = arguments | {"mask_ptr": source}
            for step in seed_steps:
                step(seeding)
            for dilate in dilations:
                dilate(arguments | {"source_ptr": source, "target_ptr": target})
                source, target = target, source

        return draw_and_dilate

    def _dilations(self) -> list[Step]:
        geometry = self.geometry
        grid = tuning.one_step(self._shape(reads=False, writes=False), tuning.TUNING.dilation_groups)
        passes = bits.passes_of(geometry)
        steps: list[Step] = []
        for number, each in enumerate(passes, start=1):
            # Only the last pass trims the padding and counts.
            last = number == len(passes)
            unused = ["padding_ptr"] * (not last or not self.job.padded)
            unused += ["dropped_ptr"] * (not last or not geometry.spec.counts_drops)
            launcher = self._launcher(
                stepwise.dilate_kernel,
                grid,
                reads=False,
                writes=False,
                stride=each.stride,
                period=each.period,
                RESCALE=geometry.spec.rescale,
                PASS=bits.pass_records((each,), len(geometry.map)),
                **dict.fromkeys(unused),
            )
            steps.append(launcher)
        return steps

    def _scales(self) -> Step:
        """A scale is for `factor` elements, times a count of real elements if there is padding."""
        job = self.job
        by_plane = self.geometry.spec.rescale == "plane"
        if job.padded:
            factor = 1 if by_plane else job.masks.channels
        else:
            factor = job.frame.size * (1 if by_plane else math.prod(job.masks))
        scales = math.prod(job.scales)
        launcher = Launcher(
            stepwise.scale_kernel,
            self.gpu.device,
            cdiv(scales, _SCALE_LANES),
            4,
            factor=factor,
            channels=job.masks.channels,
            scales=scales,
            LANES=_SCALE_LANES,
        )
        if by_plane or not job.padded:
            return launcher
        return lambda arguments: launcher(arguments | {"counts_ptr": arguments["counts_ptr"].sum()})

    def _method(self) -> Arguments:
        spec = self.geometry.spec
        return {
            "bound": bound_of(spec),
            "FRACTION": spec.fraction,
            "SAME_DRAWS": spec.share == "batch",
            "RESCALE": spec.rescale,
        }

    def _shape(self, *, reads: bool, writes: bool, may_merge: bool = True) -> tuning.JobShape:
        """Of a launch that reads x and writes y, or not. One that does not read x works on the masks."""
        job, frame = self.job, self.job.frame
        samples, channels = (frame.samples, frame.channels) if reads else job.masks
        interleaved = frame.interleaved and channels > 1
        # A mask's own words are accessed one at a time. Triton knows no alignment but that of 16 bytes.
        alignment = 16 if reads and job.aligned else 1
        for strides in [frame.x] * reads + [frame.y] * writes:
            stride = _open_stride(frame, strides)
            alignment = math.gcd(alignment, strides.sample, stride)
            may_merge = may_merge and strides.sample == channels * stride
        if may_merge and not interleaved and not frame.sequence:
            # Strips that run on from one sample into the next stay full when there are few channels.
            samples, channels = 1, samples * channels
        return tuning.JobShape(
            samples=samples,
            channels=channels,
            size=frame.size,
            interleaved=interleaved,
            row=frame.row if reads else 0,
            sequence=frame.sequence,
            varying=self.varying,
            itemsize=job.dtype.itemsize if reads else torch.int32.itemsize,
            alignment=alignment,
            far=self.gpu.far or _last_offset(frame) >= tuning.FAR,
        )

    def _launcher(
        self, kernel: Any, grid: tuning.LaunchGrid, *, reads: bool, writes: bool, **fixed: Any
    ) -> Launcher:
        """Lengths and strides go divided by the vector, as `tiles` explains."""
        frame, vector = self.job.frame, grid.vector
        if not reads:
            fixed |= {"x_ptr": None, "residual_ptr": None}
        if not writes:
            fixed |= {"y_ptr": None}
        return Launcher(
            kernel,
            self.gpu.device,
            grid.programs,
            grid.warps,
            x_sample_stride=frame.x.sample // vector,
            x_stride=_open_stride(frame, frame.x) // vector,
            y_sample_stride=frame.y.sample // vector,
            y_stride=_open_stride(frame, frame.y) // vector,
            channels=grid.channels,
            size=grid.size,
            RELU=reads and self.job.source != "x",
            TILING=grid.tiling,
            **fixed,
        )


def start_counting(arguments: Arguments) -> None:
    arguments["dropped_ptr"] = torch.zeros_like(arguments["scale_ptr"], dtype=torch.int64)


def _scale_by_one(arguments: Arguments) -> None:
    arguments["scale_ptr"].fill_(1)


def _one_for(shared: Planes, frame: Frame) -> stepwise.Scope:
    """What each of these masks or scales is for."""
    if shared == (frame.samples, frame.channels):
        return "plane"
    return "sample" if shared.samples > 1 else "batch"


def _open_stride(frame: Frame, strides: Strides) -> int:
    """The stride that the order does not fix: between channels if planar, else between elements or rows."""
    return strides.step if frame.interleaved or frame.row else strides.channel


def _last_offset(frame: Frame) -> int:
    """A bound on the offsets that have the index type: those within a sample, and within a mask."""
    steps = frame.size // (frame.row or 1) if frame.interleaved or frame.row else 1
    within_a_sample = steps * max(_open_stride(frame, frame.x), _open_stride(frame, frame.y))
    return max(within_a_sample, frame.size, frame.samples * frame.channels * cdiv(frame.size, WORD))
