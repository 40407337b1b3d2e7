"""All that Aule knows of diffusers' insides, each beside the public way to go on if a release changes it."""

import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

from aule_kernels.core.errors import UnsupportedError, summarise
from aule_kernels.platform.torch_private import may_be_under_mode

# For each package: the flag of its back ends, and the module that diffusers imports its functions from.
_PACKAGES = {
    "flash_attn": ("_CAN_USE_FLASH_ATTN", "flash_attn.flash_attn_interface"),
    "sageattention": ("_CAN_USE_SAGE_ATTN", "sageattention"),
}


def notice_package(name: str) -> None:
    """diffusers looks for packages once, as it is imported. An alias that is made before that needs none of this."""
    if import_utils := sys.modules.get("diffusers.utils.import_utils"):
        version = importlib.import_module(name).__version__
        vars(import_utils).update({f"_{name}_available": True, f"_{name}_version": version})
        for probe in vars(import_utils).values():
            if inspect.isfunction(getattr(probe, "__wrapped__", None)) and hasattr(probe, "cache_clear"):
                probe.cache_clear()
    if attention_dispatch := sys.modules.get("diffusers.models.attention_dispatch"):
        flag, home = _PACKAGES[name]
        missing = {each for each, value in vars(attention_dispatch).items() if value is None}
        functions = {each: value for each, value in vars(importlib.import_module(home)).items() if callable(value)}
        vars(attention_dispatch).update({each: functions[each] for each in missing & functions.keys()}, **{flag: True})


def add_backend(name: str, attention: Callable[..., Any]) -> None:
    """diffusers' back ends are the members of an enum, which has no public way to gain one."""
    try:
        from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry

        if (member := AttentionBackendName.__members__.get(name.upper())) is None:
            member = str.__new__(AttentionBackendName, name)
            member._name_, member._value_ = name.upper(), name
            setattr(AttentionBackendName, name.upper(), member)
            AttentionBackendName._member_names_.append(name.upper())
            AttentionBackendName._member_map_[name.upper()] = AttentionBackendName._value2member_map_[name] = member
        _AttentionBackendRegistry.register(member, supports_context_parallel=True)(attention)
    except (ImportError, AttributeError, TypeError) as error:
        remedy = "Install diffusers 0.37 or later, or call aule_kernels.enable(pipe)."
        raise UnsupportedError(f"No back end can be added to diffusers ({summarise(error)}). {remedy}") from error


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
    return may_be_under_mode("AttentionScoreSkipFunctionMode")


def default_processor(layer: Any) -> Any:
    """The one that a layer makes when it is given none. If that is unknown, AuleProcessor says to call `enable`."""
    from diffusers.models import attention_processor

    if default_class := getattr(layer, "_default_processor_cls", None):
        return default_class()
    if type(layer) is attention_processor.Attention:
        return attention_processor.AttnProcessor2_0() if layer.scale_qk else attention_processor.AttnProcessor()
    return None
