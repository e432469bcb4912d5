"""The private functions of torch's that structdrop calls, and what it reads from torch's inner workings.

Most are looked up with a stand-in, for a release that lacks them. A stand-in gives the answer that sends a
call down a slower way, which needs only public names. Where there is no such way, it says what is missing.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from operator import attrgetter
from typing import Any, TypeVar
from uuid import uuid4

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.functional import scaled_dot_product_attention

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _find(module: str, name: str, stand_in: Any) -> Any:
    try:
        return attrgetter(name)(import_module(module))
    except (ImportError, AttributeError):
        return stand_in


def _perhaps(*_: object) -> bool:
    return True


def _never(*_: object) -> bool:
    return False


def _missing(name: str) -> Callable[[], Any]:
    def refuse() -> Any:
        raise RuntimeError(
            f"torch {torch.__version__} lacks {name}, without which attach cannot distinguish a checkpoint's "
            "recomputation from a new call; upgrade structdrop, or attach only to blocks that take the mask "
            "as an argument"
        )

    return refuse


# Tensors that have memory of their own, unlike a tracer's.
PLAIN = (Tensor, nn.Parameter)

# Whether this runs within one of `torch.func`'s transforms.
is_transforming: Callable[[], bool] = _find("torch._C", "_are_functorch_transforms_active", _perhaps)

is_jit_tracing: Callable[[], bool] = _find("torch._C", "_is_tracing", torch.jit.is_tracing)

# Whether a tensor is a compiler's stand-in, which has a shape but no values.
is_fake: Callable[[Tensor], bool] = _find("torch._subclasses.fake_tensor", "is_fake", _never)

# Within it, an operator runs without its derivative, which the Function around it supplies.
below_autograd = _find("torch._C", "_AutoDispatchBelowAutograd", torch.no_grad)

# The base of every BatchNorm class, the lazy and synchronised ones too.
BatchNorm: Any = nn.BatchNorm1d.__base__

# The number of the backward pass that this thread is running, or -1.
backward_pass: Callable[[], int] = _find(
    "torch._C", "_current_graph_task_id", _missing("_current_graph_task_id")
)

_running_node = _find("torch._C", "_current_autograd_node", _missing("_current_autograd_node"))
_compile_id = _find("torch._guards", "CompileContext.current_compile_id", uuid4)
_is_intercepted = _find("torch._C", "_dispatch_isTensorSubclassLike", _perhaps)
_is_only_zeros = _find("torch", "Tensor._is_zerotensor", _perhaps)
_without_transforms = _find("torch._C", "_DisableFuncTorch", nullcontext)
_without_modes = _find("torch.utils._python_dispatch", "_disable_current_modes", nullcontext)

# The name of the method by which DataParallel copies a module.
REPLICATE = "_replicate_for_data_parallel"

# The method by which a module takes its own entries from a state dict, before its children see theirs.
LOAD_STATE = "_load_from_state_dict"

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_GLOBAL_HOOKS = tuple(f"_global{name}" for name in _HOOKS)


def has_tangents() -> bool:
    """Whether forward-mode derivatives are being taken."""
    return getattr(forward_ad, "_current_level", 0) >= 0


def is_ordinary(x: Tensor) -> bool:
    """Whether `x` is just its memory, and no mode, transform or tangent must see what is done with it."""
    return type(x) in PLAIN and not (
        _is_intercepted(x) or x.is_neg() or _is_only_zeros(x) or is_transforming() or has_tangents()
    )


def is_dtensor(x: object) -> bool:
    """Without importing `DTensor`, which takes a second."""
    return type(x) not in PLAIN and isinstance(x, Tensor) and hasattr(x, "device_mesh")


def whole(x: Any) -> Any:
    """All of a `DTensor`, as an ordinary tensor. Anything else is returned as it is."""
    return x.full_tensor() if is_dtensor(x) else x


def is_context_parallel() -> bool:
    """Whether this runs within torch's `context_parallel`, which replaces its attention function."""
    function = nn.functional.scaled_dot_product_attention
    if function is scaled_dot_product_attention:
        return False
    return str(getattr(function, "__module__", "")).startswith("torch.distributed.")


def is_asked_by_tensor_parallelism() -> bool:
    """Whether the walk over modules that has reached the caller is `distribute_module`'s or a style's."""
    if torch.compiler.is_compiling():
        return False
    frame = inspect.currentframe()
    for _ in range(2):  # past this function and its caller
        frame = frame.f_back if frame else None
    while frame and frame.f_globals.get("__name__") == nn.Module.__module__:
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__", "").startswith("torch.distributed.tensor.")


