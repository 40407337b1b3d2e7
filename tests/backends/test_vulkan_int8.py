"""The int8 shader, and the passes around it."""

import dataclasses
import math

import pytest
import torch
from support.contract import DEVICE, DTYPES, SCALAR, between, clustered, errors_by_head, for_examples, inputs, one_of

import aule_kernels as aule
from aule_kernels.backends import sparse
from aule_kernels.backends.vulkan import discovery, int8, kernels
from aule_kernels.core.problem import Options, Tensors, describe
from aule_kernels.dispatch import hot_path, routing
from aule_kernels.dispatch.trials import check, race
from aule_kernels.dispatch.trials.probe import Probe


def run(tensors, kernel=kernels.INT8, sparsity=0, **options):
    tensors = SCALAR.moved(tensors)
    settings = aule.Settings(precision="int8", sparsity=sparsity)
    return kernel.prepare(describe(tensors, Options(**options), False), settings)(tensors)[0].cpu()


def pretend(monkeypatch, **facts):
    adapter = dataclasses.replace(discovery.adapter_in_use(aule.Settings()), **facts)
    monkeypatch.setattr(discovery, "discover", lambda: (adapter,))


@pytest.mark.parametrize(("dtype", "head_dim"), list(zip(DTYPES, (128, 40, 64), strict=True)), ids=str)
def test_shifted_inputs(dtype, head_dim):
    """Shifts that would swamp the scales."""
    query, key, value, *_ = inputs(dtype, 100, 530, head_dim, batch=2, heads=4, kv_heads=2)
    tensors = Tensors(query, key + 10, value)
    assert all(1e-3 < error < 0.02 for error in errors_by_head(run(tensors), tensors))
    tensors = Tensors(query, key, value + 10)
    assert errors_by_head(run(tensors), tensors).max() < 0.003


def test_random_calls(full):
    def attend(draw):
        queries, keys = draw(between(20, 150)), draw(between(20, 300))
        tensors = inputs(torch.float16, queries, keys, draw(one_of(24, 80)), heads=2, value_dim=draw(one_of(24, 100)))
        mask = draw(one_of(None, (keys,), (2, queries, keys)))
        tensors = tensors._replace(mask=mask and torch.rand(mask) > 0.5)
        options = {"causal": draw(one_of(False, True)), "bottom_right": True, "scale": draw(one_of(None, -0.1))}
        assert errors_by_head(run(tensors, **options), tensors, **options).max() < 0.02

    for_examples(60 if full else 8, attend)


def test_split_keys_merge(monkeypatch):
    pretend(monkeypatch, submit_flops=4e6)
    tensors = inputs(torch.float16, 100, 530)
    assert errors_by_head(run(tensors), tensors).max() < 0.02


def test_extremes_stay_finite_a_blind_row_is_zero_and_a_nan_shows():
    query, key, value, *_ = inputs(torch.float16, 70, 70)
    ones, outlier = torch.ones_like(key), key.clone()
    outlier[0, 0, 7, 5] = 60000
    for tensors in (Tensors(query * 0, key * 0, ones), Tensors(query, ones, ones), Tensors(outlier, outlier, ones)):
        torch.testing.assert_close(run(tensors), ones)
    assert not run(Tensors(query, key, value + 1, torch.arange(70)[:, None].expand(70, 70) > 0))[0, 0, 0].any()
    for index in range(3):
        tensors = [each.clone() for each in (query, key, value)]
        tensors[index][0, 0, 3, 3] = math.nan
        assert run(Tensors(*tensors))[0, 0, 3, 3].isnan()


def test_with_sparsity():
    tensors = clustered(torch.float16, 2100)
    assert errors_by_head(run(tensors, kernels.INT8.sparse, 0.7), tensors).max() < 0.08


@pytest.mark.parametrize("kernel", [kernels.INT8, kernels.INT8.sparse], ids=["dense", "sparse"])
def test_it_passes_its_first_use_check_with_room_to_spare(kernel):
    settings = aule.Settings(precision="int8", sparsity=0.9)
    problem = describe(inputs(torch.float16, 9000, 9000), Options(), False)
    probe = Probe.of(problem, kernel.probe_lengths(problem, settings), kernel.approximation(problem, settings).applied)
    assert kernel.rehearse(describe(probe.tensors(torch.device("cpu")), probe.options, False), settings)
    assert check.errors(kernel, probe, torch.device(DEVICE), settings)["output"] < 0.4


@pytest.mark.parametrize("sparsity", [0, 0.8])
@pytest.mark.parametrize("wins", [False, True])
def test_it_runs_only_if_it_wins_the_race(wins, sparsity, monkeypatch):
    monkeypatch.setattr(int8, "MIN_LENGTH", 500)
    monkeypatch.setattr(sparse, "MIN_LENGTH", 500)
    monkeypatch.setattr(race, "run", lambda timers, _: race.Result({n: 1 + (("int8" in n) != wins) for n in timers}))
    with aule.configure(backend="vulkan", precision="int8", sparsity=sparsity), aule.record() as report:
        hot_path.dispatch(clustered(torch.float32, 600), Options())
    assert report.kernels == {"vulkan/scalar" + "+int8" * wins + "+sparse" * bool(sparsity): 1}
    assert list(report.fallbacks) == ["int8 not used: exact attention was as fast when timed"] * (not wins)


@pytest.mark.parametrize(
    ("facts", "length", "reason"),
    [
        ({}, 2000, "Vulkan has it only in place of the scalar shader, and this device has matrices"),
        ({"matrix_shapes": ()}, 500, "the call is short"),
        ({"matrix_shapes": (), "has_int8_dots": False}, 2000, "the device has no int8 dot products"),
        ({"matrix_shapes": (), "shared_bytes": 16384}, 2000, "the device has too little shared memory"),
    ],
)
def test_otherwise_it_says_why(facts, length, reason, monkeypatch):
    pretend(monkeypatch, **facts)
    problem = describe(inputs(torch.float16, length, length), Options(), False)
    settings = aule.Settings(backend="vulkan", precision="int8")
    (choice,) = routing.candidates(problem, settings)
    assert choice.kernel.approximation(problem, settings) == ((), (f"int8 not used: {reason}",))
