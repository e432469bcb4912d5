"""The hardware and the versions that every row of results names."""

from functools import cache
from importlib.metadata import version

import torch
from cpuinfo import get_cpu_info


@cache
def describe(device: str) -> dict[str, str]:
    if device == "cuda":
        hardware = torch.cuda.get_device_name()
    else:
        vectors, threads = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
        hardware = f"{get_cpu_info().get('brand_raw', 'CPU')}, {vectors}, {threads} threads"
    versions = " ".join(f"{name}={version(name)}" for name in ("torch", "triton", "torchvision", "timm"))
    return {"device": device, "hardware": hardware, "versions": versions}
