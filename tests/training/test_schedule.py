import copy
import json
import pickle
import warnings
from contextlib import nullcontext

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


@pytest.mark.parametrize("cooldown", [0, 0.3, None])
def test_a_cooldown_leaves_batch_norm_with_the_statistics_of_eval_mode(cooldown):
    model = nn.Sequential(sd.ProbDropBlock(0.5, 2), nn.BatchNorm2d(2))
    x = torch.randn(16, 2, 8, 8).relu()
    schedule = sd.LinearSchedule(model, 100, cooldown=cooldown)
    for _ in range(100):
        model(x)
        schedule.step()
    error = (model[1].running_mean / x.mean((0, 2, 3)) - 1).abs().max()
    assert error > 0.3 if cooldown == 0 else error < 0.04


@pytest.mark.parametrize(
    ("norm", "steps", "message"),
    [
        (nn.BatchNorm2d(1), 29, None),
        (nn.BatchNorm2d(1), 28, "lasts 28 steps, but a BatchNorm with momentum=0.1 needs 29"),
        (nn.SyncBatchNorm(1, momentum=0.01), 100, "momentum=0.01 needs 299"),
        (nn.BatchNorm2d(1, momentum=None), 900, "averages over all batches"),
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


def with_norm(norm, layer=None):
    return nn.Sequential(layer or sd.ProbDropBlock(0.2), norm)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("model", "steps"),
    [
        (with_norm(nn.BatchNorm2d(1)), 100),
        (with_norm(nn.BatchNorm2d(1)).eval(), 100),
        (with_norm(nn.SyncBatchNorm(1, momentum=0.01)), 299),
        (with_norm(nn.BatchNorm2d(1), sd.DropBlock(0.2)), 0),
        (with_norm(nn.BatchNorm2d(1).eval().requires_grad_(False)), 0),
        (with_norm(nn.BatchNorm2d(1, track_running_stats=False)), 0),
        (with_norm(nn.GroupNorm(1, 1)), 0),
    ],
)
def test_a_cooldown_comes_unasked_where_prob_drop_block_meets_a_learning_batch_norm(model, steps):
    schedule, seen = sd.LinearSchedule(model, 1000), []
    for _ in range(1002):
        seen.append(model[0].p)
        schedule.step()
    ramp = [0.2 * (step / (1000 - steps)) for step in range(1000 - steps)]
    assert seen == [*ramp, *[0] * steps, 0.2, 0.2]


@pytest.mark.parametrize(
    ("momentum", "total", "start", "steps"), [(0.1, 60, 0, 20), (None, 3000, 0, 1000), (0.1, 100, 95, 4)]
)
def test_an_unasked_cooldown_takes_a_third_at_most_and_leaves_a_ramp(momentum, total, start, steps):
    model = with_norm(nn.BatchNorm2d(1, momentum=momentum))
    with pytest.warns(UserWarning, match="recalibrate"):
        schedule = sd.LinearSchedule(model, total, start_step=start)
    schedule.step(total - steps - 1)
    assert model[0].p == pytest.approx(0.2 * (1 - 1 / (total - steps - start)))
    schedule.step()
    assert model[0].p == 0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("p", "total"), [(0.2, 1), (0.2, 2), (0.0, 10)])
def test_the_shortest_runs_and_a_baseline_have_no_cooldown(p, total):
    schedule = sd.LinearSchedule(with_norm(nn.BatchNorm2d(1), sd.ProbDropBlock(p)), total)
    assert schedule.state_dict()["cooldown_steps"] == 0


