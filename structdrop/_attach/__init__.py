"""Puts copies of a layer into a model, and takes them out again. Start at `entry`.

`planning/` decides everything and changes nothing. `install` then makes the changes, all or none of them.
`runtime/` is what runs with the model, and `tail/` fuses a layer with a block's last add and ReLU.
`libraries/` has a file for each library, and no other file knows of one.
"""

from .entry import attach, detach, plan
from .planning.table import Plan
from .runtime.hooks import unpickle

__all__ = ["Plan", "attach", "detach", "plan", "unpickle"]
