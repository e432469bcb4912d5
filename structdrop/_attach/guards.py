"""Hooks that look out for what can be seen only when the model runs."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._core.torch_internals import is_compiled
from .arguments import Args, Argument, Kwargs, may_attend

LEAK = (
    "{layer} looks at every token, so it would leak later tokens to earlier ones in {where}, which is "
    "causal; use DropBlock, BatchDropBlock or Dropout"
)


@dataclass(eq=False)
class CausalGuard:
    """A forward pre-hook that refuses a causal call while the layer is on."""

    layer: nn.Module
    flag: Argument
    mask: Argument | None

    def __call__(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        if self.layer.training and (
            self.flag.read(args, kwargs) is True or self._hides_the_future(args, kwargs)
        ):
            where = f"this call of {type(module).__name__}"
            raise ValueError(LEAK.format(layer=type(self.layer).__name__, where=where))

    def _hides_the_future(self, args: Args, kwargs: Kwargs) -> bool:
        mask = self.mask.read(args, kwargs) if self.mask else None
        if self.mask is None or not isinstance(mask, Tensor) or not can_look():
            return False
        if mask.dim() < (3 if self.mask.name == "attention_mask" else 2) or mask.shape[-2] < 2:
            return False  # it is padding alone
        # torch.nn marks what is hidden, and the others what is allowed.
        allowed = ~mask if mask.dtype == torch.bool and self.mask.name == "src_mask" else may_attend(mask)
        real = allowed.diagonal(dim1=-2, dim2=-1)
        allowed = allowed[..., : real.shape[-1], : real.shape[-1]] & real[..., None]
        return bool(allowed.tril(-1).any() & ~allowed.triu(1).any())


@dataclass(eq=False)
class RollCall:
    """A forward hook that warns of a site inside the module that its first call in training left out."""

    site: Any
    done: bool = False

    def __call__(self, module: nn.Module, args: Args, kwargs: Kwargs, output: Any) -> None:
        if torch.compiler.is_compiling() or self.done or not module.training:
            return
        self.done = True
        # Compiled code keeps no record of having run.
        if not self.site.has_run and not any(is_compiled(each) for each in module.modules()):
            warnings.warn(
                f"site {self.site.name!r} dropped nothing, since {type(module).__name__} did not call it; "
                "if it never does, name another module in after=",
                stacklevel=1,
            )


def can_look() -> bool:
    """Whether Python may branch on a tensor's values."""
    if torch.compiler.is_compiling():
        return False
    return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
