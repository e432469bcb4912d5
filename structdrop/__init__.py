"""Structured dropout for PyTorch at the cost of a copy."""

from . import compat, functional, fused
from ._accelerate import accelerate
from ._attach import attach, detach
from ._backends import backend_for, use_backend
from ._layouts import AttentionMap, TokenGrid, Tokens
from ._modules import AttentionDropout, BatchDropBlock, DropBlock, Dropout, Layer, ProbDropBlock
from ._monitor import monitor
from ._monte_carlo import monte_carlo
from ._recalibrate import recalibrate
from ._schedule import LinearSchedule

__version__ = "0.2.0"

__all__ = [
    "AttentionDropout",
    "AttentionMap",
    "BatchDropBlock",
    "DropBlock",
    "Dropout",
    "Layer",
    "LinearSchedule",
    "ProbDropBlock",
    "TokenGrid",
    "Tokens",
    "accelerate",
    "attach",
    "backend_for",
    "compat",
    "detach",
    "functional",
    "fused",
    "monitor",
    "monte_carlo",
    "recalibrate",
    "use_backend",
]
