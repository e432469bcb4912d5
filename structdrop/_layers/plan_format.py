"""A plan as plain data: its schema, and the conversion of layers to such data and back."""

import base64
import dataclasses
import inspect
import math
import reprlib
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.checks import is_number
from .._core.layouts import AttentionMap, Layout, TokenGrid, Tokens
from .modules import AttentionDropout, BatchDropBlock, DropBlock, Dropout, Layer, ProbDropBlock

FORMAT = 1

# Far more than any model's width, heads or grid. A plan may come with a downloaded model.
_LARGEST = 2**20

_LAYERS = {k.__name__: k for k in (ProbDropBlock, DropBlock, BatchDropBlock, Dropout, AttentionDropout)}
_LAYOUTS = {kind.__name__: kind for kind in (Tokens, TokenGrid, AttentionMap)}


class _Field(NamedTuple):
    expected: str
    accepts: Callable[[Any], bool]


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, (str, bytes))


def _is_count(value: Any) -> bool:
    return is_number(value) and isinstance(value, Integral) and 0 <= int(value) <= _LARGEST


def _one_of(*choices: str | None) -> _Field:
    expected = f"one of {', '.join(map(repr, choices))}"
    return _Field(expected, lambda value: isinstance(value, str | None) and value in choices)


_TEXT = _Field("a string", lambda value: isinstance(value, str))
_FLAG = _Field("True or False", lambda value: isinstance(value, bool))
_COUNT = _Field(f"an int from 0 to {_LARGEST}", _is_count)
_SIZES = _Field(
    f"{_COUNT.expected}, or a list of up to 3",
    lambda value: _is_count(value) or (_is_list(value) and len(value) <= 3 and all(map(_is_count, value))),
)

# Every field at any level. The constructors of layers and layouts check the values further.
_SCHEMA = {
    "format": _COUNT,
    "sites": _Field("a list", _is_list),
    # Of a site:
    "name": _TEXT,
    "at": _one_of("output", "branch", "attention"),
    "layer": _Field("a mapping", lambda value: isinstance(value, Mapping)),
    "fuse": _FLAG,
    "mask": _one_of(None, "real", "padded", "lengths", "none"),
    "note": _TEXT,
    "replace": _FLAG,
    # Of a layer:
    "class": _TEXT,
    "p": _Field("a number", is_number),
    "block_size": _SIZES,
    "layout": _Field("None, a string or a mapping", lambda value: isinstance(value, str | Mapping | None)),
    "rate": _TEXT,
    "rescale": _TEXT,
    "share": _TEXT,
    "inplace": _FLAG,
    "causal": _Field("None, True or False", lambda value: isinstance(value, bool | None)),
    "max_saliency": _Field(
        "None, a number or 'inf'", lambda value: is_number(value) or _one_of(None, "inf").accepts(value)
    ),
    "hidden_size": _COUNT,
    "prefix": _COUNT,
    "learn": _FLAG,
    "vector": _TEXT,
    # Of a layout, beside its class and its prefix:
    "heads": _COUNT,
    "size": _SIZES,
}


def read_sites(plan: Mapping[Any, Any]) -> list[dict[str, Any]]:
    """Each site's fields, with its layer built. A layer vector that the plan lacks is on the meta device."""
    if _is_count(plan.get("format")) and plan["format"] != FORMAT:
        raise ValueError(
            f"the plan has format {plan['format']}, and this structdrop reads formats up to {FORMAT}; "
            "upgrade structdrop"
        )
    sites = []
    for index, data in enumerate(_fields("plan", plan, ("format", "sites"))["sites"]):
        path = f"plan.sites[{index}]"
        site = _fields(path, data, ("name", "at", "layer"), ("fuse", "mask", "note", "replace"))
        sites.append(site | {"layer": _build(f"{path}.layer", site["layer"], _LAYERS)})
    return sites


def _error(path: str, problem: object) -> ValueError:
    return ValueError(f"cannot read {path}: {problem}")


