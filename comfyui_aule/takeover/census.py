"""Counts the attention calls that go round Aule. Watching torch slows a model, so one step of each is watched."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from comfyui_aule.takeover.coverage import here

_SOFTMAXES = (torch.softmax, Tensor.softmax, torch.nn.functional.softmax)
_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.bmm, Tensor.bmm, torch.einsum)
BY_HAND = "their layer computes attention by hand, as Self-Attention Guidance does to keep the weights"
BY_NAME = "their layer keeps its own reference to torch's attention"


class Census(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.found: Counter[str] = Counter()
        self._weights: torch.Size | None = None  # the shape of a softmax that no product has used yet

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if here.inside_call:
            return func(*args, **(kwargs or {}))
        before, out = here.calls, func(*args, **(kwargs or {}))
        if here.calls != before:
            return out
        if getattr(func, "__name__", "") == "scaled_dot_product_attention":
            self.found[BY_NAME] += 1
        elif func is torch.nn.functional.multi_head_attention_forward:
            self.found[BY_HAND] += 1
        elif func in _SOFTMAXES and out.ndim > 2:
            self._weights = out.shape
        elif func in _PRODUCTS and any(isinstance(each, Tensor) and each.shape == self._weights for each in args):
            self.found[BY_HAND] += 1
            self._weights = None
        return out
