"""Attached models that a release pickled open in every later one. Never remake these files; add new ones."""

import pickle
from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint_sequential

import structdrop as sd

from . import attach_models as m
from .attach_models import MASK


@pytest.fixture(params=[1, 2], ids="version-{}".format)
def stored(request):
    models = torch.load(Path(__file__).parent / f"stored/attached-{request.param}.pt", weights_only=False)
    return models if request.param == 2 else pickle.loads(pickle.dumps(models))  # it can be saved again


def test_sites_get_their_padding_and_grid(stored):
    calls = m.calls_in(stored["tagger"], lambda model: model(m.tokens(), MASK))
    assert [torch.equal(call.mask, MASK.bool()) for call in calls] == [True] * 2
    calls += m.calls_in(stored["patches"], m.on_images)
    assert [call.layout for call in calls[2:]] == [sd.TokenGrid((4, 6), 1)] * 2
    calls += m.calls_in(stored["convolution"], m.on_images)
    assert [m.dropped(call) > 0.1 for call in calls] == [True] * 5
    for model in stored.values():
        sd.detach(model)
        assert not m.layers(model)


def test_checkpointed_sites_keep_their_grid(stored):
    model = stored["patches"]

    def run(model):
        return model(m.images(32, 64)) + model(m.images(64, 32))

    expected = m.gradients(model, run)
    blocks = list(model.blocks)
    model.blocks.forward = lambda x: checkpoint_sequential(blocks, 2, x, use_reentrant=False)
    torch.testing.assert_close(m.gradients(model, run), expected)
