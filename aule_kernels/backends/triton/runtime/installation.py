"""Whether Triton is there and new enough, and the exact command that mends it if not."""

import contextlib
import functools
import importlib
import importlib.metadata
import shlex
import subprocess
import sys

import torch

from aule_kernels.core.errors import summarise

OLDEST_TRITON, OLDEST_TORCH = (3, 4), "2.8"
# The Triton that each torch was built for, by torch's minor version. Another can break `torch.compile`.
_TRITON_FOR_TORCH = {8: "3.4", 9: "3.5", 10: "3.6", 11: "3.6", 12: "3.7", 13: "3.7", 14: "3.8"}
_DISTRIBUTIONS = ("triton-windows", "triton", "triton-rocm", "pytorch-triton-rocm", "pytorch-triton")


def _minor(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2])


@functools.cache
def import_problem(module: str) -> str | None:
    try:
        importlib.import_module(module)
    except Exception as error:  # a broken install raises anything
        return summarise(error)
    return None


def remedy() -> str:
    """For this Python and this torch."""
    on_windows, minor = sys.platform == "win32", _minor(torch.__version__)[1]
    if minor < min(_TRITON_FOR_TORCH):
        return f"Upgrade torch to {OLDEST_TORCH} or later, with the command for your card from pytorch.org"
    package, index = "triton-windows" if on_windows else "triton", []
    if torch.version.hip and not on_windows:  # AMD's build is on torch's own index
        package = "triton-rocm" if minor >= 10 else "pytorch-triton-rocm"
        index = ["--index-url", "https://download.pytorch.org/whl/rocm{}.{}".format(*_minor(torch.version.hip))]
    version = f"=={_TRITON_FOR_TORCH[minor]}.*" if minor in _TRITON_FOR_TORCH else ""
    words = [sys.executable, "-m", "pip", "install", "--force-reinstall", "--no-deps", package + version, *index]
    return f"Run: {subprocess.list2cmdline(words) if on_windows else shlex.join(words)}"


def remedy_for(error: Exception) -> str:
    """For a kernel that failed to compile or to launch."""
    if "CUDA driver" in str(error):
        return "Update the NVIDIA driver"
    if (
        any(words in str(error) for words in ("C compiler", "Python.h", "returned non-zero exit status"))
        and torch.version.hip
    ):
        headers = f"python{sys.version_info.major}.{sys.version_info.minor}-dev"
        return f"On AMD, Triton needs a C compiler and Python's headers. On Ubuntu: sudo apt install gcc {headers}"
    return f"If Triton itself is broken, reinstall it. {remedy()}"


@functools.cache
def triton_problem() -> str | None:
    if problem := import_problem("triton"):
        return f"Triton does not import ({problem}). {remedy()}"
    import triton

    if _minor(triton.__version__) < OLDEST_TRITON:
        return f"Triton {triton.__version__} is older than {'.'.join(map(str, OLDEST_TRITON))}. {remedy()}"
    return None


@functools.cache
def triton_version() -> str:
    """With the package's own suffix: triton-windows ships its fixes as .postN, which `triton.__version__` lacks."""
    import triton

    for name in _DISTRIBUTIONS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            if (version := importlib.metadata.version(name)).startswith(triton.__version__):
                return version
    return str(triton.__version__)
