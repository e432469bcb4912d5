"""Times the small ResNet's training step with no layer, ProbDropBlock and torchvision's DropBlock."""

import statistics

from torch import nn
from torch.utils.data import Subset

from . import image_models
from .image_data import Images
from .options import Options, each_run
from .training import in_turns, training_steps

STEPS = 40


def side_by_side(options: Options, images: Images, weight_decay: float) -> list[float]:
    """The median step time in seconds with no layer, with ProbDropBlock and with torchvision's DropBlock.

    The three models start from the same weights, get the same batches, and take their steps in turns. Both
    layers have the same block size, and drop at the full `p` from the first step.
    """
    samples = images.train.samples
    repeated = Subset(samples, [index % len(samples) for index in range(STEPS * options.batch_size)])
    data = images.train._replace(samples=repeated)
    plain, ours, theirs = (
        each_run(options, method=method, fixed=True, rate="fraction", epochs=1, checkpoints=None)[0]
        for method in ("none", "probdropblock", "dropblock")
    )
    runs = [
        (image_models.build(plain, images), plain),
        (image_models.build(ours, images), ours),
        (add_torchvision_layers(image_models.build(plain, images), options), theirs),
    ]
    steps = [training_steps(model, data, run, weight_decay) for model, run in runs]
    return [statistics.median(times) for times in in_turns(steps, options.device)]


def add_torchvision_layers(model: nn.Sequential, options: Options) -> nn.Module:
    """They go where `image_models.build` attaches ours: after each residual block."""
    from torchvision.ops import DropBlock2d

    for index, block in enumerate(list(model)):
        if isinstance(block, image_models.ResidualBlock):
            model[index] = nn.Sequential(block, DropBlock2d(options.p, options.block_size))
    return model
