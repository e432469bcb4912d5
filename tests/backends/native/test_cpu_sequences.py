"""The CPU kernel on sequences, which its threads may split anywhere."""

import pytest
import torch

import structdrop as sd
from tests.backends.native.cpu_cases import SEQUENCES, sequence_input
from tests.support.targets import assert_agrees, outcome


@pytest.fixture(autouse=True)
def _on_the_cpu_kernel():
    threads = torch.get_num_threads()
    with sd.use_backend("cpu"):
        yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("name", SEQUENCES)
def test_any_number_of_threads_gives_the_references_result(name):
    layer, shape, dtype = SEQUENCES[name]
    x = sequence_input(shape, dtype)
    first = assert_agrees(layer, x, x)
    assert first["mask"].any()
    for threads in (1, 3):
        torch.set_num_threads(threads)
        torch.testing.assert_close(outcome(layer, x, x), first, rtol=0, atol=0)


@pytest.mark.parametrize("exponent", [-120, 126])
def test_a_long_signals_running_mean_neither_underflows_nor_overflows(exponent):
    x, layer = torch.randint(1, 4, (1, 1, 2_000_000)).float(), sd.ProbDropBlock(0.3, 1, layout="NCL")
    plain, scaled = (outcome(layer, each, x)["dx"] for each in (x, x * 2.0**exponent))
    assert (plain != scaled).sum() <= 2  # draws within rounding of their threshold


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_threads_that_share_a_run_can_work_in_place(dtype):
    x, layer = sequence_input((1, 301, 192), dtype), sd.ProbDropBlock(0.3, 7, layout=sd.Tokens(3))
    torch.manual_seed(0)
    expected = layer(x)
    torch.set_num_threads(3)
    torch.manual_seed(0)
    layer.inplace = True
    assert layer(x) is x
    assert torch.equal(x, expected)
