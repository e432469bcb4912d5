"""Each backend against the reference."""

from functools import partial

import pytest
import torch
from hypothesis import given, seed, settings

from structdrop._backends.native import build, recipes
from structdrop._backends.native.attention import Cpu
from structdrop.functional import drop_block, prob_drop_block
from tests.backends.native.cpu_cases import agree_on_sequences
from tests.support.samples import PATHS, STRIDES, path_input, random_case
from tests.support.targets import assert_agrees, channels_last, outcome, standing_in

both_formats = pytest.mark.parametrize("interleaved", [False, True], ids=["NCHW", "channels_last"])


def agree_on_random_cases(device, examples, most_elements, part=0):
    @seed(part)
    @settings(max_examples=examples, deadline=None, database=None)
    @given(random_case(most_elements))
    def check(case):
        layer, shape, dtype, x_strides, dy_strides = case
        torch.manual_seed(0)
        x, dy = (torch.randn(shape).to(device, dtype) for _ in range(2))
        assert_agrees(layer, STRIDES[x_strides](x), STRIDES[dy_strides](dy))

    check()


@both_formats
@pytest.mark.parametrize("path", PATHS)
def test_each_path(on_native_or_gpu, path, interleaved):
    layer, shape, dtype = PATHS[path]
    x = path_input(shape, dtype, on_native_or_gpu.device, interleaved)
    result = assert_agrees(layer, x)
    assert result["mask"].any()
    # Attention Dropout always gives a token's channels side by side.
    like = x.contiguous() if path.startswith("attention dropout") else x
    assert result["y"].stride() == result["dx"].stride() == like.stride()


@pytest.mark.parametrize("part", range(3))
def test_random_shapes_strides_and_dtypes(on_native_or_gpu, part):
    on = on_native_or_gpu
    # On a GPU, nearly each example makes Triton compile, so the parts can go to different workers.
    examples = {"triton": 5, "cuda": 40, "cpu": 100}[on.backend]
    agree_on_random_cases(on.device, examples, on.planes(200_000, 12_000), part)


@pytest.mark.slow
@pytest.mark.parametrize("target", recipes.cpu_targets())
def test_each_vector_width(target):
    if target not in recipes.cpu_targets()[recipes.cpu_targets().index(recipes.cpu().target) :]:
        pytest.skip(f"this processor lacks {target}")
    with standing_in("cpu", Cpu(build.load(recipes.cpu(target)))):
        agree_on_random_cases("cpu", 150, 100_000)
        agree_on_sequences()
        for dtype in (torch.float16, torch.bfloat16):
            every_value = torch.arange(-(2**15), 2**15).short().view(dtype).view(1, 64, 32, 32)
            result = assert_agrees(partial(drop_block, p=0.3, rescale="plane"), every_value, every_value)
            rounded = (every_value * result["scale"][..., None, None]).to(dtype)
            kept = result["y"] != 0
            torch.testing.assert_close(result["y"][kept], rounded[kept], rtol=0, atol=0, equal_nan=True)


@both_formats
@pytest.mark.parametrize("shape", [(1, 2, 512, 512), (1, 2, 48, 48, 48)])
def test_large_maps(on_hardware, shape, interleaved):
    assert_agrees(
        partial(prob_drop_block, block_size=7),
        path_input(shape, torch.float32, on_hardware.device, interleaved),
    )


@pytest.mark.parametrize("factor", [1e-36, 1e36])
def test_saliency_does_not_depend_on_the_planes_magnitude(on, factor):
    x = on.randn(1, 4, 20, 20).abs() + 0.1
    masks = [outcome(partial(prob_drop_block, p=0.3), each, x)["mask"] for each in (x, x * factor)]
    assert masks[0].any()
    assert torch.equal(*masks)


@both_formats
@pytest.mark.parametrize("rescale", ["plane", "batch"])
def test_thread_count_changes_no_bit(rescale, interleaved):
    x = path_input((1, 100, 40, 41), torch.float32, "cpu", interleaved)
    results = []
    for threads in (1, 3, 7, 2):
        torch.set_num_threads(threads)
        results.append(outcome(partial(prob_drop_block, rescale=rescale), x, x))
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)


@both_formats
def test_a_backend_repeats_itself_bit_for_bit(on_all_but_ptx, interleaved):
    x = path_input(
        (on_all_but_ptx.planes(32, 1), 16, 14, 14), torch.float32, on_all_but_ptx.device, interleaved
    )
    first = outcome(prob_drop_block, x, x)
    torch.testing.assert_close(outcome(prob_drop_block, x, x), first, rtol=0, atol=0)
    assert not torch.equal(outcome(prob_drop_block, x, x, seed=2)["mask"], first["mask"])


def test_nhwc_is_channels_last_spelled_out(on_all_but_ptx):
    x = on_all_but_ptx.randn(2, 16, 9, 10)
    torch.manual_seed(1)
    expected = prob_drop_block(channels_last(x), 0.3).permute(0, 2, 3, 1)
    torch.manual_seed(1)
    y = prob_drop_block(x.permute(0, 2, 3, 1).contiguous(), 0.3, layout="NHWC")
    assert y.is_contiguous()
    assert torch.equal(y, expected)
