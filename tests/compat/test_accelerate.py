import copy
import pickle

import pytest
import timm
import torch
import torchvision.ops
from torch import nn

import structdrop as sd

dropblock = pytest.importorskip("dropblock")


def test_timms_resnet50():
    model, x = timm.create_model("resnet50", drop_block_rate=0.1).eval(), torch.randn(2, 3, 96, 96)
    names = [name for name, layer in model.named_modules() if isinstance(layer, timm.layers.DropBlock2d)]
    keys, before = list(model.state_dict()), model(x)

    swapped = sd.accelerate(model)
    assert swapped == {name: model.get_submodule(name) for name in names}
    assert [
        (type(layer), layer.drop_prob, layer.block_size, layer.gamma_scale) for layer in swapped.values()
    ] == [(sd.compat.timm.DropBlock2d, 0.1, *options) for options in [(5, 0.25)] * 6 + [(3, 1.0)] * 3]
    assert list(model.state_dict()) == keys
    assert torch.equal(model(x), before)

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        model.train()(x).sum().backward()
    calls = [event.name for event in profiler.events()]
    assert calls.count("DropBlocks") == calls.count("DropBlocksBackward") == 9


@pytest.mark.parametrize(
    ("theirs", "ours", "arguments"),
    [
        (torchvision.ops.DropBlock2d, sd.compat.torchvision.DropBlock2d, (0.3, 3, True, 0.5)),
        (torchvision.ops.DropBlock3d, sd.compat.torchvision.DropBlock3d, (0.3, 3)),
        (timm.layers.DropBlock2d, sd.compat.timm.DropBlock2d, (0.3, 4, 0.5, True, True, False, False)),
        (dropblock.DropBlock2D, sd.compat.dropblock.DropBlock2D, (0.3, 2)),
        (dropblock.DropBlock3D, sd.compat.dropblock.DropBlock3D, (0.3, 2)),
    ],
)
def test_a_swapped_layer_is_as_one_built_with_the_same_arguments(theirs, ours, arguments):
    layer, built = theirs(*arguments), ours(*arguments)
    assert sd.accelerate(layer) == {"": layer}
    for each in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert (type(each), vars(each)) == (ours, vars(built))


def test_hooks_shared_layers_and_the_peers_scheduler_go_on_working():
    layer, seen = dropblock.DropBlock2D(0.0, 1), []
    scheduler = dropblock.LinearScheduler(layer, 1, 1, 1)
    layer.register_forward_hook(lambda layer, inputs, y: seen.append(y.sum().item()))
    model = nn.Sequential(scheduler, layer)
    assert sd.accelerate(model) == {"0.dropblock": layer}
    model(torch.ones(1, 1, 2, 2))
    scheduler.step()
    model(torch.ones(1, 1, 2, 2))
    assert seen == [4, 4, 0, 0]


def test_a_subclass_is_left_with_a_warning():
    class Custom(timm.layers.DropBlock2d):
        pass

    model = nn.Sequential(Custom(), timm.layers.DropBlock2d())
    with pytest.warns(UserWarning, match="'0' is not swapped, since its class Custom"):
        assert list(sd.accelerate(model)) == ["1"]
    assert type(model[0]) is Custom


def test_nothing_to_swap_is_a_warning():
    with pytest.warns(UserWarning, match="Linear has no DropBlock"):
        assert sd.accelerate(nn.Linear(2, 2)) == {}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda layer: delattr(layer, "couple_channels"), r"'1' lacks \['couple_channels'\].* upgrade timm"),
        (lambda layer: setattr(layer, "drop_prob", 2), "'1' cannot be swapped: p=2"),
    ],
)
def test_one_layer_that_cannot_be_swapped_leaves_the_model_alone(spoil, message):
    model = nn.Sequential(timm.layers.DropBlock2d(), timm.layers.DropBlock2d())
    spoil(model[1])
    with pytest.raises(ValueError, match=message):
        sd.accelerate(model)
    assert [type(layer) for layer in model] == [timm.layers.DropBlock2d] * 2
