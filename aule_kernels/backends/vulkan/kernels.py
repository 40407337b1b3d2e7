"""What each shader takes, and how it is planned. Vulkan itself is loaded on first use."""

import functools
import pickle
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from aule_kernels.backends import fast_modes
from aule_kernels.backends.base import Kernel, Result
from aule_kernels.backends.sparse import SparseKernel, WithSparse
from aule_kernels.backends.sparse.forward import AttendToPicks
from aule_kernels.backends.sparse.ranking import GROUP, QUERY_BLOCK, Keys, Picks, rows_of
from aule_kernels.backends.tiling import blocks, cut
from aule_kernels.backends.vulkan import int8, variants
from aule_kernels.backends.vulkan.discovery import adapter_in_use
from aule_kernels.backends.vulkan.driver.adapter import Adapter
from aule_kernels.backends.vulkan.driver.work import Variant
from aule_kernels.backends.vulkan.pieces import MAX_PIECE_BYTES, Table, plan_pieces
from aule_kernels.core.problem import HALF_DTYPES, Mask, Problem, Tensors, dtype_name
from aule_kernels.core.scope import check_cancel
from aule_kernels.core.settings import Settings
from aule_kernels.platform import child

# These two packages are entered without running their __init__, which would import torch: that takes seconds.
REHEARSAL_IMPORTS = """
import importlib.util
for name in ("aule_kernels", "aule_kernels.backends.vulkan"):
    sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
from aule_kernels.backends.vulkan.driver import rehearsal
"""
REHEARSAL_CODE = "answer = rehearsal.loses_the_device(request)"
REHEARSAL_SECONDS = 120  # enough for a slow driver to compile


def _int8_refusal(problem: Problem, settings: Settings) -> str | None:
    adapter = adapter_in_use(settings)
    if not adapter.has_int8_dots:
        return "the device has no int8 dot products"
    own = {"the device has too little shared memory": variants.int8(problem, adapter, False) is None}
    return fast_modes.objection("int8", problem, int8.MIN_LENGTH, own)


class ScalarKernel(WithSparse):
    name = "scalar"
    max_head_dim = 512
    takes_extras = False
    trains = False
    capturable = False
    may_crash = True

    @functools.cached_property
    def sparse(self) -> SparseKernel:
        return ListedKernel(self)

    def probe_lengths(self, problem: Problem, settings: Settings) -> tuple[int, int]:
        return 203, 77 if problem.keys <= variants.FEW_KEYS else 461

    def variant(self, problem: Problem, adapter: Adapter, listed: bool = False) -> Variant | None:
        return variants.scalar(problem, adapter, listed)

    def objection_to_int8(self, problem: Problem, settings: Settings) -> str | None:
        return _int8_refusal(problem, settings) or "exact attention was as fast when timed"

    def rivals(self, problem: Problem, settings: Settings, wide: bool = False) -> Sequence[Kernel]:
        own = super().rivals(problem, settings)
        if self is not SCALAR or settings.precision != "int8" or _int8_refusal(problem, settings):
            return own
        with_int8 = INT8.rivals(problem, settings)
        return [kernel for pair in zip(with_int8, own, strict=True) for kernel in pair]  # the sparse ones first

    def _planned_from(
        self, problem: Problem, settings: Settings, table: Table | None
    ) -> tuple[Problem, Variant, Adapter, Table | None]:
        adapter = adapter_in_use(settings)
        variant = self.variant(problem, adapter, table is not None)
        assert variant is not None
        return problem, variant, adapter, table

    def rehearse(self, problem: Problem, settings: Settings, table: Table | None = None) -> bool:
        _, variant, adapter, _ = planned_from = self._planned_from(problem, settings, table)
        request = pickle.dumps((adapter.index, variant, plan_pieces(*planned_from)[0])).hex()
        return not child.run(REHEARSAL_IMPORTS + REHEARSAL_CODE, request, REHEARSAL_SECONDS, check_cancel)

    def prepare(self, problem: Problem, settings: Settings, table: Table | None = None) -> Callable[..., Result]:
        """With a table, the result takes the lists too."""
        from aule_kernels.backends.vulkan import runtime

        return runtime.prepare(*self._planned_from(problem, settings, table))


