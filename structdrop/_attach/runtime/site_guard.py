"""Checks, as the model trains, that its sites are still there and do what the plan says."""

import sys
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..._core.torch_internals import is_compiled, remove_forward_hooks
from ..._layers.modules import Layer
from .calls import is_traced
from .first_call import FirstCall, running_call
from .hooks import Stored, replace
from .site import OutputSite, Site, first_tensor, sites_on


@dataclass(eq=False)
class SiteGuard(Stored):
    """The hooks of a module that holds sites. Other tools may swap or wrap those sites' modules."""

    sites: list[tuple[str, Site]]  # each with the path from this module to its own
    expected: list[Site]  # those that each call should run
    like_heads: list[OutputSite]  # sites of attach's own choice, whose output may be the predictions
    is_new: bool = False  # whether its module has yet to run eagerly in training

    def put_on(self, module: nn.Module) -> None:
        if self.sites:
            module.register_forward_pre_hook(self.before)
        module.register_forward_pre_hook(self.start)
        module.register_forward_hook(self.after, always_call=True)

    def before(self, module: nn.Module, *call: Any) -> None:
        """A forward pre-hook."""
        if not module.training:
            return
        for path, site in self.sites:
            found = descend(module, path)  # a module that is gone needs no site
            if found is not None and not site.is_on(found) and not site.is_detached:
                _mend(site, found)

    def start(self, module: nn.Module, args: Any) -> None:
        """A forward pre-hook. The outermost guard follows the call for all."""
        if torch.compiler.is_compiling() or not module.training or is_traced(args, {}):
            return
        if not running_call() and self.is_new and not any(map(is_compiled, module.modules())):
            FirstCall(self).start(sys._getframe(1))

    def after(self, module: nn.Module, args: Any, *rest: Any) -> None:
        """A forward hook, which also runs after an error. It compares the plan with the first call."""
        if torch.compiler.is_compiling():
            return
        call, output = running_call(), first_tensor(rest[-1])
        if is_its_own := call is not None and call.owner is self:
            call.stop()
        has_failed = rest[-1] is None and sys.exc_info()[0] is not None
        if not module.training or has_failed or isinstance(output, torch.fx.Proxy):
            return
        if call and is_its_own:
            call.check(rest[-1])
            self._check_none_is_bypassed(module, call.modules)
        for head in self.like_heads:
            if head.seen and head.seen[0] == getattr(output, "shape", None) and not head.is_detached:
                raise ValueError(
                    f"site {head.name!r} ends the model, so its layer drops the predictions (logits); "
                    f"call detach(model), and attach again with exclude={head.name!r}"
                )
        idle = [site for site in self.expected if not site.has_run and not site.is_detached]
        self.expected, self.like_heads, self.is_new = [], [], False
        remove_forward_hooks(module, lambda hook: hook in (self.start, self.after))  # a hook slows every call
        # Compiled code keeps no record of having run.
        for site in idle if idle and not any(map(is_compiled, module.modules())) else ():
            warnings.warn(
                f"site {site.name!r} dropped nothing, since {type(module).__name__} did not call it; "
                "if it never does, leave it out with exclude=",
                stacklevel=1,
            )

    def _check_none_is_bypassed(self, module: nn.Module, running: set[int]) -> None:
        for path, site in self.sites:
            found = descend(module, path)
            is_idle = isinstance(site, OutputSite) and not site.has_run and id(found) in running
            if is_idle and site in sites_on(found) and getattr(descend(found, site.path), "training", False):
                raise RuntimeError(
                    f"site {site.name!r} dropped nothing, since its module ran without its hooks; call it as "
                    "module(x) and not as module.forward(x), or leave it out with exclude="
                )


def descend(module: Any, path: str) -> Any:
    """`get_submodule`, but quicker, and None if there is no such module."""
    for name in path.split(".") if path else ():
        module = module._modules.get(name) if module is not None else None
    return module


def _mend(site: Site, module: nn.Module) -> None:
    """Put the site on the module that now stands in the place of its own, or raise."""
    paths = [site.path, site.path.partition(".")[2]]
    wrapped = [(name, inner) for name, inner in module.named_modules() if name and site.is_on(inner)]
    if sum((each.name, each.at) == (site.name, site.at) for _, m in wrapped for each in sites_on(m)) > 1:
        return site.note_run()  # a wrapper runs either the module or a copy of it, and each has the site
    if wrapped:
        name, inner = wrapped[0]
        # A wrapper with weights of its own, such as an adapter, adds to the output. Others hand it on.
        adds = "." not in name and len(list(module.parameters())) > len(list(inner.parameters()))
        if not adds or not isinstance(site, OutputSite):
            return
        paths = [f"{name}.{site.path}"]
    path = next((path for path in paths if path and isinstance(descend(module, path), Layer)), None)
    if path is None or torch.compiler.is_compiling():
        raise RuntimeError(
            f"the module of site {site.name!r} has been replaced since attach, so nothing would be dropped "
            "there; call detach(model), and attach again after the tool that replaced it"
        )
    for _, inner in wrapped[:1]:
        remove_forward_hooks(inner, lambda hook: hook is site)
    site.path = path
    if "." not in path:
        replace(module, path, descend(module, path))  # so that `detach` finds the layer
    site.put_on(module)
