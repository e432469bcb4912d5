"""`Plan`: a list of sites, which prints as a table and travels as JSON."""

import base64
import copy
import dataclasses
import math
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core import layouts
from .._core.checks import check_choice, check_flag
from .._layers import modules
from .._layers.modules import AttentionDropout, BlockLayer, Layer
from .._layers.rates import users_rate
from .runtime.reading import needs_padding
from .runtime.site import Site, sites_on
from .tail.fusing import fused_sites

FORMAT = 1

_LAYERS = ("ProbDropBlock", "DropBlock", "BatchDropBlock", "Dropout", "AttentionDropout")
_CLASSES = {name: getattr(modules, name) for name in _LAYERS} | {
    name: getattr(layouts, name) for name in ("Tokens", "TokenGrid", "AttentionMap")
}
_UNTOLD = "(a call will tell)"
# What FSDP, checkpoint wrappers and the compiler add to a module's name.
_WRAPPER = re.compile(r"_\w+_wrapped_module|_orig_mod")


class Choice(NamedTuple):
    """What was decided about one site. All else follows from these and the model."""

    name: str
    at: str  # the module's "output", which may be that of a "branch"; or its "attention" probabilities
    layer: Layer
    fuse: bool = True
    mask: str | None = None  # how the nearest mask marks padding, if its name does not tell
    note: str = ""
    replace: bool = False  # whether the layer takes the place of the model's own dropout


class Row(NamedTuple):
    choice: Choice
    layout: str
    padding: str
    fused: bool
    replaced: tuple[str, ...] = ()
    staying: tuple[str, ...] = ()


class Plan:
    """The sites that `attach` would make, or has made. `plan` returns one, and `attach` takes one.

    It prints its `rows` as a table. Two plans are equal if they have the same sites with the same settings.

    Example:
        >>> import torchvision
        >>> sd.plan(torchvision.models.resnet18(), sd.DropBlock(0.1), after="layer4.*").sites
        ['layer4.0', 'layer4.1']
    """

    __module__ = "structdrop"

    def __init__(self, rows: Sequence[Row]) -> None:
        self._rows = list(rows)

    @property
    def sites(self) -> list[str]:
        """The sites' names, as `attach` returns them."""
        return [row.choice.name for row in self._rows]

    def __len__(self) -> int:
        return len(self._rows)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self.to_dict() == other.to_dict()

    def to_dict(self) -> dict[str, Any]:
        """Plain data for JSON, which `attach` takes too. It has the layers' settings, but no weights."""
        sites = [row.choice._replace(layer=_as_data(row.choice.layer))._asdict() for row in self._rows]
        return {"format": FORMAT, "sites": sites}

    def __repr__(self) -> str:
        table = [["site", "at", "layer", "layout", "padding", "fused", "replaces", "stays", "note"]]
        for choice, layout, padding, fused, replaced, staying in self._rows:
            cells = [choice.name or "(the model)", choice.at, _in_short(choice.layer), layout, padding]
            cells += ["yes" if fused else "no", ", ".join(replaced), ", ".join(staying), choice.note]
            table.append(cells)
        columns = [column for column in zip(*table, strict=True) if any(column[1:])]
        padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
        lines = ("  ".join(row).rstrip() for row in zip(*padded, strict=True))
        return "\n".join(lines) if self._rows else "Nothing is attached."


def row_for(name: str, site: Site, layer: Layer, fused: bool) -> Row:
    given = copy.deepcopy(layer)
    given.p = users_rate(layer)
    layout = "(N, T, C)" if isinstance(layer, AttentionDropout) else "any"
    _, seen = getattr(site, "seen", None) or (None, None)
    if isinstance(layer, BlockLayer) and isinstance(given, BlockLayer):
        layout = str(seen or layer.layout or _UNTOLD)
        given.layout = None if site.chose_layout else layer.layout
    padding = str(site.padding or "none")
    if site.at == "attention" and site.reads_padding:
        padding = "the attention's mask"
    padding = padding if needs_padding(layer, seen) else "none"
    choice = Choice(name, site.at, given, site.fuse, site.mask, site.note, site.replace)
    return Row(choice, layout, padding, fused, site.replaced, site.staying)


