"""The callbacks, under the real trainers."""

import copy
import csv
from functools import partial

import lightning
import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

import structdrop as sd
from structdrop.callbacks import lightning as for_lightning
from structdrop.callbacks import transformers as for_transformers

# 16 samples, in batches of 2, two batches a step, for two epochs.
SAMPLES = [{"x": x} for x in torch.randn(16, 2, 6, 6, generator=torch.Generator().manual_seed(0))]
STEPS = 8


class Model(lightning.LightningModule):
    """Notes its rates at each batch."""

    def __init__(self, interrupt_after=None):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(2, 4, 1), sd.ProbDropBlock(0.4, 2), nn.Dropout(0.2))
        self.seen, self.interrupt_after = [], interrupt_after

    def rates(self):
        return self.layers[1].p, self.layers[2].p

    def forward(self, x):
        if len(self.seen) == self.interrupt_after:
            raise InterruptedError
        self.seen.append(self.rates())
        return {"loss": self.layers(x).square().mean()}

    def training_step(self, batch):
        return self(**batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

    def on_save_checkpoint(self, checkpoint):
        checkpoint["generator"] = torch.get_rng_state()

    def on_load_checkpoint(self, checkpoint):
        torch.set_rng_state(checkpoint["generator"])


def callback(module, options):
    return (module.ScheduleCallback if "share" in options else module.LinearScheduleCallback)(**options)


def fit_with_lightning(model, folder, resume=False, epochs=2, trainer=None, **options):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1)
    settings = {"accumulate_grad_batches": 2 if model.automatic_optimization else 1, "logger": False}
    settings |= trainer or {}
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        callbacks=[callback(for_lightning, options), saver, *settings.pop("callbacks", [])],
        **settings,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loader = DataLoader(SAMPLES, 2, generator=torch.Generator())
    trainer.fit(model, loader, ckpt_path=folder / "step=4.ckpt" if resume else None)


def fit_with_transformers(model, folder, resume=False, reporters=(), settings=None, **options):
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        num_train_epochs=2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        save_steps=4,
        restore_callback_states_from_checkpoint=True,
        report_to="none",
        disable_tqdm=True,
        **settings or {"logging_steps": 1},
    )
    callbacks = [*reporters, callback(for_transformers, options)]
    trainer = transformers.Trainer(model, arguments, train_dataset=SAMPLES, callbacks=callbacks)
    trainer.train(str(folder / "checkpoint-4") if resume else None)
    return trainer


each_trainer = pytest.mark.parametrize("fit", [fit_with_lightning, fit_with_transformers])


def ramp(parts):
    return [(0.4 * part, 0.2 * part) for part in parts for _ in range(2)]


WHOLE_RAMP = ramp(step / STEPS for step in range(STEPS))


@each_trainer
def test_the_ramp_spans_the_trainers_steps_and_a_resumed_run_equals_it(fit, tmp_path):
    unbroken, resumed = Model(), Model()
    fit(unbroken, tmp_path, include=nn.Dropout)
    assert unbroken.seen == WHOLE_RAMP
    fit(resumed, tmp_path, resume=True, include=nn.Dropout)
    assert resumed.seen == WHOLE_RAMP[8:]
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)


@each_trainer
def test_a_ramp_longer_than_the_run_leaves_the_targets_behind(fit, tmp_path):
    model = Model()
    fit(model, tmp_path, total_steps=18, start_step=2, include=nn.Dropout)
    assert model.seen == ramp(max(step - 2, 0) / 16 for step in range(STEPS))
    assert model.rates() == (0.4, 0.2)


@each_trainer
def test_an_interrupted_model_keeps_its_targets_under_a_new_callback(fit, tmp_path):
    model = Model(interrupt_after=5)
    with pytest.raises(InterruptedError):
        fit(model, tmp_path, include=nn.Dropout)
    model.seen, model.interrupt_after = [], None
    fit(model, tmp_path, include=nn.Dropout)
    assert model.seen == WHOLE_RAMP


def test_lightnings_checkpoint_restores_the_targets_of_a_model_pickled_part_way_up(tmp_path):
    fit_with_lightning(Model(), tmp_path, include=nn.Dropout)
    model = Model()
    model.layers[1].p = 0.2
    fit_with_lightning(model, tmp_path, resume=True, include=nn.Dropout)
    assert model.seen == WHOLE_RAMP[8:]


@each_trainer
def test_the_cooldown_takes_the_trainers_last_steps_in_a_resumed_run_too(fit, tmp_path):
    unbroken, resumed = Model(), Model()
    fit(unbroken, tmp_path, include=nn.Dropout, cooldown=0.25)
    assert unbroken.seen == ramp([*(step / 6 for step in range(6)), 0, 0])
    assert unbroken.rates() == (0.4, 0.2)
    fit(resumed, tmp_path, resume=True, include=nn.Dropout, cooldown=0.25)
    assert resumed.seen == unbroken.seen[8:]


