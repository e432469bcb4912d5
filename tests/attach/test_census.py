"""One call of attach, with no `after=`, on widely used models. Weights are random."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

import structdrop as sd
from tests import attach_models as m
from tests.attach import test_diffusers

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:(attach|site) ")]

MASK = (torch.arange(24) < torch.tensor([[24], [16]])).long()
HEADS = sd.Tokens(4)


class Entry(NamedTuple):
    build: Callable
    inputs: Callable
    layouts: set  # all that its sites use
    causal: bool = False


def image(side=64):
    return lambda: (torch.randn(2, 3, side, side),)


def text():
    return {"input_ids": torch.randint(3, 90, (2, 24)), "attention_mask": MASK}


def pixels():
    return {"pixel_values": torch.randn(2, 3, 64, 64)}


def both():
    return text() | pixels()


def translation():
    return text() | {"decoder_input_ids": torch.randint(3, 90, (2, 12))}


def grids(*sides, prefix=0):
    return {sd.TokenGrid((side, side), prefix) for side in sides}


def from_torchvision(name, layouts=("NCHW",), inputs=None, **options):
    def build():
        import torchvision

        return torchvision.models.get_model(name, num_classes=10, **options)

    return pytest.param(Entry(build, inputs or image(), set(layouts)), id=f"torchvision-{name}")


def from_timm(name, layouts=("NCHW",), side=64, **options):
    return pytest.param(
        Entry(lambda: m.timm_model(name, **options), image(side), set(layouts)), id=f"timm-{name}"
    )


def from_transformers(name, inputs, layouts, causal=False, **options):
    def build():
        import transformers

        kind = getattr(transformers, name)
        made = {key: value(transformers) if callable(value) else value for key, value in options.items()}
        return kind(kind.config_class(**made))

    return pytest.param(Entry(build, inputs, set(layouts), causal), id=name)


def from_diffusers(name, layouts):
    arguments = test_diffusers.MODELS[name][1]
    return pytest.param(Entry(lambda: test_diffusers.build(name), arguments, set(layouts)), id=name)


ENCODER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
TEXT = ENCODER | {"vocab_size": 100}
VISION = ENCODER | {"image_size": 64, "patch_size": 8}
TOWERS = {"text_config": TEXT, "vision_config": VISION}
STAGES = {"hidden_sizes": [8, 16, 32, 32], "depths": [1] * 4}
TWO_STACKS = {"d_model": 32} | {
    f"{stack}_{name}": size
    for stack in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 64}.items()
}
SPECIAL = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}

CENSUS = [
    *map(from_torchvision, ("resnet18", "resnext50_32x4d", "regnet_y_400mf", "convnext_tiny", "densenet121")),
    *map(from_torchvision, ("efficientnet_b0", "efficientnet_v2_s", "shufflenet_v2_x0_5")),
    *map(from_torchvision, ("mobilenet_v2", "mobilenet_v3_small")),
    from_torchvision("swin_t", ["NHWC"]),
    from_torchvision("vgg11_bn", init_weights=False),
    from_torchvision("googlenet", aux_logits=False, init_weights=False),
    from_torchvision("vit_b_32", grids(2, prefix=1), image_size=64),
    from_torchvision("r3d_18", ["NCDHW"], lambda: (torch.randn(2, 3, 4, 32, 32),)),
    *map(from_timm, ("resnet50", "resnetv2_50", "seresnext26d_32x4d", "convnext_atto", "convnextv2_atto")),
    *map(from_timm, ("efficientnet_b0", "tf_efficientnetv2_b0", "mobilenetv3_small_100", "regnety_002")),
    *map(from_timm, ("mobilenetv4_conv_small", "densenet121", "cspdarknet53", "mobilevit_xxs")),
    from_timm("inception_v3", side=96),
    from_timm("maxvit_nano_rw_256", ["NCHW", "NHWC"], img_size=64),
    from_timm(
        "swin_tiny_patch4_window7_224", {"NHWC"} | grids(16, 8, 4, 2), img_size=64, depths=(1, 1, 1, 1)
    ),
    from_timm("vit_tiny_patch16_224", grids(4, prefix=1), img_size=64, depth=2),
    from_timm("deit_tiny_patch16_224", grids(4, prefix=1), img_size=64, depth=2),
    from_timm("eva02_tiny_patch14_224", grids(4, prefix=1), 56, img_size=56, depth=2),
    from_timm("beit_base_patch16_224", grids(4, prefix=1), img_size=64, depth=2, embed_dim=48),
    *(
        from_transformers(name, text, [HEADS], **TEXT)
        for name in ("BertModel", "RobertaModel", "DebertaV2Model", "MPNetModel")
    ),
    from_transformers("DistilBertModel", text, [HEADS], **TEXT, hidden_dim=64),
    from_transformers("ModernBertModel", text, [HEADS], **TEXT, **SPECIAL, cls_token_id=1, sep_token_id=2),
    *(
        from_transformers(name, pixels, grids(8, prefix=1), **VISION)
        for name in ("ViTModel", "Dinov2Model", "CLIPVisionModel")
    ),
    from_transformers("ResNetModel", pixels, ["NCHW"], embedding_size=8, **STAGES),
    from_transformers("ConvNextModel", pixels, ["NCHW"], **STAGES),
    from_transformers(
        "SwinModel", pixels, grids(16, 8), embed_dim=16, depths=[1, 1], num_heads=[2, 2], window_size=4
    ),
    from_transformers(
        "SegformerModel", pixels, grids(16, 8, 4, 2), hidden_sizes=[8, 16, 40, 32], depths=[1] * 4
    ),
    from_transformers(
        "DetrModel",
        pixels,
        ["NCHW", HEADS],
        **TWO_STACKS,
        num_queries=8,
        backbone_config=lambda library: library.ResNetConfig(embedding_size=8, **STAGES),
    ),
    from_transformers(
        "VideoMAEModel",
        lambda: {"pixel_values": torch.randn(2, 4, 3, 64, 64)},
        [sd.TokenGrid((2, 8, 8))],
        **VISION,
        num_frames=4,
    ),
    from_transformers("CLIPModel", both, {HEADS} | grids(8, prefix=1), True, **TOWERS),
    from_transformers("SiglipModel", both, {HEADS} | grids(8), **TOWERS),
    from_transformers("GPT2LMHeadModel", text, [HEADS], True, vocab_size=100, n_embd=32, n_layer=2, n_head=4),
    *(
        from_transformers(name, text, [HEADS], True, **TEXT, num_key_value_heads=2, head_dim=8)
        for name in ("LlamaForCausalLM", "Qwen3ForCausalLM", "Gemma3ForCausalLM")
    ),
    from_transformers(
        "T5Model", translation, [HEADS], True, vocab_size=100, d_model=32, d_kv=8, num_layers=2, num_heads=4
    ),
    from_transformers("BartModel", translation, [HEADS], True, vocab_size=100, **TWO_STACKS),
    from_transformers(
        "WhisperModel",
        lambda: {
            "input_features": torch.randn(2, 80, 60),
            "decoder_input_ids": torch.randint(3, 90, (2, 12)),
        },
        [HEADS],
        True,
        **TWO_STACKS,
        **SPECIAL,
        vocab_size=100,
        max_source_positions=30,
        decoder_start_token_id=1,
    ),
    from_transformers(
        "Wav2Vec2Model",
        lambda: {"input_values": torch.randn(2, 8000)},
        [HEADS],
        **ENCODER,
        conv_dim=[16] * 7,
        num_conv_pos_embedding_groups=4,
        layerdrop=0.0,
        mask_time_prob=0.0,
    ),
    from_transformers(
        "LlavaModel",
        lambda: {"input_ids": torch.tensor([[5, *[3] * 64, 6, 7]] * 2)} | pixels(),
        [HEADS, *grids(8, prefix=1)],
        True,
        text_config=TEXT | {"model_type": "llama"},
        vision_config=VISION | {"model_type": "clip_vision_model"},
        image_token_index=3,
        vision_feature_layer=-1,
    ),
    from_diffusers("UNet2DModel", ["NCHW", sd.Tokens(32)]),
    from_diffusers("UNet2DConditionModel", ["NCHW", sd.Tokens(2)]),
    *(from_diffusers(f"{name}Transformer2DModel", [sd.Tokens(2)]) for name in ("DiT", "SD3", "Flux")),
]


@pytest.mark.parametrize("entry", CENSUS)
def test_one_call_is_enough(entry):
    model, inputs = entry.build(), entry.inputs()

    def run(model):
        output = model(**inputs) if isinstance(inputs, dict) else model(*inputs)
        return output if torch.is_tensor(output) else output[0]

    with torch.no_grad():
        before = run(model.eval())
        if entry.causal:
            with pytest.raises(ValueError, match="causal"):
                sd.attach(model, sd.ProbDropBlock(0.1, causal=False))
        sites = sd.attach(model, sd.ProbDropBlock(0.3))
        assert "block's output" not in str(sd.plan(model))
        assert torch.equal(run(model), before)

    # timm starts some branches at zero, and there is nothing to drop from those until the first step.
    if any(name.endswith("weight") and not weight.any() for name, weight in model.named_parameters()):
        m.weighted(run(model.train())).backward()
        torch.optim.Adam(model.parameters(), 1e-4).step()
    calls = m.calls_in(model.train(), lambda model: m.weighted(run(model)).backward())
    assert len(calls) == len(sites) > 1
    assert sum(m.dropped(call) > 0 for call in calls) >= 0.8 * len(calls)
    assert all(weight.grad.isfinite().all() for weight in model.parameters() if weight.grad is not None)

    assert {call.layout for call in calls} == entry.layouts
    for call in calls:
        if call.layout in ("NCHW", "NHWC"):  # the images are square, so the map's axes are the equal ones
            height, width = call.x.shape[2:] if call.layout == "NCHW" else call.x.shape[1:3]
            assert height == width
        assert call.mask is None or call.layout != HEADS
