"""The rate that `probe` suggests for a pretrained model holds on text that it has not seen."""

import pytest

import structdrop as sd
from bench.language_losses import CAUSAL, load, rise

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", CAUSAL)
def test_the_suggested_rate_raises_another_batchs_loss_by_about_the_tolerance(name):
    model, probed, other = load(name, 3, 32)
    sd.attach(model, sd.ProbDropBlock(0.1))
    report = sd.probe(model, probed, tolerance=0.05)
    assert report.responds
    # A rare draw hits one of SmolLM2's few huge activations, and can double the loss.
    assert 0 < rise(model, other, report.suggested_p, draws=48) <= 2 * 0.05
