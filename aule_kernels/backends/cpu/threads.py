"""Run tiles on several threads, each with one BLAS thread, and leave the BLAS settings as they were."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from aule_kernels.core.scope import check_cancel
from aule_kernels.platform import forks

Task = TypeVar("Task")

# Below this many multiply-adds, starting threads costs more than they save.
MIN_THREADED_WORK = 2**24

_limit_lock = forks.lock()
_limit_users = 0
_limit: Any = None


@functools.cache
def _blas() -> Any:
    try:
        import threadpoolctl
    except ImportError:
        return None
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


@functools.cache
def blas_architecture() -> str | None:
    """The kernels that NumPy's OpenBLAS chose."""
    libraries = _blas().info() if _blas() else []
    return next((library.get("architecture") for library in libraries if "numpy" in library["filepath"]), None)


def describe() -> str:
    if _blas() is None:
        return "BLAS's own threads only; `pip install threadpoolctl` makes it faster"
    return f"{torch.get_num_threads()} threads"


@contextlib.contextmanager
def _one_blas_thread() -> Iterator[None]:
    """The limit is process-wide, so of several overlapping calls the first sets it and the last restores it."""
    global _limit, _limit_users
    with _limit_lock:
        if _limit_users == 0:
            _limit = _blas().limit(limits=1)
        _limit_users += 1
    try:
        yield
    finally:
        with _limit_lock:
            _limit_users -= 1
            if _limit_users == 0:
                _limit.restore_original_limits()


def for_each(run: Callable[[Task], None], tasks: Sequence[Task], work: int) -> None:
    """The caller's thread takes tasks too, and checks for Cancel between them."""
    pending = iter(tasks)
    taking = threading.Lock()
    errors: list[BaseException] = []

    def drain() -> None:
        try:
            with np.errstate(all="ignore"):
                while not errors:
                    check_cancel()
                    with taking:
                        task = next(pending, None)
                    if task is None:
                        return
                    run(task)
        except BaseException as error:
            errors.append(error)

    count = min(torch.get_num_threads(), len(tasks)) if work >= MIN_THREADED_WORK and _blas() is not None else 1
    helpers = [threading.Thread(target=drain, name="aule-cpu", daemon=True) for _ in range(count - 1)]
    # Even with no helpers: BLAS's idle threads spin, and take the cores from torch's next operation.
    with _one_blas_thread() if _blas() is not None else contextlib.nullcontext():
        try:
            for helper in helpers:
                helper.start()
            drain()
            for helper in helpers:
                helper.join()
        except BaseException as error:
            errors.append(error)  # which stops the helpers
            raise
    if errors:
        raise errors[0]
