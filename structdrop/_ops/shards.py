"""Runs an operation on each rank's part of a `DTensor`.

torch's `DTensor` takes a second to import, so this file is imported only once there is one.
"""

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .._core.layouts import real_tokens
from .._core.torch_internals import whole
from .draw import DrawSettings, new_draw

# 2**64 over the golden ratio. Its multiples differ in both halves of a key.
_SPREAD = 0x9E3779B97F4A7C15


class Shards:
    """The parts in which the ranks work on `x`.

    It stays sharded on the `independent` axes, along which no output needs another's input. Its other shards
    are gathered, and its partial sums are added up.
    """

    def __init__(self, x: Any, independent: Container[int]) -> None:
        self._mesh = x.device_mesh
        if self._mesh.get_coordinate() is None:
            raise ValueError(
                "this rank is not in the DTensor's mesh; call the layer only on ranks in the mesh"
            )
        self._output_placements = [Replicate() if each.is_partial() else each for each in x.placements]
        axes = [each.dim % x.dim() if type(each) is Shard else None for each in x.placements]
        # For each dimension of the mesh, the axis that it shards, or None if its ranks are replicas.
        self._axes = [axis if axis is not None and axis in independent else None for axis in axes]

    def count(self, axis: int) -> int:
        """Into how many parts the axis is cut."""
        count = 1
        for dim, each in enumerate(self._axes):
            count *= self._mesh.size(dim) if each == axis else 1
        return count

    def local(self, x: Any, axes: Container[int] | None = None) -> Tensor:
        """This rank's part of an operand. An ordinary tensor is taken to be replicated.

        `axes` are those that it has in common with the first operand, by default all. Shards of any other
        use the whole of it, so its gradient is their sum.
        """
        if not isinstance(x, DTensor):
            x = DTensor.from_local(x, self._mesh, [Replicate()] * len(self._axes), run_check=False)
        own = [axis if axes is None or axis in axes else None for axis in self._axes]
        gradient = [_placement(a) if a == b else Partial() for a, b in zip(own, self._axes, strict=True)]
        return x.redistribute(self._mesh, [_placement(a) for a in own]).to_local(grad_placements=gradient)

    def local_padding(self, attention_mask: Any, axes: Container[int]) -> Tensor | None:
        """`local`, of an attention mask. That is checked as a whole, since a shard may be all padding."""
        return None if attention_mask is None else self.local(real_tokens(whole(attention_mask)), axes)

    def local_weight(self, weight: Tensor) -> Tensor:
        """All of it. Replicas take the first one's values, since other seeds may have initialised theirs."""
        local = self.local(weight, [])
        if isinstance(weight, DTensor):
            return local
        ranks = [self._mesh.get_local_rank(dim) for dim, axis in enumerate(self._axes) if axis is None]
        return self._over_replicas("sum", weight.detach() * (sum(ranks) == 0)) + (local - local.detach())

    def local_settings(self, settings: DrawSettings, local: Tensor) -> DrawSettings:
        """With a key that this rank has in common with its replicas, and with no other shard.

        Every rank draws one, as an unsharded layer does, and replicas take the largest of theirs. So
        generators stay in step, and a checkpoint, which restores each rank's, gets the same key again.
        """
        if settings.is_off():
            return settings
        key = self._over_replicas("max", new_draw(local, settings).key)
        shard = 0
        for dim, axis in enumerate(self._axes):
            if axis is not None:
                shard = shard * self._mesh.size(dim) + self._mesh.get_local_rank(dim)
        return settings._replace(key=key ^ (shard * _SPREAD % 2**63))

    def joined(self, local: Tensor, shape: tuple[int, ...]) -> DTensor:
        """The tensor of that shape whose parts are each rank's `local`."""
        # Shards may differ in length, so torch must be told the whole's shape and strides.
        stride = torch.empty_permuted(shape, local.dim_order(), device="meta").stride()
        placements = [_placement(axis) for axis in self._axes]
        return DTensor.from_local(
            local, self._mesh, placements, run_check=False, shape=torch.Size(shape), stride=stride
        )

    def output(self, local: Tensor, shape: tuple[int, ...]) -> Tensor:
        """The same, sharded as the first operand was."""
        return self.joined(local, shape).redistribute(self._mesh, self._output_placements)

    def _over_replicas(self, reduction: str, x: Tensor) -> Tensor:
        placements = [Partial(reduction) if axis is None else Replicate() for axis in self._axes]
        return DTensor.from_local(x, self._mesh, placements, run_check=False).full_tensor()


def _placement(axis: int | None) -> Placement:
    return Replicate() if axis is None else Shard(axis)
