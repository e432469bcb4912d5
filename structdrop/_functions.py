"""What the autograd Functions need in order to work under `torch.func`, and to be quick without it."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad

from ._backends import backend_for
from ._spec import PLAIN

transforming = torch._C._are_functorch_transforms_active


def is_ordinary(x: Tensor) -> bool:
    """Whether `x` is just its memory, and no mode, transform or tangent must see what is done with it."""
    return not (
        torch._C._dispatch_isTensorSubclassLike(x)
        or x.is_neg()
        or x._is_zerotensor()
        or type(x) not in PLAIN
        or transforming()
        or forward_ad._current_level >= 0
    )


def backend_of(x: Tensor) -> str | None:
    """Forward keeps this, so that backward runs where it did."""
    return backend_for(x) if type(x) in PLAIN else None


class Transformable(Function):
    """Subclasses have `forward`, `setup_context`, `backward` and `jvp`, and are called by `run`."""

    _quick: type[Function]

    def __init_subclass__(cls) -> None:
        """Make a twin with no `setup_context`.

        `torch.func` needs one, but torch then inspects the signature on each call, for longer than a small
        kernel takes.
        """

        def forward(ctx: Any, *inputs: Any) -> Any:
            output = cls.forward(*inputs)
            cls.setup_context(ctx, inputs, output)
            return output

        members = {"forward": forward, "backward": cls.backward, "jvp": cls.jvp}
        cls._quick = type(cls.__name__, (Function,), {name: staticmethod(f) for name, f in members.items()})

    @classmethod
    def run(cls, *inputs: Any) -> Any:
        return (cls if transforming() else cls._quick).apply(*inputs)

    @classmethod
    def vmap(cls, info: Any, in_dims: tuple[Any, ...], *inputs: Any) -> Any:
        """A call for each member. Folded into N, members would share a key and a "batch" scale."""
        pairs = list(zip(inputs, in_dims, strict=True))
        results = [
            cls.run(*(value.select(dim, i) if isinstance(dim, int) else value for value, dim in pairs))
            for i in range(info.batch_size)
        ]
        if isinstance(results[0], Tensor):
            return torch.stack(results), 0
        return tuple(torch.stack(each) for each in zip(*results, strict=True)), 0