def _fields(path: str, data: Any, required: Sequence[str], optional: Iterable[str] = ()) -> dict[str, Any]:
    """The mapping as a dict, once its keys and the form of their values are checked."""
    if not isinstance(data, Mapping):
        raise _error(path, f"it is {reprlib.repr(data)}, but must be a mapping")
    known = list(dict.fromkeys([*required, *optional]))
    problems = [f"{reprlib.repr(key)} is not known" for key in data if key not in known]
    if problems := problems + [f"{key!r} is missing" for key in required if key not in data]:
        raise _error(path, f"{problems[0]}; it has the keys {', '.join(known)}, as Plan.to_dict() gives them")
    for key, value in data.items():
        if not _SCHEMA[key].accepts(value):
            raise _error(f"{path}.{key}", f"it is {reprlib.repr(value)}, but must be {_SCHEMA[key].expected}")
    return {key: value for key, value in data.items()}  # noqa: C416, as `items` resolves Hydra's references


def _build(path: str, data: Mapping[Any, Any], classes: Mapping[str, type]) -> Any:
    """A layer or a layout, from its `class` and the arguments of that class."""
    if not (names := _one_of(*classes)).accepts(name := data.get("class")):
        raise _error(path, f"class={reprlib.repr(name)} is not known; use {names.expected}")
    kind = classes[str(name)]
    parameters = inspect.signature(kind).parameters
    required = [key for key, each in parameters.items() if each.default is each.empty]
    options = _fields(
        path, data, ["class", *required], [*parameters, *["vector"] * (kind is AttentionDropout)]
    )
    _, text = options.pop("class"), options.pop("vector", None)
    options |= {key: tuple(value) for key, value in options.items() if _is_list(value)}
    if options.get("max_saliency") == "inf":
        options["max_saliency"] = math.inf
    if isinstance(options.get("layout"), Mapping):
        options["layout"] = _build(f"{path}.layout", options["layout"], _LAYOUTS)
    try:
        with torch.device("meta"):
            built = kind(**options)
    except (OverflowError, TypeError, ValueError) as error:
        raise _error(path, error) from None
    if text is not None:
        vector = _read_vector(f"{path}.vector", text, built.hidden_size)
        built.weight = torch.nn.Parameter(vector, built.learn)
    return built


def _read_vector(path: str, text: str, size: int) -> Tensor:
    try:
        packed = base64.b64decode(text, validate=True)
    except ValueError as error:
        raise _error(path, f"it is not base64 ({error})") from None
    if len(packed) not in (4 * size, 8 * size):
        raise _error(path, f"its {len(packed)} bytes are not hidden_size={size} floats")
    numbers = struct.unpack(f"<{size}{'d' if len(packed) == 8 * size else 'f'}", packed)
    if not all(map(math.isfinite, numbers)):
        raise _error(path, "it holds NaN or an infinity")
    return torch.tensor(numbers, dtype=torch.float64, device="cpu")


def vector_as_data(vector: Tensor) -> str:
    """Little-endian floats, in base64."""
    form = f"<{len(vector)}{'d' if vector.dtype == torch.float64 else 'f'}"
    return base64.b64encode(struct.pack(form, *vector.tolist())).decode()


def options_of(layer: Layer) -> dict[str, Any]:
    """The arguments that would build the layer again."""
    names = (*layer._options, "causal", "max_saliency") if hasattr(layer, "causal") else layer._options
    return {name: getattr(layer, name) for name in names}


def as_data(value: Any) -> Any:
    """A layer, or one of its arguments, in a form that JSON can hold."""
    if isinstance(value, (Layer, Layout)):
        if type(value) not in (*_LAYERS.values(), *_LAYOUTS.values()):
            name = type(value).__name__
            raise TypeError(
                f"JSON cannot hold a {name}, which is not one of structdrop's own classes; "
                "use the Plan object instead of to_dict()"
            )
        options = options_of(value) if isinstance(value, Layer) else dataclasses.asdict(value)  # type: ignore[call-overload]
        return {"class": type(value).__name__} | {key: as_data(each) for key, each in options.items()}
    if _is_list(value):
        return [int(each) for each in value]
    value = value.item() if hasattr(value, "item") else value  # NumPy's numbers
    return "inf" if value == math.inf else value