def attached_rows(model: nn.Module) -> Iterator[Row]:
    found = [(name, module, site) for name, module in model.named_modules() for site in sites_on(module)]
    in_tails = fused_sites(model)
    for name, module, site in sorted(found, key=lambda each: each[2].at == "attention"):
        if site.at != "probabilities":
            layer: Any = module.get_submodule(site.path)
            layer = next(each for each in layer.modules() if isinstance(each, Layer))  # it may be wrapped
            fused = site.at == "attention" or site in in_tails
            parts = [part for part in name.split(".") if not _WRAPPER.fullmatch(part)]
            yield row_for(".".join(parts[: max(len(parts) - site.levels_up, 0)]), site, layer, fused)


def with_vectors(model: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Any]:
    """The model's plan as plain data, with AttentionDropout's vectors as little-endian floats in base64.

    Those in `state` come first, since a model that is sharded holds only pieces of its own.
    """
    rows = list(attached_rows(model))
    data = Plan(rows).to_dict()
    for site, row in zip(data["sites"], rows, strict=True):
        if isinstance(layer := row.choice.layer, AttentionDropout):
            vector = state.get(f"{row.choice.name}.structdrop.weight", layer.weight)
            form = f"<{len(vector)}{'d' if vector.dtype == torch.float64 else 'f'}"
            site["layer"]["vector"] = base64.b64encode(struct.pack(form, *vector.tolist())).decode()
    return data


def choices_in(plan: Plan | dict[str, Any]) -> list[Choice]:
    if isinstance(plan, Plan):
        return [row.choice for row in plan._rows]
    if plan.keys() != {"format", "sites"}:
        raise ValueError(f"a plan has the keys 'format' and 'sites', not {list(plan)}; pass Plan.to_dict()'s")
    if plan["format"] != FORMAT:
        raise ValueError(
            f"the plan has format {plan['format']!r}, and this structdrop reads {FORMAT}; upgrade it"
        )
    return [_choice_from(site) for site in plan["sites"]]


def _choice_from(site: Any) -> Choice:
    try:
        choice = Choice(**site | {"layer": _from_data(site["layer"])})
        check_choice("at", choice.at, ("output", "branch", "attention"))
        check_choice("mask", choice.mask or "none", ("real", "padded", "lengths", "none"))
        check_flag("fuse", choice.fuse)
        check_flag("replace", choice.replace)
        if not isinstance(choice.layer, Layer):
            raise TypeError(f"its layer needs a 'class', one of {', '.join(_LAYERS)}")
    except (KeyError, TypeError, ValueError, struct.error) as error:
        raise ValueError(f"cannot read this site of the plan, {site!r}: {error}") from None
    return choice


def _options(layer: Layer) -> dict[str, Any]:
    names = (*layer._options, "causal", "max_saliency") if hasattr(layer, "causal") else layer._options
    return {name: getattr(layer, name) for name in names}


def _in_short(layer: Layer) -> str:
    """With its rate and size, and those of its other options that are not the defaults."""
    defaults = (type(layer).__init__.__kwdefaults__ or {}) | {"inplace": False}
    options = {name: value for name, value in _options(layer).items() if value != defaults.get(name, ...)}
    return f"{type(layer).__name__}({', '.join(f'{k}={v!r}' for k, v in options.items() if k != 'layout')})"


def _as_data(value: Any) -> Any:
    if isinstance(value, (Layer, layouts.Layout)):
        if _CLASSES.get(name := type(value).__name__) is not type(value):
            raise TypeError(f"JSON cannot hold a {name}, which is not structdrop's; keep the Plan itself")
        options = _options(value) if isinstance(value, Layer) else dataclasses.asdict(value)  # type: ignore[call-overload]
        return {"class": name} | {key: _as_data(each) for key, each in options.items()}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [int(each) for each in value]
    value = value.item() if hasattr(value, "item") else value  # NumPy's numbers
    return "inf" if value == math.inf else value


def _from_data(data: Any) -> Any:
    if isinstance(data, dict):
        options = {key: _from_data(each) for key, each in data.items() if key not in ("class", "vector")}
        made = _CLASSES[check_choice("class", data.get("class"), tuple(_CLASSES))](**options)
        if "vector" in data:
            packed, size = base64.b64decode(data["vector"], validate=True), options["hidden_size"]
            numbers = struct.unpack(f"<{size}{'d' if len(packed) == 8 * size else 'f'}", packed)
            made.weight.data = torch.tensor(numbers, dtype=torch.float64)
        return made
    return tuple(data) if isinstance(data, list) else math.inf if data == "inf" else data
