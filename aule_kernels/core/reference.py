"""Attention written plainly, score matrix and all: the definition that every kernel is held to."""

import math

import torch
from torch import Tensor

from aule_kernels.core import dropout
from aule_kernels.core.problem import UNBOUNDED, Options, Tensors


def reference_attention(
    tensors: Tensors, options: Options, dtype: torch.dtype = torch.float64, first_entry: int = 0
) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp, with every step rounded to `dtype`. Differentiable."""
    if tensors.query_starts is not None:
        return _packed(tensors, options, dtype)
    query, key, value = (tensor.to(dtype) for tensor in (tensors.query, tensors.key, tensors.value))
    batch, heads, queries, head_dim = query.shape
    keys, device = key.shape[2], query.device
    key, value = (tensor.repeat_interleave(heads // max(tensor.shape[1], 1), 1) for tensor in (key, value))

    scores = query * (head_dim**-0.5 if options.scale is None else options.scale) @ key.mT
    if options.softcap:
        scores = options.softcap * torch.tanh(scores / options.softcap)
    positions = torch.arange(queries, device=device) + (keys - queries if options.bottom_right else 0)
    ahead = torch.arange(keys, device=device) - positions[:, None]
    if tensors.slopes is not None:
        scores = scores - (tensors.slopes[..., None, None] * ahead.abs()).to(dtype)
    if (mask := tensors.mask) is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask.to(dtype)
    if (right := 0 if options.causal else options.window_right) != UNBOUNDED:
        scores = scores.masked_fill(ahead > right, -math.inf)
    if options.window_left != UNBOUNDED:
        scores = scores.masked_fill(ahead < -options.window_left, -math.inf)

    blind = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(blind, 0)
    weights = scores.softmax(-1).masked_fill(blind, 0)
    if tensors.seed is not None:
        streams = torch.arange(batch * heads, device=device).view(batch, heads) + first_entry * heads
        keep = dropout.kept(tensors.seed, options.dropout_p, streams, range(queries), range(keys))
        weights = weights * keep * dropout.rescale(options.dropout_p)
    return weights @ value, scores.logsumexp(-1).masked_fill(blind[..., 0], -math.inf)


def _packed(tensors: Tensors, options: Options, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    query, key, value, _, slopes, query_starts, key_starts, seed = tensors
    assert query_starts is not None and key_starts is not None
    queries, keys = query_starts.diff().tolist(), key_starts.diff().tolist()
    # Tokens after the last sequence form one more, whose queries see no key.
    queries, keys = [*queries, query.shape[2] - sum(queries)], [*keys, 0]
    key, value = key[:, :, : sum(keys)], value[:, :, : sum(keys)]
    results = []
    for entry, parts in enumerate(zip(query.split(queries, 2), key.split(keys, 2), value.split(keys, 2), strict=True)):
        own_slopes = None if slopes is None or not keys[entry] else slopes.expand(len(keys) - 1, query.shape[1])[entry]
        results.append(reference_attention(Tensors(*parts, slopes=own_slopes, seed=seed), options, dtype, entry))
    outs, lses = zip(*results, strict=True)
    return torch.cat(outs, 2), torch.cat(lses, 2)
