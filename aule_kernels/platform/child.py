"""Run Python code in another process, where a driver's crash or hang costs this one nothing."""

import contextlib
import json
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from aule_kernels.platform.system import PACKAGE

_MARK = "\naule's answer: "
# The path goes in an argument, because Windows portable ComfyUI ignores PYTHONPATH. The exit skips the teardown.
_BEFORE = """
import json, os, sys
sys.path[:], request, answer = json.loads(sys.argv[1]), json.loads(sys.argv[2]), None
"""
_AFTER = f"""
print({_MARK!r} + json.dumps(answer), flush=True)
os._exit(0)
"""
# A Python error; SIGINT, SIGKILL and SIGTERM; and Windows's Ctrl+C. None of them is a driver's doing.
_ORDINARY_EXITS = (1, -2, -9, -15, 0xC000013A)
POLL_SECONDS = 0.1


class ChildDied(RuntimeError):
    """It crashed, or hung."""


class ChildHung(ChildDied):
    """Or the computer was very busy."""


def can_start() -> bool:
    """A frozen application's executable is not Python."""
    return bool(sys.executable) and not getattr(sys, "frozen", False)


def run(code: str, request: object, seconds: float, while_waiting: Callable[[], None] = lambda: None) -> Any:
    """`code` reads `request` and sets `answer`. Both travel as JSON."""
    # ComfyUI loads this package without putting it on the path.
    home, path = str(PACKAGE.parent), list(map(str, sys.path))
    path = path if home in path else [home, *path]
    command = [sys.executable, "-c", _BEFORE + code + _AFTER, json.dumps(path), json.dumps(request)]
    # Counted in polls, and not by the clock, which runs on while the program is suspended.
    polls_left, hidden = seconds / POLL_SECONDS, getattr(subprocess, "CREATE_NO_WINDOW", 0)
    # A pipe, since a file could not be written on a full disk.
    process = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, creationflags=hidden
    )
    try:
        while (printed := _output(process, POLL_SECONDS)) is None:
            while_waiting()
            if (polls_left := polls_left - 1) <= 0:
                raise ChildHung(f"hung for {seconds:g} s in a separate process")
    except BaseException:
        process.kill()
        _output(process, 1)  # one that is stuck inside a driver may never end
        raise
    if _MARK in printed:
        return json.loads(printed.rsplit(_MARK, 1)[1].splitlines()[0])
    if process.returncode in _ORDINARY_EXITS:
        raise RuntimeError(printed.strip() or f"a separate process was stopped (exit status {process.returncode})")
    raise ChildDied(f"crashed a separate process (exit status {process.returncode})")


def _output(process: "subprocess.Popen[bytes]", seconds: float) -> str | None:
    """None if it has not ended by then."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        return process.communicate(timeout=seconds)[0].decode(errors="replace")
    return None
