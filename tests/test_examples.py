import re

from .processes import python


def test_train_vision_learns_on_the_tuned_backend():
    out, _ = python("examples/train_vision.py", "--epochs", 4, "--device", "cpu")
    assert "backend: cpu" in out
    accuracies = re.findall(r"^(?:no dropout|ProbDropBlock) +([\d.]+)% +[\d.]+ ms$", out, re.MULTILINE)
    assert [float(accuracy) > 85 for accuracy in accuracies] == [True, True]
