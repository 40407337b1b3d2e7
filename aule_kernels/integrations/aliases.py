"""Let `import flash_attn` and `import sageattention` find Aule, and tell the libraries that have looked already."""

from aule_kernels import aliases
from aule_kernels.integrations import transformers_private
from aule_kernels.integrations.diffusers import diffusers_private


def alias_flash_attn() -> bool:
    """Make `flash_attn` importable if the real package is absent. Returns whether that name is now Aule's."""
    if is_ours := aliases.add_to_path("flash_attn"):
        diffusers_private.notice_package("flash_attn")
        transformers_private.notice_flash_attn()
    return is_ours


def alias_sageattention() -> bool:
    """Make `sageattention` importable if the real package is absent. Returns whether that name is now Aule's."""
    if is_ours := aliases.add_to_path("sageattention"):
        diffusers_private.notice_package("sageattention")
    return is_ours
