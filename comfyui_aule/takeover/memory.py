"""ComfyUI reserves room for a score matrix unless it has a flash kernel of its own. On Aule, a model needs none."""

import contextlib
from collections.abc import Iterator
from typing import Any

import comfy.model_management
import torch

import aule_kernels as aule

# ComfyUI's own estimates, in MiB for each latent pixel: without a flash kernel, and with one for each byte of dtype.
QUADRATIC_RESERVE = 0.15
LINEAR_RESERVE = 0.01


def _serves(host: aule.Host, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether Aule takes a long call with wide heads. ComfyUI's own attention may still win a race for one,
    but its split and sub-quadratic forms then fit their chunks to the memory that is free."""
    probe = torch.empty(128, device=device, dtype=dtype).expand(1, 8, 4096, 128)
    with host.running() as settings:
        backend = aule.explain(probe, probe, probe, causal=False).backend
    return backend not in (None, "torch") or settings.backend == "torch"


@contextlib.contextmanager
def reserving_less(host: aule.Host, patcher: Any) -> Iterator[None]:
    model, management = patcher.model, comfy.model_management
    if (
        management.xformers_enabled()
        or management.pytorch_attention_flash_attention()
        or "memory_required" in vars(model)
        or not _serves(host, patcher.load_device, dtype := getattr(model, "get_dtype_inference", model.get_dtype)())
    ):
        yield
        return
    stock, share = model.memory_required, dtype.itemsize * LINEAR_RESERVE / QUADRATIC_RESERVE
    model.memory_required = lambda *args, **kwargs: stock(*args, **kwargs) * share
    try:
        yield
    finally:
        del model.memory_required
