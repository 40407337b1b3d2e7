"""The backward pass: each task owns one key head, so its sums need no lock and always add up in one order."""

import numpy as np
import torch

from aule_kernels.backends.base import Gradients, Upstream
from aule_kernels.backends.cpu import threads
from aule_kernels.backends.cpu.head import Head, exp_in_place, finite_max, floats
from aule_kernels.backends.tiling import Segment, blocks, cut, segments
from aule_kernels.core.problem import Problem, Tensors

# A tile holds whole rows of scores, so the softmax is recomputed exactly, without the rounded LSE.
TILE_SCORES = 2**19
MIN_ROWS = 32


def backward(problem: Problem, tensors: Tensors, upstream: Upstream) -> Gradients:
    queries, keys, values, out_grads = map(floats, (*tensors[:3], upstream.out_grad))
    lse_grads = None if upstream.lse_grad is None else floats(upstream.lse_grad)
    query_grads, key_grads, value_grads = (np.zeros(array.shape, np.float32) for array in (queries, keys, values))
    scale = np.float32(problem.scale)

    def differentiate(head: Head, rows: range, visible: range) -> None:
        here = head.of_queries(rows)
        query, out_grad = queries[here] * scale, np.ascontiguousarray(out_grads[here])
        key, value, key_grad, value_grad = (
            array[head.of_keys][cut(visible)] for array in (keys, values, key_grads, value_grads)
        )
        scores = query @ key.T
        head.cap(scores)
        cap_slope = 1 - np.square(scores / np.float32(problem.softcap)) if problem.softcap else None
        head.add_bias(scores, rows, visible)
        head.hide(scores, rows, visible)
        scores -= finite_max(scores.max(1, keepdims=True))
        weights = exp_in_place(scores)
        weights /= np.maximum(weights.sum(1, keepdims=True), 1)
        dropped = weights if (keep := head.keep(rows, visible)) is None else weights * keep
        value_grad += dropped.T @ out_grad

        score_grad = out_grad @ value.T
        score_grad *= dropped
        offset = score_grad.sum(1) - (0 if lse_grads is None else lse_grads[here])
        weights *= offset[:, None]
        score_grad -= weights
        if cap_slope is not None:
            score_grad *= cap_slope
        query_grads[here] = score_grad @ key * scale
        key_grad += score_grad.T @ query

    def run(task: tuple[Segment, int]) -> None:
        segment, kv_head = task
        height = max(TILE_SCORES // max(len(segment.keys), 1), MIN_ROWS)
        for index in range(kv_head * problem.group, (kv_head + 1) * problem.group):
            head = Head(problem, tensors, segment, index)
            for rows in blocks(range(len(segment.queries)), height):
                if visible := segment.visible_keys(problem, rows):
                    differentiate(head, rows, visible)

    tasks = [(segment, kv_head) for segment in segments(problem, tensors) for kv_head in range(problem.kv_heads)]
    threads.for_each(run, tasks, work=queries.size * problem.keys)
    query, key, value = (torch.from_numpy(grad).to(problem.dtype) for grad in (query_grads, key_grads, value_grads))
    return query, key, value, None
