"""Geometry shared by the back ends that walk over tiles from Python."""

import dataclasses
import itertools
from collections.abc import Iterator

from torch import Tensor

from aule_kernels.core.errors import InputError
from aule_kernels.core.problem import UNBOUNDED, Problem, Tensors


def blocks(span: range, size: int) -> Iterator[range]:
    """Cover `span` with blocks of at most `size` and of near-equal length."""
    count = -(-len(span) // size)
    return (span[len(span) * i // count : len(span) * (i + 1) // count] for i in range(count))


def cut(span: range) -> slice:
    return slice(span.start, span.stop)


@dataclasses.dataclass(frozen=True)
class Segment:
    """One sequence: a batch entry, or a stretch of a packed call. Rows and keys count from its start."""

    entry: int  # its index among the sequences
    batch: int  # where it lies in the tensors
    queries: range
    keys: range
    shift: int  # the position of its first query

    def visible_keys(self, problem: Problem, rows: range) -> range:
        """The keys that at least one of `rows` sees."""
        first = 0 if problem.left == UNBOUNDED else max(0, rows.start + self.shift - problem.left)
        stop = len(self.keys) if problem.right == UNBOUNDED else rows.stop + self.shift + problem.right
        return range(first, max(first, min(stop, len(self.keys))))

    def sees_all(self, problem: Problem, rows: range, keys: range) -> bool:
        return (problem.left == UNBOUNDED or keys.start >= rows[-1] + self.shift - problem.left) and (
            problem.right == UNBOUNDED or keys[-1] <= rows.start + self.shift + problem.right
        )


def spans(name: str, starts: Tensor, total: int) -> list[range]:
    bounds = starts.tolist()
    if bounds[0] != 0 or bounds[-1] > total or bounds != sorted(bounds):
        shown = bounds if len(bounds) <= 12 else [*bounds[:6], "...", *bounds[-6:]]
        raise InputError(f"{name} must rise from 0 to at most the token count, {total}, but is {shown}.")
    return list(itertools.starmap(range, itertools.pairwise(bounds)))


def segments(problem: Problem, tensors: Tensors) -> list[Segment]:
    if tensors.query_starts is None or tensors.key_starts is None:
        queries, keys = range(problem.queries), range(problem.keys)
        return [Segment(entry, entry, queries, keys, problem.shift) for entry in range(problem.batch)]
    pairs = zip(
        spans("cu_seqlens_q", tensors.query_starts, problem.queries),
        spans("cu_seqlens_k", tensors.key_starts, problem.keys),
        strict=True,
    )
    return [
        Segment(entry, 0, queries, keys, len(keys) - len(queries) if problem.bottom_right else 0)
        for entry, (queries, keys) in enumerate(pairs)
    ]
