"""`attach` and `detach`."""

import warnings
from collections.abc import Iterable

import torch
from torch import nn

from .._core.checks import check_flag, check_model, full_name
from .._core.torch_internals import is_compiled
from .._layers.modules import Layer
from . import changes
from .causality import check_causality
from .discovery import find_blocks, gives_predictions
from .libraries import check_transformers_version, libraries
from .places import Place
from .selection import Selector, distinct, list_repeated, select, select_attention
from .wiring import Wiring


def attach(
    model: nn.Module,
    layer: nn.Module,
    *,
    after: Selector | Iterable[Selector] | None = None,
    attention: bool = False,
    fuse: bool = True,
) -> list[str]:
    """Run a copy of `layer` after each block of `model`, which is changed in place.

    Each copy gets its site's layout and padding mask. Call it again to give other sites another layer. Attach
    before making the optimizer and the schedule, and before `torch.compile` and DDP. After an error the model
    is as it was.

    Args:
        model: any model. Its blocks are found from its structure, unless `after` is given.
        layer: a structdrop layer. It is only copied.
        after: the sites: a module class, a class's name, a name pattern, or a list of those. In a
            pattern, `*` stands for one part of a dotted name and `**` for any number of parts. `[]` is for
            attention alone.
        attention: also replace the dropout on the attention probabilities, in the blocks that have a site.
            In training they then run `sd.fused.attention`.
        fuse: in a block that ends in an add and a ReLU, run those and the layer as `sd.fused.add_relu`, which
            is faster and keeps less for backward. Results are the same. `print(model)` shows where it does.

    Returns:
        The sites' names, as in `model.named_modules()`. Those of attention come last.

    Example:
        >>> import torchvision
        >>> len(sd.attach(torchvision.models.resnet18(), sd.ProbDropBlock(0.1)))
        8
    """
    _check_layer(layer)
    assert isinstance(layer, Layer)
    _check_model(model, layer)
    check_flag("attention", attention)
    check_flag("fuse", fuse)
    root = Place(model)
    sites = _find_sites(root, after, layer)
    if not sites and not attention:
        raise ValueError("no site found: after= is empty; name a module in it, or pass attention=True")
    blocks = select_attention(root, sites) if attention else []
    check_causality(root, sites or blocks, layer)
    with changes.all_or_nothing(model):
        wiring = Wiring(root, layer, fuse)
        wiring.add_after(sites)
        names = [site.name for site in sites] + [wiring.add_to_attention(block) for block in blocks]
        _warn(model, layer, sites)
    return names


def detach(model: nn.Module) -> None:
    """Undo every `attach`. Learned layer vectors go with their layers.

    Args:
        model: the model that was given to `attach`. It is changed in place.

    Example:
        >>> import torchvision
        >>> model = torchvision.models.resnet18()
        >>> sites = sd.attach(model, sd.Dropout(0.1))
        >>> sd.detach(model)
    """
    if not changes.undo_all(check_model(model)):
        raise ValueError(
            f"nothing is attached to this {type(model).__name__}; pass the model given to attach"
        )


def _find_sites(root: Place, after: Selector | Iterable[Selector] | None, layer: Layer) -> list[Place]:
    found = find_blocks(root)  # which also marks the blocks, for sites that `after` names
    if after is not None:
        return select(root, after)
    if not found:
        check_causality(root, [root], layer)  # the better advice, since no after= would help
        raise ValueError(
            f"no site found: {root} has no block that attach knows; "
            "pass after=, with the class or the names of its blocks" + list_repeated(root)
        )
    return distinct(found)


def _warn(model: nn.Module, layer: Layer, sites: list[Place]) -> None:
    for site in sites:
        if gives_predictions(site):
            warnings.warn(
                f"site {site} ends the model, so the layer may drop its predictions (logits); "
                "leave it out of after=",
                stacklevel=3,
            )
    if _learns(layer) and hasattr(model, "peft_config"):
        warnings.warn(
            "peft will leave the layer vectors out of the adapter that it saves; attach before "
            "get_peft_model, and pass modules_to_save=['structdrop'] in its config",
            stacklevel=3,
        )


def _learns(layer: Layer) -> bool:
    return any(weight.requires_grad for weight in layer.parameters())


def _check_layer(layer: object) -> None:
    if not isinstance(layer, Layer):
        given = f"the class {layer.__name__}" if isinstance(layer, type) else f"a {full_name(type(layer))}"
        raise TypeError(f"layer is {given}; pass a structdrop layer, such as structdrop.DropBlock(0.1)")
    if layer.inplace:
        raise ValueError("inplace=True would overwrite outputs that backward needs; pass inplace=False")


def _check_model(model: nn.Module, layer: Layer) -> None:
    check_model(model)
    if any("transformers" in libraries(module) for module in model.modules()):
        check_transformers_version()
    for name, module in model.named_modules():
        where = repr(name) if name else "the model"
        if isinstance(module, torch.jit.ScriptModule):
            raise ValueError(f"{where} is TorchScript, which runs no hooks; attach to the original model")
        if is_compiled(module):
            raise ValueError(f"{where} is compiled, and would ignore new layers; attach before torch.compile")
        if _learns(layer) and isinstance(module, nn.parallel.DistributedDataParallel):
            raise ValueError(
                "DDP would never average the new layer vectors; attach before wrapping the model"
            )
