"""The two promises. tests/released/ holds what release 0.1.0 offered and what it stored: never edit those files.

test_workflows.py opens its workflows in a browser.
"""

import base64
import io
import json
import shutil
import subprocess
import sys

import pytest
import torch
from support.comfyui import COMFYUI, ROOT
from support.saved_model import Denoiser

import aule_kernels as aule
from aule_kernels.cli import main
from aule_kernels.core.steps import NO_LOOP

RELEASED = ROOT / "tests/released"
THEN = json.loads((RELEASED / "interface.json").read_text())


@pytest.fixture(scope="module")
def now():
    return json.loads(subprocess.check_output([sys.executable, ROOT / "tests/support/interface.py", ROOT, COMFYUI]))


# Each has its upgrade step in CHANGELOG.md.
CHANGED = {"causal=True": "causal=None"}


def test_signatures_only_gain_optional_arguments_at_the_end(now):
    for name, released in THEN["signatures"].items():
        released = [CHANGED.get(each, each) for each in released]
        named, current = [each for each in released if "**" not in each], now["signatures"][name]
        assert current[: len(named)] == named, name
        assert set(released) <= set(current), name
        assert all("=" in each or "**" in each for each in current[len(named) :]), name


def test_attributes_settings_and_ops(now):
    for kind, names in THEN["attributes"].items():
        assert set(names) <= set(now["attributes"][kind])
    assert THEN["settings"].items() <= now["settings"].items()
    assert THEN["ops"] == now["ops"]  # exported programs and traces name them


def test_command_flags(now):
    for command, flags in THEN["flags"].items():
        for flag, choices in flags.items():
            assert set(choices) <= set(now["flags"][command][flag])


def test_node_ids_and_widgets(now):
    """Saved workflows hold widget values, and links, by position."""
    for node_id, released in THEN["nodes"].items():
        current = now["nodes"][node_id]
        assert current["required"] == released["required"]
        for group in ("outputs", "optional"):
            assert current[group][: len(released[group])] == released[group]


def test_its_cache_opens_whole(monkeypatch, tmp_path, capfd):
    monkeypatch.setenv("AULE_CACHE_DIR", str(shutil.copytree(RELEASED / "cache", tmp_path / "cache")))
    stored = [json.loads(path.read_text()) for path in RELEASED.glob("cache/format-1/*.json")]
    assert main(["doctor", "--json"]) == 0
    listed = json.loads(capfd.readouterr().out)["cache"]["entries"]
    assert sorted(listed, key=str) == sorted(stored, key=str)
    assert {entry["kind"] for entry in stored} == {"check", "race"}


def test_a_model_that_it_saved_is_still_on_aule():
    """Saved after `enable(model, backend="cpu", precision="int8")`. The report counts the calls in that range."""
    saved = base64.b64decode((RELEASED / "model.base64").read_text())
    model, tokens = torch.load(io.BytesIO(saved), weights_only=False), torch.randn(1, 2, 9, 8)
    want = Denoiser()(tokens, 0)
    for progress, approximate_calls in ((0.1, 0), (0.5, 2)):
        with aule.Host().running(progress), aule.record() as report:
            torch.testing.assert_close(model(tokens, 0), want)
        assert (report.calls, sum(report.fallbacks.values())) == ({"cpu": 2}, approximate_calls)
    with aule.record() as report:
        model(tokens, 0)
    assert report.fallbacks == {NO_LOOP.reason: 2}
    with aule.record() as report:
        torch.testing.assert_close(aule.disable(model)(tokens, 500), want)
    assert report.calls == {} and not model._forward_hooks
