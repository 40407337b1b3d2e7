"""What the `flash_attn` alias knows of transformers' insides.

If a release changes them, an alias that is made before transformers is imported still passes its checks on a GPU.
"""

import functools
import sys
from types import ModuleType

from aule_kernels.platform.imports import once_imported


def _always(*_: object, **__: object) -> bool:
    return True


def _allow_every_device(flash_utils: ModuleType) -> None:
    vars(flash_utils)["is_flash_attn_2_available"] = _always
    needs = getattr(flash_utils, "FLASH_ATTENTION_COMPATIBILITY_MATRIX", {}).get(2, {})
    needs.update(
        general_availability_check=_always, supported_devices=(*needs.get("supported_devices", ()), (_always, "cpu"))
    )


@functools.cache
def notice_flash_attn() -> None:
    """transformers remembers which packages it has found, and takes FlashAttention to need a GPU."""
    if import_utils := sys.modules.get("transformers.utils.import_utils"):
        for name, probe in vars(import_utils).items():
            if ("flash_attn" in name or "package" in name) and hasattr(probe, "cache_clear"):
                probe.cache_clear()
        if isinstance(found := getattr(import_utils, "PACKAGE_DISTRIBUTION_MAPPING", None), dict):  # made at import
            found["flash_attn"] = ["flash-attn"]
    once_imported("transformers.modeling_flash_attention_utils", _allow_every_device)