class Int8Kernel(ScalarKernel):
    """The scalar shader's rival where int8 is asked for."""

    def variant(self, problem: Problem, adapter: Adapter, listed: bool = False) -> Variant | None:
        return variants.int8(problem, adapter, listed)

    def objection_to_int8(self, problem: Problem, settings: Settings) -> str | None:
        return None

    def prepare(self, problem: Problem, settings: Settings, table: Table | None = None) -> Callable[..., Result]:
        shader = super().prepare(problem._replace(needs_lse=True), settings, table)
        return functools.partial(int8.attend, shader, problem, table)


class MatrixKernel(ScalarKernel):
    name = "matrix"
    dtypes = HALF_DTYPES

    def variant(self, problem: Problem, adapter: Adapter, listed: bool = False) -> Variant | None:
        return variants.matrix(problem, adapter, listed)

    def objection_to_int8(self, problem: Problem, settings: Settings) -> str | None:
        return "Vulkan has it only in place of the scalar shader, and this device has matrices"

    def refusals(self, problem: Problem, settings: Settings) -> list[str]:
        reasons, adapter = super().refusals(problem, settings), adapter_in_use(settings)
        if problem.needs_lse:
            reasons.append("it sums rounded weights, which is right for the output and coarse for the log-sum-exp")
        if dtype_name(problem.dtype) not in dict(adapter.matrix_shapes):
            reasons.append(f"the device has no {dtype_name(problem.dtype)} matrices that we trust")
        elif self.variant(problem, adapter) is None:
            reasons.append("the device has too little shared memory for this head_dim")
        return reasons


def _listed_call(problem: Problem, heads: int, exact: int, length: int) -> tuple[Problem, Table]:
    """Some heads as the shader sees them: a batch entry for each block of queries, with `length` keys of its own."""
    call = problem._replace(
        batch=heads * -(-problem.queries // QUERY_BLOCK),
        heads=1,
        kv_heads=1,
        queries=QUERY_BLOCK,
        keys=length,
        mask=Mask(problem.dtype, (length, 0, 0, 1), aligned=True, needs_grad=False),
    )
    return call, Table(heads * rows_of(problem.keys), unmasked=0 if problem.mask else exact, heads=heads)


def _tables_in_a_piece(problem: Problem, settings: Settings) -> int:
    """How often one head's keys and values would fit."""
    room = min(adapter_in_use(settings).buffer_bytes, MAX_PIECE_BYTES)
    return room // Table(rows_of(problem.keys), 0).size(problem)


class ListedKernel(SparseKernel):
    """Sparse attention in which the shader follows each block's list, so that a head's keys are copied only once."""

    dense: ScalarKernel
    capturable = False
    may_crash = True

    def objection(self, problem: Problem, settings: Settings) -> str | None:
        if reason := super().objection(problem, settings):
            return reason
        return "one head's keys do not fit a buffer" if _tables_in_a_piece(problem, settings) < 2 else None

    def probe_lengths(self, problem: Problem, settings: Settings) -> tuple[int, int]:
        return 2085, 2085

    def rehearse(self, problem: Problem, settings: Settings) -> bool:
        call, table = _listed_call(problem, 1, 200, 300)
        return self.dense.rehearse(call, settings, table)

    def prepare_blocks(self, problem: Problem, settings: Settings) -> AttendToPicks:
        @functools.cache
        def planned(heads: int, exact: int, length: int) -> Callable[..., Result]:
            call, table = _listed_call(problem, heads, exact, length)
            return self.dense.prepare(call, settings, table)

        # The queries, their fp32 results and their lists take about twice the room of their keys and values.
        heads_at_once = max(_tables_in_a_piece(problem, settings) * 3 // 10, 1)

        def attend_to_heads(query: Tensor, keys: Keys, picks: Picks, heads: slice) -> Tensor:
            query, key, value, bias = (each[heads].flatten(0, 1) for each in (query, keys.key, keys.value, picks.bias))
            within = torch.arange(GROUP, dtype=torch.int32, device=query.device)
            lists = within.add(picks.in_table(keys, heads).int()[..., None], alpha=GROUP).flatten(1)
            tensors = Tensors(query[:, None], key[None, None], value[None, None], bias[:, None, None])
            return planned(heads.stop - heads.start, picks.exact, lists.shape[1])(tensors, lists)[0]

        def attend(query: Tensor, keys: Keys, picks: Picks) -> Tensor:
            runs = blocks(range(len(query)), heads_at_once)
            return torch.cat([attend_to_heads(query, keys, picks, cut(heads)) for heads in runs])

        return attend


MATRIX = MatrixKernel()
SCALAR = ScalarKernel()
INT8 = Int8Kernel()
