"""No hidden token changes one bit of an output of `fused.attention`, on any backend or path."""

import random

import pytest
import torch

import structdrop as sd
from structdrop._ops.attention import chunked
from tools import ptx

MASKS = ["is_causal", "boolean", "additive", "lowest float", "prefix", "chunks", "documents"]


def _masks(kind, tokens, cut, dtype, device):
    """Arguments under which no query before `cut` sees a key from there on. Documents see only themselves."""
    if kind == "is_causal":
        return {"is_causal": True}
    index = torch.arange(tokens, device=device)
    if kind == "prefix":
        index = index.clamp(min=cut // 2)
    elif kind == "chunks":
        index = (index - cut).div(7, rounding_mode="floor")
    visible = index[:, None] >= index
    if kind == "documents":
        visible = (index[:, None] < cut) == (index < cut)
    if kind in ("additive", "lowest float"):
        hidden = -torch.inf if kind == "additive" else torch.finfo(dtype).min
        return {"attn_mask": torch.randn(tokens, tokens).to(device, dtype).where(visible, hidden)}
    return {"attn_mask": visible}


def _random_layer(chance):
    return sd.ProbDropBlock(
        chance.choice([0.1, 0.4]),
        chance.choice([1, 4, 4, (9, 2), (3, 40), 50]),
        rescale=chance.choice(["plane", "batch", "none"]),
        max_saliency=chance.choice([None, None, float("inf")]),
    )


def _assert_no_leak(layer, kind, chance, dtype, device, longest, padded):
    tokens = chance.randint(longest // 2, longest)
    cut = chance.randint(1, tokens - 1)
    masks = _masks(kind, tokens, cut, dtype, device)
    inputs = torch.randn(3, 2, 2, tokens, 16).to(device, dtype)
    real = (torch.rand(2, tokens) < 0.8).to(device)
    real[:, 0] = True  # with "lowest float", a query whose own keys are all padding would see the later ones

    def attend():
        torch.manual_seed(1)
        return sd.fused.attention(layer, *inputs, **masks, attention_mask=real if padded else None)

    edited, kept = slice(cut, None), slice(cut)
    if kind == "documents":
        edited, kept = kept, edited
    before = attend()
    inputs[..., edited, :] = 10 * torch.randn_like(inputs[..., edited, :])
    # A uniform layer's rate and scale count a sample's real tokens, as its definition says.
    if isinstance(layer, (sd.ProbDropBlock, sd.Dropout)):
        real[0, edited], real[1, edited] = False, ~real[1, edited]
    after = attend()
    assert torch.equal(*(each[:, :, kept].contiguous().view(torch.uint8) for each in (before, after)))
    assert not torch.equal(before, after)


@pytest.mark.parametrize("path", ["float32", "bfloat16", "whole planes", "bands", "plain steps", "eval"])
@pytest.mark.parametrize("kind", MASKS)
def test_prob_drop_block(on_hardware, kind, path, monkeypatch):
    dtype = {"bfloat16": torch.bfloat16, "whole planes": torch.float64, "bands": torch.float64}
    if path == "bands":
        monkeypatch.setattr(chunked, "_CPU_PIECE", 1)
        monkeypatch.setattr(chunked, "_GPU_PIECE", 1)
    chance = random.Random(f"{kind} {path}")
    for padded in (False, True):
        layer = _random_layer(chance).train(path != "eval")
        if path == "plain steps":
            layer.register_forward_hook(lambda *_: None)
        _assert_no_leak(layer, kind, chance, dtype.get(path, torch.float32), on_hardware.device, 220, padded)


@pytest.mark.parametrize("layer", [sd.DropBlock, sd.BatchDropBlock, sd.Dropout])
@pytest.mark.parametrize("kind", MASKS)
def test_the_uniform_layers(on_hardware, kind, layer):
    _assert_no_leak(layer(0.3), kind, random.Random(kind), torch.float32, on_hardware.device, 120, True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", MASKS)
def test_on_every_backends_row_kernels(on_kernels, kind):
    layer = sd.ProbDropBlock(0.3)
    _assert_no_leak(layer, kind, random.Random(kind), torch.float32, on_kernels.device, 60, True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", MASKS)
def test_on_tritons_attention_kernels(kind):
    with ptx.running(capability=80):
        _assert_no_leak(sd.ProbDropBlock(0.3), kind, random.Random(kind), torch.bfloat16, "cpu", 150, True)
