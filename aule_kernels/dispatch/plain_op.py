"""The op for diffusion's calls in a compiled graph: no gradients, and no options but a mask and a scale.

A compiled UNet is bound by the CPU, so this op has few arguments, and a way round torch's dispatcher.
"""

from typing import Any

import torch
from torch import Tensor

from aule_kernels.core.problem import Options, Tensors, dense_like, laid_out_like
from aule_kernels.core.settings import Layer
from aule_kernels.dispatch.routes import dispatch

_PLAIN = Options()
_library = torch.library.Library("aule", "FRAGMENT")
_library.define(
    "plain_attention(Tensor query, Tensor key, Tensor value, Tensor? mask, float? scale, str layer) -> Tensor"
)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None, layer: Layer
) -> Tensor:
    options = _PLAIN if scale is None else Options(scale=scale)
    return laid_out_like(dispatch(Tensors(query, key, value, mask), options, layer)[0], query)


def _fake(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return dense_like(query, (*query.shape[:3], value.shape[3]))


def _is_watched() -> bool:
    c = torch._C
    modes = c._len_torch_dispatch_stack() or c._len_torch_function_stack()
    return bool(modes or c._are_functorch_transforms_active() or c._is_tracing())


def _run(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None, layer: Layer) -> Any:
    """Stands before torch's dispatcher, which for plain tensors only goes from Python to C++ and back."""
    if type(query) is type(key) is type(value) is Tensor and mask is None and not (query.is_meta or _is_watched()):
        return _attend(query, key, value, mask, scale, layer)
    return _torchs_dispatcher(query, key, value, mask, scale, layer)


_library.impl("plain_attention", _attend, "CompositeExplicitAutograd")
torch.library.register_fake("aule::plain_attention", _fake, lib=_library)
plain_attention = torch.ops.aule.plain_attention.default
_torchs_dispatcher, plain_attention._op = plain_attention._op, _run
