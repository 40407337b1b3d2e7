"""For a dense kernel that takes no lists: each block's keys are copied out, to make a batch of short calls."""

import torch
from torch import Tensor

from aule_kernels.backends.base import Forward, Kernel
from aule_kernels.backends.sparse.ranking import GROUP, Keys, Picks
from aule_kernels.backends.tiling import blocks, cut
from aule_kernels.core.problem import Options, Problem, Tensors, describe
from aule_kernels.core.scope import check_cancel
from aule_kernels.core.settings import Settings

# Above this density, the copies cost more than the keys that they leave out.
MAX_DENSITY = 0.6
# A CPU wants the copies in its cache, and a GPU wants enough blocks of queries to fill it.
CPU_ROWS_AT_ONCE, GPU_ROWS_AT_ONCE = 2**16, 2**20


class Gathering:
    def __init__(self, dense: Kernel, problem: Problem, settings: Settings) -> None:
        self._dense, self._problem, self._settings = dense, problem, settings
        self._rows_at_once = CPU_ROWS_AT_ONCE if problem.device.type == "cpu" else GPU_ROWS_AT_ONCE
        self._planned: dict[Problem, Forward] = {}

    def _attend(self, tensors: Tensors) -> Tensor:
        inner = describe(tensors, Options(scale=self._problem.scale), training=False)
        if inner not in self._planned:
            self._planned[inner] = self._dense.prepare(inner, self._settings)
        return self._planned[inner](tensors)[0]

    def __call__(self, query: Tensor, keys: Keys, picks: Picks) -> Tensor:
        length = picks.bias.shape[2]
        if self._settings.max_error and length > MAX_DENSITY * keys.tokens:
            key, value, bias = (table[:, None, : keys.tokens] for table in (keys.key, keys.value, keys.bias))
            return self._attend(Tensors(query.flatten(1, 2)[:, None], key, value, self._problem.mask and bias[:, None]))
        query, bias, groups = query.flatten(0, 1)[:, None], picks.bias.view(-1, 1, 1, length), picks.in_table(keys)
        tables = [table.view(-1, GROUP * table.shape[2]) for table in (keys.key, keys.value)]
        results = []
        for own in blocks(range(len(query)), max(self._rows_at_once // length, 2)):
            check_cancel()
            listed = groups[cut(own)].flatten()
            key, value = (table.index_select(0, listed).view(len(own), 1, length, -1) for table in tables)
            results.append(self._attend(Tensors(query[cut(own)], key, value, bias[cut(own)])))
        return torch.cat(results)