@each_trainer
def test_a_cooldown_comes_unasked(fit, tmp_path, recwarn):
    model = Model()
    model.layers.append(nn.BatchNorm2d(4, momentum=0.8))  # which settles in 2 batches
    fit(model, tmp_path, include=nn.Dropout)
    assert model.seen == ramp([*(step / 6 for step in range(6)), 0, 0])
    assert not [each for each in recwarn if "BatchNorm" in str(each.message)]


@pytest.mark.parametrize(
    "options", [{"total_steps": 1000, "cooldown": 0.1}, {"total_steps": 1000}, {"total_steps": 6}]
)
def test_a_run_that_ends_before_its_cooldown_or_drops_again_after_it_warns(options, tmp_path):
    model = Model()
    model.layers.append(nn.BatchNorm2d(4, momentum=0.8))
    with pytest.warns(UserWarning, match="ended outside the cool-down"):
        fit_with_lightning(model, tmp_path, **options)


@each_trainer
def test_a_schedule_of_any_shape_follows_the_trainer_in_a_resumed_run_too(fit, tmp_path):
    unbroken, resumed = Model(), Model()
    options = {"share": lambda step: 0.5**step, "include": nn.Dropout}
    fit(unbroken, tmp_path, **options)
    assert unbroken.seen == ramp(0.5**step for step in range(STEPS))
    assert unbroken.rates() == (0.4, 0.2)
    fit(resumed, tmp_path, resume=True, **options)
    assert resumed.seen == unbroken.seen[8:]


@each_trainer
def test_a_rate_of_zero_is_the_baseline(fit, tmp_path):
    baseline = Model()
    plain = copy.deepcopy(baseline)
    baseline.layers[1].p = 0
    plain.layers[1] = nn.Dropout(0.0)
    with pytest.raises(ValueError, match="p=0 for a baseline"):
        fit(plain, tmp_path)
    plain.layers.append(nn.Dropout2d(0.0))  # for the callback to drive
    for model, include in [(baseline, ()), (plain, nn.Dropout2d)]:
        torch.manual_seed(0)
        fit(model, tmp_path, include=include)
    torch.testing.assert_close(baseline.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_lightnings_log_has_the_largest_rate(tmp_path):
    logger = lightning.pytorch.loggers.CSVLogger(tmp_path)
    model = ModelOfALayer(sd.ProbDropBlock(0.4, 2))
    fit_with_lightning(
        model, tmp_path, trainer={"logger": logger, "log_every_n_steps": 1}, include=nn.Dropout
    )
    with open(f"{logger.log_dir}/metrics.csv") as file:
        logged = [float(row["structdrop/p"]) for row in csv.DictReader(file)]
    assert logged == pytest.approx([p for p, _ in WHOLE_RAMP[::2]])


def test_transformers_log_has_the_largest_rate_for_a_reporter_that_comes_first_too(tmp_path):
    reported = []

    class Reporter(transformers.TrainerCallback):
        def on_log(self, *arguments, logs, **objects):
            reported.append(logs.get("structdrop/p"))

    trainer = fit_with_transformers(Model(), tmp_path, reporters=[Reporter()], include=nn.Dropout)
    assert reported == [*(p for p, _ in WHOLE_RAMP[::2]), None]
    assert [row.get("structdrop/p") for row in trainer.state.log_history] == reported


class Measured(Model):
    """Notes whether each batch is measured, and the share that its layer drops."""

    def __init__(self, interrupt_after=None):
        super().__init__(interrupt_after)
        self.hooked, self.shares = [], []

    def forward(self, x):
        if len(self.hooked) == self.interrupt_after:
            raise InterruptedError
        y = self.layers[1](self.layers[0](x))
        self.hooked.append(bool(self.layers[1]._forward_pre_hooks))
        self.shares.append((y == 0).float().mean().item())
        return {"loss": y.square().mean()}


def logged_by_lightning(model, folder):
    logger = lightning.pytorch.loggers.CSVLogger(folder)
    fit_with_lightning(model, folder, trainer={"logger": logger, "log_every_n_steps": 4})
    with open(f"{logger.log_dir}/metrics.csv") as file:
        return [
            float(row["structdrop/dropped"]) for row in csv.DictReader(file) if "structdrop/dropped" in row
        ]


def logged_by_transformers(model, folder, **settings):
    history = fit_with_transformers(
        model, folder, settings=settings or {"logging_steps": 4}
    ).state.log_history
    return [row["structdrop/dropped"] for row in history if "structdrop/dropped" in row]


@pytest.mark.parametrize(
    "logged",
    [logged_by_lightning, logged_by_transformers, partial(logged_by_transformers, logging_strategy="epoch")],
)
def test_the_share_dropped_is_measured_only_in_one_batch_of_each_logged_step(logged, tmp_path):
    model = Measured()
    shares = logged(model, tmp_path)
    assert [batch for batch, hooked in enumerate(model.hooked) if hooked] == [6, 14]
    assert shares == pytest.approx([model.shares[6], model.shares[14]])
    assert min(shares) > 0


@pytest.mark.parametrize("logged", [logged_by_lightning, logged_by_transformers])
def test_a_compiled_model_is_not_measured(logged, tmp_path):
    model = Measured()
    model.layers[0].compile(backend="eager")
    assert (logged(model, tmp_path), any(model.hooked)) == ([], False)


@pytest.mark.parametrize("logged", [logged_by_lightning, logged_by_transformers])
def test_an_interrupted_measurement_does_not_last_into_the_next_run(logged, tmp_path):
    model = Measured(interrupt_after=6)
    with pytest.raises(InterruptedError):
        logged(model, tmp_path)
    model.hooked, model.interrupt_after = [], None
    logged(model, tmp_path)
    assert sum(model.hooked) == 2


@each_trainer
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"total_steps": 4, "cooldown": 0.25}, "ends at total_steps=4 .* goes on to step 8"),
        ({"total_steps": 100, "start_step": 50}, "start_step=50 p stays 0"),
    ],
)
def test_a_rate_that_would_stay_at_zero_is_warned_of_before_the_first_step(fit, options, message, tmp_path):
    with pytest.warns(UserWarning, match=message), pytest.raises(InterruptedError):
        fit(Model(interrupt_after=0), tmp_path, **options)


