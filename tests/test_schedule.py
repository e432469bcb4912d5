import copy
import json
import pickle
import warnings

import pytest
import torch
from timm.layers import DropPath
from torch import nn
from torchvision.ops import StochasticDepth

import structdrop as sd

dropblock = pytest.importorskip("dropblock")


def new_model():
    return nn.Sequential(sd.ProbDropBlock(0.2), nn.ReLU(), nn.Sequential(sd.Dropout(0.4)))


def rates(model):
    return model[0].p, model[2][0].p


def advance(schedule, steps):
    for _ in range(steps):
        schedule.step()


def test_each_layer_ramps_from_zero_to_its_own_target_and_holds():
    model = new_model()
    schedule, seen = sd.LinearSchedule(model, 6, start_step=2), []
    for _ in range(9):
        seen.append(rates(model))
        schedule.step()
    assert seen == [(0.2 * part, 0.4 * part) for part in (0, 0, 0, 0.25, 0.5, 0.75, 1, 1, 1)]


def test_a_saved_schedule_goes_on_in_a_new_model():
    schedule = sd.LinearSchedule(new_model(), 100)
    advance(schedule, 76)
    model = new_model()
    resumed = sd.LinearSchedule(model, 100)
    resumed.load_state_dict(json.loads(json.dumps(schedule.state_dict())))
    assert rates(model) == (0.2 * 0.76, 0.4 * 0.76)
    resumed.step()
    assert rates(model) == (0.2 * 0.77, 0.4 * 0.77)


def test_loading_restores_the_targets_of_a_model_that_was_saved_part_way_up():
    model = new_model()
    schedule = sd.LinearSchedule(model, 10)
    advance(schedule, 5)
    resumed = sd.LinearSchedule(model, 10)
    resumed.load_state_dict(schedule.state_dict())
    advance(resumed, 5)
    assert rates(model) == (0.2, 0.4)


@pytest.mark.parametrize(
    ("cooldown", "parts"),
    [(0.4, [0, 0, 0, 0.25, 0.5, 0.75, 0, 0]), (0.01, [0, 0, 0, 1 / 7, 2 / 7, 3 / 7, 4 / 7, 5 / 7, 6 / 7, 0])],
)
def test_the_ramp_ends_where_the_cooldown_begins_and_the_rates_stay_off(cooldown, parts):
    model = new_model()
    schedule = sd.LinearSchedule(model, 10, start_step=2, cooldown=cooldown)
    for part in [*parts, 0, 0, 0, 0]:
        assert rates(model) == (0.2 * part, 0.4 * part)
        state = json.loads(json.dumps(schedule.state_dict()))
        schedule = sd.LinearSchedule(model, 1)
        schedule.load_state_dict(state)
        schedule.step()


@pytest.mark.parametrize("cooldown", [0, 0.3])
def test_a_cooldown_leaves_batch_norm_with_the_statistics_of_eval_mode(cooldown):
    model = nn.Sequential(sd.ProbDropBlock(0.5, 2), nn.BatchNorm2d(2))
    x = torch.randn(16, 2, 8, 8).relu()
    schedule = sd.LinearSchedule(model, 100, cooldown=cooldown)
    for _ in range(100):
        model(x)
        schedule.step()
    error = (model[1].running_mean / x.mean((0, 2, 3)) - 1).abs().max()
    assert error < 0.04 if cooldown else error > 0.3


@pytest.mark.parametrize(
    ("norm", "steps", "message"),
    [
        (nn.BatchNorm2d(1), 29, None),
        (nn.BatchNorm2d(1), 28, "lasts 28 steps, but a BatchNorm with momentum=0.1 needs 29"),
        (nn.SyncBatchNorm(1, momentum=0.01), 100, "momentum=0.01 needs 299"),
        (nn.BatchNorm2d(1, momentum=None), 900, "never forgets"),
        (nn.BatchNorm2d(1, momentum=0.01).eval().requires_grad_(False), 5, None),
        (nn.BatchNorm2d(1, momentum=0.0), 5, None),
        (nn.BatchNorm2d(1, track_running_stats=False), 5, None),
        (nn.BatchNorm2d(1), 0, None),
    ],
)
def test_a_cooldown_that_is_too_short_for_the_slowest_batch_norm_warns(norm, steps, message):
    model = new_model().extend([nn.BatchNorm2d(1, momentum=0.5), norm])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sd.LinearSchedule(model, 1000, cooldown=steps / 1000)
    assert [message in str(each.message) for each in caught] == [True] * bool(message)


