"""The pack without a server: every layout and keyword that ComfyUI can pass, and ComfyUI as a library."""

import subprocess
import sys
from pathlib import Path

import pytest
from support.comfyui import COMFYUI, tiny_models

pytestmark = pytest.mark.xdist_group("comfyui")


def test_every_layout_and_keyword():
    """In a process of its own, since importing ComfyUI changes torch's global settings."""
    script = Path(__file__).parent / "support/override_cases.py"
    done = subprocess.run([sys.executable, script, COMFYUI], capture_output=True, text=True)
    assert done.stdout.endswith("all match\n"), done.stderr[-3000:]


def test_comfyui_as_a_library():
    cases = [
        "ernie_image", "pixart", "every_model_class_is_reached", "two_samplers_share_one_range", "worker_threads_are_counted",
        "nothing_stays_rerouted", "aule_is_among_comfyuis_attention_functions", "the_verdict_takes_only_a_clear_gain",
        "the_gain_weighs_each_kind_of_call_by_its_count", "training_keeps_to_the_named_back_end",
    ]  # fmt: skip
    script = Path(__file__).parent / "support/library_cases.py"
    done = subprocess.run([sys.executable, script, COMFYUI, tiny_models(), *cases], capture_output=True, text=True)
    assert [case for case in cases if f"passed {case}" not in done.stdout] == [], done.stderr[-3000:]
