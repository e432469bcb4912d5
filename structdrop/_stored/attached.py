"""Attached models, as earlier releases pickled them. They keep their sites.

A pickle of 0.1.0 or 0.2.0 names classes in `structdrop._attach`. The modules at the end give it those
names, each for today's class or for one here that reads the old attributes.
"""

import copy
import sys
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .._attach.libraries import library_of, saving, timm, transformers
from .._attach.runtime import arguments, calls
from .._attach.runtime.arguments import Args, Argument, Kwargs, Padding
from .._attach.runtime.attention import CALLED
from .._attach.runtime.causality import CausalWatch
from .._attach.runtime.grids import PatchGrid
from .._attach.runtime.hooks import Stored, original
from .._attach.runtime.reading import OutputReader
from .._attach.runtime.site import OutputSite
from .._attach.runtime.site_guard import SiteGuard
from .._attach.tail.forward import FusedForward
from .._layers.vectors import rename_vectors


def _turning_into(kind: type, arguments_of: Any) -> type:
    """A class whose objects become a `kind` as they are loaded, made from their old attributes."""

    class Old:
        def __setstate__(self, state: dict[str, Any]) -> None:
            self.__class__ = kind
            kind.__init__(self, **arguments_of(**state))  # type: ignore[misc]

    return Old


class _Axes:
    """These are the fields that the oldest pickles lack."""

    knows_batch, ends = True, ()


def _reading_3(in_chunks: bool = False, expects_grid: bool = False, **same: Any) -> dict[str, Any]:
    return same


def _site_3(reading: Any, **same: Any) -> dict[str, Any]:
    return same | {"reader": reading}


def _watch_3(token_axes: tuple[int, ...], calls: int, **same: Any) -> dict[str, Any]:
    return same | {"channels": 1 if token_axes == (2,) else -1 if token_axes else None}


def _reading(site: str, axes: Any = None, of_images: bool = False, **same: Any) -> dict[str, Any]:
    found = _reading_3(site=site, **same)
    if axes is None:
        return found
    found |= {"finds_layout": True, "channels_last": axes.usually_last, "heads": axes.heads}
    found |= {"widths": (axes.widths, axes.ends)}
    return found if axes.knows_batch else found | {"batch_first": None}


def _site(name: str, path: str, padding: Any, grid: Any, reading: Any = None, **rest: Any) -> dict[str, Any]:
    if "on_grid" in rest:  # release 0.1.0
        options = {key: rest[key] for key in ("on_grid", "batch_first", "missing_axis")}
        reading = OutputReader(name, **options) if padding or grid or not rest["batch_first"] else None
    at = "probabilities" if name.endswith("attn.attn_drop") else "output"
    return {"name": name, "path": path, "padding": padding, "grid": grid, "reader": reading, "at": at}


def _padding(name: str, index: int | None) -> dict[str, Any]:
    return {"name": name, "index": index, "marks": "padded" if name.endswith("key_padding_mask") else "real"}


def _guard(layer: nn.Module, flag: Argument, mask: Argument | None) -> dict[str, Any]:
    masks = [Argument(mask.name, mask.index)] if mask else []
    return {"layers": [layer], "grids": [], "flags": [flag], "masks": masks}


def _routing_config(config: Any, layer: nn.Module, asked: Any = None) -> transformers.RoutingConfig:
    return transformers.RoutingConfig(
        config, layer, transformers.RoutedAttention("", "structdrop", flag=asked)
    )


class _Changes(dict[str, tuple[Any, ...]]):
    """What `detach` must put back, as `hooks.replace` notes it."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.update(dict.fromkeys(state["children"], ()))
        self.update({name: (original,) for name, original in state["attributes"].items()})

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


class OldRollCall(SiteGuard):
    def __setstate__(self, state: dict[str, Any]) -> None:
        SiteGuard.__init__(self, [], [], [])

    __call__ = SiteGuard.after


class OldFusedForward(FusedForward):
    """Its block lacks the pre-hook, and gets it in its first call."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        block = self.module
        if not torch.compiler.is_compiling() and self.offer not in block._forward_pre_hooks.values():
            block.register_forward_pre_hook(self.offer, with_kwargs=True)
        return super().__call__(*args, **kwargs)

    def replicate(self) -> nn.Module:
        replica = type(self.module)._replicate_for_data_parallel(self.module)
        if self.offer not in replica._forward_pre_hooks.values():
            replica.register_forward_pre_hook(self.offer, with_kwargs=True)
        return replica


