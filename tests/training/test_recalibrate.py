import copy

import pytest
import torch
from torch import nn

import structdrop as sd


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop = nn.Sequential(sd.ProbDropBlock(0.5, 2), nn.Dropout(0.5))
        self.norm, self.auxiliary = nn.BatchNorm2d(3, momentum=0.3), nn.BatchNorm2d(3)

    def forward(self, x):
        return self.auxiliary(x) + self.norm(self.drop(x)) if self.training else self.norm(self.drop(x))


def trained():
    model = Model()
    model(torch.randn(4, 3, 6, 6) + 9)
    model.drop[1].eval()
    return model


def settings(model):
    return [(each.training, getattr(each, "p", 0), getattr(each, "momentum", 0)) for each in model.modules()]


@pytest.mark.parametrize("training", [None, False, True])
@pytest.mark.parametrize("form", [lambda x: x, lambda x: (x, "label"), lambda x: {"x": x}])
def test_statistics_are_those_of_eval_mode_and_all_else_stays(form, training):
    model, batches = trained(), torch.randn(3, 4, 3, 6, 6) * 2 + 1
    if training is not None:
        model.train(training)
    before = copy.deepcopy(model)
    sd.recalibrate(model, map(form, batches))
    torch.testing.assert_close(model.norm.running_mean, batches.mean((0, 1, 3, 4)))
    torch.testing.assert_close(model.norm.running_var, batches.var((1, 3, 4)).mean(0))
    torch.testing.assert_close(model.auxiliary.state_dict(), before.auxiliary.state_dict())
    assert settings(model) == settings(before)


@pytest.mark.parametrize(
    ("loader", "error", "message"),
    [
        ([], ValueError, "neither empty nor exhausted"),
        (torch.ones(4, 3, 6, 6), TypeError, "one tensor"),
        ([torch.ones(4, 3, 6, 6), torch.ones(4)], ValueError, "expected 4D input"),
        ([torch.full((4, 3, 6, 6), torch.inf)], ValueError, "not finite"),
        ([{"image": torch.ones(4, 3, 6, 6), "label": 0}], TypeError, r"\['image', 'label'\].*forward="),
    ],
)
def test_after_an_error_the_model_is_as_it_was(loader, error, message):
    before = copy.deepcopy(model := trained())
    with pytest.raises(error, match=message):
        sd.recalibrate(model, loader)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert settings(model) == settings(before)


@pytest.mark.parametrize("sizes", [(256, 256, 256, 1), (1, 256, 0, 2)])
@pytest.mark.parametrize("length", [(), (5,)])
def test_batches_count_by_their_size(sizes, length):
    norm, x = nn.BatchNorm1d(3), torch.randn(sum(sizes), 3, *length)
    x[0] += 2
    sd.recalibrate(norm, x.split(sizes))
    values = x.transpose(0, 1).flatten(1)
    torch.testing.assert_close(norm.running_mean, values.mean(1))
    torch.testing.assert_close(norm.running_var, values.var(1), rtol=0.05, atol=0)


@pytest.mark.parametrize(
    "freeze",
    [
        lambda model: model[0].eval(),
        lambda model: model.eval()[0].requires_grad_(False),
        lambda model: setattr(model[0], "momentum", 0.0),
    ],
)
def test_a_frozen_batch_norm_keeps_its_statistics_and_normalises_with_them(freeze):
    model, x = nn.Sequential(nn.BatchNorm1d(3, eps=1e-12), nn.BatchNorm1d(3)), torch.randn(64, 3) + 5
    model[0].running_mean.fill_(2)
    freeze(model)
    before = copy.deepcopy(model[0].state_dict())
    sd.recalibrate(model, x.split(16))
    torch.testing.assert_close(model[0].state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close(model[1].running_mean, x.mean(0) - 2)


def test_forward_says_how_a_batch_is_fed():
    model, x = trained(), torch.randn(8, 3, 6, 6)
    batches = [{"image": part, "label": 0} for part in x.split(4)]
    sd.recalibrate(model, batches, forward=lambda batch: model(batch["image"]))
    torch.testing.assert_close(model.norm.running_mean, x.mean((0, 2, 3)))


def test_a_model_with_no_statistics_is_an_error():
    with pytest.raises(ValueError, match="has no BatchNorm"):
        sd.recalibrate(nn.BatchNorm1d(2, track_running_stats=False), [torch.ones(2, 2)])
