"""What a torch function mode needs in order to change nothing."""

import functools
import inspect
from collections.abc import Callable
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any

from torch.nn import functional


@functools.cache
def _function_of(code: CodeType) -> Callable[..., Any]:
    return FunctionType(code, vars(functional))


def unpatched(func: Callable[..., Any]) -> Callable[..., Any]:
    """To be called by `__torch_function__` itself, on the function that it was given.

    Those of `torch.nn.functional` report themselves by name. If another library has put a wrapper under that name, the
    mode is given the wrapper, which is already running, and would run it a second time.
    """
    if isinstance(func, BuiltinFunctionType):
        return func
    caller = inspect.currentframe()
    for _ in ("this", "the mode", "handle_torch_function"):
        caller = caller and caller.f_back
    if caller is None or caller.f_globals is not vars(functional) or getattr(func, "__code__", None) is caller.f_code:
        return func
    return _function_of(caller.f_code) if vars(functional).get(caller.f_code.co_name) is func else func