class OldTimmAttention(timm.TimmAttention):
    """Has the two functions that stood on one of timm's attention modules."""

    def is_on(self, module: nn.Module) -> bool:
        return isinstance(module.forward, partial) and module.forward.args[1:2] == (self.path,)

    def name_the_module(self, module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
        return self(module, args, kwargs)

    def routed_forward(
        self, module: Any, path: str, reads_padding: bool, /, *args: Any, **kwargs: Any
    ) -> Any:
        module = kwargs.pop(CALLED, module)
        forward = partial(type(module).forward, module)
        if not hasattr(module.attn_drop, "structdrop"):
            return forward(*args, **kwargs)
        return timm.TimmAttention("", path, reads_padding=reads_padding).run(module, forward, args, kwargs)


@dataclass(eq=False)
class FusedInEval(Stored):
    """Stands in for the `fused_attn` flag of a timm module. In training it then forms its probabilities."""

    layer: nn.Module

    @property
    def site(self) -> OldTimmAttention:
        return _TIMM

    def __bool__(self) -> bool:
        return not self.layer.training


@dataclass(eq=False)
class AdditiveMask(Stored):
    """A forward pre-hook that only timm before 1.0.24 needed."""

    layer: nn.Module
    mask: Argument

    def __call__(self, *call: Any) -> None:
        return None


@dataclass(eq=False)
class Relay(Stored):
    """Brought a site its mask or its grid in release 0.1.0. Here it stands in front of today's sources."""

    argument: Argument | None
    of_block: bool

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "layers" not in state:  # which release 0.1.0 set after it had called the constructor
            super().__setstate__(state)

    def __post_init__(self) -> None:
        key = "stored_block" if self.of_block else f"stored_{id(self)}"
        self.source: Any = PatchGrid(key) if self.argument is None else calls.Enclosing(self.argument, key)
        self._carry: Any = None

    def note_argument(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        if not torch.compiler.is_compiling():
            if self._carry is None:
                paths = [
                    path for path, each in module.named_modules() if library_of(type(each)).is_block(each)
                ]
                self._carry = transformers.CarryIntoCheckpoints(paths)
            self._carry(module, args, kwargs)
        self.source.enter(module, args, kwargs)

    def note_end(self, module: nn.Module, *call: Any) -> None:
        self.source.leave(module, *call)

    def note_grid(self, module: nn.Module, args: Args, kwargs: Kwargs, output: Tensor) -> None:
        self.source.note(module, args, kwargs, output)

    def read(self, args: Args, kwargs: Kwargs) -> Any:
        if self.argument is None:
            self.source.follow(None, args, kwargs)
        return self.source.read(args, kwargs)


class SaveWithThePlan(saving.KeepsThePlan):
    """Stood in for a model's `save_pretrained` in release 0.3.0."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return original(self.module, "save_pretrained")(*args, **kwargs)


class LoadRenamedVectors(saving.KeepsThePlan):
    """Stood in for a model's `load_state_dict` in release 0.3.0."""

    def __call__(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        rename_vectors(self.module, state := copy.copy(state_dict), "")
        return original(self.module, "load_state_dict")(state, *args, **kwargs)


def _flag(argument: Argument, key: str, **_: bool) -> dict[str, Any]:
    return {"argument": argument, "key": key, "is_flag": True}


_FLAG = _turning_into(calls.Enclosing, _flag)
for _format in (3, 4):
    Stored.earlier["EnclosingFlag", _format] = _FLAG
    Stored.earlier["Keeper", _format] = SiteGuard
    Stored.earlier["OutputSite", _format] = _turning_into(OutputSite, _site_3)
    Stored.earlier["Reading", _format] = _turning_into(OutputReader, _reading_3)
    Stored.earlier["CausalWatch", _format] = _turning_into(CausalWatch, _watch_3)

_GUARD = _turning_into(CausalWatch, _guard)
_TIMM = OldTimmAttention("", "attn_drop.structdrop")
_MODULES: dict[str, dict[str, Any]] = {
    "arguments": {
        "Argument": Argument,
        "Sides": arguments.Sides,
        "Padding": _turning_into(Padding, _padding),
        "BinaryPadding": _turning_into(Padding, lambda **state: state | {"marks": "binary"}),
        "WaveformPadding": transformers.WaveformPadding,
        "WindowPadding": transformers.WindowPadding,
    },
    "attention": {
        "RoutingConfig": _routing_config,
        "routed_forward": _TIMM.routed_forward,
        "name_the_module": _TIMM.name_the_module,
        "FusedInEval": FusedInEval,
        "AdditiveMask": AdditiveMask,
    },
    "calls": {
        "Enclosing": calls.Enclosing,
        "EnclosingFlag": _FLAG,
        "CarryIntoCheckpoints": transformers.CarryIntoCheckpoints,
        "Carrying": transformers.Carrying,
    },
    "changes": {"Changes": _Changes},
    "fusing": {"FusedForward": OldFusedForward},
    "grids": {"FixedGrid": timm.FixedGrid, "PatchGrid": PatchGrid},
    "guards": {"CausalGuard": _GUARD, "RollCall": OldRollCall},
    "hooks": {"CausalGuard": _GUARD, "Site": _turning_into(OutputSite, _site)},
    "reading": {"Axes": _Axes, "Reading": _turning_into(OutputReader, _reading)},
    "relay": {"Relay": Relay},
}
for _name, _names in _MODULES.items():
    _module = sys.modules[f"structdrop._attach.{_name}"] = ModuleType(f"structdrop._attach.{_name}")
    vars(_module).update(_names)
