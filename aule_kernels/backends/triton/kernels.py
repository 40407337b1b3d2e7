"""What each Triton kernel takes, and how it is planned. Triton itself is imported on first use."""

import functools
import itertools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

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


class DenseKernel(NamedTuple):
    programs: Callable[[Problem, Card, Mode], Sequence["Program | None"]]
    prepare: Callable[[Problem, Card, Mode], Dense]

    @classmethod
    def of(cls, plan: ModuleType, **choices: object) -> "DenseKernel":
        return cls(functools.partial(plan.programs, **choices), functools.partial(plan.prepare, **choices))


class TritonKernel(Kernel):
    """With `exact`, it leaves int8 out even if that is asked for, so that the race can tell if int8 pays."""

    probe_keys = 461
    list_rows = 128  # in a sparse call, the queries that share their keys: a thread block's at most
    rounds_its_own = False  # to int8, with no help from the passes

    def __init__(self, tile: Tile | None = None, exact: bool = False) -> None:
        self.tile, self.exact = tile, exact
        self.detail = str(tile or "")

    def approximation(self, problem: Problem, settings: Settings) -> Approximation:
        possible = approximation(problem, settings, card_of(problem.device).gains_from_int8_values)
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

    def dense(self, problem: Problem, settings: Settings) -> DenseKernel:
        """What takes the call once any passes have rewritten it."""
        raise NotImplementedError

    def _dense_in_mode(self, problem: Problem, settings: Settings) -> DenseKernel:
        """Behind the passes that round to int8, if it needs them."""
        from aule_kernels.backends.triton.approximate import int8

        dense, applied = self.dense(problem, settings), self.approximation(problem, settings).applied
        if self.rounds_its_own or "int8" not in applied:
            return dense
        key_block = key_group(problem, settings) if "sparse" in applied else self.int8_key_block(problem)

        def programs(inner: Problem, card: Card, mode: Mode) -> Sequence["Program | None"]:
            return [
                *dense.programs(int8.quantised(inner), card, mode._replace(int8=True)),
                *int8.programs(inner, mode, key_block),
            ]

        return DenseKernel(programs, functools.partial(int8.prepare, dense.prepare, key_block))

    def programs(self, problem: Problem, settings: Settings) -> Sequence["Program | None"]:
        """The main one first."""
        from aule_kernels.backends.triton.approximate import grouping, sparse
        from aule_kernels.backends.triton.approximate.geometry import Geometry, listed

        card, dense = card_of(problem.device), self._dense_in_mode(problem, settings)
        if "sparse" not in self.approximation(problem, settings).applied:
            return dense.programs(problem, card, EXACT)
        geometry = Geometry.of(problem, settings, self.list_rows)
        passes = itertools.chain(*grouping.programs(problem, card), sparse.programs(problem, geometry, card))
        return [*dense.programs(listed(problem, geometry), card, geometry.mode), *passes]

    def prepare(self, problem: Problem, settings: Settings) -> Forward:
        from aule_kernels.backends.triton.approximate import sparse
        from aule_kernels.backends.triton.approximate.geometry import Geometry

        card, dense = card_of(problem.device), self._dense_in_mode(problem, settings)
        if "sparse" not in self.approximation(problem, settings).applied:
            return dense.prepare(problem, card, EXACT)
        geometry = Geometry.of(problem, settings, self.list_rows)
        return sparse.prepare(dense.prepare, problem, card, geometry, settings.max_error)

    def int8_key_block(self, problem: Problem) -> int:
        return KEY_BLOCK

    def compile(self, problem: Problem, settings: Settings) -> None:
        from aule_kernels.backends.triton.runtime.program import compile_all

        compile_all(card_of(problem.device), *self.programs(problem, settings))


