"""`Plan`: a list of sites, which prints as a table and travels as JSON."""

import copy
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._layers.modules import AttentionDropout, BlockLayer, Layer
from .._layers.plan_format import FORMAT, as_data, options_of, read_sites, vector_as_data
from .._layers.rates import users_rate
from .runtime.reading import needs_padding
from .runtime.site import Site, sites_on
from .tail.forward import fused_sites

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
    """The sites that `attach` would create, or has created. `plan` returns one, and `attach` accepts one.

    It prints as a table with one row per site. Two plans are equal if they have the same sites and settings.

    Args:
        rows (list): one entry per site, for internal use. Call `plan` to create a `Plan`.

    Examples:
        >>> import torchvision
        >>> sd.plan(torchvision.models.resnet18(), sd.DropBlock(0.1), after="layer4.*").sites
        ['layer4.0', 'layer4.1']
    """

    __module__ = "structdrop"

    def __init__(self, rows: Iterable[Row]) -> None:
        self._rows = list(rows)

    @property
    def sites(self) -> list[str]:
        """The names of the sites, as `attach` returns them."""
        return [row.choice.name for row in self._rows]

    def __len__(self) -> int:
        return len(self._rows)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Plan) and self.to_dict() == other.to_dict()

    def to_dict(self) -> dict[str, Any]:
        """Return a JSON-serializable dict that `attach` accepts. It has layer settings, but no weights."""
        sites = [row.choice._replace(layer=as_data(row.choice.layer))._asdict() for row in self._rows]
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
        layout = str(seen or layer.layout or "(a call will tell)")
        given.layout = None if site.chose_layout else layer.layout
    padding = str(site.padding or "none")
    if site.at == "attention" and site.reads_padding:
        padding = "the attention's mask"
    padding = padding if needs_padding(layer, seen) else "none"
    choice = Choice(name, site.at, given, site.fuse, site.mask, site.note, site.replace)
    return Row(choice, layout, padding, fused, site.replaced, site.staying)


def attached_sites(model: nn.Module) -> Iterator[tuple[str, Site, Layer]]:
    """Each site, with its name in the plan and its layer. Those of attention come last."""
    found = [(name, module, site) for name, module in model.named_modules() for site in sites_on(module)]
    for name, module, site in sorted(found, key=lambda each: each[2].at == "attention"):
        if site.at != "probabilities":
            # A tool may have wrapped the layer, and put after it the copy that is trained.
            *_, layer = (each for each in site.layer_in(module).modules() if isinstance(each, Layer))
            parts = _unwrapped(name)
            yield ".".join(parts[: max(len(parts) - site.levels_up, 0)]), site, layer


def attached_plan(model: nn.Module) -> Plan:
    fused, sites = fused_sites(model), attached_sites(model)
    return Plan(row_for(n, site, layer, site.at == "attention" or site in fused) for n, site, layer in sites)


def _unwrapped(name: str) -> list[str]:
    return [part for part in name.split(".") if not _WRAPPER.fullmatch(part)]


def with_vectors(model: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Any]:
    """The model's plan as plain data, with AttentionDropout's vectors.

    Those in `state` come first, since a model that is sharded holds only pieces of its own.
    """
    data = attached_plan(model).to_dict()
    keys = {module: ".".join([*_unwrapped(name), "weight"]) for name, module in model.named_modules()}
    for site, (_, _, layer) in zip(data["sites"], attached_sites(model), strict=True):
        if isinstance(layer, AttentionDropout):
            site["layer"]["vector"] = vector_as_data(state.get(keys[layer], layer.weight))
    return data


def choices_in(plan: Plan | Mapping[Any, Any]) -> list[Choice]:
    if isinstance(plan, Plan):
        return [row.choice for row in plan._rows]
    return [Choice(**site) for site in read_sites(plan)]


def _in_short(layer: Layer) -> str:
    """With its rate and size, and those of its other options that are not the defaults."""
    defaults = (type(layer).__init__.__kwdefaults__ or {}) | {"inplace": False}
    options = {key: value for key, value in options_of(layer).items() if value != defaults.get(key, ...)}
    return f"{type(layer).__name__}({', '.join(f'{k}={v!r}' for k, v in options.items() if k != 'layout')})"
