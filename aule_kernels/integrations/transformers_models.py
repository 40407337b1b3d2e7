"""Which of transformers' models can run on Aule, and the kind of mask that each needs.

For SDPA, transformers makes bool masks, and leaves a plain causal one out, because the layers say that they are causal.
That is the fastest way, and Aule takes it for the models that it is right for.
"""

import contextlib
import functools
import inspect
import re
import sys
from typing import Any

import torch

from aule_kernels.core.errors import UnsupportedError

# Both hold classes of config, which is all that a mask function is told of its model.
_written_for_eager: set[type] = set()  # they compute with their masks, and their layers' flags mean nothing
_needs_whole_masks: set[type] = set()  # a causal mask that was left out would be lost

# Gemma 4 drops queries unless the name "sdpa" tells it that there is no mask to keep their positions.
_ASKS_FOR_SDPA = re.compile(r'_attn_implementation (==|!=|in|not in) [^:\n]*"sdpa"')
# Under any name but "eager" and "sdpa" such a model makes no mask, and the blocks' size is not passed.
_PASSES_BLOCK_INDICES = re.compile(r"\bblock_indices=")


def is_written_for_eager(config: object) -> bool:
    return type(config) in _written_for_eager


def make_mask(*args: Any, **kwargs: Any) -> Any:
    from transformers.masking_utils import eager_mask, sdpa_mask

    if is_written_for_eager(kwargs.get("config")):
        return eager_mask(*args, **kwargs)
    if type(kwargs.get("config")) in _needs_whole_masks:
        kwargs["allow_is_causal_skip"] = False
    return sdpa_mask(*args, **kwargs)


def _does_its_own_attention(model_class: type) -> bool:
    """Its module, or a base's, has attention layers that do not ask transformers for an attention function."""
    for owner in model_class.__mro__:
        members = vars(sys.modules[owner.__module__]) if owner.__module__ in sys.modules else {}
        own = [
            name
            for name, each in members.items()
            if isinstance(each, type) and each.__module__ == owner.__module__ and issubclass(each, torch.nn.Module)
        ]
        if any("Attention" in name for name in own) and "ALL_ATTENTION_FUNCTIONS" not in members:
            return True
        if any(name.endswith("_ATTENTION_CLASSES") for name in members):  # a layer for each implementation it knows
            return True
    return False


@functools.cache
def _source(module: str) -> str:
    with contextlib.suppress(KeyError, OSError, TypeError):  # a model from a notebook has none
        return inspect.getsource(sys.modules[module])
    return ""


def _has_in_source(model_class: type, pattern: re.Pattern[str]) -> bool:
    owners = (owner for owner in model_class.__mro__ if issubclass(owner, torch.nn.Module))
    return any(pattern.search(_source(owner.__module__)) for owner in owners)


def _vet(model: Any) -> None:
    def supports(feature: str) -> bool:
        return getattr(model, f"_supports_{feature}", False)  # without these names, eager's masks are always right

    if _does_its_own_attention(type(model)):  # it would never call Aule, yet would get its masks and misread them
        raise UnsupportedError(
            f'{type(model).__name__} does its own attention, so attn_implementation="aule" cannot reach it. '
            "Load it without that argument."
        )
    if _has_in_source(type(model), _PASSES_BLOCK_INDICES):
        raise UnsupportedError(
            f'{type(model).__name__} picks blocks of keys (block_indices), which attn_implementation="aule" does not '
            "support. Load it without that argument."
        )
    if not (supports("sdpa") or (supports("flash_attn") and supports("attention_backend"))):
        _written_for_eager.add(type(model.config))
    has_causal_layers = any(getattr(layer, "is_causal", False) for layer in model.modules())
    if (list(model.children()) and not has_causal_layers) or _has_in_source(type(model), _ASKS_FOR_SDPA):
        _needs_whole_masks.add(type(model.config))


def vet_at_load(base: Any) -> None:
    """A new model chooses its attention before it has layers, so it is looked at again once it has them."""
    choose, finish = base.get_correct_attn_implementation, base.post_init
    if getattr(choose, "vets_for_aule", False):
        return

    @functools.wraps(choose)
    def get_correct_attn_implementation(model: Any, *args: Any, **kwargs: Any) -> Any:
        if (chosen := choose(model, *args, **kwargs)) == "aule":
            _vet(model)
        return chosen

    @functools.wraps(finish)
    def post_init(model: Any) -> None:
        finish(model)
        if getattr(model.config, "_attn_implementation", None) == "aule":
            _vet(model)

    get_correct_attn_implementation.vets_for_aule = True  # type: ignore[attr-defined]
    base.get_correct_attn_implementation, base.post_init = get_correct_attn_implementation, post_init
