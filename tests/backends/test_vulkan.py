"""The Vulkan runtime: devices, limits, data paths and faults. The shaders' arithmetic is in test_contract.py."""

import dataclasses
import importlib.util
import json
import logging
import os
import struct
import subprocess
import sys

import pytest
import torch
from support import ROOT
from support.contract import MATRIX, SCALAR, assert_matches_reference, check, inputs, normal

import aule_kernels as aule
from aule_kernels.backends import vulkan
from aule_kernels.backends.vulkan import discovery, pieces, runtime, variants
from aule_kernels.backends.vulkan.driver import adapter as adapters
from aule_kernels.backends.vulkan.driver import api, assembler, memory, slot
from aule_kernels.bench import calls
from aule_kernels.bench.workloads import parse
from aule_kernels.core.problem import Options, describe

both_shaders = pytest.mark.parametrize("target", [MATRIX, SCALAR], ids=str)


@pytest.fixture(autouse=True)
def fresh_device():
    runtime.close_all()
    yield
    runtime.close_all()


@pytest.fixture
def pretend(monkeypatch):
    def change(**facts):
        adapter = dataclasses.replace(vulkan.chosen_adapter(aule.Settings()), **facts)
        monkeypatch.setattr(discovery, "discover", lambda: (adapter,))
        return adapter

    return change


@pytest.fixture
def submits(monkeypatch):
    seen, submit = [], slot.Slot.submit

    def watched(self, pipeline, piece, work):
        seen.append((self.memory, piece, work))
        submit(self, pipeline, piece, work)

    monkeypatch.setattr(slot.Slot, "submit", watched)
    return seen


def python(code, **environment):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_shader_text_matches_its_source():
    spec = importlib.util.spec_from_file_location("build_shaders", ROOT / "scripts/build_shaders.py")
    spec.loader.exec_module(build := importlib.util.module_from_spec(spec))
    folder = build.BACKEND / "spirv"
    assert build.generate() == {file.name: file.read_text() for file in folder.iterdir()}
    for name in build.MODULES:
        ours, theirs = assembler.module(name), build.compile_module(name)[0]
        assert (ours[:8], ours[12:]) == (theirs[:8], theirs[12:])  # all but the word that names the generator


def test_the_validation_layers_are_active():
    """conftest.py fails any test in which they speak. This shows that they would."""
    code = """
import aule_kernels as aule
from aule_kernels.backends import vulkan
from aule_kernels.backends.vulkan import runtime
from aule_kernels.backends.vulkan.driver import api
api.create("Fence", runtime.runtime_of(vulkan.chosen_adapter(aule.Settings())).device.handle)
"""
    assert "has not been destroyed" in python(code)


def test_exit_is_clean():
    code = """
import numpy, aule_kernels as aule
with aule.configure(backend="vulkan", fallback=False):
    print(aule.flash_attention(*numpy.ones((3, 1, 1, 9, 64), "float32")).mean())
"""
    assert python(code) == "1.0\n"


@both_shaders
@pytest.mark.parametrize(
    "limits",
    [
        {"buffer_bytes": 40_000},
        {"submit_flops": 4e6},
        {"max_workgroups": 2},
        {"shared_bytes": 16384, "keeps_infinities": False},
    ],
    ids=str,
)
def test_small_limits_give_the_same_answer(target, limits, pretend, submits):
    adapter = pretend(**limits)
    tensors = inputs(torch.float16, 210, 290, batch=2, heads=4, kv_heads=2)
    check(target, tensors._replace(mask=torch.rand(2, 1, 210, 290) > 0.3), causal=True, return_lse=target is SCALAR)
    assert len(submits) > 1 or "shared_bytes" in limits
    for held, piece, work in submits:
        assert piece.total_bytes <= held.size <= adapter.buffer_bytes
        assert work.workgroups <= adapter.max_workgroups
        assert work.workgroups * 32 * piece.regions.key.shape[2] * 4 * 64 <= adapter.submit_flops
    assert all(variant.shared_bytes <= adapter.shared_bytes for variant in runtime.runtime_of(adapter).device.pipelines)


