"""The tensors that go in and out of every Triton backward pass."""

from typing import NamedTuple

from torch import Tensor

from aule_kernels.backends.base import Upstream, new_lse, new_output
from aule_kernels.problem import Problem, Strides, strides_like


class Geometry(NamedTuple):
    shape: tuple[int, ...]
    strides: Strides


def gradient_geometry(problem: Problem) -> list[Geometry]:
    """Of query, key and value."""
    per_key = (problem.batch, problem.kv_heads, problem.keys)
    shapes = ((*problem.out_shape[:3], problem.head_dim), (*per_key, problem.head_dim), (*per_key, problem.value_dim))
    given = (problem.query_strides, problem.key_strides, problem.value_strides)
    return [Geometry(shape, strides_like(strides, shape)) for shape, strides in zip(shapes, given, strict=True)]


def dense_upstream(problem: Problem, upstream: Upstream) -> Upstream:
    """Laid out as the kernels were compiled to expect. Autograd hands over any strides, and None for zeros."""

    def like_output(tensor: Tensor) -> Tensor:
        fits = tensor.stride() == problem.out_strides and tensor.data_ptr() % 16 == 0
        return tensor if fits else new_output(problem).copy_(tensor)

    lse_grad = None
    if problem.needs_lse:
        lse_grad = new_lse(problem).zero_() if upstream.lse_grad is None else new_lse(problem).copy_(upstream.lse_grad)
    return Upstream(like_output(upstream.out), upstream.lse, like_output(upstream.out_grad), lse_grad)
