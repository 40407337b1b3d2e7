"""The forward pass: each task is one block of queries of one head, walked over tiles of keys."""

import numpy as np
import torch

from aule_kernels.backends.base import Result, new_lse, new_output
from aule_kernels.backends.cpu import threads
from aule_kernels.backends.cpu.head import Floats, Head, Sums, exp_in_place, finite_peak, floats
from aule_kernels.backends.cpu.unshifted import unshifted
from aule_kernels.backends.tiling import blocks, cut, segments
from aule_kernels.core.problem import Problem, Tensors

TILE_ROWS = 512
TILE_KEYS = 512
# With fewer queries, packing the keys for the fast path costs more than it saves.
MIN_PACKED_ROWS = 64
# Each task packs its keys anew, so tasks are as long as balance and a prompt Cancel allow.
TASKS_PER_THREAD = 4
MAX_TASK_SCORES = 2**26


def _online(head: Head, rows: range, query: Floats, key: Floats, value: Floats) -> Sums:
    """The running maximum: right for any scores."""
    query = query * np.float32(head.problem.scale)
    weighted = np.zeros((len(rows), value.shape[1]), np.float32)
    total, peak = np.zeros(len(rows), np.float32), np.full(len(rows), -np.inf, np.float32)
    for keys in blocks(head.segment.visible_keys(head.problem, rows), TILE_KEYS):
        scores = head.scores(query, key[cut(keys)])
        head.cap(scores)
        head.add_bias(scores, rows, keys)
        head.hide(scores, rows, keys)
        raised = np.maximum(peak, scores.max(1))
        reference = finite_peak(raised)
        shrink, peak = np.exp(peak - reference), raised
        scores -= reference[:, None]
        weights = exp_in_place(scores)
        total = total * shrink + weights.sum(1)
        if (keep := head.keep(rows, keys)) is not None:
            weights *= keep
        weighted *= shrink[:, None]
        weighted += weights @ value[cut(keys)]
    return weighted, total, finite_peak(peak)


def forward(problem: Problem, tensors: Tensors) -> Result:
    out, lse = new_output(problem), new_lse(problem)
    queries, keys, values = map(floats, tensors[:3])
    outs = out.numpy() if problem.dtype == torch.float32 else np.empty(problem.out_shape, np.float32)
    lses = lse.numpy()
    biased = problem.slope_strides is not None or (problem.mask and problem.mask.additive)
    plain = not (biased or problem.softcap or problem.dropout_p)

    def finish(head: Head, rows: range, sums: Sums) -> None:
        weighted, total, reference = sums
        np.divide(weighted, np.where(total == 0, np.float32(1), total)[:, None], out=outs[head.of_queries(rows)])
        lses[head.of_queries(rows)] = reference + np.log(total)

    def run(task: tuple[Head, range]) -> None:
        head, rows = task
        key, value = keys[head.of_keys], values[head.of_keys]
        worth_packing = plain and len(key) and len(rows) >= MIN_PACKED_ROWS
        if worth_packing and (sums := unshifted(head, rows, queries[head.of_queries(rows)], key, value)):
            finish(head, rows, sums)
            return
        for block in blocks(rows, TILE_ROWS):
            finish(head, block, _online(head, block, queries[head.of_queries(block)], key, value))

    sequences = segments(problem, tensors)
    heads = [Head(problem, tensors, segment, index) for segment in sequences for index in range(problem.heads)]
    fair_share = lse.numel() // (TASKS_PER_THREAD * torch.get_num_threads())
    task_rows = max(min(fair_share, MAX_TASK_SCORES // problem.keys), TILE_ROWS)
    tasks = [(head, rows) for head in heads for rows in blocks(range(len(head.segment.queries)), task_rows)]
    threads.for_each(run, tasks, work=lse.numel() * problem.keys * problem.head_dim)
    return out if problem.dtype == torch.float32 else out.copy_(torch.from_numpy(outs)), lse