class PortableKernel(TritonKernel):
    name = "portable"
    max_head_dim = 512

    def refusals(self, problem: Problem, settings: Settings) -> list[str]:
        reasons = super().refusals(problem, settings)
        if problem.needs_grad and (width := max(problem.head_dim, problem.value_dim)) > 256:
            reasons.append(f"head_dim {width} is above 256, the limit for gradients")
        return reasons

    def rivals(self, problem: Problem, settings: Settings, wide: bool = False) -> Sequence[Kernel]:
        card, applied = card_of(problem.device), self.approximation(problem, settings).applied
        if card.is_interpreter:
            return (self,)
        has_variants = tuning.has_variants(problem) and not card.is_hopper

        def on_geforce(kind: type["Fp16SumsKernel"], tiles: list[Tile], exact: bool = False) -> list[Kernel]:
            gains = card.gains_from_int8_values if kind.int8_values else card.gains_from_fp16_sums
            kernels = [kind(tile, exact) for tile in tiles if gains and has_variants]
            return [kernel for kernel in kernels if not kernel.refusals(problem, settings)]

        fp16_tiles, int8_tiles = tuning.fp16_tiles(problem, wide), tuning.int8_tiles(problem, card, wide)
        in_8bit = on_geforce(Int8ValuesKernel, int8_tiles)
        if "sparse" in applied:  # its kernels are timed only against one another
            return [*(in_8bit if "int8" in applied else on_geforce(Fp16SumsKernel, fp16_tiles)), self]
        exact = [*on_geforce(Fp16SumsKernel, fp16_tiles, exact=True), type(self)(exact=True) if applied else self]
        exact += [PortableKernel(tile, True) for tile in tuning.portable_tiles(problem, card, wide) if has_variants]
        only_scores = [*on_geforce(Fp16SumsKernel, tuning.span_tiles(problem, False)), self] * (wide or not in_8bit)
        return [*in_8bit, *only_scores, *exact] if applied else exact

    def dense(self, problem: Problem, settings: Settings) -> DenseKernel:
        from aule_kernels.backends.triton.portable import plan

        return DenseKernel.of(plan, tile=self.tile and tuning.fitted(self.tile, problem))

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

    def approximation(self, problem: Problem, settings: Settings) -> Approximation:
        possible = super().approximation(problem, settings)
        if possible.applied != ("int8", "sparse"):
            return possible
        return Approximation.of({"int8": "on Hopper it adds nothing to sparsity", "sparse": None})

    def int8_key_block(self, problem: Problem) -> int:
        from aule_kernels.backends.triton.hopper import plan

        return plan.choose_config(problem, Mode(int8=True)).keys

    def dense(self, problem: Problem, settings: Settings) -> DenseKernel:
        from aule_kernels.backends.triton.hopper import plan

        return DenseKernel.of(plan)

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
    rounds_its_own = True
    int8_values = False

    def refusals(self, problem: Problem, settings: Settings) -> list[str]:
        checks = {
            "it is switched off by the fp16_sums setting": not (settings.fp16_sums or self.int8_values),
            ROUNDS_SCORES: settings.fp32_scores and problem.dtype == torch.bfloat16 and not self.int8_values,
            "it does not return the log-sum-exp": problem.needs_lse,
            "it needs a positive scale": problem.scale <= 0,
        }
        return super().refusals(problem, settings) + [reason for reason, holds in checks.items() if holds]

    def dense(self, problem: Problem, settings: Settings) -> DenseKernel:
        from aule_kernels.backends.triton.geforce import plan

        assert self.tile is not None
        applied, tile = self.approximation(problem, settings).applied, tuning.fitted(self.tile, problem)
        if "sparse" in applied:
            tile = tile._replace(keys=min(tile.keys, key_group(problem, settings)))
        int8_scores = self.int8_values or "int8" in applied
        as_given = problem.dtype == torch.float16 and not int8_scores
        accumulator = "int8 tiles" if self.int8_values else "fp16 tiles" if as_given else "fp16 spans"
        return DenseKernel.of(plan, tile=tile, int8_scores=int8_scores, accumulator=accumulator)


class Int8ValuesKernel(Fp16SumsKernel):
    """Both products in int8."""

    name = "8bit"
    int8_values = True
