"""Other libraries' packages, on Aule. Each folder here holds one with its metadata, and is for `sys.path`.

So every probe finds what it looks for in the usual way, and so does a process that `multiprocessing` spawns.
"""

import importlib.util
import logging
import sys
from pathlib import Path

from aule_kernels.core.errors import say_once


def add_to_path(name: str) -> bool:
    """Unless the real package is there. Returns whether that name is now Aule's."""
    folder = Path(__file__).parent / name
    if name in sys.modules:
        origin = getattr(sys.modules[name], "__file__", None)
    else:
        if importlib.util.find_spec(name) is None:
            sys.path.append(str(folder))
        origin = getattr(importlib.util.find_spec(name), "origin", None)
    if is_ours := origin is not None and Path(origin).resolve().is_relative_to(folder.resolve()):
        say_once(logging.INFO, f"{name} is not installed, and its calls run on Aule")
    return is_ours
