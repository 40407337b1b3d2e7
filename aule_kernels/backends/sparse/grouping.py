"""Put similar tokens side by side, so that a group of them has a meaningful mean.

A head's tokens are sorted along their principal axis and cut in two, again and again. Distance is what the other side
sees: two keys are close if the queries score them alike, and the other way round.
"""

import torch
from torch import Tensor

MOMENT_SAMPLES = 2048
AXIS_SAMPLES = 256
POWER_STEPS = 3


def _sample(tokens: Tensor, most: int) -> Tensor:
    """In fp32. An odd step does not fall in with the width of a picture."""
    return tokens[..., :: max(tokens.shape[-2] // most, 1) | 1, :].float()


def _unit(tensor: Tensor) -> Tensor:
    """Only a direction matters, and repeated products would overflow."""
    return tensor / tensor.abs().amax((-2, -1), keepdim=True).clamp(min=1e-30)


def second_moment(tokens: Tensor, centred: bool = False) -> Tensor:
    """(heads, length, dim) to (heads, dim, dim). Softmax ignores the keys' mean, so theirs is taken `centred`."""
    sample = _sample(tokens, MOMENT_SAMPLES)
    sample = _unit(sample - sample.mean(-2, keepdim=True) if centred else sample)
    return sample.mT @ sample


def _along_axis(nodes: Tensor, metric: Tensor) -> Tensor:
    """The order of each node's tokens along its principal axis. `nodes` is (heads, nodes, size, dim)."""
    sample = _sample(nodes, AXIS_SAMPLES)
    sample = sample - sample.mean(2, keepdim=True)
    axis = sample[:, :, :1] - sample[:, :, -1:]
    for _ in range(POWER_STEPS):
        axis = (_unit(axis[:, :, 0] @ metric)[:, :, None] @ sample.mT) @ sample
    axis = _unit(axis[:, :, 0] @ metric)[:, :, None]
    return (axis @ nodes.mT)[:, :, 0].argsort(dim=2)


def order_of(tokens: Tensor, metric: Tensor, group: int) -> Tensor:
    """A permutation for each head of (heads, length, dim), in which each run of `group` tokens is a leaf."""
    heads, length, dim = tokens.shape
    flat = tokens.to(torch.float32, memory_format=torch.contiguous_format).reshape(-1, dim)
    order = torch.arange(heads * length, device=tokens.device).view(heads, length)
    size = group << ((length - 1) // group).bit_length()
    while size > group:
        whole = length // size * size
        # The last node may be short. It is cut where the others are, so that no leaf straddles two nodes.
        for nodes in (order[:, :whole].unflatten(1, (-1, size)), order[:, None, whole:]):
            if nodes.numel() and nodes.shape[2] > size // 2:
                members = flat.index_select(0, nodes.flatten()).view(*nodes.shape, dim)
                nodes.copy_(nodes.gather(2, _along_axis(members, metric)))
        size //= 2
    return order % length
