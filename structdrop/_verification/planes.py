"""The trials of the block layers and Dropout: forward, with an add and a ReLU, and backward.

Everything here is seen as planes, `(N, C, *map)`. If even the smallest input that selects a kernel is large,
only its last few planes get random values and are compared. The others hold a constant.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Generator, Tensor

from .._backends.interface import LARGEST_FITTED_PLANE, Backend, Job, Launch, Operands
from .._backends.reference import Reference
from .._core.frames import is_interleaved
from .._core.layouts import PLANES, SIGNALS, Layout, Tokens
from .._core.masks import WORD, Gated, Saved, count_bits, pack
from .._core.spec import DROPOUT, Spec
from .._ops.draw import Draw
from .._ops.mask import apply_mask_into
from .._ops.method import Method
from . import generated
from .agreement import assert_same, exact_affine, real_tokens_for, spoil
from .generated import copied, empty_like, normal, on_cpu, placed_like, shortened

Work = Callable[..., Any]
Shape = tuple[int, ...]

_COMPARED_ELEMENTS = 2**17
_LARGEST_COMPARED_PLANE = 2**22

# From this many elements on, a backend may choose other kernels than it does for any small input.
_HUGE = 2**27

# Rows that are longer than this share their kernels.
_LONGEST_FITTED_ROW = 4096

# What is not compared holds this. No affine of `exact_affine` takes the sum of two of them down to zero.
_BACKGROUND = (1.0, 8.0)


class _Part(NamedTuple):
    """The planes that are compared: from this sample on, and from this channel on."""

    sample: int
    channel: int

    def of(self, planes: Tensor) -> Tensor:
        """It serves masks and scales too, which have length 1 on an axis that shares them."""
        samples, channels, *_ = planes.shape
        return planes[min(self.sample, samples - 1) :, min(self.channel, channels - 1) :]


class _Inputs(NamedTuple):
    """Those of a call that draws a mask. All but the last two are planes."""

    x: Tensor
    y: Tensor
    residual: Tensor | None = None
    real: Tensor | None = None
    affine: Tensor | None = None


def of_drop(
    work: Work, backend: Backend, x: Tensor, y: Tensor, real: Tensor | None, draw: Draw, method: Method
) -> Iterator[Callable[[], None]]:
    def run(backend: Backend, given: _Inputs, draw: Draw, method: Method) -> tuple[Tensor, Saved]:
        x, y = (_as_input(each, method.layout) for each in (given.x, given.y))
        return method.layout._planes(y), work(backend, x, y, given.real, draw, method)

    # The kernels get a contiguous copy of any other attention mask.
    real = real if real is None or real.dtype == torch.bool else real.new_empty(0, 0, dtype=torch.bool)
    yield from _drawing(run, backend, _Inputs(*_planes_of(method.layout, x, y), real=real), draw, method)


def of_add_relu(
    work: Work, backend: Backend, x: Tensor, y: Tensor, residual: Tensor | None, draw: Draw, method: Method
) -> Iterator[Callable[[], None]]:
    def run(backend: Backend, given: _Inputs, draw: Draw, method: Method) -> tuple[Tensor, Saved]:
        return given.y, work(backend, given.x, given.y, given.residual, draw, method)

    planes = None if residual is None else method.layout._planes(residual)
    yield from _drawing(run, backend, _Inputs(*_planes_of(method.layout, x, y), planes), draw, method)


def of_affine_add_relu(
    work: Work, backend: Backend, x: Tensor, affine: Tensor, residual: Tensor, draw: Draw, method: Method
) -> Iterator[Callable[[], None]]:
    def run(backend: Backend, given: _Inputs, draw: Draw, method: Method) -> tuple[Tensor, Saved]:
        return work(backend, given.x, given.affine, given.residual, draw, method)

    yield from _drawing(run, backend, _Inputs(x, x, residual, affine=affine), draw, method)


def of_drop_add_relu(
    work: Work,
    backend: Backend,
    x: Tensor,
    y: Tensor,
    residual: Tensor,
    affine: Tensor | None,
    draw: Draw,
    method: Method,
) -> Iterator[Callable[[], None]]:
    def run(backend: Backend, given: _Inputs, draw: Draw, method: Method) -> tuple[Tensor, Gated]:
        return given.y, work(backend, given.x, given.y, given.residual, given.affine, draw, method)

    model = _Inputs(*_planes_of(method.layout, x, y), method.layout._planes(residual), affine=affine)
    yield from _drawing(run, backend, model, draw, method)


def of_draw_mask(
    work: Work, backend: Backend, x: Tensor, draw: Draw, method: Method
) -> Iterator[Callable[[], None]]:
    def run(backend: Backend, given: _Inputs, draw: Draw, method: Method) -> tuple[Tensor, Saved]:
        """The input stands for the output, which shows that it was left as it was."""
        return given.x, work(backend, _as_input(given.x, method.layout), draw, method)

    x = x.contiguous() if method.spec.salient else x.new_empty(x.shape)
    yield from _drawing(run, backend, _Inputs(*_planes_of(method.layout, x, x)), draw, method)


def of_apply_mask(
    work: Work, backend: Backend, x: Tensor, saved: Saved, layout: Layout
) -> Iterator[Callable[[], None]]:
    x = layout._viewable(x)
    yield from _applying(apply_mask_into, backend, x, {"output": torch.empty_like(x)}, saved, layout)


def of_apply_gate_and_mask(
    work: Work, backend: Backend, x: Tensor, y: Tensor, passed: Tensor, saved: Gated, layout: Layout
) -> Iterator[Callable[[], None]]:
    yield from _applying(work, backend, x, {"output": y, "gated output": passed}, saved, layout)


def _applying(
    run: Work, backend: Backend, x: Tensor, outputs: dict[str, Tensor], saved: Saved | Gated, layout: Layout
) -> Iterator[Callable[[], None]]:
    """`run` takes a backend, `x`, each of the outputs, what was saved, and a layout."""
    model, model_outputs = layout._planes(x), {name: layout._planes(y) for name, y in outputs.items()}
    layout = layout if layout._is_sequence else PLANES
    mask, scale, padding_or_gate = saved
    kind: Any = Gated if isinstance(saved, Gated) else Saved

    def compare(backend: Backend, shape: Shape, generator: Generator) -> None:
        part, size = _part_of(shape), math.prod(shape[2:])

        def new(model: Tensor, *rest: int) -> Tensor:
            """With a mask or a scale for each plane, or as many as are shared."""
            lengths = zip(shape, model.shape[:2], strict=False)
            return empty_like(model, (*(new if old > 1 else 1 for new, old in lengths), *rest)).zero_()

        def new_bits(model: Tensor) -> Tensor:
            bits = new(model, -(-size // WORD))
            flags = torch.randint(3, (*part.of(bits).shape[:2], size), generator=generator) == 0
            part.of(bits).copy_(pack(flags))
            return bits

        planes = _filled(model, shape, _BACKGROUND[0], generator)
        bits, scales = new_bits(mask), new(scale)
        part.of(scales).copy_(1 + normal(part.of(scales).shape, scale.dtype, generator).abs())
        others = None if padding_or_gate is None else new_bits(padding_or_gate)
        if others is not None and not isinstance(saved, Gated):  # padding is never dropped
            bits &= ~others if len(bits) == len(others) else 0
        given = (bits, scales, others)
        actual = {name: empty_like(y, shape).fill_(math.nan) for name, y in model_outputs.items()}
        run(backend, *(_as_input(each, layout) for each in (planes, *actual.values())), kind(*given), layout)

        few, few_layout = copied(part.of(planes)), _with_heads(layout, part.of(planes))
        few = _as_input(few, layout)
        expected = {name: torch.empty_like(few) for name in actual}
        run(_REFERENCE, few, *expected.values(), kind(*(_few(part, each) for each in given)), few_layout)
        for name, y in actual.items():
            assert_same({name: copied(part.of(y))}, {name: few_layout._planes(expected[name])})
            _assert_all_written(y, part)

    shares_by_sample = mask.shape[0] > 1 and mask.shape[1] < model.shape[1]
    spec = DROPOUT._replace(share="channels" if shares_by_sample else "none")
    yield from _comparisons(
        compare, backend, model, _smallest(model, layout, spec, padded=False), "a saved mask"
    )


def _drawing(
    run: Callable[..., tuple[Tensor, Saved | Gated]],
    backend: Backend,
    model: _Inputs,
    model_draw: Draw,
    method: Method,
) -> Iterator[Callable[[], None]]:
    spec, layout = method.spec, method.layout if method.layout._is_sequence else PLANES
    method = Method(spec, layout, None)

    def compare(backend: Backend, shape: Shape, generator: Generator) -> None:
        part, draw, state = _part_of(shape), generated.new_draw(generator), generator.get_state()
        expected = None
        for each in generated.both_ways(draw, model_draw):
            given = _new_inputs(model, shape, generator.set_state(state))
            few = _few_inputs(given, part)
            y, saved = run(backend, given, each, method)
            if expected is None:
                reference = _ReferenceOnPart(
                    part, shape, spec, saved.of_layer() if isinstance(saved, Gated) else saved
                )
                results = run(reference, few, draw, method._replace(layout=_with_heads(layout, few.x)))
                expected = _outcome(*results, _Part(0, 0), method)
            assert_same(_outcome(y, saved, part, method), expected)
            _assert_all_written(y, part)

    smallest = _smallest(model.x, layout, spec, padded=model.real is not None)
    yield from _comparisons(compare, backend, model.x, smallest, f"{spec}")


def _comparisons(
    compare: Callable[..., None], backend: Backend, model: Tensor, smallest: Shape, what: str
) -> Iterator[Callable[[], None]]:
    """At the smallest shape, and in case that selects other kernels, at the call's own."""
    size = math.prod(model.shape[2:])
    usual, *for_huge_tensors = backend.stand_ins(model.shape[1], size)
    attempts = [(usual, smallest)]
    attempts += [(each, smallest) for each in for_huge_tensors] * (model.numel() >= _HUGE)
    attempts += [(usual, tuple(model.shape))] * (size <= _LARGEST_COMPARED_PLANE)
    for each, shape in attempts:
        description = (
            f"{what}, for {model.dtype} planes of {tuple(model.shape)} with strides {model.stride()}"
        )
        yield partial(
            generated.compare_in_rounds, partial(compare, each, shape), math.prod(shape), description
        )


