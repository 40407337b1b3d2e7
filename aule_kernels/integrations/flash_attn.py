"""Let `import flash_attn` find Aule's functions."""

import importlib.machinery
import importlib.util
import sys
import types

from aule_kernels import flash_attn


def alias_flash_attn() -> bool:
    """Make `flash_attn` importable if the real package is absent. Returns whether that name is now Aule's."""
    if (loaded := sys.modules.get("flash_attn")) is not None:
        return getattr(loaded, "flash_attn_func", None) is flash_attn.flash_attn_func
    if importlib.util.find_spec("flash_attn") is not None:
        return False
    functions = {name: getattr(flash_attn, name) for name in flash_attn.__all__}

    def register(name: str) -> types.ModuleType:
        # Libraries probe with find_spec, which raises on a module that has no spec.
        module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None, is_package="." not in name))
        vars(module).update(functions, __doc__=flash_attn.__doc__)
        sys.modules[name] = module
        return module

    vars(register("flash_attn")).update(
        flash_attn_interface=register("flash_attn.flash_attn_interface"), __version__=flash_attn.API_VERSION
    )
    return True