@pytest.mark.parametrize(
    ("tile", "same_layout"),
    [(variants.MatrixTile(4, 1, 16), False), (variants.MatrixTile(4, 2, 16, stages=2, fuses_scale=True), None)],
)
def test_other_gpus_forms_of_the_matrix_shader(tile, same_layout, monkeypatch):
    monkeypatch.setattr(variants, "matrix", lambda *given: variants.matrix_variant(*given, tile, same_layout))
    tensors = inputs(torch.float16, 150, 200, 24)
    for sharpness, scale in ((8, None), (1, -2.0), (1000, None)):
        check(MATRIX, tensors._replace(query=tensors.query * sharpness), causal=True, scale=scale)


def test_the_matrix_shader_cuts_wide_values_into_slices(monkeypatch):
    monkeypatch.setattr(variants, "MATRIX_SLICE", 16)
    check(MATRIX, inputs(torch.float16, 70, 90, 24, value_dim=40, heads=2), causal=True)
    (variant,) = runtime.runtime_of(vulkan.chosen_adapter(aule.Settings())).device.pipelines
    assert variant.slices == 3


def test_the_scalar_shader_declares_that_infinities_are_kept():
    declaration = struct.pack("<2I", 2 << 16 | 17, 4466)  # OpCapability SignedZeroInfNanPreserve
    assert vulkan.chosen_adapter(aule.Settings()).keeps_infinities
    assert [declaration in assembler.module("scalar", supported) for supported in (True, False)] == [True, False]


@pytest.mark.parametrize("bits", ["128", "512"])
@pytest.mark.sampled("128")
def test_the_scalar_shader_at_other_subgroup_sizes(bits):
    code = "from support.contract import *; check(SCALAR, inputs(torch.float32, 99, 170), causal=True); print('ok')"
    assert python(code, LP_NATIVE_VECTOR_WIDTH=bits) == "ok\n"


@both_shaders
def test_staging_through_system_memory(target, monkeypatch, submits):
    monkeypatch.setattr(memory, "is_unified", lambda device: False)
    monkeypatch.setattr(runtime, "STAGED_PIECE_BYTES", 100_000)
    runtime.runtime_of(vulkan.chosen_adapter(aule.Settings())).device.can_export = False
    check(target, inputs(torch.float16, 150, 150, batch=2, heads=3))
    assert len(submits) > runtime.SLOTS
    assert all(held.staging is not None for held, _, _ in submits)


@pytest.mark.gpu
@pytest.mark.parametrize("external", [True, False])
def test_external_memory_makes_no_copy_to_system_memory(external):
    runtime.runtime_of(vulkan.chosen_adapter(aule.Settings())).device.can_export = external
    tensors = MATRIX.moved(inputs(torch.float16, 500, 500, heads=4))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        result = MATRIX.run(tensors, Options())
        torch.cuda.synchronize()
    copies = [event.name for event in profile.events() if "DtoH" in event.name or "HtoD" in event.name]
    assert bool(copies) != external
    assert (runtime.runtime_of(vulkan.chosen_adapter(aule.Settings())).slots[0].memory.staging is None) == external
    assert_matches_reference(result, tensors, Options())


@both_shaders
@pytest.mark.parametrize("is_fast", [False, True])
def test_a_call_that_proved_fast_joins_its_submits(target, is_fast, pretend, submits, monkeypatch):
    pretend(submit_flops=1e7, max_workgroups=50)
    monkeypatch.setattr(pieces, "JOINED_SECONDS", 1e9 if is_fast else 1e-9)
    tensors = target.moved(inputs(torch.float16, 2000, 290, heads=4))
    forward = target.kernel.prepare(describe(tensors, Options(), False), aule.Settings())
    first = forward(tensors)[0]
    first_count = len(submits)
    submits.clear()
    assert torch.equal(forward(tensors)[0], first)
    assert (len(submits) < first_count) == is_fast
    assert max(work.workgroups for _, _, work in submits) <= 50


@pytest.mark.gpu
def test_a_video_in_split_submits(submits):
    tensors = parse("wan_self").tensors(torch.device("cuda", 0))
    assert calls.checked_error(MATRIX.run(tensors, Options())[0], tensors) < 1e-3
    assert len(submits) >= parse("wan_self").flops / 400e9


