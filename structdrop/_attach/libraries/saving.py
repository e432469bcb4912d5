"""Puts the plan in each folder that transformers or peft saves.

The model that is saved may hold the one that was given to `attach`, or may wrap it later. A module does not
know what holds it, so `save_pretrained` is wrapped in those libraries' two base classes.
"""

import json
import re
import sys
import warnings
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any
from unittest.mock import patch
from weakref import WeakSet

from torch import nn

from ..._core.torch_internals import LOAD_STATE
from ..._layers.vectors import rename_vectors
from ..runtime.hooks import OfModule, original
from ..runtime.site import sites_on
from ..table import with_vectors

_NAME = "structdrop"
# What peft's `modules_to_save` adds to the names of a module and of its trained copy, which comes later.
_COPY = re.compile(r"\.(original_module|modules_to_save\.[^.]+)")

IN_PEFT: WeakSet[nn.Module] = WeakSet()  # prompt tuning leaves no mark on the modules that it wraps


class KeepsThePlan(OfModule):
    """Stands in for the first step of loading a state dict, whose keys a saved file may have renamed."""

    def __init__(self, module: nn.Module | None) -> None:
        super().__init__(module)
        watch_for_peft()  # here, so that it also happens when a model is unpickled
        for file, name in (("transformers.modeling_utils", "PreTrainedModel"), ("peft", "PeftModel")):
            if file in sys.modules:
                _wrap(getattr(sys.modules[file], name))

    def __call__(self, state: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> Any:
        rename_vectors(self.module, state, prefix)
        return original(self.module, LOAD_STATE)(state, prefix, *args, **kwargs)

    def taken_off(self, module: nn.Module) -> None:
        for each in module.modules():  # the plan of the folder from which the model came
            getattr(vars(each).get("config"), "__dict__", {}).pop(_NAME, None)


@cache
def watch_for_peft() -> None:
    def note(parent: nn.Module, name: str, child: nn.Module) -> None:
        if name == "base_model" and type(parent).__module__.startswith("peft."):
            IN_PEFT.update(child.modules())
            _wrap(sys.modules["peft"].PeftModel)

    nn.modules.module.register_module_module_registration_hook(note)


@cache
def _wrap(kind: Any) -> None:
    @wraps(own := kind.save_pretrained)
    def save_pretrained(model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        save = partial(own, model, save_directory, *args, **kwargs)
        if not any(map(sites_on, model.modules())):
            return save()
        base = model.get_base_model() if kind.__name__ == "PeftModel" else model
        plan = _plan_of(model, base, kwargs.get("state_dict") or {})
        if plan is None:
            getattr(vars(base).get("config"), "__dict__", {}).pop(_NAME, None)  # an earlier one would mislead
        elif base is model and not vars(model).get("_hf_peft_config_loaded"):
            with patch.object(model.config, _NAME, plan, create=True):
                return save()
        elif kwargs.get("is_main_process", True):  # an adapter has no config
            Path(save_directory).mkdir(parents=True, exist_ok=True)
            Path(save_directory, f"{_NAME}.json").write_text(json.dumps(plan, indent=2))
        return save()

    kind.save_pretrained = save_pretrained


def _plan_of(model: nn.Module, base: nn.Module, state: dict[str, Any]) -> dict[str, Any] | None:
    """With the vectors, which `from_pretrained` would skip, and the names that sites have without peft."""
    prefix = next(name for name, each in model.named_modules() if each is base)
    try:
        plan = with_vectors(base, {key.removeprefix(f"{prefix}."): value for key, value in state.items()})
    except TypeError as error:  # a layer of the user's own class
        warnings.warn(f"the saved folder will lack structdrop's plan: {error}", stacklevel=3)
        return None
    sites = [site | {"name": _COPY.sub("", site["name"])} for site in plan["sites"]]
    return plan | {"sites": list({(site["name"], site["at"]): site for site in sites}.values())}
