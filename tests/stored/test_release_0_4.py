"""Each kind of file that release 0.4.0 stores gives what it gave then. Never remake these files."""

import json
import pickle
from pathlib import Path

import pytest
import torch

import structdrop as sd
from tests import attach_models as m

STORED = Path(__file__).parent


def on_map(model):
    return model(m.images(8, 8))


def on_long_sequences(model):
    """Long enough that `accelerate` runs fused attention."""
    return model(torch.randn(2, 128, m.WIDTH, generator=torch.Generator().manual_seed(1)))


RUNS = {"encoder": m.on_tokens, "blocks": on_map, "ranked": m.on_tokens, "accelerated": on_long_sequences}


@pytest.fixture
def stored():
    """Models that had run a step of training, with what each then gave from one seed."""
    return torch.load(STORED / "trained-5.pt", weights_only=False)


@pytest.mark.parametrize("name", RUNS)
def test_pickled_models(stored, name):
    model = stored["models"][name]
    for each in (model, pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(m.seeded(RUNS[name], each), stored["outputs"][name], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["encoder", "ranked"])
def test_plans_and_state_dicts(stored, name):
    model = m.torch_encoder(dropout=0.2)
    sd.attach(model, json.loads((STORED / "plans-5.json").read_text())[name])
    model.load_state_dict(stored["state dicts"][name])
    torch.testing.assert_close(m.seeded(RUNS[name], model), stored["outputs"][name], rtol=1e-4, atol=1e-4)


def test_a_schedule_and_its_state(stored):
    model, pickled = stored["models"]["blocks"], stored["schedule"]
    state = json.loads((STORED / "schedule-5.json").read_text())
    pickled.step()  # it was at step 30, of a ramp to 0.3 that takes 60
    assert [layer.p for layer in m.layers(model).values()] == pytest.approx([0.155, 0.155])
    sd.LinearSchedule(model, 1000).load_state_dict(state)
    assert [layer.p for layer in m.layers(model).values()] == pytest.approx([0.15, 0.15])


def test_an_exported_program(stored):
    """It has the per-token form, causal attention, and the add and ReLU fused on a branch."""
    (x, real), outputs, gradient = stored["exported"]
    program = torch.export.load(STORED / "exported-5.pt2").module()
    torch.manual_seed(1)
    results = program(x.requires_grad_(), real)
    torch.testing.assert_close(results, outputs)
    (found,) = torch.autograd.grad(sum(y.square().sum() for y in results), x)
    torch.testing.assert_close(found, gradient, rtol=1e-4, atol=1e-4)
