"""Attention with a layer on its probabilities, which keeps one bit for each and never holds them all."""

from .arguments import checked_inputs
from .effect import rehearse
from .entry import attend, attend_in_steps

__all__ = ["attend", "attend_in_steps", "checked_inputs", "rehearse"]
