"""Aule as an attention implementation of transformers."""

import functools
import math
import re
from typing import Any

import torch
from torch import Tensor

from aule_kernels.api.sdpa import autocast
from aule_kernels.core import dropout as dropout_hash
from aule_kernels.core.errors import UnsupportedError
from aule_kernels.core.problem import Options, Tensors
from aule_kernels.core.settings import Layer, make_layer
from aule_kernels.dispatch.graph.ops import attend
from aule_kernels.integrations import transformers_models

# Keywords that change the result and that we do not implement.
_REFUSED = {
    "output_attentions": "attention weights, which a fused kernel never forms",
    "head_mask": "head masks",
    "cache": "paged caches",
    "block_table": "paged caches",
    "block_indices": "sparse blocks of keys",
}
_SCORE_WORDS = re.compile("bias|sink|slope|alibi|score|logit")


def _check_keywords(keywords: dict[str, Any]) -> None:
    """Models hand on all their keywords, labels included, so most that we do not know are bookkeeping."""
    for name, given in keywords.items():
        changes_scores = isinstance(given, Tensor) and given.is_floating_point() and _SCORE_WORDS.search(name)
        if given is not None and given is not False and (name in _REFUSED or changes_scores):
            feature = _REFUSED.get(name, "this keyword")
            raise UnsupportedError(f'attn_implementation="aule" does not support {feature} ({name}). Use "eager".')


def _with_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return torch.where(mask, bias, -math.inf) if mask.dtype == torch.bool else bias + mask


def _chosen_keys(indices: Tensor, query: Tensor, keys: int) -> Tensor:
    """A mask from each query's list of keys, as DeepSeek's sparse attention gives it. -1 fills a short list."""
    if indices.ndim not in (3, 4) or indices.shape[-2] != query.shape[2] or indices.is_floating_point():
        raise UnsupportedError(
            'attn_implementation="aule" takes indices as whole numbers of (batch, queries, chosen keys), '
            f'but they are {indices.dtype} of {tuple(indices.shape)}. Use "eager".'
        )
    columns = torch.where((indices >= 0) & (indices < keys), indices, keys).long()
    chosen = indices.new_zeros((*indices.shape[:-1], keys + 1), dtype=torch.bool).scatter_(-1, columns, True)
    return (chosen if chosen.ndim == 4 else chosen[:, None])[..., :keys]


def _within(chosen: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return chosen
    return chosen & mask if mask.dtype == torch.bool else _with_bias(chosen, mask)


def _attention(
    layer: Layer,
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    indices: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    _check_keywords(kwargs)
    if s_aux is not None:  # one for each head, where `sinks` has one for each query too
        sinks = s_aux.view(1, -1, 1, 1)
    mask = attention_mask
    # transformers leaves the mask out when it is the plain causal one, or hides nothing from a single query.
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    causal = bool(causal and mask is None and query.shape[2] > 1)
    causal = causal and not transformers_models.is_written_for_eager(getattr(module, "config", None))
    if mask is not None and mask.ndim == 4:
        mask = mask[..., : key.shape[2]]
    if indices is not None:
        mask = _within(_chosen_keys(indices, query, key.shape[2]), mask)
    if position_bias is not None:
        mask = _with_bias(mask, position_bias)

    seed = dropout_hash.draw_seed(query.device) if dropout else None
    scale = None if scaling is None else float(scaling)
    options = Options(
        causal, scale, softcap=float(softcap or 0), dropout_p=float(dropout), return_lse=sinks is not None
    )
    query, key, value, mask = autocast(query, key, value, mask)
    out, lse = attend(Tensors(query, key, value, mask, seed=seed), options, layer)
    if sinks is not None and lse is not None:
        # A sink is one more key for each head, with that score and a zero value.
        out = (out * torch.sigmoid(lse[..., None] - sinks)).to(out.dtype)
    return out.transpose(1, 2).contiguous(), None


def register_transformers(**settings: object) -> None:
    """Make `attn_implementation="aule"` available. Calling it again changes the settings."""
    try:
        from transformers import AttentionInterface, PreTrainedModel
        from transformers.masking_utils import AttentionMaskInterface
    except ImportError as error:
        raise UnsupportedError(f"register_transformers needs transformers 5: {error}") from error
    AttentionInterface.register("aule", functools.partial(_attention, make_layer(settings)))
    # Without this, transformers would pass no mask at all.
    AttentionMaskInterface.register("aule", transformers_models.make_mask)
    transformers_models.vet_at_load(PreTrainedModel)
