"""The attention functions that users call."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from aule_kernels.api.arguments import make_options, make_tensors, window_sides
from aule_kernels.api.arrays import as_array
from aule_kernels.api.rotary import with_rope
from aule_kernels.api.sdpa import sdpa
from aule_kernels.core.errors import InputError
from aule_kernels.core.problem import Options, describe, needs_grad
from aule_kernels.core.scope import current_scope
from aule_kernels.core.settings import NO_LAYER
from aule_kernels.dispatch import routing, trials
from aule_kernels.dispatch.graph.ops import attend

Array = Tensor | NDArray[Any]


def _causal_unless_ambiguous(query: Array, key: Array) -> bool:
    query_shape: Sequence[int] = getattr(query, "shape", ())
    key_shape: Sequence[int] = getattr(key, "shape", ())
    if len(query_shape) == len(key_shape) == 4 and query_shape[2] != key_shape[2]:
        raise InputError(
            f"query has length {query_shape[2]} and key has {key_shape[2]}, so causal must be given. With causal=False "
            "each query sees every key, as in cross-attention or in decoding one token. With causal=True query i sees "
            "keys 0 to i, as in torch. If the queries are the last tokens, call flash_attn_func with causal=True."
        )
    return True


def flash_attention(
    query: Array,
    key: Array,
    value: Array,
    causal: bool | None = None,
    scale: float | None = None,
    *,
    mask: Array | None = None,
    window_size: int | Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    dropout_p: float = 0.0,
    deterministic: bool = False,
    return_lse: bool = False,
    rot_cos: Array | None = None,
    rot_sin: Array | None = None,
) -> Any:
    """softmax(scale * query @ key.T + mask) @ value, in memory linear in the length.

    Inputs are (batch, heads, length, head_dim), with any strides: torch tensors or NumPy arrays, and the
    result is of the same kind and dtype. Key and value may have fewer heads than query. Sums are in fp32.

    `causal` is True by default, and must be given if query and key differ in length. Diffusion models need
    `causal=False`. Causality, `window_size` and ALiBi align top-left, as in torch. `mask` is bool (True attends)
    or additive, and broadcasts to (batch, heads, queries, keys). A row with no keys gives zeros. `rot_cos` and
    `rot_sin` rotate query and key first: see `precompute_rope_frequencies`.

    With `return_lse`, the result is (output, lse): fp32 (batch, heads, queries), natural log, and -inf for
    a row with no keys. `deterministic` guarantees the same gradients on every run.
    """
    is_causal = _causal_unless_ambiguous(query, key) if causal is None else causal
    options = make_options(is_causal, scale, window_sides(window_size), softcap, dropout_p, deterministic, return_lse)
    tensors = with_rope(make_tensors(query, key, value, mask, alibi_slopes, options), options, rot_cos, rot_sin)
    out, lse = attend(tensors, options)
    if isinstance(query, np.ndarray):
        return (as_array(out, query), as_array(lse, query)) if return_lse and lse is not None else as_array(out, query)
    return (out, lse) if return_lse else out


def scaled_dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """`torch.nn.functional.scaled_dot_product_attention` on Aule's back ends. It takes NumPy arrays too."""
    q, k, v, mask, *_ = make_tensors(query, key, value, attn_mask, None, Options())
    out = sdpa(NO_LAYER, q, k, v, mask, dropout_p, is_causal, scale, enable_gqa)
    return as_array(out, query) if isinstance(query, np.ndarray) else out


def explain(
    query: Array,
    key: Array,
    value: Array,
    causal: bool | None = None,
    scale: float | None = None,
    *,
    mask: Array | None = None,
    window_size: int | Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    dropout_p: float = 0.0,
    deterministic: bool = False,
    return_lse: bool = False,
    rot_cos: Array | None = None,
    rot_sin: Array | None = None,
) -> routing.Explanation:
    """Which back end would run this `flash_attention` call, and every reason that the others would not."""
    is_causal = _causal_unless_ambiguous(query, key) if causal is None else causal
    options = make_options(is_causal, scale, window_sides(window_size), softcap, dropout_p, deterministic, return_lse)
    # Without the dropout seed, whose draw would advance torch's generator.
    tensors = with_rope(make_tensors(query, key, value, mask, alibi_slopes, Options()), options, rot_cos, rot_sin)
    return trials.explain(describe(tensors, options, needs_grad(tensors)), current_scope().with_step().settings())
