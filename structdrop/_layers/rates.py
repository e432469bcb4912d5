"""Reads and moves the rate of any dropout layer, and remembers the one that the user set."""

from numbers import Real
from weakref import WeakKeyDictionary

from torch import nn

from .._core.checks import check_p

# While a schedule holds a layer away from the user's rate, this attribute is the pair (the user's rate, the
# schedule's). It is on the layer, so that it goes into copies and pickles. A tuple unpickles anywhere.
MEMORY = "_structdrop_rates"

# The attribute in which a module lists those that `attach` set: each as `(original,)`, or `()` if new.
ORIGINALS = "_structdrop_changes"

# The layers that no model runs, so that scheduling them is a mistake. Each has one of the two reasons.
UNUSED: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()
COPIED = "a layer that was passed to attach, which runs only copies of it; make the schedule on the model"
DETACHED = "layers that detach has taken out of the model; make a new schedule after attach"


def is_replaced(layer: nn.Module) -> bool:
    """Whether it is a model's own dropout that `attach` has turned off."""
    return not {"p", "_p"}.isdisjoint(vars(layer).get(ORIGINALS, ()))


def rate_name(layer: nn.Module) -> str:
    """The attribute that holds a layer's rate."""
    for name in ("p", "drop_prob"):
        if isinstance(getattr(layer, name, None), Real):
            return name
    raise TypeError(
        f"{type(layer).__name__} has no numeric attribute p or drop_prob to schedule; "
        "use a layer that has one"
    )


def users_rate(layer: nn.Module) -> float:
    """The rate that the layer was last given by anything but a schedule."""
    present = check_p(getattr(layer, rate_name(layer)))
    users, scheduled = vars(layer).get(MEMORY, (present, present))
    return users if present == scheduled else present


def move_rate(layer: nn.Module, rate: float, users: float) -> None:
    """Set the rate as a schedule does, so that `users_rate` goes on giving `users`."""
    name = rate_name(layer)
    if getattr(layer, name) != rate:
        setattr(layer, name, rate)
    if rate == users:
        vars(layer).pop(MEMORY, None)
    else:
        vars(layer)[MEMORY] = (users, rate)


def restore_rates(model: nn.Module) -> None:
    """Put every rate that a schedule has moved back to the user's."""
    for layer in model.modules():
        if MEMORY in vars(layer):
            rate = users_rate(layer)
            move_rate(layer, rate, users=rate)
