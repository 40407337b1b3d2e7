"""torch's own SDPA where it has no fused kernel, on slices whose score matrices fit in memory.

That is what the device would run without Aule, so it races our tiles.
"""

import itertools

from aule_kernels.backends.base import Forward, Result, new_output
from aule_kernels.backends.sparse import WithSparse
from aule_kernels.backends.tiling import blocks, cut
from aule_kernels.backends.torch.fused import FUSED, TOO_LARGE
from aule_kernels.core.problem import DTYPES, Options, Problem, Tensors, describe
from aule_kernels.core.scope import check_cancel
from aule_kernels.core.settings import Settings

SLICE_SCORES = 2**26


class SlicedKernel(WithSparse):
    name = "sdpa_slices"
    dtypes = DTYPES
    takes_extras = False
    trains = False

    def refusals(self, problem: Problem, settings: Settings) -> list[str]:
        whole = FUSED.refusals(problem, settings)
        checks = {
            "the call needs no slicing": not whole,
            "a slice of queries would lose its place in a causal mask": problem.causal,
            "the tiles suit a CPU's cache better": problem.device.type == "cpu",
        }
        own = super().refusals(problem, settings) + [reason for reason, holds in checks.items() if holds]
        return list(dict.fromkeys(own + [reason for reason in whole if reason != TOO_LARGE]))

    def prepare(self, problem: Problem, settings: Settings) -> Forward:
        rows_at_once = max(SLICE_SCORES // (problem.keys * problem.group), 1)
        heads_at_once = max(rows_at_once // problem.queries, 1)
        entries_at_once = max(heads_at_once // problem.kv_heads, 1)
        slices = list(
            itertools.product(
                map(cut, blocks(range(problem.batch), entries_at_once)),
                map(cut, blocks(range(problem.kv_heads), heads_at_once)),
                map(cut, blocks(range(problem.queries), rows_at_once)),
            )
        )
        planned: dict[Problem, Forward] = {}

        def forward(tensors: Tensors) -> Result:
            out = new_output(problem)
            mask = None if tensors.mask is None else tensors.mask.expand(*problem.out_shape[:3], problem.keys)
            for entries, kv_heads, rows in slices:
                check_cancel()
                own = entries, slice(kv_heads.start * problem.group, kv_heads.stop * problem.group), rows
                key, value = tensors.key[entries, kv_heads], tensors.value[entries, kv_heads]
                piece = Tensors(tensors.query[own], key, value, None if mask is None else mask[own])
                if (inner := describe(piece, Options(scale=problem.scale), training=False)) not in planned:
                    planned[inner] = FUSED.prepare(inner, settings)
                out[own] = planned[inner](piece)[0]
            return out, None

        return forward


SLICED = SlicedKernel()
