"""The device that a command runs on."""

import platform
from pathlib import Path

import torch

from aule_kernels.errors import InputError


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


def device_name(device: torch.device) -> str:
    if device.type in ("cuda", "xpu"):
        return str(getattr(torch, device.type).get_device_name(device))
    if device.type != "cpu":
        return device.type
    facts = Path("/proc/cpuinfo")
    lines = facts.read_text().splitlines() if facts.exists() else []
    model = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{model}, {torch.get_num_threads()} threads"
