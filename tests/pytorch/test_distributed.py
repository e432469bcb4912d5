"""DDP, FSDP2, `DTensor`s, and tensor and context parallelism, on two real processes."""

import pytest
import torch

from tests.pytorch import ranks
from tests.support.every_layer import KINDS, alike
from tests.support.torchrun import torchrun


# One test, since each launch takes seconds, and pytest's workers would each repeat a fixture.
@pytest.mark.slow
def test_two_ranks_train_as_one_process_would_and_follow_torchs_seeding(tmp_path):
    torchrun("-m", "tests.pytorch.ranks", tmp_path)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert first["passed"] == second["passed"] == list(ranks.CHECKS)
    expected = ranks.train(lambda network: network, [0, 1])
    for wrapper in ("DDP", "FSDP2"):
        torch.testing.assert_close(first[wrapper], second[wrapper], rtol=0, atol=0)
        torch.testing.assert_close(first[wrapper], expected)
    assert alike(first["one seed"], second["one seed"]) == list(KINDS)
    assert not alike(first["own seed"], second["own seed"])
