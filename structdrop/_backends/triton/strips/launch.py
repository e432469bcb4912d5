"""Makes the launches of the strip kernels. Each function returns None for a job that they cannot take."""

import math

from triton import cdiv

from ...._core.frames import Frame
from ...._core.masks import WORD
from ...interface import Job
from ..general import bits, tuning
from ..launcher import Gpu, Launcher, bound_of
from . import kernels, plan
from .plan import VECTOR, WARP

_OLDEST = 80  # the first architecture with asynchronous copies and bfloat16


def whole_layer(job: Job, gpu: Gpu, applies: bool) -> Launcher | None:
    """Unless it `applies` the mask, it stops at it."""
    frame, geometry = job.frame, job.geometry
    assert geometry is not None
    spec = geometry.spec
    if spec.share != "none" or frame.sequence or not _is_in_vectors(job, gpu):
        return None
    reads = applies or spec.salient
    relu = reads and job.source != "x"
    planes = frame.samples * frame.channels
    if frame.interleaved:
        samples, channels = frame.samples, frame.channels
        pixel = (channels, frame.x.step * job.dtype.itemsize, frame.y.step * job.dtype.itemsize)
    else:  # strips run on from one sample into the next
        samples, channels, pixel = 1, planes, (0, 0, 0)
    shape = plan.MapShape(frame.interleaved, job.dtype, geometry.map, *pixel, reads, relu and applies)
    strip = plan.strip_for(shape, gpu.shared_bytes)
    if strip is None:
        return None
    unused = ["x_ptr", "residual_ptr"] * (not reads) + ["y_ptr"] * (not applies)
    unused += ["dropped_ptr"] * (spec.rescale != "batch")
    return Launcher(
        kernels.strip_kernel,
        gpu.device,
        samples * cdiv(channels, strip.planes),
        strip.threads // WARP,
        1,
        plan.TUNING.registers,
        x_sample_stride=frame.x.sample,
        y_sample_stride=frame.y.sample,
        planes=planes,
        bound=bound_of(spec),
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
    if (
        job.source != "x"
        or elements >= 2 * tuning.FAR
        or not _is_in_vectors(job, gpu)
        or not _is_dense(frame)
    ):
        return None
    if job.masks != planes or job.scales not in (planes, (1, 1)):
        return None
    vectors, threads = elements * job.dtype.itemsize // VECTOR, plan.TUNING.apply_threads
    if frame.interleaved:
        items = vectors // frame.size * cdiv(frame.size, 8)
        kernel, programs = kernels.apply_interleaved_kernel, cdiv(items, threads)
        fixed = {"channels": frame.channels, "size": frame.size, "items": items}
    else:
        turns = plan.TUNING.apply_turns
        kernel, programs = kernels.apply_planar_kernel, cdiv(vectors, threads * turns)
        vector = VECTOR // job.dtype.itemsize
        alignment = 1 if frame.size % vector else vector  # two compilations then serve every size
        fixed = {"vectors": vectors, "ALIGNMENT": alignment, "TURNS": turns, **_division_by(frame.size)}
    own_scales = job.scales == planes
    return Launcher(
        kernel, gpu.device, programs, threads // WARP, OWN_SCALES=own_scales, THREADS=threads, **fixed
    )


def _division_by(size: int) -> dict[str, int]:
    """For a size over 2. It is exact for numbers below 2**30, and the reciprocal is below 2**31."""
    places = 30 + (size - 1).bit_length()
    return {"size": size, "reciprocal": cdiv(2**places, size), "shift": places - 32}


def _is_in_vectors(job: Job, gpu: Gpu) -> bool:
    """Whether the job is on planes that this GPU can move in whole vectors, with offsets of 32 bits."""
    frame = job.frame
    if gpu.capability < _OLDEST or job.dtype not in plan.DTYPES or not job.aligned:
        return False
    if job.padded or frame.row or frame.samples * frame.channels * cdiv(frame.size, WORD) >= tuning.FAR:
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
    if frame.x != frame.y or (frame.samples > 1 and frame.x.sample != frame.channels * frame.size):
        return False
    if frame.interleaved:
        return frame.x.step == frame.channels
    return frame.x.channel == frame.size
