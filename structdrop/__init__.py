"""Structured dropout for PyTorch, in fused kernels."""

from . import _stored, _verification, compat, functional, fused  # noqa: F401  (the first two only register)
from ._accelerate import accelerate
from ._attach import Plan, attach, detach, plan
from ._backends import backend_for, use_backend
from ._core.layouts import AttentionMap, TokenGrid, Tokens
from ._layers.modules import AttentionDropout, BatchDropBlock, DropBlock, Dropout, Layer, ProbDropBlock
from ._training.linear_schedule import LinearSchedule
from ._training.monitor import monitor
from ._training.monte_carlo import monte_carlo
from ._training.probe import probe
from ._training.recalibrate import recalibrate
from ._training.schedule import Schedule

__version__ = "0.4.0"

__all__ = [
    "AttentionDropout",
    "AttentionMap",
    "BatchDropBlock",
    "DropBlock",
    "Dropout",
    "Layer",
    "LinearSchedule",
    "Plan",
    "ProbDropBlock",
    "Schedule",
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
    "plan",
    "probe",
    "recalibrate",
    "use_backend",
]

# A pickle names each class by its module. With the public name there, the files behind it can move.
for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__
