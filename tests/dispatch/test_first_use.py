"""The first-use check: it passes right kernels, and a faulty one costs a warning and nothing else."""

import itertools
import os
import sys

import pytest
import torch
from support.contract import (
    DEVICE,
    GEFORCE,
    GEFORCE_INT8,
    HOPPER,
    MATRIX,
    PORTABLE,
    SCALAR,
    TARGETS,
    assert_matches_reference,
    inputs,
    normal,
    target_param,
    with_dropout,
)
from torch.utils.checkpoint import checkpoint

import aule_kernels as aule
from aule_kernels.backends import triton, vulkan
from aule_kernels.backends.triton.runtime.card import Card
from aule_kernels.backends.vulkan import discovery
from aule_kernels.backends.vulkan import kernels as shaders
from aule_kernels.backends.vulkan.driver import api
from aule_kernels.cli import main
from aule_kernels.core import errors
from aule_kernels.core.problem import Options, Tensors, describe
from aule_kernels.dispatch import cache, hot_path, routing
from aule_kernels.dispatch.trials import check
from aule_kernels.dispatch.trials.probe import Probe
from aule_kernels.platform import child

pytestmark = pytest.mark.trials

CHECKED = [target for target in (HOPPER, PORTABLE, *GEFORCE, MATRIX, SCALAR) if target in TARGETS]


def restart():
    hot_path.forget_routes()
    for memory in (cache._known, routing._failures, errors._said):
        memory.clear()


def probe_for(kernel, problem, settings):
    return Probe.of(problem, kernel.probe_lengths(problem, settings), kernel.approximation(problem, settings).applied)


def calls(dtype):
    """By name: tensors, options, and whether it trains."""
    plain, starts = inputs(dtype, 300, 300, heads=2), torch.tensor([0, 300], dtype=torch.int32)
    extras = with_dropout(plain)._replace(slopes=torch.ones(2), query_starts=starts, key_starts=starts)
    return {
        "plain": (plain, Options(), False),
        "cross": (inputs(dtype, 300, 77, 40, heads=2), Options(), False),
        "causal": (plain, Options(causal=True, return_lse=True), False),
        "key mask": (plain._replace(mask=torch.ones(300, dtype=torch.bool)), Options(), False),
        "bias": (plain._replace(mask=normal(300, 300, dtype=dtype)), Options(), False),
        "odd views": (Tensors(*normal(3, 1, 2, 300, 67, dtype=dtype)[..., 1:64:2]), Options(), False),
        "narrow": (inputs(dtype, 300, 300, 1, value_dim=3), Options(), False),
        "wide": (inputs(dtype, 300, 300, 128), Options(), False),
        "one query": (inputs(dtype, 1, 300, heads=2), Options(), False),
        "training": (plain, Options(causal=True), True),
        "extras": (extras, Options(window_left=9, window_right=3, softcap=5.0, dropout_p=0.1, bottom_right=True), True),
    }


@pytest.mark.parametrize(
    ("target", "dtype"), [target_param(target, dtype) for target in CHECKED for dtype in target.kernel.dtypes]
)
def test_right_kernels_pass_with_room_to_spare(target, dtype, full):
    settings, found = aule.Settings(vulkan_max_head_dim=256), {}
    for name, (tensors, options, training) in calls(dtype).items():
        problem = describe(target.moved(tensors), options, training)
        sampled = full or not target.slow or name in ("cross", "training" if dtype == torch.bfloat16 else "bias")
        if sampled and not target.kernel.refusals(problem, settings):
            probe = probe_for(target.kernel, problem, settings)
            found[name] = check.errors(target.kernel, probe, problem.device, settings)
    assert all(0 < error < 0.4 for each in found.values() for error in each.values()), found


@pytest.mark.full
@pytest.mark.parametrize("target", [target_param(target) for target in (HOPPER, PORTABLE) if target in TARGETS])
@pytest.mark.parametrize(
    "asked", [{"precision": "int8"}, {"precision": "int8", "sparsity": 0.95}], ids=["int8", "both"]
)
def test_right_approximations_pass(target, asked):
    settings = aule.Settings(**asked)
    problem = describe(target.moved(inputs(torch.float16, 4096, 4096)), Options(), False)
    probe = probe_for(target.kernel, problem, settings)
    assert (probe.int8, probe.sparse) == (target is PORTABLE or "sparsity" not in asked, "sparsity" in asked)
    assert check.errors(target.kernel, probe, problem.device, settings)["output"] < 0.4


