"""Running the one-pass prologue. At first use, each variant is compared with its definition on the real tokens."""

import logging
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from aule_kernels.backends.triton.runtime.card import card_of
from aule_kernels.core.errors import raise_if_blameless, say_once, summarise
from aule_kernels.core.problem import HALF_DTYPES
from aule_kernels.core.prologue import NotFused, Recipe, Stream, are_alike, check_stream, plain_prologue
from aule_kernels.core.settings import Settings
from aule_kernels.dispatch import gate, routing
from aule_kernels.dispatch.graph.ops import in_graph
from aule_kernels.dispatch.hot_path import is_capturing, keep, layout_of

CHECKED_TOKENS = 32

Planned = Callable[[Sequence[Stream], Tensor], None]  # from the streams to the joint output

_routes: dict[Hashable, Planned | str] = {}
_checked: set[Hashable] = set()


def may_fuse(device: torch.device, settings: Settings, *inputs: Tensor) -> bool:
    """Gradients need torch's own operations. Where the `inputs` are not known yet, any may need one."""
    trains = torch.is_grad_enabled() and (not inputs or any(each.requires_grad for each in inputs))
    return settings.fuse and not trains and not in_graph() and routing.prefers_triton(device, settings)


def _variant(stream: Stream, recipe: Recipe, out: Tensor) -> Hashable:
    """All but the lengths."""
    layouts = (None if each is None else (each.shape[2:], each.stride(-1), each.dtype) for each in (*stream, out))
    return recipe, out.device, *layouts


def _is_right(stream: Stream, recipe: Recipe, out: Tensor) -> bool:
    from aule_kernels.backends.triton.prologue import plan

    few = Stream._make(each if each is None or each.ndim == 1 else each[:, :CHECKED_TOKENS] for each in stream)
    got = out.new_empty(few.rows.shape)
    plan.prepare([few], [recipe], got, card_of(out.device))([few], got)
    return are_alike(got.nan_to_num(0, 0, 0), plain_prologue(few, recipe).to(got.dtype).nan_to_num(0, 0, 0))


def _plan(streams: Sequence[Stream], recipes: Sequence[Recipe], out: Tensor) -> Planned | str:
    """Or the reason that there is none."""
    from aule_kernels.backends.triton.prologue import plan

    variants = {_variant(*each, out): each for each in zip(streams, recipes, strict=True)}
    unchecked = [each for variant, each in variants.items() if variant not in _checked]
    if unchecked and is_capturing(out.device):
        raise NotFused("its first-use check cannot run in a capture")
    try:
        for stream, recipe in zip(streams, recipes, strict=True):
            check_stream(stream, recipe, out)
        if out.dtype not in (*HALF_DTYPES, torch.float32) or not all(stream.rows.numel() for stream in streams):
            return "a stream is empty, or is not float16, bfloat16 or float32"
        if all(_is_right(stream, recipe, out) for stream, recipe in unchecked):
            _checked.update(variants)
            return plan.prepare(streams, recipes, out, card_of(out.device))
        reason = "the prologue kernel failed its first-use check"
    except NotFused as refusal:
        return str(refusal)
    except Exception as error:
        raise_if_blameless(error)
        reason = f"the prologue kernel failed ({summarise(error)})"
    say_once(logging.WARNING, f"{reason}, so norms and rotations are not fused.")
    return reason


def planned(streams: Sequence[Stream], recipes: Sequence[Recipe], out: Tensor) -> Planned:
    """For tensors with these layouts, where `may_fuse`. Raises NotFused."""
    tensors = [tensor for stream in streams for tensor in stream]
    if reason := gate.objection_to_any(tensors):
        raise NotFused(reason)
    key = (*map(layout_of, (*tensors, out)), *recipes)
    if (route := _routes.get(key)) is None:
        route = keep(_routes, key, _plan(streams, recipes, out))
    if isinstance(route, str):
        raise NotFused(route)
    return route


def fused_prologue(streams: Sequence[Stream], recipes: Sequence[Recipe], out: Tensor) -> Tensor:
    """Fills and returns `out`, the joint (batch, tokens, heads, head_dim), whose columns lie side by side."""
    planned(streams, recipes, out)(streams, out)
    return out
