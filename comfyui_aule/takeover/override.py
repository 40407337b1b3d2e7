"""What Aule puts in ComfyUI's one slot for an attention override, around whatever another node put there."""

import contextlib
import functools
import hashlib
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from comfyui_aule import adapter, runs
from comfyui_aule.adapter import Attention
from comfyui_aule.takeover.coverage import Coverage, here, rerouting, take

KEY = "optimized_attention_override"
# Overrides that only compute attention in another way, as KJNodes names them. No test of a few calls could show that:
# others change the result only in some layers or steps.
_PLAIN_ATTENTION = re.compile(r"attention_override_(sage|flash)")


def name_of(function: Any) -> str:
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{named.__module__.replace(chr(92), '/').rsplit('/', 1)[-1]}.{named.__qualname__}"


def _ingredients(given: object, seen: set[int]) -> Iterator[str]:
    """What tells two closures of one name apart, such as the mode that each was made for."""
    if isinstance(given, (str, int, float)):
        yield repr(given)
    elif callable(given) and id(given) not in seen:
        seen.add(id(given))
        yield name_of(given)
        if code := getattr(given, "__code__", None):
            yield from code.co_names  # the functions that it calls
        for cell in getattr(given, "__closure__", None) or ():
            with contextlib.suppress(ValueError):  # it is empty
                yield from _ingredients(cell.cell_contents, seen)


def _racing_name(override: Attention) -> str | None:
    if not _PLAIN_ATTENTION.fullmatch(name := getattr(override, "__name__", "")):
        return None
    return f"{name} {hashlib.sha256(' '.join(_ingredients(override, set())).encode()).hexdigest()[:6]}"


class Override:
    """`other` keeps its effect: Aule runs where that calls on, or races it if it is known to be plain attention."""

    def __init__(self, coverage: Coverage, other: Attention | None = None) -> None:
        self.coverage = coverage
        self.other: Attention | None = other.other if isinstance(other, Override) else other
        self.racing_name = self.other and _racing_name(self.other)

    def __call__(self, func: Attention, *args: Any, **kwargs: Any) -> Tensor:
        compiling = torch.compiler.is_compiling()
        # TorchCompileModel drops its guards on transformer_options. This is read so that it guards on it instead, and
        # never reuses a patched graph without the patch. The rerouted functions tell it of the other way round.
        if compiling and not rerouting.is_in_force:
            return func(*args, **kwargs) if self.other is None else self.other(func, *args, **kwargs)
        if not compiling and here.use is None:  # checkpointing repeats a layer after its model has returned
            with self.coverage.entered():
                return self(func, *args, **kwargs)
        stock = func if compiling else getattr(func, "aule_stock", func)
        name = "" if compiling else getattr(stock, "__name__", "attention")
        if self.other is None:
            return take(adapter.comfyui_attention, stock, name, *args, **kwargs)
        if self.racing_name:
            rival = functools.partial(self.other, stock)
            return take(adapter.comfyui_attention, rival, self.racing_name, *args, **kwargs)
        on_aule = functools.partial(take, adapter.comfyui_attention, stock, name)
        if compiling:
            return self.other(on_aule, *args, **kwargs)
        before, out = here.calls, self.other(functools.update_wrapper(on_aule, stock), *args, **kwargs)
        if here.calls == before:
            reason = f"another node's attention ({name_of(self.other)}) ran them. To use Aule, bypass that node"
            runs.current().bypassed[reason] += 1
        return out
