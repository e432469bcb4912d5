"""What only a GPU can show. The other test files run there too, through the `on` fixtures."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import structdrop as sd
from structdrop.functional import prob_drop_block
from tests.support.samples import PATHS, path_input
from tests.support.targets import assert_agrees, channels_last, outcome


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("side", [7, 56])
def test_one_launch_after_the_key_and_no_temporary(on_gpu, side, interleaved):
    if on_gpu.backend == "reference":
        pytest.skip("the reference is not fused")
    x = path_input((32, 64, side, side), torch.bfloat16, "cuda", interleaved)
    prob_drop_block(x)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        prob_drop_block(x)
        torch.cuda.synchronize()
    kernels = [
        event.name for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA
    ]
    ours = "strip_kernel" if on_gpu.backend == "triton" else "whole_layer_kernel"
    assert [ours in name for name in kernels] == [False, True]
    assert torch.cuda.max_memory_allocated() - before < 1.15 * x.nbytes


@pytest.mark.parametrize(
    "path", ["14x14", "uniform", "tiled", "padded heads", "padded attention", "grid", "attention dropout"]
)
def test_nothing_waits_for_the_gpu(on_gpu, path):
    layer, shape, dtype = PATHS[path]
    x = on_gpu.randn(*shape, dtype=dtype)
    outcome(layer, x, x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = outcome(layer, x, x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result["mask"].any()


def test_a_side_stream(on_gpu):
    fresh = on_gpu.randn(2, 8, 8, 8)
    expected = outcome(prob_drop_block, fresh, fresh)
    x = torch.zeros_like(fresh)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would now read the zeros
        actual = outcome(prob_drop_block, x.copy_(fresh), x)
    torch.cuda.synchronize()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="torch sees fewer than two GPUs")
def test_a_gpu_that_is_not_the_current_one(on_gpu):
    result = assert_agrees(prob_drop_block, torch.randn(2, 8, 8, 8, device="cuda:1"))
    assert (result["y"].device.index, torch.cuda.current_device()) == (1, 0)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    "shape", [(64, 256, 56, 56), (64, 512, 28, 28), (128, 1024, 14, 14), (256, 2048, 7, 7)]
)
def test_no_race_shows_when_the_gpu_is_full(on_gpu, shape, interleaved):
    """racecheck sees only shared memory, and Triton's threads trade bits through global memory."""
    x = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
    x = channels_last(x) if interleaved else x

    def run(inplace):
        torch.manual_seed(1)
        return prob_drop_block(x.clone(), inplace=inplace)

    first = run(False)
    for repeat in range(20):
        assert torch.equal(run(repeat % 2 == 0), first)
    # Among this many draws, a few lie within rounding of their thresholds, and each changes a plane.
    torch.manual_seed(1)
    with sd.use_backend("reference"):
        expected = prob_drop_block(x[:16])
    assert (first[:16] != expected).flatten(2).any(2).sum() <= 2
