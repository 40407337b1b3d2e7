"""Running the one-pass prologue. At first use, each variant is compared with its definition on the real tokens."""

import logging
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from aule_kernels.backends.triton.card import card_of
from aule_kernels.core.errors import raise_if_blameless, say_once, summarise
from aule_kernels.core.prologue import NotFused, Recipe, Stream, are_alike, check_stream, plain_prologue
from aule_kernels.core.settings import Settings
from aule_kernels.dispatch import gate, routing
from aule_kernels.dispatch.ops import in_graph
from aule_kernels.dispatch.routes import is_capturing, keep, layout_of

CHECKED_TOKENS = 32

Planned = Callable[[Sequence[Stream]], Tensor]

_routes: dict[Hashable, Planned | str] = {}
_checked: set[Hashable] = set()


def may_fuse(device: torch.device, settings: Settings, *inputs: Tensor) -> bool:
    """Gradients need torch's own operations. Where the `inputs` are not known yet, any may need one."""
    trains = torch.is_grad_enabled() and (not inputs or any(each.requires_grad for each in inputs))
    return settings.fuse and not trains and not in_graph() and routing.prefers_triton(device, settings)


def _variant(stream: Stream, recipe: Recipe) -> Hashable:
    """All but the lengths."""
    return recipe, *(
        None if each is None else (each.shape[2:], each.stride(-1), each.dtype, each.device) for each in stream
    )


def _is_right(planned: Planned, streams: Sequence[Stream], recipes: Sequence[Recipe]) -> bool:
    outs = planned(streams).split([stream.rows.shape[1] for stream in streams], 1)
    for out, stream, recipe in zip(outs, streams, recipes, strict=True):
        rows, weight, bias, *tables = stream
        cos, sin = (None if table is None else table[:, :CHECKED_TOKENS] for table in tables)
        want = plain_prologue(Stream(rows[:, :CHECKED_TOKENS], weight, bias, cos, sin), recipe)
        if not are_alike(out[:, :CHECKED_TOKENS].nan_to_num(0, 0, 0), want.nan_to_num(0, 0, 0)):
            return False
    return True


def _plan(streams: Sequence[Stream], recipes: Sequence[Recipe]) -> Planned | str:
    """Or the reason that there is none."""
    from aule_kernels.backends.triton.prologue import plan

    rows, variants = streams[0].rows, set(map(_variant, streams, recipes))
    if is_capturing(rows.device) and not variants <= _checked:
        raise NotFused("its first-use check cannot run in a capture")
    try:
        for stream, recipe in zip(streams, recipes, strict=True):
            check_stream(stream, recipe, rows)
        if rows.dtype == torch.float64 or not all(stream.rows.numel() for stream in streams):
            return "a stream is empty or float64"
        planned = plan.prepare(streams, recipes, card_of(rows.device))
        if variants <= _checked or _is_right(planned, streams, recipes):
            _checked.update(variants)
            return planned
        reason = "the prologue kernel failed its first-use check"
    except NotFused as refusal:
        return str(refusal)
    except Exception as error:
        raise_if_blameless(error)
        reason = f"the prologue kernel failed ({summarise(error)})"
    say_once(logging.WARNING, f"{reason}, so norms and rotations are not fused.")
    return reason


def fused_prologue(streams: Sequence[Stream], recipes: Sequence[Recipe]) -> Tensor:
    """The joint (batch, tokens, heads, head_dim), where `may_fuse`. Raises NotFused."""
    tensors = [tensor for stream in streams for tensor in stream]
    if reason := gate.objection_to_any(tensors):
        raise NotFused(reason)
    key = (*map(layout_of, tensors), *recipes)
    if (route := _routes.get(key)) is None:
        route = keep(_routes, key, _plan(streams, recipes))
    if isinstance(route, str):
        raise NotFused(route)
    return route(streams)
