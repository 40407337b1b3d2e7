"""A forked child has only the thread that forked, so a lock that another thread held would stay held for ever."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

Hook = TypeVar("Hook", bound=Callable[[], object])

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def in_child(hook: Hook) -> Hook:
    if hasattr(os, "register_at_fork"):  # Windows does not fork
        os.register_at_fork(after_in_child=hook)
    return hook


def lock(reentrant: bool = False) -> Any:
    """One that a forked child finds free."""
    made = threading.RLock() if reentrant else threading.Lock()
    _locks.add(made)
    return made


def skip_native_exit_handlers() -> None:
    """Python's own teardown still runs. glibc calls the newest handler first, and passes it the exit status."""
    if hasattr(libc := ctypes.CDLL(None), "on_exit"):
        libc.on_exit(libc["_exit"], None)


@in_child
def _free_locks() -> None:
    for each in list(_locks):
        each._at_fork_reinit()  # as Python's own logging does
