"""Neither the benchmarks' measure of memory nor the largest tests hold on to any."""

import gc
import weakref

import filelock
import pytest
import torch
from torch import nn

from bench.memory import is_not_among, saved_bytes
from tests.support.memory import taking_turns
from tests.support.targets import needs_gpu


def test_saved_bytes_counts_each_storage_once():
    x, weight = torch.ones(100, requires_grad=True), torch.ones(100, requires_grad=True)

    def call():
        y = (x * weight).exp()  # saves x, the weight, and y
        return y * y[:1]  # saves y and a view of it

    assert saved_bytes(call) == 3 * 400
    assert saved_bytes(call, is_not_among([weight])) == 2 * 400


def test_nothing_outlives_saved_bytes():
    """A ReLU saves its own output, which is how a pack hook can tie a graph into a knot."""
    model, outputs = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4), nn.ReLU()), []
    for module in model:
        module.register_forward_hook(lambda _, args, y: outputs.append(weakref.ref(y.untyped_storage())))
    assert saved_bytes(lambda: model(torch.ones(2, 4)), is_not_among(model.parameters())) == 3 * 32
    assert [output() for output in outputs] == [None] * 4


def test_a_turn_ends_with_garbage_collected_and_the_cache_emptied(tmp_path, monkeypatch):
    seen = []

    def empty_cache():
        with pytest.raises(filelock.Timeout):
            filelock.FileLock(tmp_path / "lock").acquire(blocking=False)
        seen.append(garbage())

    monkeypatch.setattr(torch.cuda, "empty_cache", empty_cache)
    with taking_turns(tmp_path / "lock"):
        cycle = nn.Module()
        cycle.itself = [cycle]
        garbage = weakref.ref(cycle)
        del cycle
    assert seen == [None]


@needs_gpu
@pytest.mark.gpu
def test_a_turn_leaves_no_memory_reserved_on_the_gpu(tmp_path):
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    with taking_turns(tmp_path / "lock"):
        torch.empty(before + 2**27, dtype=torch.uint8, device="cuda")
        assert torch.cuda.memory_reserved() > before
    assert torch.cuda.memory_reserved() <= before
