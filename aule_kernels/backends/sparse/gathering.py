"""For a dense kernel that takes no lists: each block's keys are copied out, to make a batch of short calls."""

import torch
from torch import Tensor

from aule_kernels.backends.base import Forward, Kernel
from aule_kernels.backends.sparse.ranking import Keys, Picks
from aule_kernels.backends.tiling import blocks, cut
from aule_kernels.core.problem import Options, Problem, Tensors, describe
from aule_kernels.core.scope import check_cancel
from aule_kernels.core.settings import Settings

# Above this density, the copies cost more than the keys that they leave out.
MAX_DENSITY = 0.6


class Gathering:
    def __init__(self, dense: Kernel, problem: Problem, settings: Settings, tokens_at_once: int) -> None:
        self._dense, self._problem, self._settings, self._tokens_at_once = dense, problem, settings, tokens_at_once
        self._planned: dict[Problem, Forward] = {}

    def _attend(self, tensors: Tensors) -> Tensor:
        inner = describe(tensors, Options(scale=self._problem.scale), training=False)
        if inner not in self._planned:
            self._planned[inner] = self._dense.prepare(inner, self._settings)
        return self._planned[inner](tensors)[0]

    def __call__(self, query: Tensor, keys: Keys, picks: Picks) -> Tensor:
        if self._settings.max_error and picks.length > MAX_DENSITY * keys.tokens:
            key, value, bias = (table[None, None, : keys.tokens] for table in (keys.key, keys.value, keys.bias))
            return self._attend(Tensors(query.flatten(0, 2)[None, None], key, value, self._problem.mask and bias))
        results = []
        for own in blocks(range(len(query)), max(self._tokens_at_once // picks.length, 2)):
            check_cancel()
            results.append(self._attend(Tensors(query[cut(own)], *keys.gathered(picks.rows(cut(own))))))
        return torch.cat(results)
