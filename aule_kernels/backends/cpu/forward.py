"""The forward pass: each task is one block of queries of one head, walked over tiles of keys."""

import numpy as np
import torch

from aule_kernels.backends.base import Result, new_lse, new_output
from aule_kernels.backends.cpu import threads
from aule_kernels.backends.cpu.fixed_max import fixed_max_softmax
from aule_kernels.backends.cpu.head import Floats, Head, Softmax, exp_in_place, finite_max, floats
from aule_kernels.backends.tiling import blocks, cut, segments
from aule_kernels.core.problem import Problem, Tensors

TILE_ROWS = 512
TILE_KEYS = 512
# With fewer queries, packing the keys for the fast path costs more than it saves.
MIN_PACKED_ROWS = 64
# Each task packs its keys anew, so tasks are as long as balance and a prompt Cancel allow.
TASKS_PER_THREAD = 4
MAX_TASK_SCORES = 2**26


def _online_softmax(head: Head, rows: range, query: Floats, key: Floats, value: Floats) -> Softmax:
    """With a running maximum, which is right for any scores."""
    query = query * np.float32(head.problem.scale)
    out = np.zeros((len(rows), value.shape[1]), np.float32)
    row_sum, row_max = np.zeros(len(rows), np.float32), np.full(len(rows), -np.inf, np.float32)
    for keys in blocks(head.segment.visible_keys(head.problem, rows), TILE_KEYS):
        scores = query @ key[cut(keys)].T
        head.cap(scores)
        head.add_bias(scores, rows, keys)
        head.hide(scores, rows, keys)
        new_max = np.maximum(row_max, scores.max(1))
        shift = finite_max(new_max)
        rescale, row_max = np.exp(row_max - shift), new_max
        scores -= shift[:, None]
        weights = exp_in_place(scores)
        row_sum = row_sum * rescale + weights.sum(1)
        if (keep := head.keep(rows, keys)) is not None:
            weights *= keep
        out *= rescale[:, None]
        out += weights @ value[cut(keys)]
    return Softmax(out, row_sum, finite_max(row_max))


def forward(problem: Problem, tensors: Tensors) -> Result:
    out, lse = new_output(problem), new_lse(problem)
    queries, keys, values = map(floats, tensors[:3])
    outs = out.numpy() if problem.dtype == torch.float32 else np.empty(problem.out_shape, np.float32)
    lses = lse.numpy()
    if problem.sequences is not None:  # tokens after the last sequence belong to none
        outs[:], lses[:] = 0, -np.inf
    biased = problem.slope_strides is not None or (problem.mask and problem.mask.additive and problem.mask.strides[2])
    plain = not (biased or problem.softcap or problem.dropout_p)

    def finish(head: Head, rows: range, softmax: Softmax) -> None:
        divisor = np.where(softmax.row_sum == 0, np.float32(1), softmax.row_sum)
        np.divide(softmax.out, divisor[:, None], out=outs[head.of_queries(rows)])
        lses[head.of_queries(rows)] = softmax.row_max + np.log(softmax.row_sum)

    def run(task: tuple[Head, range]) -> None:
        head, rows = task
        key, value = keys[head.of_keys], values[head.of_keys]
        worth_packing = plain and len(key) and len(rows) >= MIN_PACKED_ROWS
        if worth_packing and (softmax := fixed_max_softmax(head, rows, queries[head.of_queries(rows)], key, value)):
            finish(head, rows, softmax)
            return
        for block in blocks(rows, TILE_ROWS):
            finish(head, block, _online_softmax(head, block, queries[head.of_queries(block)], key, value))

    sequences = segments(problem, tensors)
    heads = [Head(problem, tensors, segment, index) for segment in sequences for index in range(problem.heads)]
    fair_share = lse.numel() // (TASKS_PER_THREAD * torch.get_num_threads())
    task_rows = max(min(fair_share, MAX_TASK_SCORES // problem.keys), TILE_ROWS)
    tasks = [(head, rows) for head in heads for rows in blocks(range(len(head.segment.queries)), task_rows)]
    threads.for_each(run, tasks, work=lse.numel() * problem.keys * problem.head_dim)
    return out if problem.dtype == torch.float32 else out.copy_(torch.from_numpy(outs)), lse
