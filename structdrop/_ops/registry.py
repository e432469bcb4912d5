"""What makes an operation known to torch: as an operator to compilers, and as a Function to `torch.func`.

There are three ways into an operation. An ordinary eager call takes a plain Function straight to the kernels,
since an operator costs more than a small kernel does. Other eager calls take a `Transformable` over the
operator, because a registered derivative gives silent zeros under `jvp`. Compiled graphs call the operator.

Exported programs name the operators, so a schema is never removed, and only gains keywords with defaults. All
are pure: the key is an input. One that drew its own would be merged with its twin by `torch.compile`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._backends import backend_for
from .._core.torch_internals import PLAIN, is_transforming

_library = torch.library.Library("structdrop", "DEF")


def define(schema: str, real: Callable[..., Any], fake: Callable[..., Any], any_strides: bool = False) -> Any:
    """An operator that runs `real`. For tracers, `fake` only allocates.

    With `any_strides`, Inductor may pass each tensor as it has laid it out, and the two functions must give
    the same strides for all such inputs. Otherwise it restores eager mode's strides, which would transpose
    every site of an NCHW model that it runs in channels_last.
    """

    def on_plain_tensors(*arguments: Any, **keywords: Any) -> Any:
        return real(*map(_plain, arguments), **keywords)

    name = _library.define(schema, tags=(torch.Tag.flexible_layout,) if any_strides else ())
    _library.impl(name, on_plain_tensors, "CompositeExplicitAutograd")
    torch.library.register_fake(f"structdrop::{name}", fake)
    return getattr(torch.ops.structdrop, name).default


def _plain(argument: Any) -> Any:
    """A subclass may override any method, as MONAI's does `new_empty`. It gets to wrap the results itself."""
    if isinstance(argument, Tensor) and type(argument) not in PLAIN:
        return argument.as_subclass(Tensor)
    return argument


def define_composite(schema: str, steps: Callable[..., Any]) -> None:
    """An operator that is made of others, and has their derivatives."""
    _library.impl(_library.define(schema), steps, "CompositeImplicitAutograd")


def backend_of(x: Tensor) -> str | None:
    """Forward keeps this, so that backward runs where it did. A tracer's tensor leaves it open."""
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
        return (cls if is_transforming() else cls._quick).apply(*inputs)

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
