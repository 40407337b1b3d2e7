"""The adapter alone: every layout and keyword that ComfyUI can pass, against ComfyUI's own attention."""

import subprocess
import sys
from pathlib import Path

from support.comfyui import COMFYUI


def test_every_layout_and_keyword():
    """In a process of its own, since importing ComfyUI changes torch's global settings."""
    script = Path(__file__).parent / "support/override_cases.py"
    done = subprocess.run([sys.executable, script, COMFYUI], capture_output=True, text=True)
    assert done.stdout.endswith("all match\n"), done.stderr[-3000:]
