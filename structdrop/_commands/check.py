"""Print version information, compare each available backend with the reference, and time it."""

import os
import platform
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata

import torch
from torch import Tensor
from tqdm import tqdm

from .. import __version__, functional
from .._backends import PREFERENCE, first_use, try_load, use_backend
from .._backends.folders import cache_folder
from .._backends.interface import Unavailable, is_out_of_memory
from .._backends.native import toolchain
from .attention_cases import ATTENTION_CASES
from .attention_comparison import compare_attention
from .cases import cases
from .comparison import compare
from .naive import naive_prob_drop_block

_VARIABLES = (
    "STRUCTDROP_BACKEND", "STRUCTDROP_CACHE", "CXX", "CUDA_HOME", "CUDA_PATH",
    "ATEN_CPU_CAPABILITY", "TRITON_INTERPRET",
)  # fmt: skip


def run() -> int:
    for name, value in _facts():
        print(f"{name:<20}{value}")
    devices = [torch.device("cpu")]
    if torch.cuda.is_available():
        # First, since the CPU's kernels take a while to build, and a run may be cut short.
        devices.insert(0, torch.device("cuda", torch.cuda.current_device()))
    results = [_check_device(device) for device in devices]
    if len(devices) == 1:
        print("\nNo GPU is available to torch, so the 'triton' and 'cuda' backends were not checked.")
    return 0 if all(results) else 1


def _facts() -> Iterator[tuple[str, object]]:
    yield "structdrop", __version__
    yield "Python", f"{platform.python_version()} on {platform.platform()}"
    yield "torch", f"{torch.__version__}, CUDA {torch.version.cuda}"
    yield "Triton", next((each.version for each in metadata.distributions(name="triton")), "not installed")
    yield "processor", f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    for index in range(torch.cuda.device_count()):
        name, driver = first_use.describe(index)
        yield (
            f"cuda:{index}",
            f"{name}, {torch.cuda.get_device_capability(index)}, driver {driver}",
        )
    for tool in toolchain.TOOLS:
        try:
            yield tool, toolchain.version(tool)
        except Unavailable as error:
            yield tool, error
    try:
        yield "cache", cache_folder()
    except Unavailable as error:
        yield "cache", error
    yield from ((name, os.environ[name]) for name in _VARIABLES if name in os.environ)


def _check_device(device: torch.device) -> bool:
    shape = (256 if device.type == "cuda" else 8, 512, 14, 14)
    x = torch.randn(shape, device=device, requires_grad=True)
    naive = _time(partial(naive_prob_drop_block, p=0.1, block_size=4), x)
    print(
        f"\nBackends for {device}, in order of preference. "
        f"Times are for ProbDropBlock's forward and backward passes on an input of shape {shape}."
    )
    all_agree = True
    for name in PREFERENCE[device.type]:
        backend = try_load(name, device)
        if isinstance(backend, str):
            print(f"  {name:<10} cannot run: {backend}")
        elif name != "reference" and (fault := _first_fault(name, device)):
            print(f"  {name:<10} MISMATCH with the reference: {fault}")
            all_agree = False
        else:
            with use_backend(name):
                seconds = _time(functional.prob_drop_block, x)
            state = "ready" if name == "reference" else "ready, agrees with the reference"
            print(
                f"  {name:<10} {state}; {seconds * 1e3:.2f} ms, {naive / seconds:.1f} times as fast as naive"
            )
    print(f"  {'naive':<10} {naive * 1e3:.2f} ms (a baseline written with torch.rand and max_pool2d)")
    return all_agree


def _first_fault(backend: str, device: torch.device) -> str | None:
    """Triton compiles for most cases, which takes minutes in all, so each is named as it starts."""
    every = [(str(case), partial(compare, case)) for case in cases()]
    every += [(str(case), partial(compare_attention, case)) for case in ATTENTION_CASES]
    too_large = 0
    with tqdm(every, f"  {backend}", unit="case", leave=False) as progress:
        for case, comparison in progress:
            progress.set_postfix_str(case)
            try:
                comparison(backend, device)
            except Exception as error:  # a kernel that fails is what a report is for
                if not is_out_of_memory(error):
                    return f"{case}: {' '.join(str(error).split())}"
                too_large += 1
    if too_large:
        print(
            f"  {backend:<10} ran out of memory on {too_large} of {len(every)} cases, which were not checked"
        )
    return None


def _time(layer: Callable[[Tensor], Tensor], x: Tensor) -> float:
    """The median seconds of forward plus backward."""
    from torch.utils.benchmark import Timer  # importing it looks for CUDA, and may print

    names = {"layer": layer, "x": x}
    timer = Timer("torch.autograd.grad(layer(x), x, x)", globals=names, num_threads=torch.get_num_threads())
    return timer.blocked_autorange().median
