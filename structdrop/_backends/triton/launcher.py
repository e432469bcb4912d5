"""Launches a kernel with its arguments given by name, and with little work on the host.

Triton's own `kernel[grid](...)` inspects and hashes every argument on every call, which takes longer than a
small kernel runs. A `Launcher` is for one grid and one set of constants, so it looks its kernel up once.
"""

import struct
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import knobs
from triton.runtime import driver

from ..._core.spec import LiveRate, SeedRate, Spec
from ..first_use import Kernel, admit
from ..interface import Unavailable, is_out_of_memory

Arguments = dict[str, Any]

ADVICE = "Triton needs a C compiler, Python's headers, a supported GPU, and a writable TRITON_CACHE_DIR."

# With no profiler, a launch needs no description of itself, and no hook before or after.
_NO_HOOKS = (None, None, None)

_pack_double = struct.Struct("<d").pack

_BLOCK_REGISTERS = 65536
_THREAD_REGISTERS = 255

# Why each compilation failed, so that later calls do not spend seconds on it again.
_not_compiled: dict[str, str] = {}


class Gpu(NamedTuple):
    device: int | None  # its index, or None for Triton's interpreter
    capability: int  # such as 90; it is 0 unless the GPU is NVIDIA's
    shared_bytes: int  # the most that one program can have
    processors: int
    # What the backend chooses to run on it:
    tuned: bool = True  # whether the kernels of `strips` may run
    far: bool = False  # whether offsets take 64 bits even where 32 would do


def describe(device: int | None) -> Gpu:
    if device is None:
        return Gpu(None, 0, 0, 0)
    active = driver.active
    if active.get_current_device() != device:
        with torch.cuda.device(device):
            return describe(device)
    target = active.get_current_target()
    capability = target.arch if target.backend == "cuda" else 0
    properties = active.utils.get_device_properties(device)
    return Gpu(device, capability, properties["max_shared_mem"], properties["multiprocessor_count"])


class Launcher:
    """The kernel's pointers have names that end in `_ptr`. Arguments that it does not take are left out.

    Args:
        device: the GPU's index, or None for Triton's interpreter.
        stages: how many turns of a loop its loads may run ahead.
        registers: the most that a thread may have.
        fixed: the arguments that are the same in every call. They override those of a call. Each of the
            others must keep its type, and if it is a number, the kernel must not specialise on it.
    """

    def __init__(
        self,
        kernel: Any,
        device: int | None,
        programs: int,
        warps: int,
        stages: int = 3,
        registers: int = _THREAD_REGISTERS,
        /,
        **fixed: Any,
    ) -> None:
        self._kernel = kernel
        self._device = device
        self._grid = (programs, 1, 1)
        self._options = _options(warps, registers) | {"num_stages": stages}
        self._fixed = fixed
        self._in_order = itemgetter(*kernel.arg_names)
        self._pointers = [name for name in kernel.arg_names if name.endswith("_ptr") and name not in fixed]
        self._when_aligned: Any = None

    def __call__(self, given: Arguments) -> None:
        arguments = self._in_order(given | self._fixed)
        if self._device is None:
            self._kernel[self._grid](*arguments, **self._options)
            return
        active = driver.active
        if active.get_current_device() != self._device:
            with torch.cuda.device(self._device):
                self(given)
            return
        addresses = 0
        for name in self._pointers:
            if given[name] is not None:
                addresses |= given[name].data_ptr()
        # Triton compiles in which pointers are multiples of 16. Only the usual case is kept here.
        compiled = None if addresses % 16 else self._when_aligned
        if compiled is None:
            compiled = self._compile(arguments)
            if admit(Kernel(compiled.name, self._device, compiled.kernel)) and addresses % 16 == 0:
                self._when_aligned = compiled
        profiler = knobs.runtime.launch_enter_hook
        if getattr(profiler, "calls", profiler):
            compiled[self._grid](*arguments)
        else:
            stream = active.get_current_stream(self._device)
            compiled.run(
                *self._grid, stream, compiled.function, compiled.packed_metadata, *_NO_HOOKS, *arguments
            )

    def _compile(self, arguments: tuple[Any, ...]) -> Any:
        if _not_compiled and (fault := _not_compiled.get(self._variant(arguments))):
            raise Unavailable(fault)
        try:
            compiled = self._kernel.warmup(*arguments, grid=self._grid, **self._options)
            compiled[self._grid]  # this loads it onto the GPU
        except Exception as error:  # compilers and drivers fail in many ways
            if is_out_of_memory(error):
                raise
            fault = f"compiling {self._kernel.__name__} failed ({_cause(error)}). {ADVICE}"
            _not_compiled[self._variant(arguments)] = fault
            raise Unavailable(fault) from error
        return compiled

    def _variant(self, arguments: tuple[Any, ...]) -> str:
        """What tells this compilation from the kernel's others."""
        compiled_in = [
            value if parameter.is_constexpr else getattr(value, "dtype", value is None)
            for parameter, value in zip(self._kernel.params, arguments, strict=True)
        ]
        return repr((self._kernel.__name__, self._device, self._options, compiled_in))


def _cause(error: BaseException) -> str:
    """Triton wraps an error once for each function that led to it, with all of that function's source."""
    return _cause(error.__cause__) if error.__cause__ else f"{type(error).__name__}: {error}"


def _options(warps: int, registers: int) -> dict[str, Any]:
    # Outside its debug mode Triton writes overflow checks only to remove them, which slows compiling.
    options = {"num_warps": warps, "enable_fp_fusion": True, "sanitize_overflow": False}
    if not torch.version.hip:
        # Given no limit, NVIDIA's assembler aims at a round number of registers and will spill to reach it.
        options["maxnreg"] = min(registers, _BLOCK_REGISTERS // (32 * warps))
    return options


def float_bits(value: float) -> int:
    """Triton would round a float argument to 32 bits."""
    return int.from_bytes(_pack_double(abs(value)), "little")


def bound_of(spec: Spec) -> float | None:
    """The bound on saliency, as kernels take it. If no float32 is above it, None, which costs nothing."""
    return spec.max_saliency if spec.max_saliency < torch.finfo(torch.float32).max else None


def chance_arguments(chance: SeedRate, spare: Tensor) -> Arguments:
    """Those of `steps.read_chance`. By value, `spare` fills the pointer's place. Nothing may write it."""
    if isinstance(chance, float):
        return {"chance_bits": float_bits(chance), "chance_ptr": spare}
    if isinstance(chance, LiveRate):
        return {"chance_bits": -float_bits(chance.exponent), "chance_ptr": chance.p.view(torch.int64)}
    return {"chance_bits": -1, "chance_ptr": chance.view(torch.int64)}
