"""Names for the hardware, drivers and libraries that a finding depends on."""

import contextlib
import ctypes
import functools
import hashlib
import importlib
import platform
import sys
from pathlib import Path
from typing import Any

import torch

VERSION = "0.1.0"
PACKAGE = Path(__file__).parent.parent
_DISPLAY_ADAPTERS = r"SYSTEM\CurrentControlSet\Control\Class\{4d36e968-e325-11ce-bfc1-08002be10318}"


@functools.cache
def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.split(":")[1].strip()
    return platform.processor() or platform.machine()


def device_name(device: torch.device) -> str:
    if device.type in ("cuda", "xpu"):
        return str(getattr(torch, device.type).get_device_name(device))
    return f"{_processor()}, {torch.get_num_threads()} threads" if device.type == "cpu" else device.type


@functools.cache
def _nvidia_driver() -> str | None:
    with contextlib.suppress(OSError, AttributeError):
        nvml = ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
        if nvml.nvmlInit_v2() == 0:
            nvml.nvmlSystemGetDriverVersion(version := ctypes.create_string_buffer(96), len(version))
            nvml.nvmlShutdown()
            return version.value.decode(errors="replace")
    return None


@functools.cache
def _amd_driver() -> str | None:
    """Adrenalin's on Windows. On Linux, that of AMD's own kernel module; the one in the kernel has no version."""
    with contextlib.suppress(OSError):
        if sys.platform != "win32":
            return Path("/sys/module/amdgpu/version").read_text().strip()
        return _windows_display_drivers()
    return None


def _windows_display_drivers() -> str:
    winreg: Any = importlib.import_module("winreg")
    versions = set()
    with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _DISPLAY_ADAPTERS) as adapters:
        for index in range(winreg.QueryInfoKey(adapters)[0]):
            with contextlib.suppress(OSError), winreg.OpenKey(adapters, winreg.EnumKey(adapters, index)) as adapter:
                versions.add(winreg.QueryValueEx(adapter, "DriverVersion")[0])
    return ", ".join(sorted(versions))


def driver(device: torch.device) -> str:
    """Where none can be read, the system's release stands for it: Apple's, and AMD's on Linux, come with it."""
    version = None
    if device.type == "cuda":
        version = _amd_driver() if torch.version.hip else _nvidia_driver()
    elif device.type == "xpu":
        version = getattr(torch.xpu.get_device_properties(device), "driver_version", None)
    return f"driver {version}" if version else f"{platform.system()} {platform.release()}"


def kernel_sources() -> list[Path]:
    return sorted(path for path in (PACKAGE / "backends").rglob("*") if path.suffix in (".py", ".spvasm"))


@functools.cache
def build() -> str:
    """With a digest of the kernels, since a `git pull` changes them and not the version."""
    digest = hashlib.sha256()
    for path in kernel_sources():
        digest.update(path.read_bytes())
    return f"{VERSION}+{digest.hexdigest()[:8]}"


def describe(device: torch.device, *others: str) -> str:
    hardware = [device_name(device)] + [driver(device)] * (device.type != "cpu")
    return "; ".join([*hardware, *filter(None, others), f"torch {torch.__version__}", f"Aule {build()}"])
