"""torch picks an SDPA kernel by switches that the whole process shares."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.overrides import TorchFunctionMode

from aule_kernels.platform import forks
from aule_kernels.platform.modes import unpatched

# Without it, one thread would put back what another had set.
_lock = forks.lock(reentrant=True)


def _set(cudnn: bool, flash: bool, efficient: bool, unfused: bool) -> None:
    cuda.enable_cudnn_sdp(cudnn)
    cuda.enable_flash_sdp(flash)
    cuda.enable_mem_efficient_sdp(efficient)
    cuda.enable_math_sdp(unfused)


@contextlib.contextmanager
def without_cudnn() -> Iterator[None]:
    """Its backward pass keeps the strides of a shape's first output gradient, and gives NaN under very low scores."""
    with _lock:
        cudnn, unfused = cuda.cudnn_sdp_enabled(), cuda.math_sdp_enabled()
        flash, efficient = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled()
        # A program that has switched the unfused path off may have left no other kernel for the call.
        stranded = cudnn and not unfused
        _set(False, flash or stranded, efficient or stranded, unfused or stranded)
        try:
            yield
        finally:
            _set(cudnn, flash, efficient, unfused)


def has_cudnn(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip


def may_train_on_cudnn(*given: Tensor | None) -> bool:
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return False
    return any(each is not None and each.requires_grad and has_cudnn(each.device) for each in given)


class _SdpaWithoutCudnn(TorchFunctionMode):
    """At the call itself, because a host may switch cuDNN on around it, as ComfyUI does."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_sdpa = getattr(func, "__name__", "") == "scaled_dot_product_attention"
        with without_cudnn() if is_sdpa else contextlib.nullcontext():
            return unpatched(func)(*args, **(kwargs or {}))


def sound_gradients(*given: Tensor | None) -> contextlib.AbstractContextManager[object]:
    """Around a host's attention on these tensors."""
    return _SdpaWithoutCudnn() if may_train_on_cudnn(*given) else contextlib.nullcontext()
