"""Sees to it that the AttentionDropout vectors which were added to a model are trained, and are loaded."""

import re
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn

from .._core.optimizer_steps import check_first_steps
from .modules import AttentionDropout

# By an optimizer's second step, any other that shares the model with it has had its turn.
_STEPS = 2

_optimized: WeakSet[nn.Module] = WeakSet()


def expect_vectors_to_learn(model: nn.Module) -> None:
    if _learning(model):
        check_first_steps(model, _check, _STEPS)


def _learning(model: nn.Module) -> dict[str, AttentionDropout]:
    layers = ((name, each) for name, each in model.named_modules() if isinstance(each, AttentionDropout))
    return {name: layer for name, layer in layers if layer.learn and layer.weight.requires_grad}


def _check(model: nn.Module, held: set[Tensor], step: int) -> bool:
    """An optimizer that keeps copies of the weights, as DeepSpeed's does, holds no neighbour, and passes."""
    layers = _learning(model)
    _optimized.update(layer for layer in layers.values() if layer.weight in held)
    left_out = [name for name, layer in layers.items() if layer not in _optimized]
    vectors: set[Tensor] = {layer.weight for layer in layers.values()}
    for name in left_out if step == _STEPS else ():
        if not held.isdisjoint(_neighbours(model, name, vectors)):
            raise RuntimeError(
                f"no optimizer holds AttentionDropout's vector in {name!r}, so it would never learn; make "
                "the optimizer after attach, add the vectors with add_param_group, or pass learn=False"
            )
    return not left_out


def _neighbours(model: nn.Module, name: str, vectors: set[Tensor]) -> set[Tensor]:
    """The trainable weights of the nearest module around the layer that has any."""
    found: set[Tensor] = set()
    while name and not found:
        name = name.rpartition(".")[0]
        weights = model.get_submodule(name).parameters()
        found = {each for each in weights if each.requires_grad and each not in vectors}
    return found


def rename_vectors(model: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """Give each vector in a state dict the model's key for it. A saved file may name the blocks otherwise."""
    layers = (name for name, each in model.named_modules() if isinstance(each, AttentionDropout))
    # FSDP and checkpoint wrappers are in the names of modules, but not in the keys of a state dict.
    own = {prefix + re.sub(r"_\w+_wrapped_module\.", "", f"{name}.weight") for name in layers}
    strays = [key for key in state if key.endswith(".structdrop.weight") and key not in own]
    if missing := own - state.keys():
        state.update({_renamed(key, missing): state.pop(key) for key in strays})


def _renamed(key: str, names: set[str]) -> str:
    """Of the names with the key's block numbers, the one that shares the most parts with it."""
    alike = [name for name in names if re.findall(r"\.\d+", name) == re.findall(r"\.\d+", key)]
    shared = {name: len({*name.split(".")} & {*key.split(".")}) for name in alike}
    best = [name for name in alike if shared[name] == max(shared.values())]
    if len(best) != 1:
        raise RuntimeError(
            f"cannot tell which site the saved vector {key!r} is for; attach the same layers as when "
            "it was saved, for example with attach(model, model.config.structdrop)"
        )
    return best[0]
