"""Print versions and each backend's state, test it against the reference, and time it."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from itertools import product

import torch
from torch import Tensor

from .. import __version__, functional
from .._backends import PREFERENCE, build, toolchain, try_load, use_backend
from .._backends.interface import Unavailable
from .._layouts import AttentionMap, Tokens
from .._naive import naive_prob_drop_block

_VARIABLES = (
    "STRUCTDROP_BACKEND", "STRUCTDROP_CACHE", "CXX", "CUDA_HOME", "CUDA_PATH",
    "ATEN_CPU_CAPABILITY", "TRITON_INTERPRET",
)  # fmt: skip

_LAYERS: dict[str, Callable[[Tensor], Tensor]] = {
    "ProbDropBlock": partial(functional.prob_drop_block, p=0.3),
    "DropBlock": partial(functional.drop_block, p=0.3),
    "BatchDropBlock": partial(functional.batch_drop_block, p=0.3),
    "Dropout": partial(functional.dropout, p=0.3),
}


def _padded(layer: Callable[..., Tensor], x: Tensor, **options: object) -> Tensor:
    lengths = torch.tensor([[9], [x.shape[-2]]], device=x.device)
    return layer(x, attention_mask=torch.arange(x.shape[-2], device=x.device) < lengths, p=0.3, **options)


def _attention_dropout(x: Tensor) -> Tensor:
    return _padded(
        functional.attention_dropout, x, weight=torch.linspace(-0.2, 0.2, x.shape[2], device=x.device)
    )


_TOKEN_LAYERS: dict[str, tuple[Callable[[Tensor], Tensor], tuple[int, ...]]] = {
    "ProbDropBlock on heads": (partial(_padded, functional.prob_drop_block, layout=Tokens(2)), (2, 24, 64)),
    "ProbDropBlock on attention": (
        partial(_padded, functional.prob_drop_block, layout=AttentionMap()),
        (2, 2, 24, 24),
    ),
    "AttentionDropout": (_attention_dropout, (2, 24, 64)),
}


def run() -> int:
    for name, value in _facts():
        print(f"{name:<20}{value}")
    devices = [torch.device("cpu")]
    if torch.cuda.is_available():
        devices.append(torch.device("cuda", torch.cuda.current_device()))
    results = [_check_device(device) for device in devices]
    if len(devices) == 1:
        print("\nOn a GPU: torch sees none, so the 'triton' and 'cuda' backends are not in use.")
    return 0 if all(results) else 1


def _facts() -> Iterator[tuple[str, object]]:
    yield "structdrop", __version__
    yield "Python", f"{platform.python_version()} on {platform.platform()}"
    yield "torch", f"{torch.__version__}, CUDA {torch.version.cuda}"
    yield "Triton", next((each.version for each in metadata.distributions(name="triton")), "not installed")
    yield "processor", f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    for index in range(torch.cuda.device_count()):
        yield (
            f"cuda:{index}",
            f"{torch.cuda.get_device_name(index)}, {torch.cuda.get_device_capability(index)}",
        )
    for tool in toolchain.TOOLS:
        try:
            yield tool, toolchain.version(tool)
        except Unavailable as error:
            yield tool, error
    yield "cache", build.cache_folder()
    yield from ((name, os.environ[name]) for name in _VARIABLES if name in os.environ)


def _check_device(device: torch.device) -> bool:
    shape = (256 if device.type == "cuda" else 8, 512, 14, 14)
    x = torch.randn(shape, device=device, requires_grad=True)
    naive = _time(partial(naive_prob_drop_block, p=0.1, block_size=4), x)
    print(
        f"\nOn {device}, in order of preference. Times are ProbDropBlock's forward plus backward on {shape}."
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
    print(f"  {'naive':<10} {naive * 1e3:.2f} ms, by torch.rand and max_pool2d")
    return all_agree


def _cases() -> Iterator[
    tuple[str, Callable[[Tensor], Tensor], tuple[int, ...], torch.dtype, torch.memory_format]
]:
    """Both memory formats, each on a small plane in bfloat16 and on a large one in float32; then tokens."""
    inputs = (((2, 16, 7, 7), torch.bfloat16), ((1, 4, 70, 66), torch.float32))
    for name, (shape, dtype), format in product(
        _LAYERS, inputs, (torch.contiguous_format, torch.channels_last)
    ):
        yield name, _LAYERS[name], shape, dtype, format
    for name, (layer, sizes) in _TOKEN_LAYERS.items():
        yield name, layer, sizes, torch.float32, torch.contiguous_format


def _first_fault(backend: str, device: torch.device) -> str | None:
    for name, layer, shape, dtype, format in _cases():
        torch.manual_seed(0)
        x, dy = (torch.randn(shape, dtype=dtype, device=device).to(memory_format=format) for _ in range(2))
        try:
            torch.testing.assert_close(*(_outcome(each, layer, x, dy) for each in (backend, "reference")))
        except Exception as error:  # a kernel that fails is what a report is for
            return f"{name} on {shape}, {dtype}, {format}: {' '.join(str(error).split())}"
    return None


def _outcome(backend: str, layer: Callable[[Tensor], Tensor], x: Tensor, dy: Tensor) -> tuple[Tensor, ...]:
    torch.manual_seed(1)
    with use_backend(backend):
        y = layer(x.requires_grad_())
    return y, *torch.autograd.grad(y, x, dy)


def _time(layer: Callable[[Tensor], Tensor], x: Tensor) -> float:
    """The median of a few runs. The first, which may compile, cannot be it."""
    times = []
    for _ in range(7):
        start = time.perf_counter()
        torch.autograd.grad(layer(x), x, x)
        if x.is_cuda:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
