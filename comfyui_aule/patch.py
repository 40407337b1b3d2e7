"""The node that moves a model's attention onto Aule."""

import contextlib
from collections.abc import Iterator
from typing import Any

import comfy.model_management
import torch
from comfy.patcher_extension import WrappersMP
from torch.overrides import TorchFunctionMode

import aule_kernels as aule
from comfyui_aule import runs
from comfyui_aule.override import KEY, Override, name_of
from comfyui_aule.widgets import CATEGORY, approximation_widgets, last_widgets, make_host, settings_widgets

WRAPPER_KEY = "aule"
# ComfyUI's own estimates, in MiB for each latent pixel: without a flash kernel, and with one for each byte of dtype.
QUADRATIC_RESERVE = 0.15
LINEAR_RESERVE = 0.01


class _Patched(TorchFunctionMode):
    """Does nothing, but torch.compile guards on it.

    TorchCompileModel drops its guards on transformer_options, so without this a graph that was compiled with
    the patch would be reused without it, and the other way round.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


def _progress(options: dict[str, Any], sampling: Any) -> float | None:
    """The share of the steps that are done. A run that starts part-way, as img2img does, starts above 0."""
    if (sigmas := options.get("sigmas")) is None or (schedule := options.get("sample_sigmas")) is None:
        return None
    first, step = float(schedule[0]), int((schedule - float(sigmas.max())).abs().argmin())
    skipped = sum(sampling.percent_to_sigma(percent / 100) > first * 1.001 for percent in range(1, 101)) / 100
    return float(skipped + (1 - skipped) * step / max(len(schedule) - 1, 1))


class ModelPatch:
    def __init__(self, host: aule.Host, override: Override) -> None:
        self.host = host
        self.override = override

    def around_model(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        options = next((arg for arg in (*args, *kwargs.values()) if isinstance(arg, dict) and "wrappers" in arg), {})
        with self.host.running() as settings:  # reading a sigma waits for the GPU
            progress = _progress(options, executor.class_obj.model_sampling) if settings.approximations else None
        wrappers = options.get("wrappers", {}).get(WrappersMP.APPLY_MODEL, {})
        # Of a denoiser's classes, only torch.compile's wrapper is torch's own.
        wrapped = type(executor.class_obj.diffusion_model).__module__.startswith("torch.")
        if not (wrapped or any("compile" in str(key) for key in wrappers)):
            with self.host.running(progress):
                return executor(*args, **kwargs)
        with self.host.running(progress), _Patched(), aule.record() as report:
            result = executor(*args, **kwargs)
        self.override.reached |= bool(report.calls)
        return result

    def around_sampling(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        guider = executor.class_obj
        in_slot = guider.model_options.get("transformer_options", {}).get(KEY)
        self.override.reached = False
        with contextlib.ExitStack() as stack:
            if in_slot is self.override:
                stack.enter_context(self._reserving_less(guider.model_patcher))
            report = stack.enter_context(aule.record())
            result = executor(*args, **kwargs)
        if self.override.reached:
            runs.log.info("Aule: %s", str(report).splitlines()[0])
            runs.remember(str(report))
        else:
            warning = self._why_idle(in_slot, guider.model_patcher.model)
            runs.log.warning("Aule: %s", warning)
            runs.remember(f"WARNING: {warning}" + (f"\n{report}" if report.calls else ""))
        return result

    def _why_idle(self, in_slot: Any, model: Any) -> str:
        if in_slot is not self.override:
            culprit = f" ({name_of(in_slot)})" if in_slot else ""
            return (
                f"the patch did nothing, because a later node replaced it with its own attention{culprit}. "
                "Remove that node, or put Aule Attention Patch after it."
            )
        return (
            f"the patch did nothing: this model ({type(model).__name__}) sent it no attention calls. Either ComfyUI "
            "gives this kind of model no attention hook, or another node has replaced its attention layers. "
            "The picture is unaffected, and you can remove Aule Attention Patch."
        )

    @contextlib.contextmanager
    def _reserving_less(self, patcher: Any) -> Iterator[None]:
        """ComfyUI reserves room for a score matrix unless it has a flash kernel of its own."""
        model, management = patcher.model, comfy.model_management
        if (
            management.xformers_enabled()
            or management.pytorch_attention_flash_attention()
            or "memory_required" in vars(model)
            or not self._serves(patcher.load_device, dtype := getattr(model, "get_dtype_inference", model.get_dtype)())
        ):
            yield
            return
        stock, share = model.memory_required, dtype.itemsize * LINEAR_RESERVE / QUADRATIC_RESERVE
        model.memory_required = lambda *args, **kwargs: stock(*args, **kwargs) * share
        try:
            yield
        finally:
            del model.memory_required

    def _serves(self, device: torch.device, dtype: torch.dtype) -> bool:
        """Whether Aule takes a long call with wide heads. ComfyUI's own attention may still win a race for one,
        but its split and sub-quadratic forms then fit their chunks to the memory that is free."""
        probe = torch.empty(128, device=device, dtype=dtype).expand(1, 8, 4096, 128)
        with self.host.running() as settings:
            backend = aule.explain(probe, probe, probe, causal=False).backend
        return backend not in (None, "torch") or settings.backend == "torch"


def patched(model: Any, settings: dict[str, Any]) -> Any:
    clone = model.clone()
    options = clone.model_options.setdefault("transformer_options", {})
    patch = ModelPatch(make_host(settings), Override(options.get(KEY)))
    options[KEY] = patch.override
    for kind, wrapper in (
        (WrappersMP.APPLY_MODEL, patch.around_model),
        (WrappersMP.OUTER_SAMPLE, patch.around_sampling),
    ):
        clone.remove_wrappers_with_key(kind, WRAPPER_KEY)
        clone.add_wrapper_with_key(kind, WRAPPER_KEY, wrapper)
    return clone


def unpatched(model: Any) -> Any:
    clone = model.clone()
    options = clone.model_options.setdefault("transformer_options", {})
    if isinstance(override := options.get(KEY), Override):
        del options[KEY]
        options.update({KEY: override.previous} if override.previous else {})
    for kind in (WrappersMP.APPLY_MODEL, WrappersMP.OUTER_SAMPLE):
        clone.remove_wrappers_with_key(kind, WRAPPER_KEY)
    return clone


def _has_preferred_attention(model: Any) -> bool:
    """Newer checkpoints can ask for an int8 or sparse attention of their own, which any override suppresses."""
    return any(getattr(getattr(layer, "comfy_attention", None), "function", None) for layer in model.model.modules())


class AuleAttentionPatch:
    DESCRIPTION = "Runs this model's attention on Aule's kernels. Only the model that comes out is changed."
    CATEGORY = CATEGORY
    RETURN_TYPES = ("MODEL",)
    OUTPUT_TOOLTIPS = ("The same model, with its attention on Aule. Connect it to the sampler.",)
    FUNCTION = "patch"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        model = ("MODEL", {"tooltip": "The model to speed up."})
        return {
            "required": {"model": model},
            "optional": settings_widgets() | approximation_widgets() | last_widgets(),
        }

    def patch(self, model: Any, **settings: Any) -> tuple[Any]:
        if _has_preferred_attention(model):
            runs.log.warning(
                "Aule: this checkpoint asks for an approximate attention of its own. The patch replaces that with "
                "exact attention, which may be slower. Aule Attention Compare shows which is faster."
            )
        return (patched(model, settings),)
