"""How each family of DiT passes its rotary tables. All of them turn neighbouring columns."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from aule_kernels.core.prologue import NotFused

Tables = tuple[Tensor, Tensor]  # cos and sin, each (batch, tokens, heads, pairs or columns)


class Family(NamedTuple):
    argument: str  # the processor's, which holds the tables
    # From that argument and the number of heads: one pair of tables for the joint sequence, or one for each stream.
    read: Callable[[Any, int], list[Tables]]
    per_column: bool = False
    ends_early: bool = False  # the tokens after the tables' end do not turn


def _joint(rotary: Tables, heads: int) -> list[Tables]:
    cos, sin = rotary
    return [(cos[None, :, None], sin[None, :, None])]


def _repeated(rotary: Tables, heads: int) -> list[Tables]:
    cos, sin = rotary
    return [(cos[..., 0::2], sin[..., 1::2])]


def _across_heads(rotary: Tables, heads: int) -> list[Tables]:
    cos, sin = rotary
    return [(cos.unflatten(2, (heads, -1)), sin.unflatten(2, (heads, -1)))]


def _complex(factors: Tensor, heads: int) -> list[Tables]:
    cos, sin = torch.view_as_real(factors if factors.ndim == 3 else factors[None])[:, :, None].unbind(-1)
    return [(cos, sin)]


def _complex_by_stream(rotary: tuple[Tensor, Tensor], heads: int) -> list[Tables]:
    image, text = rotary
    return _complex(text, heads) + _complex(image, heads)


_FLUX = Family("image_rotary_emb", _joint, per_column=True)
_FAMILIES = {
    "FluxAttnProcessor": _FLUX,
    "Flux2AttnProcessor": _FLUX,
    "Flux2ParallelSelfAttnProcessor": _FLUX,
    "HunyuanVideoAttnProcessor2_0": _FLUX._replace(ends_early=True),
    "WanAttnProcessor": Family("rotary_emb", _repeated),
    "QwenDoubleStreamAttnProcessor2_0": Family("image_rotary_emb", _complex_by_stream),
    "ZSingleStreamAttnProcessor": Family("freqs_cis", _complex),
    "LTXVideoAttnProcessor": Family("image_rotary_emb", _across_heads, per_column=True),
    "JointAttnProcessor2_0": Family("", _joint),  # SD3 has no RoPE
}


def family_of(owner: type) -> Family | None:
    return next((_FAMILIES[each.__name__] for each in owner.__mro__ if each.__name__ in _FAMILIES), None)


def is_written_in(package: str, function: Any) -> bool:
    """By its globals, which `functools.wraps` does not copy."""
    return str(getattr(function, "__globals__", {}).get("__name__")).startswith(f"{package}.")


def require_stock_rotation(call: Any) -> None:
    """A patch may act only on later steps, where no comparison at first use would see it."""
    for name in call.__code__.co_names:
        if name.startswith("apply_rotary_emb"):
            # HunyuanVideo's processor imports it as it runs.
            function = call.__globals__.get(name) or getattr(sys.modules["diffusers.models.embeddings"], name, None)
            if not is_written_in("diffusers", function):
                raise NotFused(f"another library has patched {name}")