@pytest.mark.full
@pytest.mark.parametrize("target", GEFORCE_INT8, ids=str)
def test_right_narrow_int8_kernels_pass(target):
    settings, problem = (
        aule.Settings(precision="int8"),
        describe(target.moved(inputs(torch.bfloat16, 1024, 1024)), Options(), False),
    )
    assert (
        check.errors(target.kernel, probe_for(target.kernel, problem, settings), problem.device, settings)["output"]
        < 0.4
    )


@pytest.mark.parametrize("arch", ["sm86", "sm90"])
def test_the_probe_runs_the_real_calls_compiled_code(arch):
    from aule_kernels.backends.triton.hopper import plan as hopper
    from aule_kernels.backends.triton.portable import plan as portable

    card, settings = Card(arch, processors=132), aule.Settings()

    def compiled(kernel, problem):
        if kernel is triton.HOPPER:
            made = hopper.make_plan(problem, card)
            programs = made.programs
        else:
            names = portable.PROGRAMS if problem.needs_grad else ["forward"]
            programs = [portable.PROGRAMS[n](problem, card, portable.choose_tile(n, problem, card)) for n in names]
        return [each and repr((each._signature, each.options)) for each in programs]

    kinds = [*calls(torch.float16).values(), calls(torch.float32)["plain"]]
    for kernel, call in itertools.product([triton.PORTABLE, triton.HOPPER], kinds):
        real = describe(*call)
        on_hopper = real.dtype in triton.HOPPER.dtypes and not (real.extras or real.keys < 256 or hopper.refusals(real))
        if kernel is triton.PORTABLE or on_hopper:
            probe = probe_for(kernel, real, settings)
            small = describe(probe.tensors(torch.device("cpu")), probe.options, probe.gradients)
            assert compiled(kernel, small) == compiled(kernel, real), probe
            if kernel is triton.HOPPER:
                assert hopper.refusals(small) == []
                assert hopper.make_plan(small, card).part_floats or real.mask or real.causal


@pytest.mark.parametrize(("queries", "keys"), [(1, 9000), (200, 128), (4096, 77), (4096, 4096)])
def test_the_probe_runs_the_real_calls_fp32_shader(queries, keys):
    real = describe(inputs(torch.float32, queries, keys), Options(), False)
    probe = probe_for(vulkan.SCALAR, real, aule.Settings())
    small = describe(probe.tensors(torch.device("cpu")), probe.options, False)
    adapter = vulkan.adapter_in_use(aule.Settings())
    assert vulkan.SCALAR.variant(small, adapter) == vulkan.SCALAR.variant(real, adapter)


def assert_one_warning_and_the_right_answer(caplog, backend, words, dtype=torch.float32):
    with aule.configure(backend=backend), aule.record() as report:
        for length in (40, 50):
            tensors = PORTABLE.moved(inputs(dtype, length, length))
            assert_matches_reference((aule.flash_attention(*tensors[:3], False), None), tensors, Options())
    (warning,) = [record for record in caplog.records if record.levelname == "WARNING"]
    assert words in warning.message
    assert any(words in reason for reason in report.fallbacks), report
    caplog.clear()
    return report


def broken(spoil):
    prepare = triton.PortableKernel.prepare

    def spoilt(self, problem, settings):
        forward = prepare(self, problem, settings)
        return lambda tensors: spoil(forward, tensors)

    return spoilt


GARBAGE = {
    "noise": lambda forward, tensors: (torch.rand_like(forward(tensors)[0]), None),
    "nan": lambda forward, tensors: (forward(tensors)[0] * torch.nan, None),
    "a tenth of a percent": lambda forward, tensors: (forward(tensors)[0] * 1.001, None),
    "half precision": lambda forward, tensors: forward(tensors._replace(key=tensors.key.copy_(tensors.key.half()))),
    "one row": lambda forward, tensors: (forward(tensors)[0].index_fill(2, torch.tensor(33).to(DEVICE), 0), None),
}


@pytest.mark.parametrize("fault", GARBAGE)
def test_a_kernel_that_returns_garbage(fault, monkeypatch, caplog):
    monkeypatch.setattr(triton.PortableKernel, "prepare", broken(GARBAGE[fault]))
    report = assert_one_warning_and_the_right_answer(caplog, "triton", "first-use check gave a wrong output")
    assert "triton" not in report.calls


def test_wrong_gradients_are_caught_before_training_starts(monkeypatch):
    prepare = triton.PortableKernel.prepare_backward

    def doubled(*planned):
        return lambda *call: [grad if grad is None else grad * 2 for grad in prepare(*planned)(*call)]

    monkeypatch.setattr(triton.PortableKernel, "prepare_backward", doubled)
    with aule.configure(backend="triton", fallback=False), pytest.raises(aule.AuleError, match="wrong query gradient"):
        aule.flash_attention(*normal(3, 1, 1, 9, 8).to(DEVICE).requires_grad_())


