"""Sparse attention on the back ends other than Triton."""

import dataclasses
import itertools
import math

import pytest
import torch
from support.contract import (
    DEVICE,
    DTYPES,
    assert_matches_reference,
    between,
    clustered,
    easy_and_hard_heads,
    errors_by_head,
    for_examples,
    inputs,
    normal,
    one_of,
)

import aule_kernels as aule
from aule_kernels.backends import cpu, sparse, vulkan
from aule_kernels.backends.sparse import budget, forward, gathering, grouping, ranking
from aule_kernels.backends.torch import FUSED, TILES
from aule_kernels.core.problem import Options, Tensors, describe
from aule_kernels.core.reference import reference_attention
from aule_kernels.dispatch import cache, hot_path

KERNELS = {"numpy": (cpu.NUMPY, "cpu"), "sdpa": (FUSED, DEVICE), "tiles": (TILES, DEVICE)}
KERNELS |= {"scalar": (vulkan.SCALAR, DEVICE), "matrix": (vulkan.MATRIX, DEVICE)}
every_kernel = pytest.mark.parametrize("name", KERNELS)


@pytest.fixture(autouse=True)
def small_calls_count(monkeypatch):
    monkeypatch.setattr(sparse, "MIN_LENGTH", 500)
    monkeypatch.setitem(forward.TOKENS_AT_ONCE, "cpu", 1500)
    monkeypatch.setattr(gathering, "CPU_ROWS_AT_ONCE", 1500)


def widest_dtype(name):
    return torch.float16 if name == "matrix" else torch.float32


def run(name, tensors, sparsity, scale=None, max_error=0):
    kernel, device = KERNELS[name]
    tensors = Tensors(*(None if each is None else each.to(device) for each in tensors))
    problem = describe(tensors, Options(scale=scale), False)
    return kernel.sparse.prepare(problem, aule.Settings(sparsity=sparsity, max_error=max_error))(tensors)[0].cpu()


def error(got, tensors, rows=slice(None)):
    want = reference_attention(tensors, Options())[0][:, :, rows]
    return float((got[:, :, rows] - want).norm() / want.norm())


@every_kernel
def test_with_every_group_kept_it_is_dense(name):
    def attend(draw):
        batch, kv_heads, group = (draw(between(1, 2)) for _ in range(3))
        queries, keys = (draw(between(33, 700)) for _ in range(2))
        tensors = inputs(widest_dtype(name), queries, keys, 24, batch=batch, heads=kv_heads * group, kv_heads=kv_heads)
        shape = [draw(one_of(1, size)) for size in (batch, kv_heads * group)] + [1, keys]
        masks = [None, torch.rand(shape) > 0.3, torch.randn(shape), torch.zeros(keys, dtype=torch.bool)]
        tensors, scale = tensors._replace(mask=masks[draw(between(0, 3))]), draw(one_of(None, 0.3))
        assert_matches_reference((run(name, tensors, 1e-9, scale), None), tensors, Options(scale=scale))

    for_examples(12, attend)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        # The software Vulkan driver has no bfloat16 matrices.
        pytest.param(name, dtype, marks=[pytest.mark.gpu] * ((name, dtype) == ("matrix", torch.bfloat16)))
        for name, (kernel, _) in KERNELS.items()
        for dtype in DTYPES
        if dtype in kernel.dtypes
    ],
    ids=str,
)
@pytest.mark.sampled("numpy-*", "sdpa-*", "tiles-*", "scalar-*.float16")
def test_it_finds_structure_and_does_not_starve_text(name, dtype):
    tensors = clustered(dtype, 4200, text=77)
    got = run(name, tensors, 0.7)
    assert error(got, tensors) < 0.08
    assert error(got, tensors, slice(77)) < 0.08


@pytest.mark.parametrize("name", ["numpy", "sdpa", "tiles", "scalar"])
def test_a_summary_weighs_as_much_as_its_visible_keys(name):
    """With equal scores the answer is the mean of the visible values, however they are grouped."""
    query, key, value, *_ = inputs(torch.float32, 600, 1001, 16)
    mask = torch.rand(1001) > 0.6
    value[:, :, ~mask] = 1e4
    got = run(name, Tensors(query * 0, key, value, mask), 0.9)
    torch.testing.assert_close(got, value[:, :, mask].mean(2, keepdim=True).expand_as(got))


