"""Every private name of torch that Aule uses, each beside the public way to go on if a release drops it.

Most only save microseconds, which count because a UNet makes 140 attention calls in a step that the CPU bounds.
"""

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend

NAMES: list[str] = []  # a test removes each in turn


def _find(name: str, otherwise: Any) -> Any:
    NAMES.append(name)
    try:
        return operator.attrgetter(name)(torch)
    except AttributeError:
        return otherwise


def _any_function_mode() -> bool:
    return bool(torch.overrides.has_torch_function((None,)))


def has_no_memory(tensor: Tensor) -> bool:
    try:
        return tensor.numel() > 0 and tensor.data_ptr() == 0
    except RuntimeError:
        return True


def _public_sdpa() -> Callable[..., Tensor]:
    named = torch.nn.functional.scaled_dot_product_attention
    return named if inspect.isbuiltin(named) else torch.ops.aten.scaled_dot_product_attention


# The function behind torch.nn.functional's name, which `install` and other libraries replace.
stock_sdpa: Callable[..., Tensor] = _find("_C._nn.scaled_dot_product_attention", _public_sdpa())
# The kernel that SDPA would pick. Assuming the unfused one sends large calls to our tiles, in linear memory.
sdpa_choice: Callable[..., int] = _find("_fused_sdp_choice", lambda *_, **__: SDPBackend.MATH.value)

set_grad_enabled: Callable[[bool], object] = _find("_C._set_grad_enabled", torch.set_grad_enabled)
is_tracing: Callable[[], bool] = _find("_C._is_tracing", torch.jit.is_tracing)  # type: ignore[attr-defined]
# Where this is true, callers ask about their own device.
may_autocast: Callable[[], bool] = _find("_C._is_any_autocast_enabled", lambda: True)

# torch's tracers enter a function mode as well as a dispatch mode.
dispatch_mode_count: Callable[[], int] = _find("_C._len_torch_dispatch_stack", _any_function_mode)
function_mode_count: Callable[[], int] = _find("_C._len_torch_function_stack", _any_function_mode)
_function_mode_at = _find("_C._get_function_stack_at", None)
_dispatch_mode_at = _find("_C._get_dispatch_stack_at", None)
_has_dual_level = _find("autograd.forward_ad._current_level", None) is not None

# Whether vmap, grad or another transform has wrapped the tensor. A wrapper has no memory of its own.
is_transformed: Callable[[Tensor], bool] = _find("_C._functorch.is_functorch_wrapped_tensor", has_no_memory)
# Where this is true, callers look at their own tensors.
may_transform: Callable[[], bool] = _find("_C._are_functorch_transforms_active", lambda: True)

# Without it, a mode may be entered between two graphs, and torch's compiler fails if a tensor subclass then meets it.
_frame_compiler = _find("_C._dynamo.eval_frame.get_eval_frame_callback", lambda: None)
# Without it, no operation is put off, so nothing is fused.
_swap_contents = _find("_C._swap_tensor_impl", None)
CAN_BECOME = _swap_contents is not None

current_gpu: Callable[[], int] = _find("_C._cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = _find(
    "_C._cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream
)
# Inductor's allocator, which skips the argument parser and the dispatcher.
empty_on_current_gpu: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor] = _find(
    "_C._dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)


def may_have_tangents() -> bool:
    """Where this is true, callers look at their own tensors."""
    return not _has_dual_level or forward_ad._current_level >= 0


def dispatch_modes() -> list[Any]:
    """If they cannot be listed, a FLOP counter that was made before Aule's first traced call counts nothing for it."""
    if _dispatch_mode_at is None or dispatch_mode_count is _any_function_mode:
        return []
    return [_dispatch_mode_at(index) for index in range(dispatch_mode_count())]


def may_be_under_mode(class_name: str) -> bool:
    """Whether a function mode of this class is active. If modes cannot be listed, any one may be it."""
    for index in range(function_mode_count()):
        if _function_mode_at is None or type(_function_mode_at(index)).__name__ == class_name:
            return True
    return False


def may_have_forward_hooks(module: torch.nn.Module) -> bool:
    """Its own, or those for all modules. If they cannot be listed, it may."""
    return bool(
        getattr(module, "_forward_hooks", True) or getattr(torch.nn.modules.module, "_global_forward_hooks", True)
    )


def become(tensor: Tensor, other: Tensor) -> None:
    """Turn a tensor of a subclass into the plain tensor `other`, for all who hold it."""
    vars(tensor).clear()
    tensor.__class__ = Tensor
    _swap_contents(tensor, other)


def children(module: torch.nn.Module) -> Mapping[str, torch.nn.Module | None]:
    return vars(module).get("_modules") or dict(module.named_children())


def is_compiled(module: torch.nn.Module) -> bool:
    """By `torch.compile(module)`, by `module.compile()`, or by compiling its `forward`."""
    own = vars(module)
    forward = own.get("forward") or type(module).forward  # not bound, which would take most of the time
    return own.get("_compiled_call_impl") is not None or hasattr(forward, "_torchdynamo_orig_callable")


def may_compile_callees() -> bool:
    """Whether this is a piece of a compiled function that runs eagerly, between two of its graphs."""
    return bool(_frame_compiler())


def shortcut(op: Any, run: Callable[..., Any]) -> None:
    """Make calls of `op` go to `run(through_torch, *arguments)`. Without this, they go through torch's dispatcher."""
    # An op is called with the function modes set aside, so there only the true count can tell of a tracer.
    if (through_torch := getattr(op, "_op", None)) and dispatch_mode_count is not _any_function_mode:
        op._op = functools.partial(run, through_torch)


def allow_recompiles(count: int) -> Any:
    """A context. Without it, a benchmark of a model with many kinds of block stops with torch's own explanation."""
    config = _find("_dynamo.config", None)
    limits = [name for name in ("recompile_limit", "cache_size_limit") if hasattr(config, name)]
    return config.patch({limits[0]: count}) if limits else contextlib.nullcontext()
