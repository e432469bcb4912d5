"""Makes a plan's changes, all or none of them; and undoes them."""

from torch import nn

from .._layers.modules import Layer
from .._layers.rates import COPIED, DETACHED, UNUSED
from .._layers.vectors import expect_vectors_to_learn
from .changes import Changes
from .runtime.hooks import ORIGINALS, left_on, take_off
from .runtime.site import sites_on
from .runtime.site_guard import SiteGuard, descend


def install(model: nn.Module, changes: Changes, given: object) -> None:
    """After any error, Ctrl-C included, each module has the attributes, children and hooks that it had."""
    tables = []
    for module in model.modules():
        own = vars(module)
        tables += [own, *(own[name] for name in own if name == "_modules" or name.startswith("_forward_"))]
    before = [(table, table.copy()) for table in tables if isinstance(table, dict)]
    try:
        for step in changes.steps:
            step()
        expect_vectors_to_learn(model)
        UNUSED.update({given: COPIED} if isinstance(given, Layer) else {})
    except BaseException:
        for table, entries in before:
            table.clear()
            table.update(entries)
        raise


def uninstall(model: nn.Module) -> bool:
    """Returns whether there was anything to undo."""
    before = set(model.modules())
    changed = [module for module in model.modules() if ORIGINALS in vars(module) or left_on(module)]
    for module in changed:
        kept = [pair for each in left_on(module) if isinstance(each, SiteGuard) for pair in each.sites]
        for path, site in [*kept, *(("", site) for site in sites_on(module))]:
            site.is_detached = True
            # A tool that replaced the site's module may have moved the layer to the new one.
            host, _, name = f"{path}.{site.path}".strip(".").rpartition(".")
            if isinstance(descend(descend(module, host), name), Layer):
                delattr(descend(module, host), name)
    for module in changed:
        take_off(module)
    UNUSED.update(dict.fromkeys(before - set(model.modules()), DETACHED))
    return bool(changed)