@every_kernel
def test_extreme_inputs_stay_finite_and_a_nan_shows(name):
    query, key, *_ = inputs(torch.float16, 520, 520)
    ones, outlier = torch.ones_like(key), key.clone()
    outlier[0, 0, 77, 5] = 60000
    for tensors in (Tensors(query * 0, key * 0, ones), Tensors(query, ones, ones), Tensors(outlier, outlier, ones)):
        torch.testing.assert_close(run(name, tensors, 0.8), ones, atol=0.01, rtol=0)
    key[0, 0, 0, 3] = math.nan
    assert run(name, Tensors(query, key, ones), 0.8).isnan().all()


@pytest.mark.parametrize("name", ["scalar", "matrix"])
@pytest.mark.parametrize("limits", [{}, {"buffer_bytes": 300_000}, {"submit_flops": 4e7}], ids=str)
def test_a_shader_that_follows_lists_agrees_with_gathering(name, limits, monkeypatch):
    adapter = dataclasses.replace(vulkan.adapter_in_use(aule.Settings()), **limits)
    monkeypatch.setattr(vulkan.discovery, "discover", lambda: (adapter,))
    plain = inputs(torch.float16, 600, 1001, 24)
    for tensors in (plain, plain._replace(mask=torch.randn(1001))):
        torch.testing.assert_close(run(name, tensors, 0.7), run("tiles", tensors, 0.7), atol=1e-3, rtol=0)


@pytest.mark.trials
def test_vulkan_checks_its_sparse_shader_and_says_when_a_head_does_not_fit(monkeypatch):
    tensors = clustered(torch.float32, 600)._replace(mask=torch.rand(600) > 0.1)
    with aule.configure(backend="vulkan", fallback=False, sparsity=0.8), aule.record() as report:
        hot_path.dispatch(tensors, Options())
        adapter = dataclasses.replace(vulkan.adapter_in_use(aule.Settings()), buffer_bytes=500_000)
        monkeypatch.setattr(vulkan.discovery, "discover", lambda: (adapter,))
        hot_path.forget_routes()
        hot_path.dispatch(tensors, Options())
    assert report.kernels == {"vulkan/scalar+sparse": 1, "vulkan/scalar": 1}
    assert report.fallbacks == {"sparse not used: one head's keys do not fit a buffer": 1}
    assert [entry.outcome for entry in cache.entries() if "sparse" in entry.key.subject] == ["passed"]


@every_kernel
@pytest.mark.parametrize("masked", [False, True])
def test_max_error_holds_in_each_head_and_noise_runs_dense(name, masked, monkeypatch):
    kept, picks_of = [], ranking.Picks.of
    monkeypatch.setattr(ranking.Picks, "of", lambda *given: kept.append(picks := picks_of(*given)) or picks)
    tensors = easy_and_hard_heads(1100)._replace(mask=torch.rand(1100) > 0.2 if masked else None)
    errors = errors_by_head(run(name, tensors, 0, max_error=0.1), tensors)
    assert errors.max() < 0.13
    assert kept[0].exact < 0.3 * 1100 and kept[1].exact > 0.8 * 1100
    run(name, tensors, 0.7, max_error=0.9)
    assert [picks.exact for picks in kept[2:]] == [300, 300]  # a sparsity is the most that a head gets


def with_loners(tensors, count):
    """A few unusual tokens that attend only to themselves, and to values that are far from the rest."""
    query, key, value = (each.clone() for each in tensors[:3])
    loners = torch.randperm(query.shape[2])[:count]
    query[:, :, loners] = key[:, :, loners] = normal(count, 64, dtype=query.dtype) * 1.5
    value[:, :, loners] *= 20
    return Tensors(query, key, value), loners


