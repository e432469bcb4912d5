"""diffusers' U-Nets and transformers, with random weights."""

import re

import pytest
import torch

import structdrop as sd
from tests import attach_models as m

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:(attach|site) ")]

STEP = torch.tensor([3, 7])


def noise(*shape):
    return torch.randn(2, *shape, generator=torch.Generator().manual_seed(1))


SMALL = {"num_attention_heads": 2, "attention_head_dim": 8, "in_channels": 4, "num_layers": 2}
UNET = {"in_channels": 4, "out_channels": 4, "layers_per_block": 1, "norm_num_groups": 4}
# Each has its class, its config, its arguments, and the ends of its sites' names.
MODELS = {
    "UNet2DModel": (
        UNET
        | {
            "block_out_channels": (256,),
            "down_block_types": ["AttnDownBlock2D"],
            "up_block_types": ["UpBlock2D"],
        },
        lambda: (noise(4, 16, 16), STEP),
        {"conv2", "to_out.1"},
    ),
    "UNet2DConditionModel": (
        UNET
        | {"block_out_channels": (16, 16), "cross_attention_dim": 12, "attention_head_dim": 2}
        | {"down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"]}
        | {"up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D"]},
        lambda: (noise(4, 16, 16), STEP, noise(77, 12)),
        {"conv2", "attn1", "attn2", "ff"},
    ),
    "DiTTransformer2DModel": (
        SMALL | {"sample_size": 16},
        lambda: (noise(4, 16, 16), STEP, STEP),
        {"attn1", "ff"},
    ),
    "PixArtTransformer2DModel": (
        SMALL | {"sample_size": 16, "cross_attention_dim": 16, "caption_channels": 12},
        lambda: (noise(4, 16, 16), noise(77, 12), STEP, {"resolution": None, "aspect_ratio": None}),
        {"attn1", "attn2", "ff"},
    ),
    "SD3Transformer2DModel": (
        SMALL
        | {
            "sample_size": 16,
            "joint_attention_dim": 12,
            "caption_projection_dim": 16,
            "pooled_projection_dim": 8,
        },
        lambda: (noise(4, 16, 16), noise(77, 12), noise(8), STEP),
        {"attn", "attn.to_add_out", "ff", "ff_context"},
    ),
    "FluxTransformer2DModel": (
        SMALL
        | {"num_single_layers": 2, "joint_attention_dim": 12, "pooled_projection_dim": 8}
        | {"axes_dims_rope": (2, 2, 4)},
        lambda: (
            noise(64, 4),
            noise(77, 12),
            noise(8),
            STEP.float(),
            *torch.zeros(141, 3).split([77, 64])[::-1],
        ),
        {"attn", "attn.to_add_out", "ff", "ff_context", "proj_out"},
    ),
    "WanTransformer3DModel": (
        SMALL | {"out_channels": 4, "text_dim": 12, "freq_dim": 8, "ffn_dim": 16, "attention_head_dim": 12},
        lambda: (noise(4, 2, 8, 8), STEP, noise(7, 12)),
        {"attn1", "attn2", "ffn"},
    ),
}


def build(name):
    import diffusers

    return getattr(diffusers, name)(**MODELS[name][0]).train()


@pytest.mark.parametrize("attention", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_each_branch_drops(name, attention):
    model, (_, arguments, ends) = build(name), MODELS[name]

    def run(model):
        return model(*arguments()).sample

    clean = run(model.eval())
    sites = sd.attach(model, sd.ProbDropBlock(0.2, 2), attention=attention)
    branches = [site for site in sd.plan(model).to_dict()["sites"] if site["at"] != "attention"]
    assert {site["at"] for site in branches} == {"branch"}
    assert {re.split(r"s\.\d\.", site["name"])[-1] for site in branches} == ends
    assert len(sites) - len(branches) == attention * sum(
        hasattr(each, "processor") for each in model.modules()
    )
    assert torch.equal(run(model), clean)
    with sd.monitor(model.train()) as report:
        run(model).square().mean().backward()
    dropped = [share for key, share in report.as_dict().items() if key.startswith("dropped/")]
    assert len(dropped) >= len(sites)
    assert all(0.1 < share < 0.3 for share in dropped)
    for call in m.calls_in(model, run):
        assert call.layout == "NCHW" if call.x.dim() == 4 and "conv" in call.name else call.layout != "NCL"
        assert not isinstance(call.layout, sd.TokenGrid)


@pytest.mark.parametrize("name", MODELS)
def test_attention_at_rate_zero_is_the_models_own_and_checkpoints_change_nothing(name):
    model = build(name)

    def run(model):
        return model(*MODELS[name][1]()).sample

    clean = m.seeded(run, model)
    sd.attach(model, sd.ProbDropBlock(0.0), attention=True)
    torch.testing.assert_close(m.seeded(run, model), clean, atol=1e-4, rtol=1e-4)
    sd.detach(model)
    sd.attach(model, sd.ProbDropBlock(0.2), attention=True)
    model.enable_gradient_checkpointing()
    checkpointed = m.gradients(model, run)
    model.disable_gradient_checkpointing()
    torch.testing.assert_close(m.gradients(model, run), checkpointed)


def test_a_processor_without_torchs_attention_is_refused():
    from diffusers.models.attention_processor import AttnProcessor

    model = build("UNet2DConditionModel")
    sd.attach(model, sd.DropBlock(), attention=True)
    model.set_attn_processor(AttnProcessor())
    with pytest.raises(ValueError, match="AttnProcessor of 'down_blocks"):
        model(*MODELS["UNet2DConditionModel"][1]())
    sd.detach(model)
    with pytest.raises(ValueError, match="default processor"):
        sd.attach(model, sd.DropBlock(), attention=True)


def test_a_causal_video_autoencoder_is_refused():
    from diffusers import AutoencoderKLWan

    with pytest.raises(ValueError, match="may be causal; use DropBlock"):
        sd.attach(AutoencoderKLWan(base_dim=4, num_res_blocks=1), sd.ProbDropBlock())
