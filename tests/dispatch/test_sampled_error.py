"""The error that a report gives for approximate calls, and the `max_error` setting."""

import math

import pytest
import torch
from support.contract import PORTABLE, easy_and_hard_heads, errors_by_head, inputs

import aule_kernels as aule
from aule_kernels.backends import sparse
from aule_kernels.backends.triton import mode
from aule_kernels.core.problem import Options, describe
from aule_kernels.core.report import Call, PendingErrors, Report, SampledError
from aule_kernels.dispatch import hot_path, sampled_error


@pytest.fixture(autouse=True)
def small_calls_count(monkeypatch):
    monkeypatch.setattr(sparse, "MIN_LENGTH", 500)
    monkeypatch.setattr(mode, "MIN_INT8_LENGTH", 100)


def assert_reported(report, kernel, true):
    assert report.calls == {kernel.split("/")[0]: 1}
    mean, worst, heads = report.errors[kernel]
    assert (mean, worst, heads) == (
        pytest.approx(true.mean(), rel=0.25),
        pytest.approx(true.max(), rel=0.25),
        len(true),
    )
    assert f"{kernel}: mean error {mean:.1%}, worst head {worst:.1%}" in str(report)


@pytest.mark.parametrize(("backend", "kernel"), [("cpu", "cpu/numpy+sparse"), ("torch", "torch/sdpa+sparse")])
def test_sparse_calls(backend, kernel):
    tensors = easy_and_hard_heads(2000)._replace(mask=torch.rand(2000) > 0.3)
    with aule.configure(backend=backend, sparsity=0.8), aule.record() as outer, aule.record() as inner:
        out = hot_path.dispatch(tensors, Options(scale=0.1))[0]
    for report in (outer, inner):
        assert_reported(report, kernel, errors_by_head(out, tensors, scale=0.1))


@pytest.mark.parametrize("mask", [None, torch.bool, torch.float16], ids=str)
@pytest.mark.parametrize("options", [{}, {"causal": True, "bottom_right": True}], ids=["full", "causal"])
def test_int8_calls(mask, options, monkeypatch):
    monkeypatch.setattr(sampled_error, "ROWS", 50)
    tensors = inputs(torch.float16, 150, 190, heads=2, kv_heads=1)
    tensors = tensors._replace(mask=mask and (torch.rand(150, 190) > 0.3).to(mask))
    with PORTABLE.pinned(precision="int8"), aule.record() as report:
        out = hot_path.dispatch(PORTABLE.moved(tensors), Options(**options))[0]
    assert_reported(report, "triton/portable+int8", errors_by_head(out, tensors, **options))


def test_only_recorded_approximate_calls_are_checked_and_only_a_share_of_them(monkeypatch):
    checks, measure = [], sampled_error.measure
    monkeypatch.setattr(sampled_error, "measure", lambda *given: checks.append(1) or measure(*given))
    monkeypatch.setattr(sampled_error, "TIME_SHARE", 0.5)
    tensors = inputs(torch.float32, 640, 640, 8)
    with aule.configure(backend="cpu", sparsity=0.8):
        hot_path.dispatch(tensors, Options())
    with aule.record() as exact:
        hot_path.dispatch(tensors, Options())
    assert not checks and not exact.errors
    with aule.configure(backend="cpu", sparsity=0.8), aule.record() as report:
        for _ in range(200):
            with aule.record():  # as a host has for each step
                hot_path.dispatch(tensors, Options())
    assert 25 < len(checks) == report.errors["cpu/numpy+sparse"].heads < 80


def test_a_gpu_checks_short_calls_more_rarely():
    def chance(length, *mode):
        problem = describe(inputs(torch.float16, 1, 1, 128, heads=12), Options(), False)
        return sampled_error.chance(problem._replace(queries=length, keys=length, device=torch.device("cuda")), *mode)

    assert chance(4608, ("int8",), 0) < 0.05 < chance(32760, ("sparse",), 0.8) < 0.5 < chance(104000, ("sparse",), 0.8)


def test_nothing_waits_until_the_report_is_read():
    report, read = Report(), []
    for errors in ([0.1, 0.5], [0.3]):
        report.add_errors(Call("b", "k", ""), PendingErrors(lambda: False, lambda own=errors: read.append(1) or own))
    assert not read
    assert report.errors == report.errors == {"b/k": (pytest.approx(0.3), 0.5, 3)}


@pytest.mark.parametrize(("given", "meant"), [(0.1, 0.1), (" 0,1", 0.1), ("10%", 0.1), (0, 0), (None, 0), ("Off", 0)])
def test_max_error_as_users_write_it(given, meant):
    assert aule.Settings(max_error=given).max_error == meant


@pytest.mark.parametrize("given", [-0.1, 1, "100%", 1.5, 10, math.nan, "low", True])
def test_a_wrong_max_error(given):
    with pytest.raises(ValueError, match=r"max_error is .*, but it must be a relative error below 1"):
        aule.Settings(max_error=given)


def test_max_error_leaves_the_first_steps_exact():
    host, tensors = aule.Host(backend="cpu", max_error=0.1), easy_and_hard_heads(600)
    with aule.record() as report:
        for progress in (0.0, 0.5):
            with host.running(progress):
                host.attention(*tensors[:3])
    assert report.kernels == {"cpu/numpy": 1, "cpu/numpy+sparse": 1}


def test_a_head_that_gave_nan_stays_the_worst():
    errors = SampledError().including([0.01, math.nan]).including([0.02])
    assert str(errors) == "mean error nan%, worst head nan%"