def _smallest(planes: Tensor, layout: Layout, spec: Spec, padded: bool) -> Shape:
    """Kernels are chosen by remainders of lengths and by whether a strip is full, so those are kept."""
    samples, channels, outer, *inner = planes.shape
    if padded and layout._pads_columns:
        outer = shortened(outer, _LONGEST_FITTED_ROW + WORD if spec.causal else 2**9, WORD)
        inner = [outer]
    elif spec.causal and layout is not SIGNALS:
        outer = shortened(outer, 2 * spec.block[0] + WORD, WORD)
    else:
        outer = shortened(outer, max(LARGEST_FITTED_PLANE // math.prod(inner) + 1, 2 * spec.block[0]), 8)
    size = math.prod([outer, *inner])
    widest_strip = 32 if layout._is_sequence else 16 if size > 1024 else 128
    if not (layout._by_rows or is_interleaved(planes, layout)):
        channels = shortened(channels, widest_strip, widest_strip)
    # Planar strips run on into the next sample, and so do those of the masks that channels share.
    if spec.share == "channels":
        samples_a_strip = widest_strip
    elif layout._by_rows or is_interleaved(planes, layout):
        samples_a_strip = 1
    elif layout._is_sequence:  # here it only matters whether the whole tensor is whole vectors
        samples_a_strip = 8 // math.gcd(channels * size, 8)
    else:
        samples_a_strip = widest_strip // math.gcd(channels, widest_strip)
    return shortened(samples, max(samples_a_strip, 2), samples_a_strip), channels, outer, *inner


def _part_of(shape: Shape) -> _Part:
    samples, channels, *map = shape
    planes = max(_COMPARED_ELEMENTS // math.prod(map), 1)
    return _Part(max(samples - max(planes // channels, 1), 0), max(channels - planes, 0))


def _planes_of(layout: Layout, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    planes = layout._planes(x)
    return planes, planes if y is x else layout._planes(y)


def _as_input(planes: Tensor, layout: Layout) -> Tensor:
    """The inverse of `layout._planes`."""
    if layout._by_rows:
        return planes.transpose(1, 2).flatten(2)
    return planes[..., 0] if layout is SIGNALS else planes


def _with_heads(layout: Layout, planes: Tensor) -> Layout:
    return Tokens(planes.shape[1]) if layout._by_rows else layout


def _filled(model: Tensor, shape: Shape, background: float, generator: Generator) -> Tensor:
    planes = empty_like(model, shape)
    generated.without_repeats(planes).fill_(background)
    few = _part_of(shape).of(planes)
    generated.write(few, spoil(normal(few.shape, planes.dtype, generator)))
    return planes


def _new_inputs(model: _Inputs, shape: Shape, generator: Generator) -> _Inputs:
    samples, channels, tokens, *_ = shape
    x = _filled(model.x, shape, _BACKGROUND[0], generator)
    return _Inputs(
        x=x,
        y=x if model.y is model.x else empty_like(model.y, shape).fill_(math.nan),
        residual=None
        if model.residual is None
        else _filled(model.residual, shape, _BACKGROUND[1], generator),
        real=placed_like(model.real, real_tokens_for(2, tokens)[torch.arange(samples) % 2]),
        affine=placed_like(model.affine, exact_affine(channels)),
    )


def _few_inputs(given: _Inputs, part: _Part) -> _Inputs:
    x = copied(part.of(given.x))
    return _Inputs(
        x=x,
        y=torch.empty_like(x),
        residual=_few(part, given.residual),
        real=None if given.real is None else copied(given.real[part.sample :]),
        affine=None if given.affine is None else copied(given.affine[:, part.channel :]),
    )


def _few(part: _Part, planes: Tensor | None) -> Tensor | None:
    return on_cpu(None if planes is None else part.of(planes))


def _outcome(y: Tensor, saved: Saved | Gated, part: _Part, method: Method) -> dict[str, Tensor | None]:
    mask, scale, _ = saved
    if method.spec.causal and method.layout is not SIGNALS:  # each row has a mask and a scale
        _, channels, rows, _ = y.shape
        mask, scale = (
            each.unflatten(1, (rows, channels)).transpose(1, 2)
            if method.layout._by_rows
            else each.unflatten(1, (channels, rows))
            for each in (mask, scale)
        )
    tensors = {"output": y, **saved._asdict(), "mask": mask, "scale": scale}
    return {name: _few(part, each) for name, each in tensors.items()}


def _assert_all_written(y: Tensor, part: _Part) -> None:
    """The output began as NaN, and outside the part no input is."""
    if y.isnan().sum() != part.of(y).isnan().sum():
        raise AssertionError("part of the output was not written")


_REFERENCE = Reference()


class _ReferenceOnPart(Reference):
    """The reference, for planes that are a part of a larger tensor, whose results are `actual`."""

    def __init__(self, part: _Part, shape: Shape, spec: Spec, actual: Saved) -> None:
        self._part, self._shape = part, shape
        self._first_plane = part.sample * shape[1] + part.channel if spec.share == "none" else part.sample
        self._actual = None
        if spec.rescale == "batch" and not spec.causal and part != (0, 0):
            self._actual = Saved(copied(actual.mask), copied(actual.scale), on_cpu(actual.padding))

    def draw_mask(self, job: Job) -> Launch:
        draw_mask = self._numbered(super().draw_mask(job))

        def launch(operands: Operands) -> None:
            draw_mask(operands)
            if self._actual is not None and job.geometry is not None and job.geometry.spec.rescale == "batch":
                operands.scale.copy_(self._batch_scale(self._actual, operands.mask))

        return launch

    def drop_rows(self, job: Job) -> Launch:
        return self._numbered(super().drop_rows(job))

    def drop_signals(self, job: Job) -> Launch:
        return self._numbered(super().drop_signals(job))

    def _numbered(self, launch: Launch) -> Launch:
        plane, sample = self._first_plane, self._part.sample
        return lambda operands: launch(operands._replace(first_plane=plane, first_sample=sample))

    def _batch_scale(self, actual: Saved, own_mask: Tensor) -> Tensor:
        """The actual one, if it fits the reference's masks in the part and the actual masks elsewhere."""
        samples, channels, *map = self._shape
        dropped = count_bits(actual.mask).expand(samples, channels).clone()
        self._part.of(dropped).copy_(count_bits(own_mask))
        padding = 0 if actual.padding is None else int(count_bits(actual.padding).sum())
        count = channels * (samples * math.prod(map) - padding)
        expected = torch.full_like(actual.scale, count / max(count - int(dropped.sum()), 1))
        # The count and what is kept are each rounded before they are divided.
        rounding = 2 * torch.finfo(expected.dtype).eps
        torch.testing.assert_close({"scale": actual.scale}, {"scale": expected}, rtol=rounding, atol=0)
        return actual.scale
