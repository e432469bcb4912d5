import copy
import itertools
import math

import pytest
import torch
from torch import nn

import structdrop as sd
from tests import attach_models as m

ONES = torch.ones(50_000)


def chain(*rates):
    """Each Dropout divides the mean square of its input by `1 - p`."""
    model = nn.Sequential(*(sd.Dropout(p) for p in rates))
    return model, lambda: model(ONES).square().mean()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("tolerance", [0.01, 0.05, 0.5, 20])
def test_the_figures_are_those_of_the_closed_form_whatever_a_schedule_has_set(tolerance):
    model, loss = chain(0.1, 0.5, 0.0)
    sd.LinearSchedule(model.eval(), 100).step()
    report = sd.probe(model, loss, tolerance=tolerance)
    assert report.clean_loss == 1
    assert report.loss == pytest.approx(1 / (0.9 * 0.5), rel=0.02)
    assert list(report.sites) == ["1", "0", "2"]
    assert list(report.sites.values()) == pytest.approx([2, 1 / 0.9, 1], rel=0.02)
    assert report.suggested_p == pytest.approx(1 - (1 + tolerance) ** (-1 / 3), rel=0.08)
    rows = [line.rsplit(None, 2) for line in str(report).splitlines()]
    assert [row[0] for row in rows[1:-1]] == ["(no site)", "(all sites)", "1", "0", "2"]
    assert rows[3][1:] == [f"{report.sites['1']:.3f}", f"{report.sites['1'] - 1:+.1%}"]
    assert f"suggested_p = {report.suggested_p}" in str(report)


def test_a_negative_loss_may_rise_by_a_share_of_its_size():
    model, loss = chain(0.1)
    report = sd.probe(model, lambda: loss().item() - 3, tolerance=0.125)
    assert (report.clean_loss, report.suggested_p) == pytest.approx((-2, 0.2), rel=0.05)


def test_noisy_draws_give_a_rate_near_the_true_one_in_few_calls():
    """On 1,000 elements, one draw's standard deviation is a third of the rise that is allowed."""
    model, calls = sd.Dropout(0.1), itertools.count()

    def loss():
        next(calls)
        return 1 + (model(ONES[:1000]) == 0).sum() / 200

    found = [sd.probe(model, loss).suggested_p for _ in range(30)]
    assert 0.007 <= min(found) <= max(found) <= 0.012
    assert sum(found) / 30 < 0.01
    assert next(calls) <= 30 * 51


def test_rare_and_ruinous_draws_count_towards_the_rate():
    """A draw is ruined with a chance of 5 p, so the mean rise is 10 p, and 0.005 reaches the tolerance."""
    layer = sd.Dropout(0.1)

    def loss():
        return (
            1
            + 5 * layer.p * (2 * torch.rand((), generator=noise))
            + (torch.rand((), generator=noise) < 5 * layer.p)
        )

    noise = torch.Generator().manual_seed(0)
    suggested = torch.tensor([sd.probe(layer, loss).suggested_p for _ in range(40)])
    assert 0.003 < suggested.median() < 0.006


def test_the_models_own_dropout_is_off_and_the_noise_that_the_loss_draws_cancels():
    model = nn.Sequential(nn.Dropout(0.5), sd.Dropout(0.2))
    report = sd.probe(model, lambda: torch.rand(()) + model(ONES).square().mean())
    assert 1 < report.clean_loss < 2
    assert report.loss - report.clean_loss == pytest.approx(0.25, rel=0.05)
    assert report.suggested_p == pytest.approx(1 - 1 / (1 + 0.05 * report.clean_loss), rel=0.08)


@pytest.mark.filterwarnings("ignore:The loss hardly")
@pytest.mark.parametrize(("training", "clean_loss"), [(True, 1), (False, 5)])
def test_batch_norm_keeps_its_mode(training, clean_loss):
    model = nn.Sequential(sd.Dropout(0.1), nn.BatchNorm1d(1)).train(training)
    x = torch.tensor([[1.0], [3.0]]).repeat(50, 1)
    report = sd.probe(model, lambda: model(x).square().mean())
    assert report.clean_loss == pytest.approx(clean_loss, rel=1e-3)


def test_a_loss_that_overflows_only_above_the_targets_bounds_the_rate():
    model, loss = chain(0.01)
    report = sd.probe(model, lambda: loss() if model[0].p < 0.25 else math.nan, tolerance=10)
    assert report.suggested_p == 0.2


