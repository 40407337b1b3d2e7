"""The errors that Aule raises, and its log."""

import logging
import os
import re
import tempfile
import traceback

from aule_kernels.platform import forks

log = logging.getLogger("aule_kernels")

_DISK_IS_FULL = re.compile(
    "No space left|not enough space on the disk|Disk quota exceeded|File too large|No usable temporary directory"
)

_said: set[str] = set()
_said_lock = forks.lock()


class AuleError(Exception):
    """The base of every error that Aule raises."""


class InputError(AuleError, ValueError):
    """An argument or a setting is wrong."""


class UnsupportedError(AuleError, RuntimeError):
    """The call is valid, but what was asked to run it cannot."""


class DeviceError(RuntimeError):
    """A failure of a back end's device, which its other kernels would meet too."""

    lost = False


class FailedCheck(RuntimeError):
    """A kernel's first-use check went wrong."""


def is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":  # torch's, without importing it
        return True
    return isinstance(error, RuntimeError) and any(
        phrase in str(error) for phrase in ("out of memory", "can't allocate memory")
    )


def disk_remedy(error: BaseException) -> str:
    """Empty unless a full disk is its cause. A compiler or a child process can only say so in words."""
    if _DISK_IS_FULL.search("".join(traceback.format_exception(error))):
        return "The disk is full. Free some space where your home and temporary folders are, and restart"
    return ""


def raise_if_disk_is_full() -> None:
    """After a driver's crash, which a full disk causes when the driver has mapped its cache into memory."""
    for folder in (None, os.path.expanduser("~")):
        try:
            with tempfile.TemporaryFile(dir=folder) as file:
                file.write(bytes(2**20))
        except OSError as error:
            if disk_remedy(error):
                raise


def raise_hidden_interrupt(error: Exception) -> None:
    """Ctrl+C inside Python's own thread waits can come out as a RuntimeError about a lock, which no kernel caused."""
    frames = {frame for frame, _ in traceback.walk_tb(error.__traceback__)}
    earlier = error.__context__
    while isinstance(earlier, Exception):
        earlier = earlier.__context__
    # One that the caller was already handling was caught in none of these frames.
    if earlier is not None and earlier.__traceback__ is not None and earlier.__traceback__.tb_frame in frames:
        raise earlier from None


def raise_if_blameless(error: Exception) -> None:
    """Lets through what is no failure of a kernel: an interrupt, a wrong index, and running out of memory."""
    raise_hidden_interrupt(error)
    if is_out_of_memory(error) or "device-side assert" in str(error):
        raise error


def say_once(level: int, message: str) -> None:
    with _said_lock:
        if message in _said:
            return
        _said.add(message)
    log.log(level, "Aule: %s", message)


def summarise(error: BaseException) -> str:
    """One line: compiler errors run to pages, and end with their cause."""
    while type(error).__name__ == "CompilationError" and error.__cause__:  # Triton raises one for each caller
        error = error.__cause__
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {lines[-1][:200]}" if lines else type(error).__name__
