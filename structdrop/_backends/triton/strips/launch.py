"""Makes the launches of the strip kernels. Each function returns None for a job that they cannot take."""

import math

from triton import cdiv

from ...._core.frames import Frame, Strides
from ...._core.masks import WORD
from ...interface import Job
from .. import bits
from ..launcher import Gpu, Launcher
from . import kernels, plan

_OLDEST = 80  # the first architecture with asynchronous copies and bfloat16
_VECTOR = 16  # bytes
_WARP = 32  # threads
_INDICES = 2**31


def whole_layer(job: Job, gpu: Gpu, applies: bool) -> Launcher | None:
    """Unless it `applies` the mask, it stops at it."""
    frame, geometry = job.frame, job.geometry
    assert geometry is not None
    spec = geometry.spec
    if spec.share != "none" or not _is_in_vectors(job, gpu):
        return None
    reads = applies or spec.salient
    relu = reads and job.source != "x"
    # Planar planes run on from one sample into the next.
    samples, channels = (frame.samples, frame.channels) if frame.interleaved else (1, math.prod(job.masks))
    work = plan.Work(frame.interleaved, job.dtype, geometry.map, channels, reads, gated=relu and applies)
    strip = plan.strip_for(work, gpu.shared_bytes)
    if strip is None:
        return None
    unused = ["x_ptr", "residual_ptr"] * (not reads) + ["y_ptr"] * (not applies)
    unused += ["dropped_ptr"] * (spec.rescale != "batch")
    return Launcher(
        kernels.strip_kernel,
        gpu.device,
        samples * cdiv(channels, strip.planes),
        strip.threads // _WARP,
        1,
        strip.registers,
        x_sample_stride=frame.x.sample,
        x_stride=frame.x.step,
        y_sample_stride=frame.y.sample,
        y_stride=frame.y.step,
        channels=channels,
        RELU=relu,
        SALIENT=spec.salient,
        FRACTION=spec.fraction,
        RESCALE=spec.rescale,
        PASSES=bits.pass_records(bits.passes_of(geometry), len(geometry.map)),
        STRIP=strip.compiled_in(),
        **dict.fromkeys(unused),
    )


def apply_mask(job: Job, gpu: Gpu) -> Launcher | None:
    frame, planes = job.frame, (job.frame.samples, job.frame.channels)
    elements = math.prod(planes) * frame.size
    if job.source != "x" or elements >= _INDICES // 2 or not _is_in_vectors(job, gpu):
        return None
    if job.masks != planes or job.scales not in (planes, (1, 1)):
        return None
    vectors, threads = elements * job.dtype.itemsize // _VECTOR, plan.TUNING.apply_threads
    own_scales = job.scales == planes
    if not frame.interleaved:
        turns = plan.TUNING.apply_turns
        return Launcher(
            kernels.apply_planar_kernel,
            gpu.device,
            cdiv(vectors, threads * turns),
            threads // _WARP,
            vectors=vectors,
            SIZE=frame.size,
            OWN_MASKS=True,
            OWN_SCALES=own_scales,
            THREADS=threads,
            TURNS=turns,
        )
    if not (_is_dense(frame, frame.x) and _is_dense(frame, frame.y)):
        return None
    items = vectors // frame.size * cdiv(frame.size, 8)
    return Launcher(
        kernels.apply_interleaved_kernel,
        gpu.device,
        cdiv(items, threads),
        threads // _WARP,
        channels=frame.channels,
        size=frame.size,
        items=items,
        OWN_SCALES=own_scales,
        THREADS=threads,
    )


def _is_in_vectors(job: Job, gpu: Gpu) -> bool:
    """Whether the job is on maps that this GPU can move in whole vectors, with offsets of 32 bits."""
    frame = job.frame
    if gpu.capability < _OLDEST or job.dtype not in plan.DTYPES or not job.aligned:
        return False
    if frame.sequence or job.padded or frame.samples * frame.channels * cdiv(frame.size, WORD) >= _INDICES // 4:
        return False
    vector = _VECTOR // job.dtype.itemsize
    if frame.interleaved:
        lengths = (frame.channels, frame.x.sample, frame.x.step, frame.y.sample, frame.y.step)
        sample_bytes = frame.size * max(frame.x.step, frame.y.step) * job.dtype.itemsize
        return math.gcd(*lengths) % vector == 0 and sample_bytes < _INDICES // 4
    dense = _is_dense(frame, frame.x) and _is_dense(frame, frame.y)
    return dense and frame.size >= vector and frame.samples * frame.channels * frame.size % vector == 0


def _is_dense(frame: Frame, strides: Strides) -> bool:
    within = strides.step == frame.channels if frame.interleaved else strides.channel == frame.size
    return within and (frame.samples == 1 or strides.sample == frame.channels * frame.size)
