"""The Triton kernels on cards and Triton versions that are not here."""

import itertools
import json
import os
import re
import subprocess
import sys

import pytest
import torch
from support import ROOT
from support.contract import PORTABLE, check, check_gradients, inputs

import aule_kernels as aule
from aule_kernels.backends import triton as backend
from aule_kernels.backends.triton.runtime.card import Card

SHARED_KIB = {"sm80": 163, "sm86": 99, "sm89": 99, "sm90": 227, "sm120": 99, "gfx942": 64, "gfx1100": 64, "gfx1201": 64}


def compiled_by(script, *arguments, version=None):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT / f".cache/triton-{version}")] * bool(version) + [str(ROOT)])
    environment["TRITON_HIP_LLD_PATH"] = str(ROOT / ".cache/vulkan/bin/ld.lld")
    command = [sys.executable, ROOT / "tests/support" / script, *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=850)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


def assert_compiles(arch, *flags, version=None):
    result = compiled_by("compile_for.py", arch, *flags, version=version)
    assert result["triton"].startswith(version or "")
    assert result["programs"]
    assert [
        each for each in result["programs"] if each["shared"] > SHARED_KIB[arch] * 1024 or not each["matrices"]
    ] == []


@pytest.mark.parametrize("arch", SHARED_KIB)
@pytest.mark.sampled("sm86", "gfx1100")
def test_every_tile_fits_and_uses_matrix_units(arch, full):
    assert_compiles(arch, *["--full"] * full)


@pytest.mark.parametrize("version", ["3.6", "3.9"])
@pytest.mark.sampled("3.6")
def test_other_versions_of_triton(version, full):
    assert_compiles("sm90", *["--hopper"] * (not full), version=version)


@pytest.mark.parametrize("version", [None, "3.6", "3.9"])
@pytest.mark.sampled("None")
def test_yields_break_up_a_softmax_and_change_no_instruction(version):
    def longest_run(code):
        busy = [holds and bool(re.match("FFMA|FADD|FMUL|I2FP|MUFU", text)) for text, holds in code]
        return max(len(list(run)) for is_busy, run in itertools.groupby(busy) if is_busy)

    assembled, loaded = compiled_by("inspect_yields.py", version=version)
    assert [text for text, _ in loaded] == [text for text, _ in assembled]
    assert longest_run(loaded) <= 2 < longest_run(assembled)


@pytest.mark.parametrize("version", [None, "3.6"])
@pytest.mark.sampled("3.6")
def test_four_blocks_with_heads_of_64_fit_a_hopper_multiprocessor(version):
    packed, training = compiled_by("inspect_resources.py", version=version)
    for each in (packed, training):
        assert 4 * each["registers"] * each["threads"] <= 2**16
        assert 4 * (each["shared"] + 1024) <= 228 * 1024
        assert each["spilled"] == 0


@pytest.mark.full
@pytest.mark.parametrize(
    ("arch", "version"), [("sm86", "3.4"), ("sm86", "3.9"), ("gfx1100", "3.4"), ("gfx1100", "3.9")]
)
def test_other_versions_on_consumer_cards(arch, version):
    assert_compiles(arch, version=version)


@pytest.mark.parametrize(
    ("arch", "version"),
    [
        ("sm89", None),
        ("sm120", None),
        ("sm89", "3.4"),
        ("sm86", "3.6"),
        ("sm86", "3.9"),
    ],
)
@pytest.mark.sampled("sm89-None")
def test_geforce_kernels_fit_and_use_the_fast_instructions(arch, version, full):
    """Ceilings are at an RTX 4090's rates, and Flux comes first. FlashAttention-2's is 165."""
    kernels = compiled_by("inspect_loops.py", arch, *["--full"] * (full and arch == "sm120"), version=version)
    assert [each for each in kernels if each["shared"] > SHARED_KIB[arch] * 1024] == []
    best = {}
    for each in kernels:
        best.setdefault((each["name"], each["head_dim"]), max(each["ceilings"], default=0))
    assert best["fp16_sums", 128] >= 300
    assert min(best["8bit+int8", 128], best["8bit+int8+sparse", 128]) >= 600
    # A head of 40 pays for 48 columns, and not for 64.
    assert (best["fp16_sums", 40], best["portable", 40]) == (round(220.2 * 40 / 48), round(165.2 * 40 / 48))


@pytest.mark.parametrize(
    ("arch", "version"),
    [("gfx1100", None), ("gfx1151", "3.6"), ("gfx1201", None), ("gfx1201", "3.6")],
)
@pytest.mark.sampled("gfx1201-None")
def test_radeon_loops_keep_off_scratch_memory(arch, version, full):
    kernels = compiled_by("inspect_loops.py", arch, *["--full"] * (full and version is None), version=version)
    assert {each["head_dim"] for each in kernels} >= {40, 64, 128, 512}
    assert [each for each in kernels if each["scratch"] or not (each["buffer_loads"] and each["matrices"])] == []


def test_the_portable_kernel_on_the_newest_triton():
    code = "from support.contract import *; check_gradients(PORTABLE, inputs(torch.float16, 150, 170), causal=True)"
    path = os.pathsep.join(map(str, [ROOT / ".cache/triton-3.9", ROOT, ROOT / "tests"]))
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": path}, check=True)


@pytest.mark.parametrize(("arch", "reason"), [("sm75", "no tensor-core code for sm75"), ("gfx1030", "no matrix units")])
def test_turing_and_rdna2_go_elsewhere(arch, reason, monkeypatch):
    monkeypatch.setattr(backend, "card_of", lambda device: Card(arch))
    tensors = [t.to("cuda" if torch.cuda.is_available() else "cpu") for t in inputs(torch.float16, 9, 9)[:3]]
    with aule.configure(backend="triton"), aule.record() as report:
        aule.flash_attention(*tensors)
    assert "triton" not in report.calls
    assert reason in next(iter(report.fallbacks))


@pytest.mark.parametrize("splits", [True, False], ids=["GeForce", "Radeon"])
@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.sampled("64-*")
def test_fp32_as_other_cards_multiply_it(splits, head_dim, monkeypatch):
    monkeypatch.setattr(Card, "splits_fp32", splits)
    monkeypatch.setattr(Card, "is_hopper", False)
    tensors = inputs(torch.float32, 150, 150, head_dim)
    check_gradients(PORTABLE, tensors, causal=True)
    key = torch.nn.functional.normalize(tensors.key, dim=3) * 8
    check_gradients(PORTABLE, tensors._replace(query=key * 6, key=key))  # one key fills each row
    largest = torch.finfo(torch.float32).max * tensors.value[:, :, :1].sign()
    assert torch.equal(check(PORTABLE, tensors._replace(key=key[:, :, :1], value=largest))[:, :, :1].cpu(), largest)
