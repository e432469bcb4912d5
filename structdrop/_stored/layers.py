"""Layers, layouts and schedules, as releases 0.1.0 and 0.2.0 stored them."""

import sys
from types import ModuleType
from typing import Any

import torch

from .._core import layouts
from .._layers import modules
from .._training import schedule
from .._training.linear_schedule import LinearSchedule, steps_of_cooldown
from ..compat import dropblock, timm, torchvision

# Pickles of formats 1 and 2 name these modules.
sys.modules["structdrop._layouts"] = layouts
sys.modules["structdrop._modules"] = modules


def _schedule_state_1(state: schedule.State) -> schedule.State:
    return {"cooldown": 0.0, **state, "format": 2}


def _schedule_state_2(state: schedule.State) -> schedule.State:
    steps = steps_of_cooldown(state.get("total_steps", 0), state.get("cooldown", 0.0))
    return {**state, "cooldown_steps": steps, "format": 3}


class _PickledSchedule:
    """A `LinearSchedule` that was pickled with format 1 or 2. It turns into today's as it is loaded."""

    def __setstate__(self, old: dict[str, Any]) -> None:
        cooldown = old.get("_cooldown", 0.0)
        vars(self).update(old, _cooldown=cooldown, _cooldown_steps=steps_of_cooldown(old["_total"], cooldown))
        self.__class__ = LinearSchedule  # type: ignore[assignment]


schedule.UPGRADES.update({1: _schedule_state_1, 2: _schedule_state_2})
sys.modules["structdrop._schedule"] = ModuleType("structdrop._schedule")
vars(sys.modules["structdrop._schedule"])["LinearSchedule"] = _PickledSchedule

# `torch.load(weights_only=True)` opens only the classes that it was told of. Checkpoints hold layers and
# layouts where Lightning saved them as hyperparameters. Loading one only sets its attributes.
_LAYERS = [
    getattr(modules, name)
    for name in ("ProbDropBlock", "DropBlock", "BatchDropBlock", "Dropout", "AttentionDropout")
]
_LAYOUTS = [layouts.Tokens, layouts.TokenGrid, layouts.AttentionMap]
torch.serialization.add_safe_globals([*_LAYERS, *_LAYOUTS])
torch.serialization.add_safe_globals([(kind, f"structdrop._modules.{kind.__name__}") for kind in _LAYERS])
torch.serialization.add_safe_globals([(kind, f"structdrop._layouts.{kind.__name__}") for kind in _LAYOUTS])
torch.serialization.add_safe_globals(
    [
        dropblock.DropBlock2D,
        dropblock.DropBlock3D,
        dropblock.LinearScheduler,
        timm.DropBlock2d,
        torchvision.DropBlock2d,
        torchvision.DropBlock3d,
    ]
)
