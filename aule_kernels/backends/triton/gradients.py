"""The tensors that go in and out of every Triton backward pass."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from aule_kernels.backends.base import Upstream, new_lse, new_output
from aule_kernels.backends.triton.runtime.arguments import FLOATS, Pointer
from aule_kernels.core.problem import Problem, Strides, strides_like


class Geometry(NamedTuple):
    shape: tuple[int, ...]
    strides: Strides


class GradientGeometry(NamedTuple):
    query: Geometry
    key: Geometry
    value: Geometry


def gradient_geometry(problem: Problem) -> GradientGeometry:
    per_key = (problem.batch, problem.kv_heads, problem.keys)
    shapes = ((*problem.out_shape[:3], problem.head_dim), (*per_key, problem.head_dim), (*per_key, problem.value_dim))
    given = (problem.query_strides, problem.key_strides, problem.value_strides)
    return GradientGeometry(
        *(Geometry(shape, strides_like(like, shape)) for shape, like in zip(shapes, given, strict=True))
    )


def upstream_argument(problem: Problem) -> Upstream:
    data = Pointer(problem.dtype)
    pointers: list[Any] = [data, FLOATS, data, FLOATS if problem.needs_lse else None]
    return Upstream(*pointers)


def prepare_upstream(problem: Problem) -> Callable[[Upstream], Upstream]:
    """Lays it out as the kernels were compiled to expect. Autograd hands over any strides, and None for zeros."""
    strides = problem.out_strides

    def like_output(tensor: Tensor) -> Tensor:
        fits = tensor.stride() == strides and tensor.data_ptr() % 16 == 0
        return tensor if fits else new_output(problem).copy_(tensor)

    def dense(upstream: Upstream) -> Upstream:
        out, lse, out_grad, given = upstream
        lse_grad = None
        if problem.needs_lse:
            lse_grad = new_lse(problem).zero_() if given is None else new_lse(problem).copy_(given)
        return Upstream(like_output(out), lse, like_output(out_grad), lse_grad)

    return dense
