"""ComfyUI runs this before it imports torch, SageAttention or any node pack."""

import importlib.util
import logging
import runpy
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent

is_on = runpy.run_path(str(HERE / "comfyui_aule/toggles.py"))["is_on"]
if is_on("Aule.AsSageAttention", "AULE_AS_SAGEATTENTION") and importlib.util.find_spec("sageattention") is None:
    sys.path.append(str(HERE / "aule_kernels/aliases/sageattention"))
    logging.info("Aule: sageattention is not installed, and its calls run on Aule")
