"""`attach`, `plan` and `detach`."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from .._core.checks import check_choice, check_flag, check_model, full_name
from .._core.torch_internals import forget_compiled_graphs, is_compiled
from .._layers.modules import Layer
from .._layers.rates import COPIED, UNUSED
from .._layers.vectors import expect_vectors_to_learn
from .changes import undo_changes
from .libraries import library_of
from .nodes import Node
from .planning.blocks import find_blocks, gives_predictions
from .planning.choices import Options, choose
from .planning.selection import Selectors
from .planning.wiring import Wiring
from .table import Plan, attached_plan, choices_in, row_for


def attach(
    model: nn.Module,
    layer: nn.Module | Plan | Mapping[str, Any],
    *,
    after: Selectors | None = None,
    where: str | None = None,
    exclude: Selectors = (),
    attention: bool = False,
    fuse: bool = True,
    replace: bool = True,
    by_depth: bool = False,
) -> list[str]:
    """Add a copy of `layer` to each residual branch of `model`, replacing the dropout that is there.

    Each place that gets a copy is a site. The copy gets its site's layout, and the padding mask if it needs
    one. Call `attach` before you create the optimizer and the schedule, and before `torch.compile` and DDP.
    Call it again to give other sites a different layer. `plan` shows what it would do.

    Args:
        model: any module. It is modified in place, and is left unchanged if an error is raised.
        layer: the structdrop layer to copy; or a `Plan` or its `to_dict()`, with no keyword arguments.
        after (class, str or list): the modules whose outputs get a layer, as classes, class names or name
            patterns. In a pattern, `*` matches one part of a dotted name and `**` any number of parts. By
            default, blocks are found from the model's structure. Pass `[]` to attach only to attention.
        where: `"branch"` puts the layer before each residual add, so the skip connection is never dropped.
            `"block"` puts it on the block's output, as in the papers. The default is `"branch"`, except for
            blocks with no residual branch, with `after`, and for `AttentionDropout`.
        exclude (class, str or list): modules to skip, along with their submodules, given as in `after`.
        attention: if `True`, also replace the dropout on the attention probabilities in the blocks that have
            a site. In training mode, their attention then runs `fused.attention`.
        fuse: if `True`, a block that ends with an add and a ReLU runs `fused.add_relu`, which gives the same
            results faster and keeps less in memory for the backward pass.
        replace: if `True`, turn off the model's own elementwise dropout at each site until `detach`. If
            `False`, both are applied. Other kinds of dropout, such as `DropPath`, are always kept.
        by_depth: if `True`, block `i` (from 1) of the `n` blocks that have a site gets the rate `p * i / n`.

    Returns:
        The names of the sites, as in `model.named_modules()`. Attention sites come last.

    Examples:
        >>> import torchvision
        >>> len(sd.attach(torchvision.models.resnet18(), sd.ProbDropBlock(0.1)))
        8
    """
    options = Options(after, where, exclude, attention, fuse, replace, by_depth)
    # Copying a tensor turns gradients off for a moment, and Ctrl-C just then would leave them so.
    with torch.set_grad_enabled(torch.is_grad_enabled()):
        wiring = _prepare(model, layer, options)
    names = [name for name, *_ in wiring.sites]
    wiring.changes.add(expect_vectors_to_learn, model)
    wiring.changes.add(UNUSED.update, {layer: COPIED} if isinstance(layer, Layer) else {})
    forget_compiled_graphs()
    wiring.changes.make(model)
    return names


def plan(
    model: nn.Module,
    layer: nn.Module | Plan | Mapping[str, Any] | None = None,
    *,
    after: Selectors | None = None,
    where: str | None = None,
    exclude: Selectors = (),
    attention: bool = False,
    fuse: bool = True,
    replace: bool = True,
    by_depth: bool = False,
) -> Plan:
    """Return what `attach` would do with these arguments, or what is attached now if `layer` is `None`.

    The model is not modified. Invalid arguments raise the same errors as in `attach`.

    See `attach` for `model`, `layer`, `after`, `where`, `exclude`, `attention`, `fuse`, `replace` and
    `by_depth`.

    Returns:
        A `Plan`, which prints as a table. It shows the rates that you set, not a schedule's current rates.

    Examples:
        >>> import torchvision
        >>> model = torchvision.models.resnet18()
        >>> branches = sd.plan(model, sd.DropBlock(0.1))
        >>> sd.attach(model, branches)[:2]
        ['layer1.0.bn2', 'layer1.1.bn2']
    """
    options = Options(after, where, exclude, attention, fuse, replace, by_depth)
    if layer is None:
        _check_no_options(options, "with no layer, plan describes what is attached")
        return attached_plan(check_model(model))
    with torch.random.fork_rng([]):
        return Plan(row_for(*site) for site in _prepare(model, layer, options).sites)


def detach(model: nn.Module) -> None:
    """Undo every call to `attach`, and turn the model's own dropout back on.

    The learned `weight` of each attached `AttentionDropout` is removed with its layer.

    Args:
        model: the model that was passed to `attach`. It is modified in place.

    Examples:
        >>> import torchvision
        >>> model = torchvision.models.resnet18()
        >>> sites = sd.attach(model, sd.Dropout(0.1))
        >>> sd.detach(model)
    """
    if not undo_changes(check_model(model)):
        raise ValueError(
            f"nothing is attached to this {type(model).__name__}; pass the model given to attach"
        )
    forget_compiled_graphs()


def _prepare(model: nn.Module, layer: Any, options: Options) -> Wiring:
    root = Node(check_model(model), library_of)
    _check_model(root)
    blocks = find_blocks(root)  # which also marks them, for sites that are named
    if isinstance(layer, (Plan, Mapping)):
        _check_no_options(options, "a plan has settled its sites")
        if not (choices := choices_in(layer)):
            raise ValueError("no site found: the plan is empty")
        for choice in choices:
            _check_layer(choice.layer)
    else:
        _check_layer(layer)
        if options.where is not None:
            check_choice("where", options.where, ("branch", "block"), ", or None")
        for name in ("attention", "fuse", "replace", "by_depth"):
            check_flag(name, getattr(options, name))
        choices = choose(root, blocks, layer, options)
    wiring = Wiring(root, choices, is_stored=not isinstance(layer, Layer), is_named=options.after is not None)
    for node in (root.by_name[name] for name, site, *_ in wiring.sites if site.at == "output"):
        if options.after is not None and gives_predictions(node):
            warnings.warn(
                f"site {node} ends the model, so the layer may drop its predictions (logits); "
                "leave it out with exclude=",
                stacklevel=3,
            )
    for node, dropout in wiring.unreplaced[:1]:
        warnings.warn(
            f"the model's own dropout stays at {len(wiring.unreplaced)} of the sites, such as {dropout} at "
            f"{node}, because its rate is used elsewhere too, or is not an attribute of a module; give each "
            "site an nn.Dropout of its own, or pass replace=False to keep both",
            stacklevel=3,
        )
    learns = any(weight.requires_grad for choice in choices for weight in choice.layer.parameters())
    if learns and any(isinstance(each, nn.parallel.DistributedDataParallel) for each in model.modules()):
        raise ValueError("DDP would never average the new layer vectors; attach before wrapping the model")
    return wiring


def _check_no_options(options: Options, why: str) -> None:
    for name, default in Options._field_defaults.items():
        if getattr(options, name) != default:
            raise TypeError(f"{why}; leave out {name}=")


def _check_layer(layer: object) -> None:
    if not isinstance(layer, Layer):
        given = f"the class {layer.__name__}" if isinstance(layer, type) else f"a {full_name(type(layer))}"
        raise TypeError(f"layer is {given}; pass a structdrop layer, such as structdrop.DropBlock(0.1)")
    if layer.inplace:
        raise ValueError("inplace=True would overwrite outputs that backward needs; pass inplace=False")


def _check_model(root: Node) -> None:
    for library in {node.library for node in root.downwards}:
        library.check_version()
    for node in root.downwards:
        if isinstance(node.module, torch.jit.ScriptModule):
            raise ValueError(f"{node} is TorchScript, which runs no hooks; attach to the original model")
        if is_compiled(node.module):
            raise ValueError(f"{node} is compiled, and would ignore new layers; attach before torch.compile")
