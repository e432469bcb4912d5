"""Makes the launches of the strip kernels. Each function returns None for a job that they cannot take."""

import math
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from triton import cdiv

from ...._core.frames import Frame, Strides
from ...._core.geometry import Geometry
from ...._core.masks import WORD
from ...interface import Job, Unavailable
from ..general import bits, tuning
from ..general.job_steps import Step, start_counting
from ..launcher import Arguments, Gpu, Launcher, bound_of
from . import plan
from .plan import VECTOR, WARP

_OLDEST = 80  # the first architecture with asynchronous copies and bfloat16


def whole_planes(job: Job, gpu: Gpu, applies: bool) -> list[Step] | None:
    """One launch, which stops at the mask unless it `applies` it."""
    if not _can_draw(job, gpu):
        return None
    frame, geometry = job.frame, _geometry_of(job)
    spec = geometry.spec
    reads = applies or spec.salient
    samples, channels = _samples_and_channels(frame)
    pixel = (0, 0, 0)
    if frame.interleaved:
        pixel = (channels, frame.x.step * job.dtype.itemsize, frame.y.step * job.dtype.itemsize)
    has_epilogue = applies and job.epilogue is not None
    gated = has_epilogue or (applies and job.source != "x")
    strip = plan.strip_for(
        plan.MapShape(frame.interleaved, job.dtype, geometry.map, *pixel, reads, gated), gpu.shared_bytes
    )
    if strip is None:
        return None
    method = _method(job, reads)
    counts = spec.rescale == "batch" and not applies
    if spec.rescale == "batch" and applies:
        method["RESCALE"] = "saved"
    used = {
        "x_ptr": reads,
        "residual_ptr": method["RELU"] or has_epilogue,
        "y_ptr": applies,
        "gate_ptr": has_epilogue,
        "dropped_ptr": counts,
    }
    launch = _launcher(
        "kernels.strip_kernel",
        gpu.device,
        samples * cdiv(channels, strip.planes),
        strip.threads // WARP,
        1,
        plan.TUNING.registers,
        x_sample_stride=frame.x.sample,
        y_sample_stride=frame.y.sample,
        SALIENT=spec.salient,
        STRIP=plan.compiled_in(strip),
        **method,
        **{name: None for name, is_used in used.items() if not is_used},
    )
    return [start_counting] * counts + [launch]


