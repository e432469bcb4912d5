import re

import pytest

from .processes import python
from .torchrun import torchrun


@pytest.mark.parametrize(("launch", "processes"), [(python, 1), (torchrun, 2)])
def test_train_vision_learns_on_the_tuned_backend(launch, processes):
    out, _ = launch("examples/train_vision.py", "--epochs", 4, "--device", "cpu")
    assert f"backend: cpu, processes: {processes}" in out
    accuracies = re.findall(r"^(?:no dropout|ProbDropBlock) +([\d.]+)% +[\d.]+ ms$", out, re.MULTILINE)
    assert [float(accuracy) > 85 for accuracy in accuracies] == [True, True]
