"""What users saved with a release must open in every later one. Never remake these files; add new ones."""

import json
from pathlib import Path

import torch

import structdrop as sd

STORED = Path(__file__).parent / "stored"


def test_version_1():
    model = torch.load(STORED / "model-1.pt", weights_only=False)
    built = [
        sd.ProbDropBlock(0.1, (2, 3), rate="seed", rescale="none"),
        sd.DropBlock(0.2, 5, layout="NHWC"),
        sd.BatchDropBlock(0.3, share="batch"),
        sd.Dropout(0.4, inplace=True),
    ]
    for layer, expected in zip(model, built, strict=True):
        assert repr(layer) == repr(expected)
        assert (layer(torch.ones(4, 24, 24, 24)) == 0).any()

    schedule = sd.LinearSchedule(model, 7)
    schedule.load_state_dict(json.loads((STORED / "schedule-1.json").read_text()))
    schedule.step()
    assert [layer.p for layer in model] == [0.05, 0.1, 0.15, 0.2]
