"""A library may drop a private name in any release. Aule must then go on, and be right."""

import copy
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from diffusers.hooks import LayerSkipConfig, apply_layer_skip
from diffusers.models import attention_dispatch
from support import ROOT
from support.contract import inputs
from support.families import FAMILIES, run

import aule_kernels as aule
from aule_kernels.backends import triton as backend
from aule_kernels.backends.triton.runtime.card import Card
from aule_kernels.core.problem import Options, describe
from aule_kernels.platform import torch_private


def test_only_one_module_for_each_library_names_them():
    private = re.compile(r"\b(torch|triton|gluon|tl|gl|diffusers|attention_dispatch|comfy)(\.\w+)*\._[A-Za-z]")
    sources = [path for package in ("aule_kernels", "comfyui_aule") for path in (ROOT / package).rglob("*.py")]
    assert [path for path in sources if private.search(path.read_text()) and not path.stem.endswith("_private")] == []


def test_without_each_of_torchs():
    command = [sys.executable, ROOT / "tests/support/without_private_names.py"]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": path})
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.count("right without") == len(set(torch_private.NAMES) - {"_dynamo.config"}) > 10


def test_an_op_that_cannot_be_shortcut_is_left_alone():
    torch_private.shortcut(op := SimpleNamespace(), print)
    assert vars(op) == {}


def test_layer_skipping_without_the_list_of_modes(monkeypatch):
    monkeypatch.setattr(torch_private, "_function_mode_at", None)
    model, given = FAMILIES["pixart"]()
    stock = copy.deepcopy(model)
    for each in (aule.enable(model), stock):
        skipped = LayerSkipConfig(
            [0], "transformer_blocks", skip_attention=False, skip_attention_scores=True, skip_ff=False
        )
        apply_layer_skip(each, skipped)
    torch.testing.assert_close(run(model, given), run(stock, given), atol=1e-4, rtol=0)


def test_without_diffusers_context_parallel_template(monkeypatch):
    monkeypatch.delattr(attention_dispatch, "_templated_context_parallel_attention")
    model, given = FAMILIES["flux"]()
    want = run(model, given)
    with aule.record() as report:
        torch.testing.assert_close(run(aule.enable(model), given), want, atol=1e-4, rtol=0)
    assert report.calls


@pytest.mark.parametrize("lost", ["the module", "the source type"])
def test_without_gluon_the_hopper_kernel_steps_aside(lost, monkeypatch):
    from triton.experimental import gluon

    plan = "aule_kernels.backends.triton.hopper.plan"
    monkeypatch.setattr(backend.kernels, "card_of", lambda device: Card("sm90"))
    monkeypatch.setattr(backend.kernels, "import_problem", backend.kernels.import_problem.__wrapped__)
    if lost == "the module":
        monkeypatch.setitem(sys.modules, plan, None)
    else:
        monkeypatch.delitem(sys.modules, plan, raising=False)
        for name in ("GluonASTSource", "_runtime"):
            monkeypatch.delattr(gluon, name, raising=False)
    problem = describe(inputs(torch.float16, 512, 512), Options(), False)
    assert "Gluon does not fit" in backend.HOPPER.refusals(problem, aule.Settings())[0]
    assert backend.PORTABLE.refusals(problem, aule.Settings()) == []