@pytest.fixture
def no_spreads(monkeypatch):
    """A loner's value would give its group away."""
    monkeypatch.setattr(ranking, "_log_spreads", lambda rows, tokens: torch.zeros_like(rows[:, : tokens // 32, 0]))


def test_a_token_that_attends_to_itself_keeps_its_own_key(no_spreads):
    tensors, loners = with_loners(clustered(torch.float32, 4200), 30)
    assert error(run("sdpa", tensors, 0.7), tensors, loners) < 0.02


def test_max_error_finds_the_few_rows_that_hold_most_of_the_error(no_spreads, monkeypatch):
    monkeypatch.setattr(ranking, "OWN_KEY_VOTE", 0)
    tensors, _ = with_loners(clustered(torch.float32, 4200), 5)
    assert error(run("sdpa", tensors, 0.8), tensors) > 0.2
    assert error(run("sdpa", tensors, 0, max_error=0.1), tensors) < 0.13


def test_max_error_keeps_hardly_more_than_it_must():
    query, key, value = (each[0] for each in inputs(torch.float32, 64, 4000, 16)[:3])
    keys = ranking.summarised(key, value, None)
    importance = (query @ key.mT).exp().unflatten(2, (-1, ranking.GROUP)).sum(3)
    exact = (query @ key.mT).softmax(2) @ value

    def error_with(kept):
        picks = ranking.Picks.of(importance, keys, kept)
        own_keys, own_values = (each.view(-1, ranking.GROUP, 16)[picks.groups[0]].flatten(1, 2) for each in keys[:2])
        got = (query[0, :, None] @ own_keys.mT + picks.bias[0, :, None]).softmax(2) @ own_values
        return (got[:, 0] - exact).norm() / exact.norm()

    for max_error in (0.003, 0.02, 0.05):
        kept = int(budget.fewest_groups(query[:, :, None], importance, keys, 1.0, max_error))
        assert error_with(kept) <= max_error < error_with(int(kept * 0.88))


@pytest.mark.parametrize("length", [1, 33, 1000, 4096])
def test_an_order_places_every_token_once_and_like_tokens_together(length):
    position = torch.stack([torch.randperm(length), torch.randperm(length)])
    tokens = position[..., None] * torch.randn(2, 1, 8)
    for orders in grouping.orders_of(tokens, tokens):
        assert orders.sort().values.equal(torch.arange(length).expand(2, -1))
        widths = torch.stack([group.amax(1) - group.amin(1) for group in position.gather(1, orders).split(32, 1)])
        assert widths.median() <= 32 + length / 40


def test_every_column_of_a_picture_is_sampled():
    """Tokens that differ only by their column, in a picture as wide as an even sample's step."""
    columns = torch.arange(8 * grouping.SAMPLES) % 8
    tokens = torch.eye(8)[None, columns]
    assert all(columns[order[0]].diff().count_nonzero() == 7 for order in grouping.orders_of(tokens, tokens))


def test_no_more_than_the_share_that_was_asked_for_is_exact():
    for tokens, sparsity in itertools.product((1000, 1024, 1039), (0.7, 0.8, 0.95)):
        key = torch.randn(1, tokens, 8)
        keys = ranking.summarised(key, key, None)
        picks = ranking.Picks.of(torch.rand(1, 2, keys.groups), keys, ranking.groups_within(sparsity, tokens))
        rows = (picks.groups[0, ..., None] * ranking.GROUP + torch.arange(ranking.GROUP)).flatten(1)
        assert all(0 <= round((1 - sparsity) * tokens) - exact < 32 for exact in (rows < tokens).sum(1))
        torch.testing.assert_close(picks.bias.exp().sum(2), torch.full((1, 2), float(tokens)))


@pytest.mark.parametrize("backend", ["auto", "cpu", "torch"])
def test_the_report_says_so_and_a_host_does_not_take_the_call(backend):
    tensors = clustered(torch.float32, 600)
    host = aule.Host(backend=backend, sparsity=0.8, precision="int8")
    with host.running(0.5), aule.record() as report, torch.autocast("cpu", enabled=backend == "torch"):
        host.attention(*tensors[:3], replaced=lambda *_: pytest.fail("the host ran"))
    assert set(report.kernels) < {"cpu/numpy+sparse", "torch/sdpa+sparse"}
    assert "int8 not used: only the triton and vulkan back ends have it" in report.fallbacks


@pytest.mark.parametrize(
    ("queries", "options", "sparsity", "reason"),
    [
        (50, Options(), 0.8, "the call is short, or cross-attention"),
        (600, Options(causal=True), 0.8, "the call is causal, or has a mask for each query"),
        (600, Options(return_lse=True), 0.8, "the call needs an exact log-sum-exp"),
        (600, Options(), 0.5, "without Triton, a sparsity below 0.7 gains nothing"),
    ],
)
def test_otherwise_attention_is_exact_and_says_so(queries, options, sparsity, reason):
    tensors = inputs(torch.float32, queries, 600)
    with aule.configure(backend="cpu", sparsity=sparsity), aule.record() as report:
        assert_matches_reference(hot_path.dispatch(tensors, options), tensors, options)
    assert report.fallbacks == {f"sparse not used: {reason}": 1}


def test_a_failure_leaves_exact_attention(monkeypatch):
    monkeypatch.setattr(forward, "orders_of", lambda *_: 1 / 0)
    tensors = inputs(torch.float32, 600, 600)
    with aule.configure(backend="cpu", sparsity=0.8), aule.record() as report:
        assert_matches_reference(hot_path.dispatch(tensors, Options()), tensors, Options())
    assert report.kernels == {"cpu/numpy": 1}
    assert "ZeroDivisionError" in next(iter(report.fallbacks))
