"""Put similar tokens side by side, so that a group of them has a meaningful mean.

A sample of each head is split in halves along its principal axis, again and again. Every token then joins the nearest
leaf, and tokens are sorted by leaf, so that neighbouring groups are alike too. Distance is what the other side sees:
two keys are close if the queries score them alike, and the other way round.
"""

import torch
from torch import Tensor

SAMPLES = 1024
LEAVES = 128
POWER_STEPS = 3
GOLDEN_STEP = 40503  # of 2^16: its multiples spread most evenly


def reordered(tokens: Tensor, order: Tensor) -> Tensor:
    """Each head's tokens in its order. Whole rows of one table are copied much faster than a gather moves elements."""
    heads, length, width = tokens.shape
    rows = order + torch.arange(0, heads * length, length, device=order.device)[:, None]
    return tokens.reshape(-1, width).index_select(0, rows.flatten()).view(heads, -1, width)


def _sample(tokens: Tensor) -> Tensor:
    """In fp32. An even step would fall in with the width of a picture, and find only a few of its columns."""
    slots = torch.arange(SAMPLES, device=tokens.device)
    rows = (slots * 2**16 + slots * GOLDEN_STEP % 2**16) * tokens.shape[-2] // (SAMPLES * 2**16)
    return tokens.index_select(-2, rows).float()


def _unit(tensor: Tensor) -> Tensor:
    """Only a direction matters, and repeated products would overflow."""
    return tensor / tensor.abs().amax((-2, -1), keepdim=True).clamp(min=1e-30)


def _moment(sample: Tensor) -> Tensor:
    sample = _unit(sample)
    return sample.mT @ sample


def _in_leaves(sample: Tensor, metric: Tensor) -> Tensor:
    """The sample in an order in which each leaf is a run."""
    units = _unit(sample)
    weighed = units @ metric
    # With a trace of 1, repeated products cannot overflow.
    weighed /= (weighed * units).sum((1, 2), keepdim=True).clamp(min=1e-30)
    nodes = torch.cat([units, weighed], 2)
    members = torch.arange(SAMPLES, device=sample.device).expand(len(sample), -1)
    while nodes.shape[1] > SAMPLES // LEAVES:
        units, weighed = nodes.sub_(nodes.mean(1, keepdim=True)).chunk(2, 2)
        projections = (weighed * units).sum(2, keepdim=True)
        for _ in range(POWER_STEPS):
            projections = weighed.bmm(units.mT.bmm(projections))
        order = projections[..., 0].argsort(dim=1)
        members = members.gather(1, order).view(2 * len(order), -1)
        nodes = reordered(nodes, order).view(*members.shape, -1)
    return reordered(sample, members.view(len(sample), -1))


def _labels(tokens: Tensor, centre: Tensor, leaves: Tensor, metric: Tensor) -> Tensor:
    """The leaf nearest to each token. `leaves` are less the `centre`."""
    axes = _unit(leaves @ metric) / tokens.shape[2]  # so that no product outgrows the tokens' dtype
    offsets = -0.5 * (axes * leaves).sum(2, keepdim=True)
    if tokens.device.type == "cpu":
        return torch.baddbmm(offsets.mT, tokens - centre, axes.mT).argmax(2).to(torch.int16)
    # A GPU keeps 16 bits, and is faster down columns than along short rows.
    centre, offsets, axes = (each.to(tokens.dtype) for each in (centre, offsets, axes))
    return torch.baddbmm(offsets, axes, (tokens - centre).mT).argmax(1).to(torch.int16)


def orders_of(query: Tensor, key: Tensor, goes_last: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """A permutation of each head's queries, and one of its keys. Both are (heads, length, dim)."""
    heads = len(query)
    samples = torch.cat([_sample(query), _sample(key)])
    centres = samples.mean(1, keepdim=True)
    centred = samples - centres
    # Softmax ignores the keys' mean, but not the queries'.
    metrics = _moment(torch.cat([centred[heads:], samples[:heads]]))
    leaves = _in_leaves(centred, metrics).unflatten(1, (LEAVES, -1)).mean(2)
    query_labels, key_labels = map(_labels, (query, key), *(each.split(heads) for each in (centres, leaves, metrics)))
    if goes_last is not None:
        key_labels.add_(goes_last, alpha=LEAVES)
    return query_labels.argsort(dim=1, stable=True), key_labels.argsort(dim=1, stable=True)
