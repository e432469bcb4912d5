"""`plan` and `attach` run blocks on trial. Whatever such a run writes outside the block is taken back."""

import functools
import random
import sys
import threading
from collections import defaultdict, deque
from contextvars import ContextVar
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import structdrop as sd
from tests import attach_models as m
from tests.attach_models import WIDTH

LOSSES = []
LATEST = None

# The paper's form is also tried on real tensors.
LAYERS = pytest.mark.parametrize(
    "layer", [sd.ProbDropBlock(0.0), sd.ProbDropBlock(0.0, causal=False)], ids=["default", "papers"]
)


class Block(m.Mixer):
    """It hands an auxiliary loss to `record`."""

    def __init__(self, **attributes):
        super().__init__()
        vars(self).update(attributes)

    def forward(self, x):
        y = self.feed(self.mix(self.norm(x)).roll(1, 1))
        self.record(y.square().mean())
        return x + y


@dataclass(slots=True)
class Slotted:
    losses: tuple = ()

    def add(self, loss):
        self.losses += (loss,)


class Tracker:
    def __init__(self):
        self.by_kind = defaultdict(list)

    def __call__(self, loss):
        self.by_kind["balance"].append(loss)


def in_a_global_list():
    LOSSES.clear()
    return lambda loss: LOSSES.append(loss), lambda: LOSSES


def in_a_global_name():
    def record(loss):
        global LATEST
        LATEST = (*LATEST, loss)

    globals()["LATEST"] = ()
    return record, lambda: LATEST


def through_a_python_module():
    module = sys.modules[__name__]
    LOSSES.clear()
    return lambda loss: module.LOSSES.append(loss), lambda: LOSSES


def in_a_closure():
    losses = ()

    def record(loss):
        nonlocal losses
        losses += (loss,)

    return record, lambda: losses


def in_a_default_argument():
    losses = []
    return lambda loss, into=losses: into.append(loss), lambda: losses


def in_a_deque():
    losses = deque()
    return functools.partial(deque.append, losses), lambda: losses


def through_a_bound_method():
    losses = []
    return losses.append, lambda: losses


def in_a_namespace():
    state = SimpleNamespace(inner={"losses": []})
    return lambda loss: state.inner["losses"].append(loss), lambda: state.inner["losses"]


def on_this_thread():
    state = threading.local()
    state.losses = []
    return lambda loss: state.losses.append(loss), lambda: state.losses


def in_slots():
    state = Slotted()
    return state.add, lambda: state.losses


def in_a_tracker():
    tracker = Tracker()
    return tracker, lambda: tracker.by_kind["balance"]


def in_another_module():
    other = nn.Module()
    other.losses = []
    return lambda loss: other.losses.append(loss), lambda: other.losses


@LAYERS
@pytest.mark.parametrize(
    "store",
    [
        in_a_global_list,
        in_a_global_name,
        through_a_python_module,
        in_a_closure,
        in_a_default_argument,
        in_a_deque,
        through_a_bound_method,
        in_a_namespace,
        on_this_thread,
        in_slots,
        in_a_tracker,
        in_another_module,
    ],
)
def test_auxiliary_losses_are_those_of_real_calls(store, layer):
    record, losses = store()
    model = nn.Sequential(Block(record=record), Block(record=record))
    sd.plan(model, layer)
    assert sd.attach(model, layer) == ["0.feed", "1.feed"]
    assert not losses()
    model(m.tokens())
    assert len(losses()) == 2
    sum(losses()).backward()
    assert all(weight.grad.any() for weight in model.parameters())


@LAYERS
@pytest.mark.parametrize("where", ["class", "class's dict", "lru_cache"])
def test_a_table_that_is_filled_on_first_use(where, layer):
    class Rotary(m.Mixer):
        table, tables = None, {}

        def forward(self, x):
            if where == "class":
                if Rotary.table is None:
                    type(self).table = torch.ones_like(x[0]).cumsum(0)
                table = self.table
            elif where == "class's dict":
                table = self.tables.setdefault("cos", torch.ones_like(x[0]).cumsum(0))
            else:
                latest[:] = [x]
                table = first_table()
            return x + self.feed(self.mix(x * table).roll(1, 1))

    @functools.lru_cache(maxsize=4)
    def first_table():
        return torch.ones_like(latest[0][0]).cumsum(0)

    model, latest = nn.Sequential(Rotary(), Rotary()), []
    sd.attach(model, layer)
    assert (Rotary.table, Rotary.tables, first_table.cache_info().currsize) == (None, {}, 0)
    output = model(m.tokens())
    sd.detach(model)
    assert torch.equal(output, model(m.tokens()))


@LAYERS
def test_statistics_and_pythons_generator_stay(layer):
    steps, norm = torch.zeros(()), nn.BatchNorm1d(WIDTH)

    def record(loss):
        steps.add_(random.random())
        norm(torch.randn(4, WIDTH))

    generator = random.getstate()
    assert len(sd.plan(nn.Sequential(Block(record=record), Block(record=record)), layer)) == 2
    assert (steps, norm.num_batches_tracked, random.getstate()) == (0, 0, generator)


def test_a_block_may_name_an_object_whose_attributes_are_read_only():
    kind = list[torch.Tensor]

    def record(loss):
        return kind([loss])

    model = nn.Sequential(Block(record=record), Block(record=record))
    assert sd.plan(model, sd.DropBlock()).sites == ["0.feed", "1.feed"]


@pytest.mark.parametrize(
    "use",
    [
        float,
        bool,
        len,
        lambda loss: torch.stack([loss]),
        lambda loss: loss.backward(),
        lambda loss: torch.ones(()) + loss,
        lambda loss: 0 + loss,
    ],
)
def test_a_stand_in_that_is_out_of_reach_raises_when_used(use):
    latest = ContextVar("latest")
    sd.plan(nn.Sequential(Block(record=latest.set), Block(record=latest.set)), sd.DropBlock())
    with pytest.raises(RuntimeError, match=r"stand-in that '1' \(Block\) stored"):
        use(latest.get())


@LAYERS
def test_an_actnorm_is_not_initialised_by_a_trial(layer):
    class Flow(nn.Module):
        def __init__(self):
            super().__init__()
            self.shift, self.is_set = nn.Parameter(torch.ones(8, 1, 1)), False
            self.first, self.second, norm = nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)
            self.norm, self.normalise = norm, lambda x: norm(x) * random.random()

        def forward(self, x):
            if not self.is_set:
                self.shift.data.copy_(x.mean())
                self.is_set = True
            return x + self.second(self.normalise(self.first(nn.functional.pad(x - self.shift, [1] * 4))))

    model, generator = nn.Sequential(Flow(), Flow()), random.getstate()
    before = {key: value.clone() for key, value in model.state_dict().items()}
    assert sd.plan(model, layer).sites == ["0.second", "1.second"]
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert (model[0].is_set, random.getstate()) == (False, generator)
