"""Tells a model whose maps have fixed sizes from one, such as a detector, whose sizes keep changing.

The first gets kernels that are fitted to each size. For the second that would be a compilation on most of its
early steps, so it gets a few general kernels.
"""

from collections import defaultdict

import torch

from ..._core.frames import Frame

# Within one model, maps with as many channels mostly differ in size by a stride of 2 or not at all. So
# sizes that are closer than this are taken to come from different inputs.
_CLOSE = 1.9


class Sizes:
    """What one process has seen. Each size keeps its first answer, so that a checkpoint repeats its mask."""

    def __init__(self, answer: bool | None = None) -> None:
        """With an `answer`, it gives that for every map, and records nothing."""
        self._answer = answer
        self._by_channels: dict[int, dict[int, bool]] = defaultdict(dict)

    def is_varying(self, frame: Frame) -> bool:
        # General kernels sum a plane in another order, so with them a result could depend on what ran before.
        if frame.sequence or torch.are_deterministic_algorithms_enabled():
            return False
        if self._answer is not None:
            return self._answer
        seen = self._by_channels[frame.channels]
        close = (varying or 1 / _CLOSE < frame.size / size < _CLOSE for size, varying in list(seen.items()))
        return seen.setdefault(frame.size, any(close))

    def was_varying(self, frame: Frame) -> bool:
        """`is_varying` for a size that has been seen, and False for a new one, which is not recorded."""
        is_known = self._answer is not None or frame.size in self._by_channels.get(frame.channels, ())
        return is_known and self.is_varying(frame)

    def frozen_at(self, channels: int, size: int) -> "Sizes":
        """One that treats every map as this one has treated these."""
        return Sizes(self._by_channels.get(channels, {}).get(size, False))
