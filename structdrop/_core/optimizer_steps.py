"""Runs a check once a model has trained for some steps, at no cost to its forward pass."""

from collections import Counter
from collections.abc import Callable
from functools import cache
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

# It gets the model, the optimizer's parameters, and the number of that optimizer's step, from 1.
# It returns whether it is finished with the model.
Check = Callable[[nn.Module, set[Tensor], int], bool]

# For each model and check: the most steps to look at, and how many each optimizer, by its id, has taken.
_waiting: WeakKeyDictionary[nn.Module, dict[Check, tuple[int, Counter[int]]]] = WeakKeyDictionary()


def check_first_steps(model: nn.Module, check: Check, steps: int) -> None:
    """Call `check` before each of the next `steps` steps of every optimizer. Nothing is put on the model."""
    _register_hook()
    _waiting.setdefault(model, {})[check] = steps, Counter()


@cache
def _register_hook() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, *call: object) -> None:
    if torch.compiler.is_compiling():
        return
    for model, checks in list(_waiting.items()):
        for check, (most, taken) in list(checks.items()):
            taken[id(optimizer)] += 1
            if (step := taken[id(optimizer)]) <= most:
                held = {weight for group in optimizer.param_groups for weight in group["params"]}
                if check(model, held, step):
                    del checks[check]
        if not checks:
            del _waiting[model]
