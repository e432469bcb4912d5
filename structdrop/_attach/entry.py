"""`attach` and `detach`."""

from collections.abc import Iterable

import torch
from torch import nn

from .._checks import check_flag, check_model, full_name
from .._modules import Layer
from . import changes
from .causality import check_causality
from .fitting import check_hidden_size
from .places import Place
from .selection import Selector, select, select_attention
from .wiring import Wiring


def attach(
    model: nn.Module,
    layer: nn.Module,
    *,
    after: Selector | Iterable[Selector] | None = None,
    attention: bool = False,
) -> list[str]:
    """Run a copy of `layer` after each residual block or encoder layer of `model`, which is changed in place.

    Each copy gets its site's layout and the model's padding mask. Attach before making the optimizer and
    the schedule, and before `torch.compile` and DDP. After an error the model is as it was.

    Args:
        model: a model of a known family, or any model if `after` is given.
        layer: a structdrop layer. It is only copied.
        after: the sites: a module class, a name pattern, or a list of those. In a pattern, `*` stands for
            one part of a dotted name and `**` for any number of parts. `[]` is for attention alone.
        attention: also replace the dropout on the attention probabilities, in the blocks that have a site.
            This gives up fused attention in training.

    Returns:
        The sites' names, as in `model.named_modules()`. Those of attention come last.
    """
    _check_layer(layer)
    assert isinstance(layer, Layer)
    _check_model(model, layer)
    check_flag("attention", attention)
    root = Place(model)
    if after is None and not any(place.family for place in root.downwards()):
        check_causality(root, layer)  # the better advice, since no after= would help
    sites = select(root, after)
    if not sites and not attention:
        raise ValueError("no site found: after= is empty; name a module in it, or pass attention=True")
    blocks = select_attention(root, sites) if attention else []
    wiring = Wiring(root, layer)
    ends = [wiring.end_of(site) for site in sites]
    check_hidden_size(layer, ends)
    try:
        for end in ends:
            wiring.add_after(end)
        return [site.name for site in sites] + [wiring.add_to_attention(block) for block in blocks]
    except BaseException:
        _undo(model)
        raise


def detach(model: nn.Module) -> None:
    """Undo `attach`. Learned layer vectors go with their layers."""
    if not _undo(check_model(model)):
        raise ValueError(
            f"nothing is attached to this {type(model).__name__}; pass the model given to attach"
        )


def _undo(model: nn.Module) -> bool:
    changed = [module for module in model.modules() if changes.is_changed(module)]
    for module in changed:
        changes.undo(module)
    return bool(changed)


def _check_layer(layer: object) -> None:
    if not isinstance(layer, Layer):
        given = f"the class {layer.__name__}" if isinstance(layer, type) else f"a {full_name(type(layer))}"
        raise TypeError(f"layer is {given}; pass a structdrop layer, such as structdrop.DropBlock(0.1)")
    if layer.inplace:
        raise ValueError("inplace=True would overwrite outputs that backward needs; pass inplace=False")


def _check_model(model: nn.Module, layer: Layer) -> None:
    check_model(model)
    learns = any(weight.requires_grad for weight in layer.parameters())
    for name, module in model.named_modules():
        where = repr(name) if name else "the model"
        if changes.is_changed(module):
            raise ValueError(f"a layer is already attached, at {where}; call detach(model) first")
        if isinstance(module, torch.jit.ScriptModule):
            raise ValueError(f"{where} is TorchScript, which runs no hooks; attach to the original model")
        if hasattr(module, "_orig_mod") or module._compiled_call_impl is not None:
            raise ValueError(f"{where} is compiled, and would ignore new layers; attach before torch.compile")
        if learns and isinstance(module, nn.parallel.DistributedDataParallel):
            raise ValueError(
                "DDP would never average the new layer vectors; attach before wrapping the model"
            )