def test_a_model_that_bears_no_rate_gets_zero():
    model = sd.AttentionDropout(4, 0.1)  # which drops one token at least
    report = sd.probe(model, lambda: 2 - model(torch.ones(1, 5, 4)).mean())
    assert report.suggested_p == 0


def test_an_untrained_model_is_said_not_to_respond():
    model, labels = m.transformer("bert", "AutoModelForSequenceClassification"), torch.tensor([0, 1, 0])
    sd.attach(model, sd.DropBlock(0.1, 2))
    with pytest.warns(UserWarning, match="hardly responds"):
        report = sd.probe(model, lambda: model(m.IDS, attention_mask=m.MASK, labels=labels).loss)
    assert not report.responds
    assert "hardly responds" in str(report)
    assert report.loss != report.clean_loss


@pytest.mark.parametrize("attention", [False, True])
def test_every_site_of_a_compiled_encoder_in_eval_mode_is_measured(attention):
    model = m.timm_vit(depth=2, global_pool="avg").eval()
    sd.attach(model, sd.DropBlock(0.3, 2), attention=attention)
    compiled, x = torch.compile(model, backend="eager", fullgraph=True), m.images()
    clean = model(x).detach()
    report = sd.probe(model, lambda: 1e-11 + (compiled(x) - clean).square().mean())
    assert len(report.sites) == len(m.layers(model))
    assert min(report.sites.values()) > 10 * report.clean_loss


def state_of(model):
    gradients = [weight.grad for weight in model.parameters()]
    modes = [module.training for module in model.modules()]
    return copy.deepcopy((model.state_dict(), gradients, modes, torch.get_rng_state())), m.fingerprint(model)


@pytest.mark.filterwarnings("ignore:The loss hardly")
@pytest.mark.parametrize("failing_call", [None, 0, 4, 15])
def test_nothing_is_changed_even_by_an_interruption(failing_call):
    layers = sd.ProbDropBlock(0.2, 2), sd.Dropout(0.4).eval()
    model = nn.Sequential(nn.Conv2d(2, 4, 1), layers[0], nn.BatchNorm2d(4), layers[1], nn.Dropout(0.3))
    schedule, x, calls = sd.LinearSchedule(model, 10, cooldown=0), torch.randn(4, 2, 6, 6), itertools.count()
    schedule.step(5)
    model(x).square().sum().backward()
    pending = model(x).square().sum()

    def loss():
        if next(calls) == failing_call:
            raise KeyboardInterrupt
        return model.train()(x).abs().mean()

    tensors, fingerprint = state_of(model)
    if failing_call is None:
        sd.probe(model, loss)
    else:
        with pytest.raises(KeyboardInterrupt):
            sd.probe(model, loss)
    torch.testing.assert_close(state_of(model)[0], tensors, rtol=0, atol=0)
    assert m.fingerprint(model) == fingerprint
    assert [layer.p for layer in layers] == [0.1, 0.2]
    assert sd.LinearSchedule(model, 1).state_dict()["targets"] == [0.2, 0.4]
    pending.backward()


@pytest.mark.parametrize(
    ("loss", "error", "message"),
    [
        (lambda model: model(ONES), ValueError, r"shape \(50000,\); return a scalar"),
        (lambda model: {"loss": 1.0}, TypeError, "returned a dict"),
        (lambda model: None, TypeError, "returned a NoneType"),
        (lambda model: math.nan, ValueError, "returned nan with no layer dropping"),
        (lambda model: torch.tensor(-math.inf), ValueError, "returned -inf"),
        (lambda model: 0, ValueError, "not 0"),
        (lambda model: 1 / model(ONES).min(), ValueError, "not finite once the layers drop"),
        (lambda model: model.eval()(ONES).mean(), ValueError, "put the layers in eval mode"),
        (lambda model, batches=itertools.count(1): next(batches), ValueError, "the same batch"),  # noqa: B008
    ],
)
def test_a_bad_loss_is_named(loss, error, message):
    model = sd.Dropout(0.3)
    with pytest.raises(error, match=message):
        sd.probe(model, lambda: loss(model))
    assert (model.p, model.training) == (0.3, True)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"model": nn.Linear(1, 1)}, ValueError, "Linear has no structdrop layer"),
        ({"loss": torch.ones(())}, TypeError, "loss is a Tensor; pass a function"),
        ({"tolerance": 0}, ValueError, "tolerance=0"),
        ({"tolerance": math.nan}, ValueError, "tolerance=nan"),
        ({"tolerance": "5%"}, TypeError, "tolerance='5%'"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    model, loss = chain(0.1)
    with pytest.raises(error, match=message):
        sd.probe(**{"model": model, "loss": loss} | change)