class ModelOfALayer(Model):
    def __init__(self, layer):
        super().__init__()
        self.save_hyperparameters("layer")
        self.layers[1] = layer


def test_a_layer_among_the_hyperparameters_keeps_the_users_rate(tmp_path):
    fit_with_lightning(ModelOfALayer(sd.ProbDropBlock(0.4, 2)), tmp_path)
    model = ModelOfALayer.load_from_checkpoint(tmp_path / "step=4.ckpt", weights_only=True)
    fit_with_lightning(model, tmp_path / "again", include=nn.Dropout)
    assert model.seen == WHOLE_RAMP


@pytest.mark.parametrize(
    "layer",
    [
        sd.ProbDropBlock(0.1, (2, 3), layout=sd.Tokens(2)),
        sd.DropBlock(0.1, layout=sd.TokenGrid((3, 3), 1)),
        sd.BatchDropBlock(0.1, layout=sd.AttentionMap()),
        sd.Dropout(0.1),
        sd.AttentionDropout(4),
        sd.compat.timm.DropBlock2d(0.1),
        sd.compat.torchvision.DropBlock3d(0.1, 3),
        sd.compat.dropblock.LinearScheduler(sd.compat.dropblock.DropBlock2D(0.1, 3), 0, 0.1, 5),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_every_kind_of_layer_and_layout_opens_with_weights_only(layer, tmp_path):
    torch.save({"hyper_parameters": {"layer": layer}}, tmp_path / "saved")
    assert repr(torch.load(tmp_path / "saved", weights_only=True)["hyper_parameters"]["layer"]) == repr(layer)


@pytest.mark.parametrize(("max_steps", "steps"), [(-1, 8 + 3 + 1), (11, 11), (99, 12)])
def test_the_ramp_follows_an_accumulation_that_changes(max_steps, steps, tmp_path):
    model, scheduler = Model(), lightning.pytorch.callbacks.GradientAccumulationScheduler({1: 3, 2: 8})
    trainer = {"callbacks": [scheduler], "accumulate_grad_batches": 1, "max_steps": max_steps}
    fit_with_lightning(model, tmp_path, epochs=3, trainer=trainer)
    assert sorted({p for p, _ in model.seen}) == [0.4 * (step / steps) for step in range(steps)]


@pytest.mark.parametrize("options", [{"start_step": 100}, {"cooldown": 0.1}])
def test_a_fast_dev_run_needs_no_room_for_the_ramp(options, tmp_path):
    model = Model()
    fit_with_lightning(model, tmp_path, trainer={"fast_dev_run": True}, **options)
    assert (model.seen, model.rates()) == ([(0, 0.2)], (0.4, 0.2))


@pytest.mark.parametrize(("automatic", "epochs"), [(True, -1), (False, 2)])
def test_an_endless_or_manually_optimized_run_needs_total_steps(automatic, epochs, tmp_path):
    model = Model()
    model.automatic_optimization = automatic
    with pytest.raises(ValueError, match="pass total_steps"):
        fit_with_lightning(model, tmp_path, epochs=epochs)
    assert model.rates() == (0.4, 0.2)


@pytest.mark.parametrize(
    "options", [{"total_steps": 0}, {"start_step": -1}, {"include": 5}, {"cooldown": 10}]
)
def test_bad_arguments_are_refused_before_training(options):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(options))}="):
        for_transformers.LinearScheduleCallback(**options)
