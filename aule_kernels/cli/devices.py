"""The device that a command runs on."""

import torch

from aule_kernels.backends.triton.runtime.card import standing_in
from aule_kernels.core.errors import InputError
from aule_kernels.platform.system import device_name


def pick_device(name: str | None = None) -> torch.device:
    if name:
        try:
            return torch.empty(0, device=name.strip().lower()).device
        except (RuntimeError, AssertionError) as error:
            raise InputError(f"torch cannot use the device {name!r}: {str(error).splitlines()[0]}") from None
    for kind in ("cuda", "xpu", "mps"):
        if getattr(torch, kind).is_available():
            return torch.empty(0, device=kind).device
    return torch.device("cpu")


def describe_device(device: torch.device) -> str:
    return device_name(device) + (standing_in() if device.type == "cuda" else "")
