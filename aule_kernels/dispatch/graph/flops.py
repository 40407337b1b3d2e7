"""What Aule's ops cost, for torch's FLOP counter. Importing that would import Triton, so they are added late."""

import sys
from typing import Any

import torch

from aule_kernels.platform import torch_private


def _products(query: torch.Size, key: torch.Size, value: torch.Size, with_keys: int, with_values: int) -> int:
    return 2 * query[0] * query[1] * query[2] * key[2] * (with_keys * query[3] + with_values * value[3])


def _forward(*shapes: Any, **_: Any) -> int:
    return _products(shapes[0], shapes[1], shapes[2], with_keys=1, with_values=1)


def _backward(*shapes: Any, **_: Any) -> int:
    """As torch counts its own: the scores again, and four more products."""
    return _products(shapes[5], shapes[6], shapes[7], with_keys=3, with_values=2)


def teach_counters() -> None:
    if (counting := sys.modules.get("torch.utils.flop_counter")) is None:
        return
    ops = torch.ops.aule
    formulas = {ops.plain_attention: _forward, ops.attention: _forward, ops.attention_backward: _backward}
    if ops.attention not in counting.flop_registry:
        for op, formula in formulas.items():
            counting.register_flop_formula(op)(formula)
    for mode in torch_private.dispatch_modes():  # a counter copies the formulas when it is made
        if isinstance(counter := getattr(mode, "counter", mode), counting.FlopCounterMode):
            for op in formulas:
                counter.flop_registry.setdefault(op, counting.flop_registry[op])