def test_wide_heads_fall_back_and_the_log_says_so_once(caplog):
    caplog.set_level(logging.INFO)
    wide = inputs(torch.float32, 20, 20, 80)[:3]
    with aule.configure(backend="vulkan", cpu=False), aule.record() as report:
        for tensors in (inputs(torch.float32, 20, 20, 64)[:3], wide, inputs(torch.float32, 30, 30, 80)[:3]):
            aule.flash_attention(*tensors)
        with aule.configure(vulkan_max_head_dim=80):
            aule.flash_attention(*wide)
    reason = "vulkan: head_dim 80 is above vulkan_max_head_dim (64)"
    assert (report.calls, report.fallbacks) == ({"vulkan": 2, "torch": 2}, {reason: 2})
    assert caplog.text.count(reason) == 1


@pytest.mark.parametrize(("kind", "backend"), [("software", "cpu"), ("integrated", "vulkan")])
def test_auto_takes_a_real_gpu_and_never_a_software_one(kind, backend, pretend):
    pretend(kind=kind)
    tensors = inputs(torch.float32, 2048, 2048)[:3]
    assert aule.explain(*tensors).backend == backend
    with aule.configure(backend="vulkan"):
        assert aule.explain(*tensors).backend == "vulkan"


def test_device_choice(pretend):
    names = {"llvmpipe": "software", "Intel Iris": "integrated", "NVIDIA RTX 4090": "discrete"}
    found = [dataclasses.replace(pretend(), index=i, name=n, kind=k) for i, (n, k) in enumerate(names.items())]
    picks = {wanted: adapters.pick(found, wanted) for wanted in ("", "0", "iris", "4090", "4", "radeon")}
    assert [each and each.index for each in picks.values()] == [2, 0, 1, 2, None, None]
    with aule.configure(vulkan_device="voodoo"):
        assert "matches none of" in aule.get_backend_info()["vulkan"]["reason"]


@pytest.mark.parametrize(
    ("function", "result"), [("vkQueueSubmit", "DEVICE_LOST"), ("vkAllocateMemory", "OUT_OF_DEVICE_MEMORY")]
)
def test_a_fault_falls_back_with_one_warning(function, result, monkeypatch, caplog):
    real = api.call

    def failing(name, *arguments):
        if name == function:
            raise api.VulkanError(name, getattr(api.vk, f"VK_ERROR_{result}"))
        return real(name, *arguments)

    monkeypatch.setattr(api, "call", failing)
    with aule.configure(backend="vulkan", cpu=False), aule.record() as report:
        for length in (40, 50):
            tensors = inputs(torch.float16, length, length)
            assert_matches_reference((aule.flash_attention(*tensors[:3], False), None), tensors, Options())
    assert report.calls == {"torch": 2}
    assert [record.levelname for record in caplog.records] == ["WARNING"]


def test_cancel_between_submits(pretend, submits):
    pretend(max_workgroups=1)

    def cancel():
        if len(submits) == 3:
            raise InterruptedError

    tensors = inputs(torch.float32, 640, 64)
    with aule.Host(cancel=cancel, backend="vulkan").running(), pytest.raises(InterruptedError):
        aule.Host.attention(*tensors[:3])
    assert len(submits) == 3
    check(SCALAR, tensors)


def test_inference_mode_then_not():
    tensors = normal(3, 1, 1, 20, 64)
    with aule.configure(backend="vulkan", fallback=False):
        with torch.inference_mode():
            first = aule.flash_attention(*tensors)
        assert torch.equal(first, aule.flash_attention(*tensors))


@pytest.mark.parametrize(
    ("setup", "environment", "reason"),
    [
        ("sys.modules['vulkan'] = None", {}, "pip install vulkan"),
        (None, {}, "no Vulkan loader. Install"),
        ("pass", {"VK_DRIVER_FILES": "/nowhere.json"}, "no Vulkan driver works"),
    ],
    ids=["package", "loader", "driver"],
)
def test_doctor_names_what_is_missing(setup, environment, reason, tmp_path):
    if setup is None:  # the package raises this when it finds none
        (tmp_path / "vulkan.py").write_text("raise OSError('Cannot find Vulkan SDK version')")
        setup = f"sys.path.insert(0, {str(tmp_path)!r})"
    printed = python(
        f"import sys; {setup}; from aule_kernels.cli import main; main(['doctor', '--json'])", **environment
    )
    assert reason in json.loads(printed)["backends"]["vulkan"]["reason"]
