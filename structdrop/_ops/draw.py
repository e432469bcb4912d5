"""What makes one call's mask differ from the next: its key, and the `p` of the moment."""

from typing import NamedTuple

import torch
from torch import Generator, Tensor
from torch.compiler import is_compiling
from torch.utils.checkpoint import checkpoint

from .._core.spec import Chance
from .._core.torch_internals import compiler_may_recompute, is_jit_tracing
from .._core.tracers import NO_JIT_TRACE, warn_if_exporting

# How operators take a `Draw`.
DRAW_SCHEMA = "Tensor key, float p, Tensor? live_p"


class DrawSettings(NamedTuple):
    """How much a call is to drop, and where its key comes from."""

    p: float
    live_p: Tensor | None = None  # a 0-dim float64 copy of p on a GPU, which a graph reads on each run
    generator: Generator | None = None
    gain: float | None = None  # multiplies p, up to 1
    key: Tensor | None = None  # one that several ranks have agreed on, in place of a new one

    def is_off(self) -> bool:
        """A graph may not branch on p, since a schedule will change it."""
        return self.live_p is None and not is_compiling() and self.p == 0


class Draw(NamedTuple):
    key: Tensor
    p: float
    live_p: Tensor | None  # if given, it stands in for p

    def chance(self) -> Chance:
        return self.p if self.live_p is None else self.live_p


def new_draw(x: Tensor, settings: DrawSettings) -> Draw:
    p, live_p, generator, gain, key = settings
    if is_compiling():
        draw = _compiled_draw(x, settings)
    elif is_jit_tracing():
        raise RuntimeError(NO_JIT_TRACE)
    else:
        draw = Draw(_draw_key(x, generator) if key is None else key, p, live_p)
    return draw if gain is None else with_gain(draw, gain)


def _compiled_draw(x: Tensor, settings: DrawSettings) -> Draw:
    warn_if_exporting()
    if settings.key is not None:
        key = settings.key
    elif compiler_may_recompute():
        # To save memory the compiler may draw the key again in backward. A checkpoint makes it the same key.
        key = checkpoint(_draw_key, x, settings.generator, use_reentrant=False)
    else:
        key = _draw_key(x, settings.generator)
    if settings.live_p is not None:
        return Draw(key, 0.0, settings.live_p)
    # As a float argument, each value of p would be a new graph.
    return Draw(
        key, 0.0, torch.ones((), dtype=torch.float64, device=x.device if x.is_cuda else "cpu") * settings.p
    )


def with_gain(draw: Draw, gain: float) -> Draw:
    if draw.live_p is None:
        return Draw(draw.key, min(draw.p * gain, 1.0), None)
    return Draw(draw.key, 0.0, (draw.live_p * gain).clamp(max=1))


def _draw_key(x: Tensor, generator: Generator | None) -> Tensor:
    return torch.randint(-(2**63), 2**63 - 1, (), device=x.device, generator=generator)