def base_of(x: Tensor) -> Tensor:
    """The tensor that `x` is a view of, or else `x`."""
    base = getattr(x, "_base", None)
    return x if base is None else base


@contextmanager
def real_tensors() -> Iterator[None]:
    """Within it, new tensors have memory, even inside a transform or a tracer."""
    with _without_transforms(), _without_modes():
        yield


def constant_when_compiled(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without its import of the whole compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_compiled
def compiler_may_recompute() -> bool:
    """Whether the compiler may run any part of forward again in backward, to save memory."""
    return _find("torch._functorch.config", "activation_memory_budget", 0) < 1


@constant_when_compiled
def compilation() -> str:
    """A name for the graph that is being compiled. The stand-in gives a new one each time."""
    return str(_compile_id())


def stored_as_it_lies(x: Tensor) -> Tensor:
    """A view that changes nothing, but makes Inductor write `x` to memory with these strides."""
    return x.as_strided(x.shape, x.stride())


def stored(x: Tensor) -> Tensor:
    """The same, with the strides that Inductor prefers. Only call it while a compiler traces."""
    return _find("torch._inductor.test_operators", "realize", stored_as_it_lies)(x)


def is_compiled(module: nn.Module) -> bool:
    """Whether it comes from `torch.compile`, or its own `compile` was called."""
    return hasattr(module, "_orig_mod") or getattr(module, "_compiled_call_impl", None) is not None


def forget_compiled_graphs() -> None:
    """Make compiled models compile again on their next call. Their guards do not notice new hooks."""
    if "torch._dynamo" in sys.modules:
        _find("torch._dynamo", "reset_code_caches", torch.compiler.reset)()


def running_node_notes() -> dict[Any, Any] | None:
    """The metadata of the autograd node that this thread is running, or None outside backward."""
    node = _running_node()
    return None if node is None else node.metadata


def hooks_of(module: nn.Module) -> list[Any]:
    """Whatever a call of the module runs besides its `forward`. None stands for hooks that cannot be seen."""
    hooks: list[Any] = []
    for holder, names in ((module, _HOOKS), (nn.modules.module, _GLOBAL_HOOKS)):
        for name in names:
            if (found := getattr(holder, name, None)) is None or found:  # most are empty
                hooks += [None] if found is None else list(found.values())
    return hooks


def has_backward_hooks(module: nn.Module) -> bool:
    """torch gives these the gradient of what the module's last forward hook returns."""
    return bool(module._backward_hooks or module._backward_pre_hooks)


def forward_hooks(module: nn.Module) -> list[Any]:
    """The module's own forward pre-hooks, and then its forward hooks."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def first_forward_hook(module: nn.Module) -> Any:
    """The hook that is the first to see the module's output, or None."""
    hooks = [*nn.modules.module._global_forward_hooks.values(), *module._forward_hooks.values()]
    return hooks[0] if hooks else None


def remove_forward_hooks(module: nn.Module, is_unwanted: Callable[[Any], bool]) -> None:
    """Remove forward hooks and pre-hooks without their handles, which do not follow a hook that is moved."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in list(hooks.items()) if is_unwanted(hook)]:
            hooks.pop(key, None)  # DataParallel's replicas share these, on threads of their own
            module._forward_pre_hooks_with_kwargs.pop(key, None)
            module._forward_hooks_with_kwargs.pop(key, None)
            module._forward_hooks_always_called.pop(key, None)


def replace_call(module: nn.Module, function: Callable[..., Any]) -> None:
    """Make `module(...)` run the function and no hook. `module.forward` stays as it is."""
    vars(module)["_call_impl"] = function


def assert_without_waiting(condition: Tensor, message: str) -> None:
    """An assertion that a compiled or captured graph can hold."""
    torch._assert_async(condition, message)


def call_with_passing_effects(function: Callable[[], Any]) -> Any:
    """Call a function that undoes its own side effects, which the compiler would refuse in a checkpoint."""
    if torch.compiler.is_dynamo_compiling():
        allow = getattr(torch._dynamo.utils, "_disable_side_effect_safety_checks_for_current_subtracer", None)
        if allow is not None:
            return allow(function)
    return function()
