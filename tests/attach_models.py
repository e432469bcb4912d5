"""Tiny models of the libraries' real classes, and a record of what attached layers are given.

The pickles in stored/ name this module, so it cannot move.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from structdrop import Layer, ProbDropBlock

WIDTH, HEADS = 16, 2

# Padded on the right, not at all, and on the left.
MASK = torch.tensor([[1] * 6 + [0] * 4, [1] * 10, [0] * 3 + [1] * 7])
IDS = torch.arange(5, 35).view(3, 10)

# The one block layer that needs to be told a sequence's padding.
PAPERS_FORM = ProbDropBlock(0.3, 2, causal=False)


def images(height=64, width=96):
    return torch.randn(2, 3, height, width, generator=torch.Generator().manual_seed(1))


def timm_model(name, **options):
    import timm

    return timm.create_model(name, num_classes=4, **options)


def timm_vit(name="vit_tiny_patch16_224", **options):
    return timm_model(
        name, **{"img_size": (64, 96), "embed_dim": WIDTH, "depth": 2, "num_heads": HEADS} | options
    )


def timm_swin(name="swin_tiny_patch4_window7_224"):
    return timm_model(
        name, img_size=(64, 96), embed_dim=WIDTH, depths=(2, 1), num_heads=(2, 2), window_size=4
    )


def timm_pvt():
    stages = {"depths": (1, 1), "embed_dims": (WIDTH, 32), "num_heads": (2, 2)}
    return timm_model("pvt_v2_b0", sr_ratios=(4, 2), mlp_ratios=(2, 2), **stages)


def timm_convnext():
    return timm_model("convnext_atto", depths=(1, 1, 1, 1), dims=(8, 8, 16, 16))


def timm_resnet(name="resnet18"):
    return timm_model(name, layers=(1, 1, 2, 1), channels=(16, 16, 16, 16))


def torchvision_resnet(block, **options):
    from torchvision.models import resnet

    return resnet.ResNet(getattr(resnet, block), [1, 1, 1, 1], num_classes=4, **options)


def transformer(kind, head="AutoModel", **options):
    """With every dropout of its own off, unless `options` say otherwise."""
    import transformers

    config = transformers.AutoConfig.for_model(kind)
    sizes = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "num_hidden_layers": 2, "vocab_size": 40}
    sizes |= dict.fromkeys(("intermediate_size", "hidden_dim", "embedding_size", "pooler_hidden_size"), WIDTH)
    sizes |= {"image_size": (64, 96), "patch_size": 16, "pad_token_id": 1, "local_attention": 4}
    sizes |= {
        name: 0.0 for name, value in vars(config).items() if "drop" in name and isinstance(value, float)
    }
    implementation = options.pop("attn_implementation", None)
    known = {name: value for name, value in sizes.items() if hasattr(config, name)}
    config = transformers.AutoConfig.for_model(kind, **known | options)
    return getattr(transformers, head).from_config(config, attn_implementation=implementation).train()


def bart(**options):
    sizes = {"encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": WIDTH, "decoder_ffn_dim": WIDTH}
    return transformer("bart", decoder_attention_heads=HEADS, use_cache=False, **sizes | options)


def torch_encoder(batch_first=True, dropout=0.0):
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, WIDTH, dropout=dropout, batch_first=batch_first)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=batch_first)


class Mixer(nn.Module):
    """A block of tokens, as a user might write it."""

    def __init__(self):
        super().__init__()
        self.num_heads = HEADS
        self.norm = nn.LayerNorm(WIDTH)
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.feed = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())

    def forward(self, x, attention_mask=None):
        return x + self.feed(self.mix(self.norm(x)).roll(1, 1))


class Patches(nn.Module):
    """A vision transformer for images of any size, with one class token."""

    def __init__(self, depth=2):
        super().__init__()
        self.cut = nn.Conv2d(3, WIDTH, 16, 16)
        self.blocks = nn.Sequential(*(Mixer() for _ in range(depth)))

    def forward(self, images):
        x = self.cut(images).flatten(2).mT
        return self.blocks(torch.cat([x.mean(1, keepdim=True), x], 1))


class Tagger(nn.Module):
    """Only the model is given the padding."""

    def __init__(self, depth=2):
        super().__init__()
        self.blocks = nn.Sequential(
            *(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(depth))
        )

    def forward(self, x, attention_mask=None):
        return self.blocks(x * 2)


def tokens():
    return torch.randn(*MASK.shape, WIDTH, generator=torch.Generator().manual_seed(1))


def on_images(model):
    return model(images())


def on_pixels(model):
    return model(images())[0]


def on_text(model, mask=MASK):
    return model(IDS, attention_mask=mask)[0]


def on_tokens(model):
    return model(tokens(), src_key_padding_mask=MASK == 0)


class Case(NamedTuple):
    build: Callable[[], nn.Module]
    run: Callable[[nn.Module], torch.Tensor]


class Call(NamedTuple):
    name: str
    x: torch.Tensor
    y: torch.Tensor
    mask: torch.Tensor | None
    layout: Any


def layers(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, Layer)}


def calls_in(model, run):
    """Every call of a layer during `run(model)`."""
    calls, names = [], {layer: name for name, layer in layers(model).items()}

    def record(layer, args, kwargs, y):
        layout = kwargs.get("_layout", getattr(layer, "layout", None))
        mask = args[1] if len(args) > 1 else None
        calls.append(Call(names[layer], args[0].detach().clone(), y.detach().clone(), mask, layout))

    hooks = [layer.register_forward_hook(record, with_kwargs=True) for layer in names]
    run(model)
    for hook in hooks:
        hook.remove()
    return calls


def dropped(call):
    """The share of the nonzero elements that the call zeroed."""
    return (((call.y == 0) & (call.x != 0)).sum() / (call.x != 0).sum()).item()


def enable_checkpointing(model, reentrant=False):
    """By transformers' own switch, which later releases have renamed."""
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": reentrant})


def gradients(model, run):
    model.zero_grad()
    output = seeded(run, model)
    weighted(output).backward()
    return output, {name: weight.grad for name, weight in model.named_parameters()}


def weighted(output):
    return (output * torch.linspace(0, 1, output.numel()).view(output.shape)).sum()


def seeded(run, model):
    torch.manual_seed(5)
    return run(model)


def fingerprint(model):
    """All that attach might change."""
    return [
        (
            name,
            sorted(vars(module)),
            list(module._forward_hooks),
            list(module._forward_pre_hooks),
            [
                repr(vars(module).get(key))
                for key in ("p", "dropout", "fused_attn", "_forward_hooks_with_kwargs")
            ],
            id(vars(module).get("config")),
        )
        for name, module in model.named_modules()
    ]