def in_bands(job: Job, gpu: Gpu) -> list[Step] | None:
    """The launches that fill the mask and the scale."""
    frame, geometry = job.frame, _geometry_of(job)
    if not _can_draw(job, gpu):
        return None
    spec, words = geometry.spec, cdiv(frame.size, WORD)
    band = plan.band_for(frame.interleaved, job.dtype, frame.size)
    before, after = (cdiv(_farthest_move(geometry, direction), WORD) for direction in (1, -1))
    if 2 * (before + after) > band.words:
        return None
    samples, channels = _samples_and_channels(frame)
    strips = samples * cdiv(channels, band.planes)
    span = cdiv(words, plan.bands_of_a_plane(band, words, before + after, strips, gpu.processors))
    bands = cdiv(words, span)
    unused = ["x_ptr", "residual_ptr", "parts_ptr"] * (not spec.salient) + ["dropped_ptr"] * (
        not spec.counts_drops
    )
    fixed = {
        "x_sample_stride": frame.x.sample,
        "x_step": frame.x.step if frame.interleaved else frame.size,
        "channels": channels,
        "size": frame.size,
        "width": geometry.map[-1],
        "area": math.prod(geometry.map[-2:]),
        "span": span,
        "bands": bands,
        "before": before,
        "after": after,
        "BAND": plan.compiled_in(band),
        **_method(job, reads=spec.salient),
        **dict.fromkeys(unused),
    }
    # An interleaved thread holds 8 pixels of each input. Only one 16-bit input fits the usual registers.
    held = spec.salient * frame.interleaved * job.dtype.itemsize * (1 + (job.source == "relu(x + residual)"))
    registers = plan.TUNING.band_registers * (1 + (held > 2))
    grid = (gpu.device, strips * bands, band.threads // WARP, 1, registers)
    draw_mask = _launcher("bands.band_mask_kernel", *grid, **fixed)
    if not spec.salient:
        return [start_counting] * spec.counts_drops + [draw_mask]

    def allocate(arguments: Arguments) -> None:
        arguments["parts_ptr"] = arguments["scale_ptr"].new_empty(strips * bands * band.planes)
        arguments["dropped_ptr"] = torch.empty_like(arguments["scale_ptr"], dtype=torch.int64)

    return [allocate, _launcher("bands.band_mean_kernel", *grid, **fixed), draw_mask]


def apply_mask(job: Job, gpu: Gpu) -> Step | None:
    frame, planes = job.frame, (job.frame.samples, job.frame.channels)
    elements, itemsize = math.prod(planes) * frame.size, job.dtype.itemsize
    if job.source != "x" or elements >= 2 * tuning.FAR or not _is_in_vectors(job, gpu):
        return None
    if job.masks != planes or job.scales not in (planes, (1, 1)):
        return None
    fixed: Arguments
    vectors, threads = elements * itemsize // VECTOR, plan.TUNING.apply_threads
    if frame.interleaved:
        # With a gate too, words and scales would be a fifth of the traffic if each group loaded its own.
        groups = 1 if job.epilogue is None else WORD // 8
        items = vectors // frame.size * cdiv(frame.size, 8 * groups)
        kernel, programs = "kernels.apply_interleaved_kernel", cdiv(items, threads)
        fixed = {"channels": frame.channels, "size": frame.size, "items": items, "GROUPS": groups}
        for name, strides in (("x", frame.x), ("y", frame.y)):
            fixed |= {f"{name}_sample_stride": strides.sample, f"{name}_step": strides.step * itemsize}
    else:
        turns = plan.TUNING.apply_turns
        kernel, programs = "kernels.apply_planar_kernel", cdiv(vectors, threads * turns)
        vector = VECTOR // itemsize
        alignment = 1 if frame.size % vector else vector  # two compilations then serve every size
        fixed = {"vectors": vectors, "ALIGNMENT": alignment, "TURNS": turns, **_division_by(frame.size)}
    if job.epilogue is None:
        fixed |= dict.fromkeys(["gate_ptr", "passed_ptr"])
    own_scales = job.scales == planes
    return _launcher(
        kernel, gpu.device, programs, threads // WARP, OWN_SCALES=own_scales, THREADS=threads, **fixed
    )


def _launcher(name: str, *grid: Any, **fixed: Any) -> Step:
    """Gluon is imported only here, so that if that fails, only these kernels are lost."""
    kernel = _kernel(name)
    return partial(_refuse, kernel) if isinstance(kernel, str) else Launcher(kernel, *grid, **fixed)


@cache
def _kernel(name: str) -> Any:
    """The kernel, or the reason that it cannot be imported."""
    module, kernel = name.split(".")
    try:
        return getattr(import_module(f".{module}", __package__), kernel)
    except Exception as error:  # a broken install fails in many ways
        return f"importing {kernel} failed ({error!r}). It needs Gluon, from Triton 3.6 or later."


def _refuse(reason: str, arguments: Arguments) -> None:
    raise Unavailable(reason)


def _geometry_of(job: Job) -> Geometry:
    assert job.geometry is not None
    return job.geometry


def _method(job: Job, reads: bool) -> Arguments:
    geometry = _geometry_of(job)
    return {
        "planes": job.frame.samples * job.frame.channels,
        "bound": bound_of(geometry.spec),
        "RELU": reads and job.source != "x",
        "FRACTION": geometry.spec.fraction,
        "RESCALE": geometry.spec.rescale,
        "PASSES": bits.pass_records(bits.passes_of(geometry), len(geometry.map)),
    }


def _samples_and_channels(frame: Frame) -> tuple[int, int]:
    """Planar strips run on from one sample into the next."""
    return (frame.samples, frame.channels) if frame.interleaved else (1, frame.samples * frame.channels)


def _farthest_move(geometry: Geometry, direction: int) -> int:
    """How many bits a seed can move in all passes, towards the plane's end if `direction` is 1."""
    return sum(
        each.stride * max(direction * shift for shift in (0, *each.shifts)) for each in geometry.passes
    )


def _division_by(size: int) -> dict[str, int]:
    """For a size over 2. It is exact for numbers below 2**30, and the reciprocal is below 2**31."""
    places = 30 + (size - 1).bit_length()
    return {"size": size, "reciprocal": cdiv(2**places, size), "shift": places - 32}


def _can_draw(job: Job, gpu: Gpu) -> bool:
    return _geometry_of(job).spec.share == "none" and not job.frame.sequence and _is_in_vectors(job, gpu)


def _is_in_vectors(job: Job, gpu: Gpu) -> bool:
    """Whether the job is on planes that this GPU can move in whole vectors, with offsets of 32 bits."""
    frame = job.frame
    if not gpu.tuned or gpu.capability < _OLDEST or job.dtype not in plan.DTYPES or not job.aligned:
        return False
    words = frame.samples * frame.channels * cdiv(frame.size, WORD)
    if job.padded or frame.row or max(words, frame.size) >= tuning.FAR:
        return False
    vector = VECTOR // job.dtype.itemsize
    if frame.interleaved:
        lengths = (frame.channels, frame.x.sample, frame.x.step, frame.y.sample, frame.y.step)
        sample_bytes = frame.size * max(frame.x.step, frame.y.step) * job.dtype.itemsize
        return math.gcd(*lengths) % vector == 0 and sample_bytes < tuning.FAR
    return (
        _is_dense(frame)
        and frame.size >= vector
        and frame.samples * frame.channels * frame.size % vector == 0
    )


def _is_dense(frame: Frame) -> bool:
    """Of a planar frame."""
    strides = Strides(frame.channels * frame.size if frame.samples > 1 else 0, frame.size, 1)
    # A lone channel has its sample's stride.
    return frame.x == frame.y == (strides if frame.channels > 1 else strides._replace(channel=strides.sample))