def test_a_state_keeps_the_cooldown_that_came_unasked():
    state = json.dumps(sd.LinearSchedule(with_norm(nn.BatchNorm2d(1)), 1000).state_dict())
    layer = sd.ProbDropBlock(0.5)
    resumed = sd.LinearSchedule(layer, 5, cooldown=0.2)
    resumed.load_state_dict(json.loads(state))
    for step, p in [(450, 0.1), (900, 0), (999, 0), (1000, 0.2)]:
        resumed.step(step)
        assert layer.p == p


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
        ({"total_steps": 5, "cooldown": 1}, ValueError, "cooldown=1 is out of range"),
        ({"total_steps": 5, "cooldown": -0.1}, ValueError, r"cooldown=-0\.1"),
        ({"total_steps": 5, "cooldown": float("nan")}, ValueError, "cooldown=nan"),
        ({"total_steps": 5, "cooldown": True}, TypeError, "cooldown=True"),
        ({"total_steps": 10, "start_step": 5, "cooldown": 0.5}, ValueError, "leaves no ramp after"),
        ({"total_steps": 5, "include": "nn.Dropout2d"}, ValueError, "has no 'nn.Dropout2d'"),
        ({"total_steps": 5, "include": [nn.Dropout()]}, TypeError, "must contain module classes"),
        ({"total_steps": 5, "include": nn.Dropout2d}, ValueError, "has no Dropout2d"),
        ({"total_steps": 5, "include": nn.ReLU}, TypeError, "ReLU has no numeric attribute p or drop_prob"),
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
        ({"targets": [0.1]}, 'for 1 layers, but the model has 2.*where="block"'),
        ({"cooldown_steps": 10}, "cooldown_steps=10 leave no ramp"),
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


@pytest.mark.parametrize(
    ("share", "parts"),
    [
        (lambda step: step < 2, [1, 1, 0, 0]),
        (lambda step: max(1 - step / 2, 0), [1, 0.5, 0, 0]),
        (lambda step: torch.tensor(0.5) ** step, [1, 0.5, 0.25, 0.125]),
    ],
)
def test_a_schedule_takes_any_shape_and_its_state_goes_on_in_a_new_one(share, parts):
    state = sd.Schedule(new_model(), share).state_dict()
    for part in parts:
        model = nn.Sequential(sd.ProbDropBlock(0.9), nn.ReLU(), nn.Sequential(sd.Dropout(0.9)))
        schedule = sd.Schedule(model, share)
        schedule.load_state_dict(json.loads(json.dumps(state)))
        assert rates(model) == (0.2 * part, 0.4 * part)
        schedule.step()
        state = schedule.state_dict()


def test_a_run_resumes_from_its_step_alone():
    model = new_model()
    schedule = sd.LinearSchedule(model, 1000)
    assert isinstance(schedule, sd.Schedule)
    for step, reached in [(202, 202), (None, 203), (0, 0), (5e2, 500)]:
        schedule.step(step)
        assert rates(model) == (0.2 * (reached / 1000), 0.4 * (reached / 1000))


@pytest.mark.parametrize(
    ("step", "share", "error", "message"),
    [
        (-1, 1, ValueError, "step=-1"),
        (2.5, 1, ValueError, r"step=2\.5"),
        ("3", 1, TypeError, "step='3'"),
        (3, 1.5, ValueError, r"share\(3\) returned 1\.5"),
        (3, -0.1, ValueError, r"share\(3\) returned -0\.1"),
        (3, float("nan"), ValueError, "returned nan"),
        (3, None, TypeError, "returned None"),
        (3, "0.5", TypeError, r"returned '0\.5'"),
    ],
)
def test_a_bad_step_or_share_changes_nothing(step, share, error, message):
    model = new_model()
    schedule = sd.Schedule(model, lambda step: share if step else 0.5)
    with pytest.raises(error, match=message):
        schedule.step(step)
    assert (rates(model), schedule.state_dict()["step"]) == ((0.1, 0.2), 0)


def test_a_share_is_a_function():
    with pytest.raises(TypeError, match="share=1000 is not callable"):
        sd.Schedule(new_model(), 1000)


def test_the_two_schedules_refuse_each_others_states():
    linear, other = sd.LinearSchedule(new_model(), 10), sd.Schedule(new_model(), lambda step: 1)
    with pytest.raises(ValueError, match=r"lacks .*total_steps"):
        linear.load_state_dict(other.state_dict())
    with pytest.raises(ValueError, match=r"has .*total_steps.* no use for"):
        other.load_state_dict(linear.state_dict())


