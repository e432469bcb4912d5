"""Puts copies of a layer into a model, and takes them out again. Start at `entry`.

`planning/` decides everything and changes nothing: it writes down `changes`, and a `table` for the user.
The changes are then made, all or none of them.
`runtime/` is what runs with the model, and `tail/` fuses a layer with a block's last add and ReLU.
`libraries/` has a file for each library, and no other file knows of one.
"""

from .entry import attach, detach, plan
from .runtime.attention import forward_of
from .runtime.hooks import unpickle
from .table import Plan, attached_sites

__all__ = ["Plan", "attach", "attached_sites", "detach", "forward_of", "plan", "unpickle"]
