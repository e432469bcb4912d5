"""Makes the launches of the causal forms."""

import math
from typing import Any

import torch
from triton import cdiv

from ...._core.frames import Frame, Strides
from ...._core.geometry import Geometry, geometry_for
from ...._core.masks import WORD, Planes
from ...interface import Job
from ..general import tuning
from ..general.job_steps import JobSteps, Step
from ..launcher import Arguments, Gpu, Launcher, bound_of
from . import plan, rows, signals


def drop_rows(job: Job, gpu: Gpu, applies: bool = True) -> list[Step]:
    frame, geometry = job.frame, job.geometry
    assert geometry is not None
    spec, (tokens, row), (_, across) = geometry.spec, geometry.map, geometry.reaches
    count = frame.samples * frame.channels * tokens
    strides = {
        f"{name}_{axis}_stride": stride
        for name, each in (("x", frame.x), ("y", frame.y))
        for axis, stride in zip(("sample", "head", "token"), _row_strides(each, geometry), strict=True)
    }
    is_one_launch = plan.is_one_launch(row, across.before + across.after + 1)
    shape = _shape(job, gpu, row, count, strides, is_fixed=not geometry.attention)
    tile = plan.tile_of_rows(shape, geometry.run if is_one_launch else 1)
    # The most that any phase gives.
    runs, parts = cdiv(tokens + geometry.run - 1, geometry.run), cdiv(min(geometry.run, tokens), tile.depth)
    programs = cdiv(runs * parts * frame.channels, tile.rows)

    def launcher(kernel: Any, **fixed: Any) -> Launcher:
        return Launcher(
            kernel,
            gpu.device,
            frame.samples * programs,
            tile.warps,
            **{name: stride // tile.vector for name, stride in strides.items()},
            bound=bound_of(spec),
            programs=programs,
            parts=parts if tile.depth < geometry.run else None,
            heads=frame.channels,
            tokens=tokens,
            size=row // tile.vector,
            FRACTION=spec.fraction,
            RESCALE="none" if spec.rescale == "none" else "plane",
            RUN=geometry.run,
            ROW=0 if geometry.attention else row,
            TILING=tile.tiling,
            **({} if applies else {"y_ptr": None}),
            **fixed,
        )

    if is_one_launch:
        return [launcher(rows.rows_kernel, BEFORE=across.before, AFTER=across.after, DEPTH=tile.depth)]

    draw_seeds, finish = launcher(rows.row_seeds_kernel), launcher(rows.row_output_kernel)
    draw_blocks = JobSteps(_as_lines(job, count), gpu, varying=False).dilated([draw_seeds])

    def in_steps(arguments: Arguments) -> None:
        blocks = torch.empty_like(arguments["mask_ptr"])
        draw_blocks(arguments | {"mask_ptr": blocks})
        finish(arguments | {"blocks_ptr": blocks})

    return [in_steps]


def drop_signals(job: Job, gpu: Gpu) -> list[Step]:
    frame, geometry = job.frame, job.geometry
    assert geometry is not None
    planes, block = frame.samples * frame.channels, min(geometry.spec.block[0], frame.size)
    strides = {
        "x_sample_stride": frame.x.sample,
        "x_stride": frame.x.channel,
        "y_sample_stride": frame.y.sample,
        "y_stride": frame.y.channel,
    }
    tile = plan.tile_of_a_signal(_shape(job, gpu, frame.size, planes, strides))
    segmentation = plan.segment_signals(planes, frame.size, block)

    def launcher(kernel: Any) -> Launcher:
        return Launcher(
            kernel,
            gpu.device,
            planes * segmentation.segments,
            tile.warps,
            **{name: stride // tile.vector for name, stride in strides.items()},
            **segmentation._asdict(),
            bound=bound_of(geometry.spec),
            channels=frame.channels,
            size=frame.size // tile.vector,
            block=block,
            rescaled_for=geometry.spec.block[0] * geometry.spec.counts_drops,
            FRACTION=geometry.spec.fraction,
            TILING=tile.tiling,
        )

    def allocate_sums(arguments: Arguments) -> None:
        arguments["sums_ptr"] = arguments["x_ptr"].new_empty(
            planes, segmentation.segments, 2, dtype=torch.float64
        )

    summing = [] if segmentation.segments == 1 else [launcher(signals.signal_sums_kernel)]
    return [allocate_sums, *summing, launcher(signals.signal_kernel)]


def _shape(
    job: Job, gpu: Gpu, size: int, masks: int, strides: dict[str, int], is_fixed: bool = False
) -> plan.RowShape:
    return plan.RowShape(
        size=size,
        is_fixed=is_fixed,
        itemsize=job.dtype.itemsize,
        alignment=math.gcd(*strides.values()) if job.aligned else 1,
        far=gpu.far or max(masks * cdiv(size, WORD), size) >= tuning.FAR,
    )


def _row_strides(strides: Strides, geometry: Geometry) -> tuple[int, int, int]:
    """To the next sample, head and token."""
    return strides.sample, strides.channel, geometry.map[1] if geometry.attention else strides.step


def _as_lines(job: Job, count: int) -> Job:
    """The job of dilating the masks of `count` rows, each taken as a map with one axis."""
    assert job.geometry is not None
    spec, (_, row) = job.geometry.spec, job.geometry.map
    geometry = geometry_for(spec._replace(block=spec.block[-1:], rescale="none", causal=False), (row,), True)
    lines, nowhere = Planes(count, 1), Strides(0, 0, 1)
    frame = Frame(*lines, row, interleaved=False, row=0, sequence=True, x=nowhere, y=nowhere)
    return job._replace(frame=frame, masks=lines, padded=False, geometry=geometry)
