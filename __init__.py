"""ComfyUI's entry. It loads both packages under their own names, and leaves sys.path alone."""

import importlib.util
import logging
import sys
from pathlib import Path
from types import ModuleType

HERE = Path(__file__).parent


def _load(name: str) -> ModuleType:
    """A package that is already loaded is kept: a second copy would register its torch op twice."""
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, HERE / name / "__init__.py")
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


_is_first_copy = "comfyui_aule" not in sys.modules
_library, _pack = _load("aule_kernels"), _load("comfyui_aule")
if _is_first_copy:
    _pack.join()
if _others := {Path(str(each.__file__)).resolve().parents[1] for each in (_library, _pack)} - {HERE.resolve()}:
    logging.warning(
        "Aule: the copy in %s is not used, because the one in %s came first. Remove one.", HERE, min(_others)
    )

NODE_CLASS_MAPPINGS = _pack.NODE_CLASS_MAPPINGS
NODE_DISPLAY_NAME_MAPPINGS = _pack.NODE_DISPLAY_NAME_MAPPINGS
WEB_DIRECTORY = "comfyui_aule/web"