def test_a_failure_is_remembered_until_the_cache_is_cleared(monkeypatch, caplog, capfd):
    with monkeypatch.context() as patch:
        patch.setattr(triton.PortableKernel, "prepare", broken(GARBAGE["noise"]))
        assert_one_warning_and_the_right_answer(caplog, "triton", "wrong output")
    restart()
    tensors = PORTABLE.moved(inputs(torch.float32, 40, 40))[:3]
    with aule.configure(backend="triton"):
        assert "failed its first-use check" in str(aule.explain(*tensors, False))
    assert_one_warning_and_the_right_answer(caplog, "triton", "wrong output")
    assert main(["doctor"]) == 0
    assert "triton/portable: dtype float32, head_dim 64" in capfd.readouterr().out
    assert main(["doctor", "--clear-cache"]) == 0
    restart()
    with aule.configure(backend="triton", fallback=False):
        aule.flash_attention(*tensors, False)


def test_a_failed_compile_is_tried_again_at_the_next_start(monkeypatch, caplog):
    def no_compiler(*_):
        raise RuntimeError("Cannot find ptxas")

    with monkeypatch.context() as patch:
        patch.setattr(triton.PortableKernel, "prepare", no_compiler)
        assert_one_warning_and_the_right_answer(caplog, "triton", "Cannot find ptxas")
    assert [entry for entry in cache.entries() if entry.key.kind == "check" and "triton/" in entry.key.subject] == []


LOSE_THE_DEVICE = """
def fail(*_): raise rehearsal.api.VulkanError("submit", rehearsal.api.vk.VK_ERROR_DEVICE_LOST)
rehearsal.Slot.submit = fail
"""


@pytest.mark.parametrize(
    ("code", "seconds", "words"),
    [
        ("import ctypes; ctypes.string_at(0)", 120, "crashed a separate process"),
        ("import time; time.sleep(999)", 1, "hung for 1 s"),
        (LOSE_THE_DEVICE, 120, "lost the device"),
    ],
    ids=["crash", "hang", "lost"],
)
def test_a_driver_that_takes_its_process_down(code, seconds, words, monkeypatch, caplog):
    monkeypatch.setattr(shaders, "REHEARSAL_CODE", f"{code}\n{shaders.REHEARSAL_CODE}")
    monkeypatch.setattr(shaders, "REHEARSAL_SECONDS", seconds)
    monkeypatch.setattr(shaders.ScalarKernel, "prepare", lambda *_: pytest.fail("it reached this process"))
    assert "vulkan" not in assert_one_warning_and_the_right_answer(caplog, "vulkan", words).calls
    restart()
    if "hung" in words:  # which counts only the second time
        assert_one_warning_and_the_right_answer(caplog, "vulkan", words)
        restart()
    monkeypatch.setattr(child, "run", lambda *_, **__: pytest.fail("it was not remembered"))
    assert_one_warning_and_the_right_answer(caplog, "vulkan", words)


@pytest.mark.parametrize(
    "kernel", [vulkan.MATRIX, vulkan.SCALAR, vulkan.SCALAR.sparse], ids=["matrix", "scalar", "sparse"]
)
def test_a_rehearsal_submits_work_and_imports_no_torch(kernel, monkeypatch):
    watched = f"""
submitted, submit = [], rehearsal.Slot.submit
rehearsal.Slot.submit = lambda *work: submitted.append(submit(*work))
{shaders.REHEARSAL_CODE}
assert submitted and not sys.modules.keys() & {{"torch", "numpy"}}
"""
    monkeypatch.setattr(shaders, "REHEARSAL_CODE", watched)
    assert kernel.rehearse(describe(inputs(torch.float16, 300, 300), Options(), False), aule.Settings())


def test_a_device_that_only_real_data_loses_is_remembered_too(monkeypatch, caplog):
    def lose(*_):
        raise api.VulkanError("submit", api.vk.VK_ERROR_DEVICE_LOST)

    with monkeypatch.context() as patch:
        patch.setattr(shaders.ScalarKernel, "prepare", lose)
        assert_one_warning_and_the_right_answer(caplog, "vulkan", "lost the device")
    restart()
    assert_one_warning_and_the_right_answer(caplog, "vulkan", "lost the device")


