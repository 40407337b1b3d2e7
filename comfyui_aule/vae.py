"""The node that moves a VAE's attention onto Aule. The model's attention hook does not reach it."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

import aule_kernels as aule
from comfyui_aule import runs
from comfyui_aule.widgets import CATEGORY, last_widgets, make_host, settings_widgets

_ENTRY_POINTS = ("decode", "decode_tiled", "encode", "encode_tiled")
_ATTENTION_ATTRIBUTES = ("optimized_attention", "optimized_vae_attention")


def _attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """One head over (batch, channels, ...). Never handed back: ComfyUI's own would build the score matrix."""
    # One copy into rows, since every key is then read many times.
    query, key, value = (tensor.flatten(2).mT.contiguous()[:, None] for tensor in (q, k, v))
    return aule.Host.attention(query, key, value)[:, 0].mT.reshape(q.shape)


def _slots(vae: Any) -> list[tuple[dict[str, Any], str]]:
    layers = vae.first_stage_model.modules() if vae.first_stage_model is not None else ()
    return [(vars(layer), name) for layer in layers for name in _ATTENTION_ATTRIBUTES if name in vars(layer)]


@contextlib.contextmanager
def _swapped(vae: Any) -> Iterator[None]:
    """The layers are shared with the unpatched VAE, so they are ours only during a call."""
    stock = [(attributes, name, attributes[name]) for attributes, name in _slots(vae)]
    try:
        for attributes, name, _ in stock:
            attributes[name] = _attention
        yield
    finally:
        for attributes, name, function in stock:
            attributes[name] = function


def _on_aule(method: Callable[..., Any], host: aule.Host) -> Callable[..., Any]:
    def run(vae: Any, *args: Any, **kwargs: Any) -> Any:
        with _swapped(vae), host.running(), aule.record() as report:
            result = method(vae, *args, **kwargs)
        runs.log.info("Aule: VAE: %s", str(report).splitlines()[0])
        runs.remember(str(report))
        return result

    return run


class AuleVAEPatch:
    DESCRIPTION = "Runs this VAE's attention on Aule, in memory that grows with the picture and not with its square."
    CATEGORY = CATEGORY
    RETURN_TYPES = ("VAE",)
    OUTPUT_TOOLTIPS = ("The same VAE, with its attention on Aule.",)
    FUNCTION = "patch"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {"vae": ("VAE", {"tooltip": "The VAE to patch."})},
            "optional": settings_widgets() | last_widgets(),
        }

    def patch(self, vae: Any, **settings: Any) -> tuple[Any]:
        host = make_host(settings)
        if vae is None:
            raise aule.AuleError("Aule VAE Patch got no VAE: this checkpoint has none. Connect a Load VAE node.")
        if not _slots(vae):
            runs.log.warning("Aule: this VAE has no attention that can be patched, so Aule VAE Patch does nothing.")
            return (vae,)
        stock = getattr(vae, "aule_stock_class", type(vae))
        methods = {name: _on_aule(getattr(stock, name), host) for name in _ENTRY_POINTS}
        clone = copy.copy(vae)
        clone.__class__ = type(stock.__name__, (stock,), {"aule_stock_class": stock, **methods})
        return (clone,)
