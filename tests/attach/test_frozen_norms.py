"""A layer at the end of a branch follows the model's mode, whatever mode its BatchNorm is put in."""

import pytest
import torch
from torch import nn
from torchvision.models.resnet import BasicBlock

import structdrop as sd


def switch_norms(model, mode):
    for module in model.modules():
        if isinstance(module, (nn.BatchNorm2d, nn.SyncBatchNorm)):
            module.train() if mode else module.eval()
    return model


class Freezing(nn.Sequential):
    """As detectors' backbones do."""

    def train(self, mode=True):
        super().train(mode)
        for block in self:
            block.bn1.eval()
            block.bn2.eval()
        return self


def attached(model=None, **options):
    model = model or nn.Sequential(BasicBlock(8, 8))
    sd.attach(model, sd.ProbDropBlock(0.3), **options)
    return model


class AlwaysFrozen(nn.BatchNorm2d):
    def train(self, mode=True):
        return super().train(False)


class Deaf(nn.BatchNorm2d):
    def train(self, mode=True):
        return self


def with_last_norm(kind):
    block = BasicBlock(8, 8)
    block.bn2 = kind(8)
    block.bn2.training = False
    return attached(nn.Sequential(block))


def drops(model):
    x = torch.randn(2, 8, 12, 12)
    return not torch.equal(model(x), model(x))


FROZEN = {
    "after attach": lambda: switch_norms(attached(), False),
    "unfused": lambda: switch_norms(attached(fuse=False), False),
    "before attach": lambda: attached(switch_norms(nn.Sequential(BasicBlock(8, 8)), False)),
    "by the model's train": lambda: attached(Freezing(BasicBlock(8, 8))).train(),
    "by its own class": lambda: with_last_norm(AlwaysFrozen),
    "by a train that does nothing": lambda: with_last_norm(Deaf),
    "synchronised": lambda: switch_norms(nn.SyncBatchNorm.convert_sync_batchnorm(attached()), False),
    "traced": lambda: switch_norms(torch.fx.symbolic_trace(attached()), False),
}


@pytest.mark.parametrize("make", FROZEN.values(), ids=FROZEN)
def test_freezing_batch_norms_leaves_the_layer_on(make):
    model = make()
    assert drops(model)
    assert not drops(model.eval())
    assert drops(switch_norms(model.train(), False))


def test_estimating_statistics_in_eval_mode_leaves_the_layer_off():
    assert not drops(switch_norms(attached().eval(), True))

    class Adapting(nn.Module):
        def adapt(self, model):
            model.eval()[0].bn2.train()
            return model

    assert not drops(Adapting().adapt(attached()))


def test_the_layer_and_its_block_can_still_be_switched_off():
    model = switch_norms(attached(), False)
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.eval()
    assert not drops(model)
    model.train()[0].eval()
    assert not drops(model)