@pytest.mark.parametrize("steps", [0, 3, 10])
@pytest.mark.parametrize(
    "carry", [lambda model: model, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_second_schedule_ramps_to_the_users_rates(carry, steps):
    model = nn.Sequential(sd.DropBlock(0.2), nn.Dropout(0.4), DropPath(0.1))
    advance(sd.LinearSchedule(model, 10, include=[nn.Dropout, DropPath], cooldown=0.2), steps)
    model = carry(model)
    advance(sd.LinearSchedule(model, 2, include=[nn.Dropout, DropPath]), 2)
    assert (model[0].p, model[1].p, model[2].drop_prob) == (0.2, 0.4, 0.1)


@pytest.mark.parametrize(("kind", "p"), [(sd.Dropout, 0.3), (sd.Dropout, 0), (nn.Dropout, 0.3)])
def test_a_rate_that_is_set_between_two_schedules_is_the_new_target(kind, p):
    layer = kind(0.5)
    sd.LinearSchedule(layer, 10, include=kind)
    layer.p = p
    advance(sd.LinearSchedule(layer, 2, include=kind), 2)
    assert layer.p == p


def test_a_whole_float_counts_steps():
    layer = sd.Dropout(0.5)
    advance(sd.LinearSchedule(layer, 5e3), 2500)
    assert layer.p == 0.25


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"total_steps": 0}, ValueError, "total_steps=0 leaves no ramp"),
        ({"total_steps": 2.5}, ValueError, r"total_steps=2\.5 .* whole number"),
        ({"total_steps": float("inf")}, ValueError, "total_steps=inf"),
        ({"total_steps": "10"}, TypeError, "total_steps='10'"),
        ({"total_steps": 5, "start_step": 5}, ValueError, "more than start_step=5"),
        ({"total_steps": 5, "start_step": -1}, ValueError, "start_step=-1"),
        ({"total_steps": 5, "cooldown": 1}, ValueError, "cooldown=1 is not a share"),
        ({"total_steps": 5, "cooldown": -0.1}, ValueError, r"cooldown=-0\.1"),
        ({"total_steps": 5, "cooldown": float("nan")}, ValueError, "cooldown=nan"),
        ({"total_steps": 5, "cooldown": True}, TypeError, "cooldown=True"),
        ({"total_steps": 10, "start_step": 5, "cooldown": 0.5}, ValueError, "leaves no ramp after"),
        ({"total_steps": 5, "include": "Dropout"}, TypeError, "include=.Dropout. is not classes"),
        ({"total_steps": 5, "include": [nn.Dropout()]}, TypeError, "is not classes"),
        ({"total_steps": 5, "include": nn.Dropout2d}, ValueError, "has no Dropout2d"),
        ({"total_steps": 5, "include": nn.ReLU}, TypeError, "ReLU has no number called p or drop_prob"),
    ],
)
def test_bad_steps_leave_the_model_alone(options, error, message):
    model = new_model()
    with pytest.raises(error, match=message):
        sd.LinearSchedule(model, **options)
    assert rates(model) == (0.2, 0.4)


def test_a_model_with_nothing_to_drive_is_an_error():
    with pytest.raises(ValueError, match="Linear has no"):
        sd.LinearSchedule(nn.Linear(2, 2), 10)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"targets": [0.1]}, "for 1 layers, but the model has 2"),
        ({"targets": [0.1, 2]}, "p=2"),
        ({"cooldown": 2}, "cooldown=2"),
        ({"format": 99}, "format 99"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(change, message):
    schedule = sd.LinearSchedule(new_model(), 10)
    before = schedule.state_dict()
    with pytest.raises(ValueError, match=message):
        schedule.load_state_dict(before | {"step": 3} | change)
    assert schedule.state_dict() == before


@pytest.mark.parametrize(
    "make",
    [
        nn.Dropout,
        nn.Dropout2d,
        lambda p: StochasticDepth(p, "row"),
        DropPath,
        lambda p: dropblock.DropBlock2D(p, 1),
    ],
)
def test_other_libraries_layers_are_driven_on_request(make):
    layer, x = make(0.4), torch.ones(4000, 2, 1, 1)
    with pytest.raises(ValueError, match=r"no structdrop layer .* include="):
        sd.LinearSchedule(layer, 2)
    schedule = sd.LinearSchedule(layer, 2, include=type(layer))
    for p in (0, 0.2, 0.4, 0.4):
        assert (layer(x) == 0).double().mean().item() == pytest.approx(p, abs=0.03)
        schedule.step()


def test_only_the_classes_named_are_driven_and_they_are_saved_too():
    def build():
        model = nn.Sequential(nn.Dropout(0.1), sd.DropBlock(0.2), DropPath(0.4), nn.Dropout2d(0.3))
        return model, sd.LinearSchedule(model, 4, include=[DropPath, nn.Dropout])

    _, schedule = build()
    advance(schedule, 2)
    model, resumed = build()
    resumed.load_state_dict(schedule.state_dict())
    assert (model[0].p, model[1].p, model[2].drop_prob, model[3].p) == (0.05, 0.1, 0.2, 0.3)


def test_a_p_that_is_no_rate_leaves_the_model_alone():
    model = new_model().append(nn.MultiMarginLoss(p=2))
    with pytest.raises(ValueError, match="p=2 is not a probability"):
        sd.LinearSchedule(model, 5, include=nn.MultiMarginLoss)
    assert rates(model) == (0.2, 0.4)
