"""An image's three channels in channels_last, beside the same in NCHW. They fill no vector."""

from typing import Any

import pytest
import torch

from .contenders import ours
from .timing import Batch, forward_and_backward, measure
from .workloads import DTYPES, Workload


@pytest.mark.parametrize("name", ["ProbDropBlock", "DropBlock", "BatchDropBlock"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_three_channels(benchmark: Any, record: Any, device: str, name: str, dtype: torch.dtype) -> None:
    workload = Workload("Three channels", (32, 3, 224, 224), "channels_last", dtype)
    layer = ours(workload)[name].to(device)
    inputs = (each.activations(device) for each in (workload, workload._replace(form="NCHW")))
    step, floor = (forward_and_backward(layer, Batch((x,), torch.randn_like(x))) for x in inputs)
    if results := measure(benchmark, step, floor, device):
        record(workload.group, workload, name, **results)