def test_one_time_out_is_not_final(monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(shaders, "REHEARSAL_SECONDS", 0.1)
        patch.setattr(shaders, "REHEARSAL_CODE", "import time; time.sleep(999)")
        assert_one_warning_and_the_right_answer(caplog, "vulkan", "is tried once more at the next start")
    restart()
    with aule.configure(backend="vulkan", fallback=False), aule.record() as report:
        aule.flash_attention(*PORTABLE.moved(inputs(torch.float32, 40, 40))[:3], False)
    assert report.calls == {"vulkan": 1}


def test_a_wrong_matrix_shader_gives_way_to_the_scalar_one(monkeypatch, caplog):
    monkeypatch.setattr(shaders.MatrixKernel, "prepare", lambda *_: lambda tensors: (tensors.query, None))
    report = assert_one_warning_and_the_right_answer(caplog, "vulkan", "wrong output", torch.float16)
    assert report.kernels == {"vulkan/scalar": 2}
    assert sorted(entry.outcome for entry in cache.entries()) == ["failed", "passed"]


@pytest.mark.parametrize("code", ["import os; os.abort()", "import time; time.sleep(999)"], ids=["crash", "hang"])
def test_a_driver_that_dies_as_it_loads(code, monkeypatch, caplog):
    monkeypatch.setattr(discovery, "KNOCK_CODE", code)
    monkeypatch.setattr(discovery, "KNOCK_SECONDS", 2)
    monkeypatch.setattr(discovery, "discover", discovery.discover.__wrapped__)
    assert_one_warning_and_the_right_answer(caplog, "vulkan", "or set AULE_VULKAN=off")


def test_the_knock_reaches_the_drivers():
    assert child.run(f"{discovery.KNOCK_CODE}\nanswer = device is not None", None, 60) is True


def test_cancel_stops_the_child_and_decides_nothing(monkeypatch, tmp_path):
    note = tmp_path / "pid"
    monkeypatch.setattr(
        shaders, "REHEARSAL_CODE", f"import os, time; os.symlink(str(os.getpid()), '{note}'); time.sleep(999)"
    )

    def cancel():
        if note.is_symlink():
            raise InterruptedError

    with aule.Host(cancel=cancel, backend="vulkan").running(), pytest.raises(InterruptedError):
        aule.flash_attention(*normal(3, 1, 1, 9, 8))
    with pytest.raises(ProcessLookupError):
        os.kill(int(os.readlink(note)), 0)
    assert (cache.entries(), routing._failures) == ([], {})


def test_a_child_that_is_killed_from_outside_is_not_held_against_the_driver(monkeypatch, caplog):
    monkeypatch.setattr(shaders, "REHEARSAL_CODE", "import os; os.kill(os.getpid(), 9)")
    assert_one_warning_and_the_right_answer(caplog, "vulkan", "was stopped")
    assert [entry for entry in cache.entries() if entry.key.kind == "check" and "vulkan/" in entry.key.subject] == []


def test_a_frozen_application_checks_in_its_own_process(monkeypatch):
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    monkeypatch.setattr(child, "run", lambda *_, **__: pytest.fail("it would start the application again"))
    with aule.configure(backend="vulkan", fallback=False):
        aule.flash_attention(*normal(3, 1, 1, 9, 64))
    assert [entry.outcome for entry in cache.entries()] == ["passed"]


def test_running_out_of_memory_in_a_check_passes_through(monkeypatch):
    def full(*_):
        raise torch.cuda.OutOfMemoryError

    tensors = normal(3, 1, 1, 9, 8).to(DEVICE)
    with aule.configure(backend="triton"), aule.record() as report:
        with monkeypatch.context() as patch, pytest.raises(torch.cuda.OutOfMemoryError):  # noqa: PT012
            patch.setattr(triton.PortableKernel, "prepare", full)
            aule.flash_attention(*tensors)
        aule.flash_attention(*tensors)
    assert report.calls == {"triton": 1}


def test_the_check_leaves_no_trace_on_its_caller():
    tensors, state = normal(3, 1, 1, 9, 8).to(DEVICE).requires_grad_(), torch.get_rng_state()
    with aule.configure(backend="triton", fallback=False), aule.record() as report, torch.autocast(DEVICE):
        out = checkpoint(aule.flash_attention, *tensors, use_reentrant=False)
        assert report.calls == {"triton": 1}
        assert torch.equal(state, torch.get_rng_state())
    with aule.configure(backend="triton"), torch.autograd.set_multithreading_enabled(False):
        out.sum().backward()
    assert [entry.outcome for entry in cache.entries()] == ["passed"]
