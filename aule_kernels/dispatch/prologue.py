"""Running the one-pass prologue. At first use, each variant is compared with its definition on the real tokens."""

import logging
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from aule_kernels.backends.triton.runtime.card import card_of
from aule_kernels.core.errors import FailedCheck, raise_if_blameless, say_once, summarise
from aule_kernels.core.problem import HALF_DTYPES
from aule_kernels.core.prologue import NotFused, Recipe, Stream, are_alike, check_stream, plain_prologue
from aule_kernels.core.settings import Settings
from aule_kernels.dispatch import gate, routing
from aule_kernels.dispatch.graph.ops import in_graph
from aule_kernels.dispatch.hot_path import is_capturing, keep, layout_of
from aule_kernels.dispatch.trials.verdict import Check, key_of

CHECKED_TOKENS = 32

Planned = Callable[[Sequence[Stream], Tensor], None]  # from the streams to the joint output

_routes: dict[Hashable, Planned | str] = {}


def may_fuse(device: torch.device, settings: Settings, *inputs: Tensor) -> bool:
    """Gradients need torch's own operations. Where the `inputs` are not known yet, any may need one."""
    trains = torch.is_grad_enabled() and (not inputs or any(each.requires_grad for each in inputs))
    return settings.fuse and not trains and not in_graph() and routing.prefers_triton(device, settings)


def _fault(stream: Stream, recipe: Recipe, out: Tensor) -> str | None:
    from aule_kernels.backends.triton.prologue import plan

    few = Stream._make(each if each is None or each.ndim == 1 else each[:, :CHECKED_TOKENS] for each in stream)
    got = out.new_empty(few.rows.shape)
    plan.prepare([few], [recipe], got, card_of(out.device))([few], got)
    is_right = are_alike(got.nan_to_num(0, 0, 0), plain_prologue(few, recipe).to(got.dtype).nan_to_num(0, 0, 0))
    return None if is_right else "gave a wrong output"


def _check(stream: Stream, recipe: Recipe, out: Tensor) -> Check:
    """One for all lengths."""
    layouts = [None if each is None else (*each.shape[2:], each.stride(-1), each.dtype) for each in (*stream, out)]
    key = key_of("triton", out.device, Settings(), f"prologue: {recipe}, {layouts}")
    return Check(key, lambda: _fault(stream, recipe, out), repeatable=False)


def _plan(streams: Sequence[Stream], recipes: Sequence[Recipe], out: Tensor) -> Planned | str:
    """Or the reason that there is none."""
    from aule_kernels.backends.triton.prologue import plan

    checks = [_check(*each, out) for each in zip(streams, recipes, strict=True)]
    if is_capturing(out.device) and not all(check.outcome for check in checks):
        raise NotFused("its first-use check cannot run in a capture")
    try:
        for stream, recipe in zip(streams, recipes, strict=True):
            check_stream(stream, recipe, out)
        if out.dtype not in (*HALF_DTYPES, torch.float32) or not all(stream.rows.numel() for stream in streams):
            return "a stream is empty, or is not float16, bfloat16 or float32"
        for check in checks:
            check.require()
        return plan.prepare(streams, recipes, out, card_of(out.device))
    except FailedCheck:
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
