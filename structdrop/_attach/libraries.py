"""What other libraries say of their own modules. Classes are known by name, so that none is imported."""

import re
import sys
from typing import Any

from torch import nn

from .._core.checks import full_name

LEAST_TRANSFORMERS = (5, 13)


def class_names(module: nn.Module) -> list[str]:
    """Of the module's class, and then of its bases."""
    return [full_name(kind) for kind in type(module).__mro__]


def libraries(module: nn.Module) -> set[str]:
    """Those that define the module's class or one of its bases."""
    return {name.partition(".")[0] for name in class_names(module)} & {"timm", "torchvision", "transformers"}


def is_transformers_model(module: nn.Module) -> bool:
    return "transformers.modeling_utils.PreTrainedModel" in class_names(module)


def is_whole_model(module: nn.Module) -> bool:
    """Whether it is a model of transformers or of timm, or one tower of it, and not a lesser part."""
    in_timm = "timm" in libraries(module) and hasattr(module, "forward_features")
    return in_timm or is_transformers_model(module)


def is_checkpointing_layer(module: nn.Module) -> bool:
    """transformers derives its encoder and decoder layers from one class."""
    return "transformers.modeling_layers.GradientCheckpointingLayer" in class_names(module)


def names_beside(module: nn.Module) -> dict[str, Any]:
    """The globals of the file of transformers that defines the module's class or a base, if there is one."""
    files = (kind.__module__ for kind in type(module).__mro__)
    file = next((name for name in files if name.startswith("transformers.models.")), None)
    return vars(sys.modules[file]) if file else {}


def check_transformers_version() -> None:
    """Earlier releases name their modules and masks otherwise. Call it once the library is imported."""
    version = sys.modules["transformers"].__version__
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < LEAST_TRANSFORMERS:
        least = ".".join(map(str, LEAST_TRANSFORMERS))
        raise ValueError(
            f"attach needs transformers {least} or later, but {version} is installed; "
            f"run pip install 'transformers>={least}'"
        )
