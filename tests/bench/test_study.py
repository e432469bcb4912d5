"""The arms of the study on pretrained models."""

import math

import pytest

import structdrop as sd
from bench.study import pretrained as study
from tests import attach_models as m


@pytest.mark.parametrize(("arm", "form"), [("default", (None, None)), ("paper", (False, math.inf))])
def test_robertas_arms_have_the_same_sites_and_only_the_default_replaces(arm, form):
    model = m.transformer("roberta", num_hidden_layers=1, hidden_dropout_prob=0.1)
    study.attach(model, arm)
    assert sd.plan(model).sites == [f"encoder.layer.0.{part}output.dropout" for part in ("attention.", "")]
    assert {(layer.causal, layer.max_saliency) for layer in m.layers(model).values()} == {form}
    assert model.encoder.layer[0].output.dropout.p == (0 if arm == "default" else 0.1)


def test_robertas_control_is_plain_dropout_at_the_same_sites():
    default, control = (m.transformer("roberta", num_hidden_layers=1) for _ in range(2))
    study.attach(default, "default")
    study.attach(control, "dropout")
    assert sd.plan(control).sites == sd.plan(default).sites
    assert {type(layer) for layer in m.layers(control).values()} == {sd.Dropout}


@pytest.mark.parametrize(
    ("arm", "first"), [("none", []), ("block", ["layer1.0"]), ("branch", ["layer1.0.bn2"])]
)
def test_the_resnets_arms(arm, first):
    model = m.timm_resnet()
    study.attach(model, arm)
    assert sd.plan(model).sites[:1] == first


def test_the_study_says_what_it_lacks(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(study, "hf_hub_download", lambda *_: None)
    assert study.main([str(tmp_path), "--models=resnet", f"--fashion-mnist={tmp_path}"]) == study.LACKS_INPUTS
    assert "apt install dataset-fashion-mnist" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
