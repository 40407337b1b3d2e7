"""Aule as one of diffusers' own attention back ends."""

from typing import Any

from torch import Tensor

from aule_kernels.core.errors import UnsupportedError
from aule_kernels.core.settings import make_layer, with_role
from aule_kernels.integrations.diffusers import diffusers_private, parallel
from aule_kernels.integrations.diffusers.takeover import attend_by_token


def register_diffusers(**settings: object) -> None:
    """Make `model.set_attention_backend("aule")` work. Calling it again changes the settings."""
    layer = with_role(make_layer(settings))

    # diffusers passes only the arguments that this signature names.
    def attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
        return_lse: bool = False,
        _parallel_config: Any = None,
    ) -> Any:
        refused = {
            "return_lse": return_lse,
            f"an attn_mask that is a {type(attn_mask).__name__}": not isinstance(attn_mask, Tensor | None),
            "context parallelism for this call": _parallel_config and not parallel.can_run(query, key, value),
        }
        for feature, is_used in refused.items():
            if is_used:
                raise UnsupportedError(f'The "aule" back end does not support {feature}. Call aule_kernels.enable.')
        return attend_by_token(
            layer, _parallel_config, query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
        )

    diffusers_private.add_backend("aule", attention)