@pytest.mark.parametrize(
    ("targets", "fits"), [([0.2] * 12, True), ([0.2] * 11 + [0.1], False), ([0.2] * 25, False), ([], False)]
)
def test_one_target_for_all_sites_fits_a_model_that_has_more_of_them(targets, fits):
    model = nn.Sequential(*(sd.DropBlock(0.5) for _ in range(24)))
    schedule = sd.LinearSchedule(model, 10)
    state = {"format": 2, "step": 2, "start_step": 0, "total_steps": 4, "cooldown": 0.0, "targets": targets}
    with nullcontext() if fits else pytest.raises(ValueError, match=r'has 24.*where="block"'):
        schedule.load_state_dict(state)
    assert [layer.p for layer in model] == [0.1 if fits else 0] * 24


@pytest.mark.parametrize(
    ("include", "driven"),
    [
        (["nn.Dropout"], [True, True, False]),
        ("Dropout", [True, True, False]),
        (("DropPath", "1.*"), [False, True, True]),
        ([DropPath, "0"], [True, False, True]),
    ],
)
def test_include_takes_names_as_after_does(include, driven):
    model = nn.Sequential(nn.Dropout(0.1), nn.Sequential(nn.Dropout(0.1)), DropPath(0.1))
    sd.LinearSchedule(model, 10, include=include)
    assert [p == 0 for p in (model[0].p, model[1][0].p, model[2].drop_prob)] == driven


def convolutions():
    return nn.Sequential(nn.Conv2d(1, 1, 1), nn.ReLU(), nn.Conv2d(1, 1, 1))


def test_a_schedule_on_the_layer_that_attach_copied_is_an_error():
    layer = sd.DropBlock(0.2)
    earlier = sd.LinearSchedule(layer, 10)
    sd.attach(convolutions(), layer)
    for mistake in (
        earlier.step,
        lambda: sd.LinearSchedule(layer, 10),
        lambda: sd.Schedule(nn.ModuleList([layer]), lambda step: 1),
    ):
        with pytest.raises(RuntimeError, match="only copies of it; make the schedule on the model"):
            mistake()
    sd.LinearSchedule(convolutions().append(layer), 2).step()  # it may also be a module of a model
    assert layer.p == 0.1


def test_a_schedule_that_is_kept_across_detach_is_an_error():
    sd.attach(model := convolutions(), sd.DropBlock(0.2))
    schedule = sd.LinearSchedule(model, 10)
    sd.detach(model)
    sd.attach(model, sd.DropBlock(0.2))
    for mistake in (schedule.step, lambda: schedule.load_state_dict(schedule.state_dict())):
        with pytest.raises(RuntimeError, match="detach has taken out of the model; make a new schedule"):
            mistake()


@pytest.mark.parametrize(
    "case", ["forgotten", "resumed", "stepped", "baseline", "set by hand", "other model"]
)
def test_a_schedule_that_is_never_stepped_warns_once(case, recwarn):
    model = convolutions().append(sd.DropBlock(0.0 if case == "baseline" else 0.2))
    optimizer = torch.optim.SGD((convolutions() if case == "other model" else model).parameters())
    schedule = sd.LinearSchedule(model, 100, start_step=50)
    if case == "resumed":
        schedule.load_state_dict(schedule.state_dict() | {"step": 75})
    if case == "set by hand":
        model[-1].p = 0.3
    for step in range(30):
        optimizer.step()
        if case == "stepped" and step % 5 == 4:
            schedule.step()
    said = [str(each.message).partition("so ")[2].partition(";")[0] for each in recwarn]
    assert said == {"forgotten": ["p stays at 0"], "resumed": ["p stays at 0.1"]}.get(case, [])


@pytest.mark.parametrize(("cooldown", "steps", "warns"), [(0.2, 120, 0), (0.2, 300, 1), (0, 300, 0)])
def test_a_run_that_goes_on_long_after_its_cooldown_warns_once(cooldown, steps, warns, recwarn):
    advance(sd.LinearSchedule(new_model(), 100, cooldown=cooldown), steps)
    assert ["p then stays 0" in str(each.message) for each in recwarn] == [True] * warns
