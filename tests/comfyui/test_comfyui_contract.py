"""The pack without a server: every layout and keyword that ComfyUI can pass, and ComfyUI as a library."""

import re
import subprocess
import sys

import pytest
from support.comfyui import COMFYUI, ROOT, tiny_models

pytestmark = pytest.mark.xdist_group("comfyui")


def test_every_layout_and_keyword():
    """In a process of its own, since importing ComfyUI changes torch's global settings."""
    script = ROOT / "tests/support/override_cases.py"
    done = subprocess.run([sys.executable, script, COMFYUI], capture_output=True, text=True)
    assert done.stdout.endswith("all match\n"), done.stderr[-3000:]


def test_comfyui_as_a_library():
    script = ROOT / "tests/support/library_cases.py"
    done = subprocess.run([sys.executable, script, COMFYUI, tiny_models()], capture_output=True, text=True)
    assert done.stdout.endswith("finished\n") and "FAILED" not in done.stdout, done.stdout + done.stderr[-3000:]


def test_the_benchmark_runs(full):
    script, models = ROOT / "scripts/bench_comfyui.py", ["flux"] + ["sdxl", "wan"] * full
    printed = subprocess.check_output([sys.executable, script, COMFYUI, *models], text=True)
    rows = re.findall(r"(?:node|switch): .* difference (\S+), calls {'", printed)
    assert len(rows) == 2 * len(models) and max(map(float, rows)) < 1e-3, printed
