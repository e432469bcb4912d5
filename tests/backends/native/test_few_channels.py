"""channels_last maps whose channels do not fill the CPU's vectors, which have steps of their own."""

import pytest
import torch

import structdrop as sd

LAYERS = [
    sd.ProbDropBlock(0.3, 3),
    sd.ProbDropBlock(0.3, 2, rescale="batch", inplace=True),
    sd.DropBlock(0.3, 1),
    sd.BatchDropBlock(0.3, 3, rescale="plane"),
]


@pytest.mark.parametrize("layer", LAYERS, ids=["salient", "in place", "no blocks", "shared"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("call", ["dense", "sliced", "fused"])
def test_they_give_what_nchw_does(layer, dtype, call):
    def outcome(x, channels):
        torch.manual_seed(0)
        leaf = x.clone().requires_grad_()
        x = (leaf * 1)[:, :channels]
        y = sd.fused.add_relu(layer, x, x.detach() - 1) if call == "fused" else layer(x)
        return y, torch.autograd.grad(y, leaf, y.detach() + 1)

    # On each side of where those steps end. The larger maps take several spans of a plane.
    for channels, *sides in [(2, 1, 3), (3, 47, 61), (5, 7, 7), (13, 19, 21), (31, 16, 16), (33, 9, 5)]:
        x = torch.randint(-4, 5, (2, channels + (call == "sliced"), *sides)).to(dtype)
        with sd.use_backend("cpu"):
            interleaved = outcome(x.contiguous(memory_format=torch.channels_last), channels)
            torch.testing.assert_close(interleaved, outcome(x, channels), rtol=0, atol=0)
