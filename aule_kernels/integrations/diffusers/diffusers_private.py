"""All that Aule knows of diffusers' insides, each beside the public way to go on if a release changes it."""

import inspect
from collections.abc import Iterator
from typing import Any

from aule_kernels.platform import torch_private


def context_parallel_template() -> Any:
    """Runs a given attention on each shard. If None, diffusers' own path runs, and Aule takes its SDPA calls."""
    from diffusers.models import attention_dispatch

    return getattr(attention_dispatch, "_templated_context_parallel_attention", None)


def attend_in_parallel(attend_shard: Any, parallel_config: Any, *arguments: Any) -> Any:
    def forward_op(ctx: object, *own: Any, _save_ctx: bool = True, _parallel_config: Any = None, **named: Any) -> Any:
        return attend_shard(*own, **named)

    template = context_parallel_template()
    return template(*arguments, forward_op=forward_op, backward_op=None, _parallel_config=parallel_config)


def context_parallel_group(parallel_config: Any) -> Any:
    """The processes that share a sequence. None is torch's name for all processes, which is diffusers' default."""
    mesh = getattr(parallel_config.context_parallel_config, "_flattened_mesh", None)
    return None if mesh is None else mesh.get_group()


def scores_may_be_skipped() -> bool:
    """Layer skipping watches for torch's SDPA, to return the values in its place. It must see the call."""
    return torch_private.may_be_under_mode("AttentionScoreSkipFunctionMode")


def default_processor(layer: Any) -> Any:
    """The one that a layer makes when it is given none. If that is unknown, AuleProcessor says to call `enable`."""
    from diffusers.models import attention_processor

    if default_class := getattr(layer, "_default_processor_cls", None):
        return default_class()
    if type(layer) is attention_processor.Attention:
        return attention_processor.AttnProcessor2_0() if layer.scale_qk else attention_processor.AttnProcessor()
    return None


def callers() -> Iterator[object]:
    """The objects whose methods led here, innermost first. diffusers tells a processor nothing of its model.

    Where this finds no model, the user is warned, and told to call `enable`.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            yield frame.f_locals.get("self")
        frame = frame.f_back
