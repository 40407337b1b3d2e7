"""Route torch's own SDPA through Aule, for the whole process."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Optional

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import get_overridable_functions, handle_torch_function, has_torch_function

from aule_kernels.api.sdpa import has_subclass, sdpa, stock_under_its_own_name
from aule_kernels.core.report import MAX_SHAPE_LINES, Call, Report
from aule_kernels.core.scope import current_scope, entered
from aule_kernels.core.settings import make_layer, with_role


def _scriptable(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Optional[Tensor] = None,  # noqa: UP045
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Optional[float] = None,  # noqa: UP045
    enable_gqa: bool = False,
) -> Tensor:
    """What `torch.jit.script` compiles in our function's place."""
    return torch.ops.aten.scaled_dot_product_attention(  # type: ignore[no-any-return]
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


class _Installation:
    def __init__(self, attend: Callable[..., Any]) -> None:
        # torch makes this list once. Made later, it would lack torch's SDPA, which compiled code then hides from modes.
        get_overridable_functions()
        self.replaced = replaced = functional.scaled_dot_product_attention
        self.attend: Callable[..., Any] | None = attend

        def scaled_dot_product_attention(*args: Any, **kwargs: Any) -> Any:
            if self.attend is None:
                return replaced(*args, **kwargs)
            if not torch.compiler.is_compiling() and has_torch_function(given := (*args, *kwargs.values())):
                return self._overridden(given, args, kwargs)
            return self.attend(*args, **kwargs)

        scaled_dot_product_attention.__prepare_scriptable__ = lambda: _scriptable  # type: ignore[attr-defined]
        functional.scaled_dot_product_attention = self.function = scaled_dot_product_attention

    def _overridden(self, given: tuple[Any, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Tensor subclasses and torch's modes know the function by its identity."""
        assert self.attend is not None
        if has_subclass(*given):
            with stock_under_its_own_name():
                return self.attend(*args, **kwargs)
        # A mode compares it with torch.nn.functional's, and then calls it again if it has no use for it.
        return handle_torch_function(self.function, given, *args, **kwargs)

    def undo(self) -> None:
        """If another library has patched over it, that patch stays, and ours passes its calls on."""
        self.attend = None
        if functional.scaled_dot_product_attention is self.function:
            functional.scaled_dot_product_attention = self.replaced


_installed: list[_Installation] = []


@contextlib.contextmanager
def replacing_sdpa(attend: Callable[..., Any]) -> Iterator[None]:
    """For a host: in this block, every thread's calls of torch's SDPA go to `attend(replaced, *args, **kwargs)`."""
    installation = _Installation(functools.partial(attend, functional.scaled_dot_product_attention))
    try:
        yield
    finally:
        installation.undo()


class _Commentary(Report):
    """Prints each kind of call as it is first made."""

    def add(self, call: Call) -> None:
        if (
            f"{call.backend}/{call.kernel}: {call.shape}" not in (shapes := self.shapes)
            and len(shapes) < MAX_SHAPE_LINES
        ):
            print("Aule:", "; ".join([f"{call.backend}/{call.kernel} ran {call.shape}", *call.fallbacks]))
            super().add(call)

    def around(self, attend: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return attend(*args, **kwargs)
        with entered(reports=(*current_scope().reports, self)):
            return attend(*args, **kwargs)


def install(backend: str | None = None, verbose: bool = False, **settings: object) -> None:
    """Replace `torch.nn.functional.scaled_dot_product_attention`. Calling it again changes the settings.

    Code that has already imported that function by name keeps torch's. `verbose` prints what runs each new shape.
    """
    layer = make_layer(settings if backend is None else {"backend": backend, **settings})
    attend = functools.partial(sdpa, with_role(layer))
    uninstall()
    _installed.append(_Installation(functools.partial(_Commentary().around, attend) if verbose else attend))


def uninstall() -> None:
    """Undo `install`. If another library has patched over it, that patch stays, and ours passes its calls on."""
    while _installed:
        _installed.pop().undo()
