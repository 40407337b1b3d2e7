"""What each Triton kernel takes, and how it is planned. Triton itself is imported on first use."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from aule_kernels.backends.base import ROUNDS_SCORES, Approximation, Backward, Forward, Kernel
from aule_kernels.backends.triton import tuning
from aule_kernels.backends.triton.mode import (
    COARSE_LENGTH,
    EXACT,
    GROUP,
    KEY_BLOCK,
    MIN_INT8_LENGTH,
    MIN_SPARSE_LENGTH,
    Dense,
    Mode,
    approximation,
    key_group,
)
from aule_kernels.backends.triton.portable.config import FEW_KEYS, Tile
from aule_kernels.backends.triton.runtime.card import Card, card_of
from aule_kernels.backends.triton.runtime.installation import import_problem
from aule_kernels.core.problem import HALF_DTYPES, Problem
from aule_kernels.core.settings import Settings

if TYPE_CHECKING:
    from aule_kernels.backends.triton.runtime.program import Program


class TritonKernel(Kernel):
    """With `exact`, it leaves int8 out even if that is asked for, so that the race can tell if int8 pays."""

    probe_keys = 461

    def __init__(self, tile: Tile | None = None, exact: bool = False) -> None:
        self.tile, self.exact = tile, exact
        self.detail = str(tile or "")

    def approximation(self, problem: Problem, settings: Settings) -> Approximation:
        possible = approximation(problem, settings)
        if not self.exact:
            return possible
        slower = (f"{name} not used: exact attention was as fast when timed" for name in possible.applied)
        return Approximation((), (*slower, *possible.declined))

    def probe_lengths(self, problem: Problem, settings: Settings) -> tuple[int, int]:
        if applied := self.approximation(problem, settings).applied:
            least = MIN_SPARSE_LENGTH if key_group(problem, settings) == GROUP else COARSE_LENGTH
            length = (least if "sparse" in applied else MIN_INT8_LENGTH) + 37
            return length, length
        return 203, 77 if problem.keys <= FEW_KEYS else self.probe_keys

    def programs(self, problem: Problem, settings: Settings) -> Sequence["Program | None"]:
        """Those that take long to compile."""
        raise NotImplementedError

    def compile(self, problem: Problem, settings: Settings) -> None:
        from aule_kernels.backends.triton.runtime.program import compile_all

        compile_all(card_of(problem.device), *self.programs(problem, settings))


class PortableKernel(TritonKernel):
    name = "portable"
    list_rows = 128  # in a sparse call, the queries that share their keys: a thread block's at most
    max_head_dim = 512

    def refusals(self, problem: Problem, settings: Settings) -> list[str]:
        reasons = super().refusals(problem, settings)
        if problem.needs_grad and (width := max(problem.head_dim, problem.value_dim)) > 256:
            reasons.append(f"head_dim {width} is above 256, the limit for gradients")
        return reasons

    def rivals(self, problem: Problem, settings: Settings, wide: bool = False) -> Sequence[Kernel]:
        card, applied = card_of(problem.device), self.approximation(problem, settings).applied
        if "sparse" in applied or card.is_interpreter:
            return (self,)
        exact: list[Kernel] = [type(self)(exact=True) if applied else self]
        if card.is_hopper or not tuning.has_variants(problem):
            return [self, *exact] if applied else exact

        def taking(kernels: Sequence[Kernel]) -> list[Kernel]:
            return [kernel for kernel in kernels if not kernel.refusals(problem, settings)]

        exact += [PortableKernel(tile, exact=True) for tile in tuning.portable_tiles(problem, card, wide)]
        if card.gains_from_fp16_sums:
            exact = taking([Fp16SumsKernel(tile, exact=True) for tile in tuning.fp16_tiles(problem, wide)]) + exact
        if not applied:
            return exact
        tiles = tuning.int8_tiles(problem, card, wide)
        with_int8_values = taking([Int8ValuesKernel(tile) for tile in tiles] * card.gains_from_int8_values)
        with_fp16_sums = taking([Fp16SumsKernel(tile) for tile in tiles] * card.gains_from_fp16_sums)
        if wide:
            return [*with_int8_values, *with_fp16_sums, self, *exact]
        return [*(with_int8_values or with_fp16_sums or [self]), *exact]

    def int8_key_block(self, problem: Problem) -> int:
        return KEY_BLOCK

    def prepare_dense(self, problem: Problem, card: Card, mode: Mode) -> Dense:
        from aule_kernels.backends.triton.portable import plan

        return plan.prepare(problem, card, mode, self.tile and tuning.fitted(self.tile, problem))

    def dense_programs(self, problem: Problem, card: Card, mode: Mode) -> Sequence["Program | None"]:
        from aule_kernels.backends.triton.portable import plan

        tile = tuning.fitted(self.tile, problem) if self.tile else plan.choose_tile("forward", problem, card, mode)
        return [plan.forward_program(problem, card, tile, mode)]

    def programs(self, problem: Problem, settings: Settings) -> Sequence["Program | None"]:
        from aule_kernels.backends.triton.approximate import grouping, int8, sparse
        from aule_kernels.backends.triton.approximate.geometry import Geometry, listed

        card, applied = card_of(problem.device), self.approximation(problem, settings).applied
        if "sparse" in applied:
            geometry = Geometry.of(problem, settings, self.list_rows, "int8" in applied)
            passes = itertools.chain(*grouping.programs(problem, card), sparse.programs(problem, geometry, card))
            return [*self.dense_programs(listed(problem, geometry), card, geometry.mode), *passes]
        if "int8" in applied:
            return self.dense_programs(int8.quantised(problem), card, Mode(int8=True))
        return self.dense_programs(problem, card, EXACT)

    def prepare(self, problem: Problem, settings: Settings) -> Forward:
        from aule_kernels.backends.triton.approximate import int8, sparse
        from aule_kernels.backends.triton.approximate.geometry import Geometry

        card, applied = card_of(problem.device), self.approximation(problem, settings).applied
        if "sparse" in applied:
            geometry = Geometry.of(problem, settings, self.list_rows, "int8" in applied)
            return sparse.prepare(self.prepare_dense, problem, card, geometry, settings.max_error)
        if "int8" in applied:
            return int8.prepare(self.prepare_dense, problem, card, self.int8_key_block(problem))
        return self.prepare_dense(problem, card, EXACT)

    def prepare_backward(self, problem: Problem, settings: Settings) -> Backward:
        from aule_kernels.backends.triton.portable import plan

        return plan.prepare_backward(problem, card_of(problem.device))


class HopperKernel(PortableKernel):
    """For compute capability 9.0. Where its own backward pass does not fit, the portable one follows it."""

    name = "hopper"
    list_rows = 192
    dtypes = HALF_DTYPES
    takes_extras = False
    probe_keys = 1741  # enough that the last round is split, and merged

    def refusals(self, problem: Problem, settings: Settings) -> list[str]:
        reasons = super().refusals(problem, settings)
        if not card_of(problem.device).is_hopper:
            return [*reasons, "it needs an H100 or H200"]
        if broken := import_problem("aule_kernels.backends.triton.hopper.plan"):
            return [*reasons, f"this Triton's Gluon does not fit ({broken})"]
        from aule_kernels.backends.triton.hopper import plan

        return reasons + plan.refusals(problem)

    def int8_key_block(self, problem: Problem) -> int:
        from aule_kernels.backends.triton.hopper import plan

        return plan.choose_config(problem, Mode(int8=True)).keys

    def prepare_dense(self, problem: Problem, card: Card, mode: Mode) -> Dense:
        from aule_kernels.backends.triton.hopper import plan

        return plan.prepare(problem, card, mode)

    def dense_programs(self, problem: Problem, card: Card, mode: Mode) -> Sequence["Program | None"]:
        from aule_kernels.backends.triton.hopper import plan

        made = plan.make_plan(problem, card, mode)
        return [made.main, made.merge, made.lister]

    def prepare_backward(self, problem: Problem, settings: Settings) -> Backward:
        from aule_kernels.backends.triton.hopper import backward_plan

        if not backward_plan.takes(problem):
            return super().prepare_backward(problem, settings)
        return backward_plan.prepare(problem, card_of(problem.device))


class Fp16SumsKernel(TritonKernel):
    """Sums short spans in fp16, which a GeForce does at twice the rate. With int8 scores, only the second product."""

    name = "fp16_sums"
    dtypes = HALF_DTYPES
    max_head_dim = 128
    takes_extras = False
    trains = False
    int8_values = False

    def refusals(self, problem: Problem, settings: Settings) -> list[str]:
        checks = {
            "it is switched off by the fp16_sums setting": not (settings.fp16_sums or self.int8_values),
            ROUNDS_SCORES: settings.fp32_scores and problem.dtype == torch.bfloat16 and not self.int8_values,
            "it does not return the log-sum-exp": problem.needs_lse,
            "it needs a positive scale": problem.scale <= 0,
        }
        return super().refusals(problem, settings) + [reason for reason, holds in checks.items() if holds]

    def _planned_from(self, problem: Problem, settings: Settings) -> tuple[Problem, Card, Tile, bool, bool]:
        assert self.tile is not None
        int8_scores = self.int8_values or "int8" in self.approximation(problem, settings).applied
        return problem, card_of(problem.device), tuning.fitted(self.tile, problem), int8_scores, self.int8_values

    def programs(self, problem: Problem, settings: Settings) -> Sequence["Program | None"]:
        from aule_kernels.backends.triton.geforce import plan

        made = plan.make_plan(*self._planned_from(problem, settings))
        return [made.main, made.convert]

    def prepare(self, problem: Problem, settings: Settings) -> Forward:
        from aule_kernels.backends.triton.geforce import plan

        return plan.prepare(*self._planned_from(problem, settings))


class Int8ValuesKernel(Fp16SumsKernel):
    """Both products in int8."""

    name = "8bit"
    int8_values = True
