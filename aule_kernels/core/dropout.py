"""Which weights dropout keeps: a hash of the seed and the position, the same on every back end.

Nothing is stored, so the backward pass finds the same choice again. The Triton kernels repeat this hash.
"""

import torch
from torch import Tensor

# Odd, and below 2^31 so that a product with a 32-bit value fits torch's int64.
MIX_A = 0x21F0AAAD
MIX_B = 0x735A2D97
KEY_STEP = 0x3C6EF373
DRAW_BITS = 24
_LOW_32 = 0xFFFFFFFF


def draw_seed(device: torch.device) -> Tensor:
    """From torch's generator and on the device, so it follows `torch.manual_seed` and graph replays."""
    return torch.randint(2**31 - 1, (1,), dtype=torch.int32, device=device)


def threshold(probability: float) -> int:
    return round(probability * (1 << DRAW_BITS))


def rescale(probability: float) -> float:
    return 0.0 if probability == 1 else 1 / (1 - probability)


def _mix(bits: Tensor) -> Tensor:
    bits = bits & _LOW_32
    bits = (bits ^ (bits >> 16)) * MIX_A & _LOW_32
    bits = (bits ^ (bits >> 15)) * MIX_B & _LOW_32
    return bits ^ (bits >> 15)


def kept(seed: Tensor, probability: float, heads: Tensor, rows: range, keys: range) -> Tensor:
    """Bool (*heads.shape, rows, keys). `heads` holds batch entry * head count + head."""
    row_index = torch.arange(rows.start, rows.stop, device=seed.device)[:, None]
    key_index = torch.arange(keys.start, keys.stop, device=seed.device)
    streams = _mix(_mix(_mix(seed.long()) + heads[..., None, None]) + row_index)
    return _mix(streams ^ key_index * KEY_STEP) >> (32 - DRAW_BITS) >= threshold(probability)
