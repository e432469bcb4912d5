"""The image classifiers. Only those that need torchvision or timm import them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import structdrop as sd

from .image_data import Images
from .options import Options, make_layer

# Up to this side, the paper's changes for CIFAR are made.
SMALL_SIDE = 64


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            convolution(inputs, outputs, 3, stride), nn.ReLU(), convolution(outputs, outputs, 3, 1)
        )
        self.shortcut = (
            nn.Identity() if (inputs, stride) == (outputs, 1) else convolution(inputs, outputs, 1, stride)
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.shortcut(x))


def convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


def small_resnet(images: Images) -> nn.Module:
    blocks = [ResidualBlock(*shape) for shape in [(16, 16, 1), (16, 32, 2), (32, 32, 1), (32, 64, 2)]]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, len(images.classes))]
    return nn.Sequential(convolution(images.channels, 16, 3, 1), nn.ReLU(), *blocks, *head)


def resnet50(images: Images) -> nn.Module:
    import torchvision

    model = torchvision.models.resnet50(num_classes=len(images.classes))
    model.conv1 = nn.Conv2d(
        images.channels, 64, 7, 1 if images.side <= SMALL_SIDE else 2, padding=3, bias=False
    )
    nn.init.kaiming_normal_(model.conv1.weight, mode="fan_out")  # as torchvision does
    if images.side <= SMALL_SIDE:
        model.maxpool = nn.Identity()
    return model


def wide_resnet28(images: Images) -> nn.Module:
    """Of width 10. The paper gives none, and this is the usual one."""
    from timm.layers import BatchNormAct2d, create_conv2d
    from timm.models.resnetv2 import ResNetV2

    shape = {
        "layers": (4, 4, 4),
        "channels": (160, 320, 640),
        "in_chans": images.channels,
        "stem_chs": 16,
        "basic": True,
        "bottle_ratio": 1,
    }
    model = ResNetV2(
        **shape, num_classes=len(images.classes), conv_layer=create_conv2d, norm_layer=BatchNormAct2d
    )
    if images.side <= SMALL_SIDE:
        model.stem = nn.Conv2d(images.channels, 16, 3, padding=1, bias=False)
    return model


def pvt_v2_b1(images: Images) -> nn.Module:
    import timm

    shared = {"num_classes": len(images.classes), "in_chans": images.channels}
    if images.side > SMALL_SIDE:
        return timm.create_model("pvt_v2_b1", **shared)
    # The third stage's usual 5 heads do not divide the paper's 64 channels.
    model = timm.create_model("pvt_v2_b1", **shared, embed_dims=(16, 32, 64, 128), num_heads=(1, 2, 4, 8))
    model.stages[2].downsample.proj.stride = (1, 1)
    return model


MODELS = {"small": small_resnet, "resnet50": resnet50, "wideresnet28": wide_resnet28, "pvt_v2_b1": pvt_v2_b1}


def build(options: Options, images: Images) -> nn.Module:
    """With the layer after each residual block, as the paper has it, in PVT too."""
    torch.manual_seed(options.seed)
    model = MODELS[options.model](images)
    if options.method != "none":
        after = ResidualBlock if options.model == "small" else None
        sd.attach(model, make_layer(options), after=after, where="block")
    return model.to(options.device, memory_format=torch.channels_last)
