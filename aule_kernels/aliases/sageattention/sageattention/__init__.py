"""Aule, standing in for SageAttention."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path

# ComfyUI imports this before it loads node packs. With our folder on the path, our files would hide other packs'.
if "aule_kernels" not in sys.modules:
    _spec = importlib.machinery.PathFinder.find_spec("aule_kernels", [str(Path(__file__).resolve().parents[4])])
    assert _spec is not None and _spec.loader is not None
    sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules[_spec.name])

from aule_kernels.sageattention import *  # noqa: F403
from aule_kernels.sageattention import API_VERSION

__version__ = API_VERSION
