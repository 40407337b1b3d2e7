"""The frame in which a head is rounded to int8: a centre and a factor for each channel, from a sample of its tokens.

- Softmax ignores a vector that is taken from every key, and what is left rounds less.
- A channel of the keys can be divided by what the queries' is multiplied by. Balanced so, a few large channels no
  longer take all the bits.
- Queries with a large mean are centred too. Its product with each key is then added to that key's scores: its offset.
- The values' mean passes through the softmax, so it is added to the output.

Keys that no query sees are left out. This is the definition in torch operations, and Triton has a kernel for it.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from aule_kernels.backends.base import compact
from aule_kernels.core.problem import Problem

SAMPLE = 64  # tokens, one from each stretch of the head
STAGGER = 37  # of their places in their stretches, so that they do not all lie in one column of a picture
OUTLIER = 8.0  # times the mean of the tokens' largest values. An attention sink would drag the centre away
FLATTEST = 2.0**-7  # of the largest channel's spread. Tokens beyond the sample may use a channel that it found flat
# Spreads from this few tokens are mostly noise, as under a mask that leaves a short prompt. So they are evened out.
FEW_TOKENS = 3.0
SMALLEST = 2.0**-100
# The largest channel sets int8's step, and all of them multiply its error. A head's size counts both, and is about 1
# for unit-normal inputs. Offsets cost time, so queries are centred only above this size, and if that gains this much.
CENTRED_SIZE, CENTRING_GAIN = 2.0, 1.5
HIDDEN_BIAS = 1000.0  # below the largest bias of every row


class Frame(NamedTuple):
    """Each is (batch, key heads, 1, head_dim)."""

    query_centre: Tensor
    key_centre: Tensor
    balance: Tensor  # the queries' factor, and the keys' divisor


def hides_keys(problem: Problem) -> bool:
    return problem.mask is not None or (problem.causal and problem.queries + problem.shift < problem.keys)


def seen_keys(problem: Problem, mask: Tensor | None) -> Tensor | None:
    """(batch, key heads, keys): whether any query may see each one. None unless the problem `hides_keys`."""
    if not hides_keys(problem):
        return None
    seen = None if mask is None else compact(mask.detach())
    if seen is not None and seen.is_floating_point():
        lowest = seen.amax(3, keepdim=True).float().nan_to_num(neginf=torch.inf).amin(2, keepdim=True)
        seen = seen.amax(2, keepdim=True) >= lowest - HIDDEN_BIAS
    elif seen is not None and seen.shape[2] > 1:
        seen = seen.any(2, keepdim=True)
    if seen is not None and seen.shape[1] > problem.kv_heads:
        seen = seen.unflatten(1, (problem.kv_heads, -1)).any(2)
    if problem.causal:
        in_band = torch.arange(problem.keys, device=problem.device) < problem.queries + problem.shift
        seen = in_band if seen is None else seen & in_band
    assert seen is not None
    return seen.expand(problem.batch, problem.kv_heads, 1, problem.keys)[:, :, 0].contiguous()


def _places(length: int, device: torch.device) -> Tensor:
    stretch = torch.arange(SAMPLE, device=device)
    return (stretch * SAMPLE + stretch * STAGGER % SAMPLE) * length // SAMPLE**2


def _sample_of_keys(key: Tensor, seen: Tensor | None) -> Tensor:
    """A hidden key gives way to the last seen one of its stretch. If there is none, it is NaN."""
    length, places = key.shape[2], _places(key.shape[2], key.device)
    if seen is None:
        return key[:, :, places]
    stretch = -(-length // SAMPLE)
    numbered = torch.arange(1, length + 1, dtype=torch.int32, device=key.device) * seen
    last = torch.nn.functional.pad(numbered, (0, SAMPLE * stretch - length)).unflatten(2, (SAMPLE, -1)).amax(3) - 1
    places = torch.where(seen[:, :, places], places, last)[..., None]
    return key.take_along_dim(places.clamp(min=0), 2).masked_fill(places < 0, torch.nan)


def _centre_and_spread(sample: Tensor, length: int) -> tuple[Tensor, Tensor]:
    sample = sample.float()
    peaks = sample.abs().amax(3, keepdim=True).nan_to_num(torch.nan, torch.nan)
    sample = sample.where(peaks <= OUTLIER * peaks.nanmean(2, keepdim=True), torch.nan)
    centre = sample.nanmean(2, keepdim=True)
    spread = (sample - centre).abs().nanmean(2, keepdim=True).nan_to_num() * (torch.pi / 2) ** 0.5
    tokens = sample[..., :1].isfinite().sum(2, keepdim=True).clamp(1, length)
    return centre.nan_to_num(), spread + spread.mean(3, keepdim=True) * (FEW_TOKENS / tokens).square()


def centre_of(values: Tensor, seen: Tensor | None) -> Tensor:
    return _centre_and_spread(_sample_of_keys(values, seen), values.shape[2])[0]


def frame_of(query: Tensor, key: Tensor, seen: Tensor | None, scale: float) -> Frame:
    groups = query.unflatten(1, (key.shape[1], -1))
    members = torch.arange(SAMPLE, device=query.device) % groups.shape[2]
    queries = groups[:, :, members, _places(query.shape[2], query.device)]
    query_centre, query_spread = _centre_and_spread(queries, query.shape[2])
    key_centre, key_spread = _centre_and_spread(_sample_of_keys(key, seen), key.shape[2])

    def size(query_sizes: Tensor) -> Tensor:
        sizes = query_sizes * key_spread * abs(scale)
        return (sizes.sum(3, keepdim=True) * sizes.amax(3, keepdim=True)).sqrt()

    def relative(sizes: Tensor) -> Tensor:
        return sizes / sizes.amax(3, keepdim=True).clamp(min=SMALLEST) + FLATTEST

    uncentred = torch.maximum(query_centre.abs(), query_spread)
    centred = size(uncentred) > (CENTRING_GAIN * size(query_spread)).clamp(min=CENTRED_SIZE)
    balance = (relative(key_spread) / relative(torch.where(centred, query_spread, uncentred))).sqrt()
    return Frame(query_centre * centred, key_centre, balance)
