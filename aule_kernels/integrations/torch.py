"""Route torch's own SDPA through Aule, for the whole process."""

from collections.abc import Callable
from typing import Any

import torch

from aule_kernels.api.sdpa import sdpa
from aule_kernels.core.settings import Layer, make_layer


class _Installation:
    def __init__(self, replaced: Callable[..., Any], layer: Layer) -> None:
        self.replaced = replaced
        self.layer: Layer | None = layer

        def scaled_dot_product_attention(*args: Any, **kwargs: Any) -> Any:
            if self.layer is None:
                return replaced(*args, **kwargs)
            return sdpa(self.layer, *args, **kwargs)

        self.function = scaled_dot_product_attention


_installed: list[_Installation] = []


def install(**settings: object) -> None:
    """Replace `torch.nn.functional.scaled_dot_product_attention`. Calling it again changes the settings.

    Code that has already imported that function by name keeps torch's.
    """
    layer = make_layer(settings)
    uninstall()
    _installed.append(_Installation(torch.nn.functional.scaled_dot_product_attention, layer))
    torch.nn.functional.scaled_dot_product_attention = _installed[0].function


def uninstall() -> None:
    """Undo `install`. If another library has patched over it, that patch stays, and ours passes its calls on."""
    while _installed:
        installation = _installed.pop()
        installation.layer = None
        if torch.nn.functional.scaled_dot_product_attention is installation.function:
            torch.nn.functional.scaled_dot_product_attention = installation.replaced
