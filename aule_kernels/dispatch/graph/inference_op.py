"""The op for diffusion's calls in a compiled graph: no gradients, and no options but a mask and a scale.

A compiled UNet is bound by the CPU, so this op has few arguments, and a way round torch's dispatcher.
"""

from typing import Any

import torch
from torch import Tensor

from aule_kernels.core.problem import Options, Tensors, dense_like, laid_out_like
from aule_kernels.core.settings import Layer
from aule_kernels.dispatch.hot_path import dispatch
from aule_kernels.platform import torch_private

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
    modes = torch_private.dispatch_mode_count() or torch_private.function_mode_count()
    return bool(modes or torch_private.may_transform() or torch_private.is_tracing())


def _run(
    through_torch: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float | None,
    layer: Layer,
) -> Any:
    """For plain tensors torch's dispatcher only goes from Python to C++ and back, which takes 1.5 microseconds."""
    if type(query) is type(key) is type(value) is Tensor and mask is None and not (query.is_meta or _is_watched()):
        return _attend(query, key, value, mask, scale, layer)
    return through_torch(query, key, value, mask, scale, layer)


_library.impl("plain_attention", _attend, "CompositeExplicitAutograd")
torch.library.register_fake("aule::plain_attention", _fake, lib=_library)
plain_attention = torch.ops.aule.plain_attention.default
torch_private.shortcut(plain_attention, _run)
