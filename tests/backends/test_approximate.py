"""int8 and sparse attention."""

import dataclasses
import math

import pytest
import torch
from support.contract import (
    GEFORCE,
    GEFORCE_INT8,
    HOPPER,
    PORTABLE,
    TARGETS,
    assert_matches_reference,
    clustered,
    easy_and_hard_heads,
    errors_by_head,
    inputs,
    target_param,
)

import aule_kernels as aule
from aule_kernels.backends.sparse import ranking
from aule_kernels.backends.triton import mode
from aule_kernels.backends.triton.approximate import budget, grouping, sparse
from aule_kernels.backends.triton.approximate.geometry import Geometry
from aule_kernels.backends.triton.runtime.card import card_of
from aule_kernels.backends.triton.runtime.program import Program
from aule_kernels.core.problem import Options, Tensors, describe
from aule_kernels.core.reference import reference_attention
from aule_kernels.dispatch import cache
from aule_kernels.dispatch.trials import check
from aule_kernels.dispatch.trials.probe import Probe

both_kernels = pytest.mark.parametrize("target", [target_param(each) for each in (HOPPER, PORTABLE) if each in TARGETS])
every_exact_kernel = pytest.mark.parametrize(
    "target", [target_param(each) for each in (HOPPER, PORTABLE, *GEFORCE[:1]) if each in TARGETS]
)
both_dtypes = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)


@pytest.fixture(autouse=True)
def small_calls_count(monkeypatch):
    monkeypatch.setattr(mode, "MIN_INT8_LENGTH", 100)
    monkeypatch.setattr(mode, "MIN_SPARSE_LENGTH", 500)
    if PORTABLE.slow:
        monkeypatch.setattr(grouping, "SAMPLES", 512)
        monkeypatch.setattr(budget, "PARTS", 2)


@pytest.fixture(params=["fine", "coarse"])
def both_groupings(request, monkeypatch):
    if request.param == "coarse":
        monkeypatch.setattr(mode, "COARSE_LENGTH", 0)


def approximate(target, tensors, causal=False, **settings):
    tensors = target.moved(tensors)
    with target.pinned(**settings) as in_force, aule.record() as report:
        out = aule.flash_attention(*tensors[:3], causal, mask=tensors.mask)
    applied = in_force.approximations[-1 if target is HOPPER else 0 :]  # there, sparsity goes without int8
    assert report.kernels == {"+".join([f"triton/{target.kernel.name}", *applied]): 1}
    return out.cpu()


def error(got, want):
    return float((got - want).norm() / want.norm())


def exact(tensors, causal=False):
    return reference_attention(tensors, Options(causal))[0]


@both_kernels
@both_dtypes
@pytest.mark.parametrize("head_dim", [40, 128])
def test_int8_on_normal_inputs(target, dtype, head_dim):
    tensors = inputs(dtype, 210, 530, head_dim, batch=2, heads=2, kv_heads=1)
    shifted = tensors._replace(key=tensors.key + 10)  # which softmax ignores, and which would swamp the scales
    assert 1e-3 < error(approximate(target, shifted, precision="int8"), exact(shifted)) < 0.02


@both_kernels
@pytest.mark.parametrize("shape", [None, (400,), (150, 400)])
def test_int8_with_masks(target, shape):
    tensors = inputs(torch.bfloat16, 150, 400)._replace(mask=shape and torch.rand(shape) > 0.5)
    assert error(approximate(target, tensors, shape is None, precision="int8"), exact(tensors, shape is None)) < 0.02


@both_kernels
@both_dtypes
@pytest.mark.parametrize("settings", [{"precision": "int8"}, {"precision": "int8", "sparsity": 0.5}], ids=str)
def test_zero_constant_and_outlier_inputs_stay_finite(target, dtype, settings):
    query, key, *_ = inputs(dtype, 520, 520)
    ones, outlier = torch.ones_like(key), key.clone()
    outlier[0, 0, 77, 5] = 60000
    for tensors in (Tensors(query * 0, key * 0, ones), Tensors(query, ones, ones), Tensors(outlier, outlier, ones)):
        torch.testing.assert_close(approximate(target, tensors, **settings), ones, atol=0.01, rtol=0)


@both_kernels
def test_int8_does_not_hide_a_nan(target):
    tensors = inputs(torch.bfloat16, 130, 300)
    tensors.query[0, 0, 7, 3] = math.nan
    assert approximate(target, tensors, precision="int8").isnan().any(-1).nonzero()[:, 2].tolist() == [7]


@every_exact_kernel
@both_dtypes
@pytest.mark.sampled("*portable*", "*-cuda")
def test_sparse_with_every_block_kept_is_dense(target, dtype, both_groupings):
    tensors = inputs(dtype, 600, 600, 40, heads=2, kv_heads=1)
    assert_matches_reference((approximate(target, tensors, sparsity=1e-9), None), tensors, Options())


@pytest.mark.parametrize("target", [target_param(each) for each in GEFORCE[:1] + GEFORCE_INT8])
@pytest.mark.parametrize("case", ["plain", "padded", "beyond its range"])
@pytest.mark.sampled("padded-*8bit*", "beyond*-fp16_sums-cpu", "*-cuda")
def test_a_geforce_kernel_walks_the_same_list_as_the_portable_one(target, case):
    tensors, precision = clustered(torch.bfloat16, 700), "int8" if target in GEFORCE_INT8 else "exact"
    if case == "padded":
        tensors = tensors._replace(mask=torch.arange(700) >= 70)
    if case == "beyond its range":
        tensors.key[..., 0] = 2.0**20
    got, want = (
        approximate(target, tensors, sparsity=0.5, precision=precision),
        approximate(PORTABLE, tensors, sparsity=0.5),
    )
    assert error(got, want) < (0.025 if precision == "int8" else 0.004)
    # Its own loop rounds in its own way, and it leaves to fp32 sums what that loop cannot hold.
    assert ((got != want).float().mean() > 0.05) == (case != "beyond its range")


@both_kernels
def test_sparse_does_not_hide_a_nan_and_still_places_every_token(target):
    tensors = target.moved(inputs(torch.bfloat16, 600, 600, 24))
    tensors.key[0, 0, 0, 3] = math.nan
    problem = describe(tensors, Options(), False)
    for order in grouping.prepare(problem, card_of(problem.device))(*tensors[:2])[:2]:
        assert order[0].sort().values.tolist() == list(range(600))
    assert approximate(target, tensors, sparsity=0.8).isnan().all()


@pytest.mark.parametrize("target", [target_param(PORTABLE)])
@pytest.mark.parametrize("length", [640, 70000])
def test_the_most_important_groups_are_chosen_whatever_the_ties(target, length):
    problem = describe(target.moved(inputs(torch.float16, length, length, 8)), Options(), False)
    geometry, card = Geometry.of(problem, aule.Settings(sparsity=0.7), 128), card_of(problem.device)
    groups, leftover, kept, front = geometry.groups, geometry.leftover, geometry.kept, geometry.front
    importance = torch.stack([torch.randint(top, (groups,), dtype=torch.int32) for top in (2**27, 3, 1, 50)])
    bias, lists = torch.zeros(4, front), torch.zeros(4, 2 + geometry.mode.listed, dtype=torch.int32)
    importance, bias, lists = (each.to(target.device) for each in (importance, bias, lists))
    choose = dataclasses.replace(sparse.programs(problem, geometry, card).choose, blocks=4)
    choose.load(card, problem.device)(Importance=importance, Bias=bias, Lists=lists)
    best = importance.cpu().argsort(descending=True, stable=True)[:, :kept].sort(descending=True).values
    want = torch.tensor(
        [math.log(geometry.key_group)] * groups + [0] * leftover + [-math.inf] * (front - groups - leftover)
    )
    torch.testing.assert_close(bias.cpu(), want.repeat(4, 1).scatter(1, best, -math.inf))
    ahead = front // geometry.key_group
    assert lists.tolist() == [[ahead, ahead + kept, *range(ahead), *row] for row in (best + ahead).tolist()]


@pytest.mark.parametrize("keys", [4096, 4159, 8192, 32760, 104000])
@pytest.mark.parametrize("sparsity", [0.5, 0.8, 0.9, 0.95])
def test_no_more_keys_are_exact_than_the_sparsity_leaves(keys, sparsity):
    problem = describe(inputs(torch.float16, 1, keys, 8), Options(), False)
    geometry = Geometry.of(problem, aule.Settings(sparsity=sparsity), 128)
    assert 0 <= keys * (1 - sparsity) + 1e-6 - (geometry.kept * geometry.key_group + geometry.leftover) < 128


def tiled_reference(tensors, orders, chosen, query_block):
    """Sparse attention on one head, one block of queries at a time, given the grouping and the chosen groups."""
    query, key, value = (t.double()[order] for t, order in zip(tensors, (*orders, orders[1]), strict=True))
    groups, size, out = len(key) // 64 * 2, mode.GROUP, torch.empty_like(value)
    for index, rows in enumerate(torch.arange(len(query)).split(query_block)):
        keys, values = key.clone(), value.clone()
        for group in set(range(groups)) - set(chosen[index].tolist()):
            for tokens in (keys, values):  # 32 copies of the mean weigh as one summary does
                tokens[group * size :][:size] = tokens[group * size :][:size].mean(0)
        out[orders[0][rows]] = (query[rows] @ keys.T / 8).softmax(1) @ values
    return out


@both_kernels
def test_routing_and_pooling_match_a_tiled_reference(target, monkeypatch):
    seen, query_block = [], target.kernel.list_rows
    monkeypatch.setattr(sparse, "Aids", lambda **given: seen.append(mode.Aids(**given)) or seen[0])
    tensors = clustered(torch.float16, 1000, heads=2)
    got, moved = approximate(target, tensors, sparsity=0.75), target.moved(tensors)
    problem = describe(moved, Options(), False)
    query_orders, (key_order,), _ = (t.cpu() for t in grouping.prepare(problem, card_of(problem.device))(*moved[:2]))
    (lists,) = seen[0].lists.cpu().long()
    assert lists.shape == (2, math.ceil(1000 / query_block), 12)
    assert (lists[..., :6] == torch.tensor([4, 10, 0, 1, 2, 3])).all()  # the front, and then 6 of the 30 groups
    for head, (order, chosen) in enumerate(zip(query_orders, lists[..., 6:] - 4, strict=True)):
        own = (tensors.query[0, head], tensors.key[0, 0], tensors.value[0, 0])
        assert order.sort().values.equal(torch.arange(1000))
        assert error(got[0, head], tiled_reference(own, (order, key_order), chosen, query_block)) < 2e-3
        # The chosen groups do about as well as the six that hold most of the true attention.
        weights = (own[0].double()[order] @ own[1].double()[key_order].T / 8).softmax(1)[:, :960]
        mass = torch.stack([rows.sum(0).view(30, 32).sum(1) for rows in weights.split(query_block)])
        heaviest, want = tiled_reference(own, (order, key_order), mass.topk(6).indices, query_block), exact(tensors)
        assert error(got[0, head], want[0, head]) < 1.03 * error(heaviest, want[0, head])


@pytest.mark.parametrize("target", [target_param(PORTABLE)])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.sampled("True-*", "*-cuda")
def test_the_triton_planner_ranks_as_the_torch_one_does(target, masked, monkeypatch):
    seen = []
    monkeypatch.setattr(sparse, "Aids", lambda **given: seen.append(mode.Aids(**given)) or seen[0])
    monkeypatch.setattr(grouping, "prepare", lambda *_: lambda query, key, bias: (order, order, centre))
    bias = -torch.rand(1024) if masked else None
    tensors = inputs(torch.float16, 1024, 1024)._replace(mask=bias)
    spreads = (torch.rand(32) + 0.5).repeat_interleave(32)[:, None]
    for each in tensors[:3]:
        each.copy_(each * spreads + torch.randn(32, 64).repeat_interleave(32, 0))
    order, centre = torch.arange(1024, device=target.device)[None], torch.zeros(1, 64, device=target.device)
    approximate(target, tensors, sparsity=0.75)
    chosen = seen[0].lists[0, 0, :, -8:].cpu().long() - 2  # after the front

    query, key, value = (each[0].float() for each in tensors[:3])
    own_keys = ranking.OwnKeys((query * key).sum(2), order.cpu())
    keys = ranking.summarised(key, value, bias[None] if masked else None)
    (importance,) = ranking.importance_of(query.view(1, -1, target.kernel.list_rows, 64), keys, 1 / 8, own_keys)
    assert (importance.gather(1, chosen).sum(1) > 0.999 * importance.topk(8).values.sum(1)).all()


@both_kernels
def test_a_token_that_attends_to_itself_keeps_its_own_key(target):
    tensors = clustered(torch.bfloat16, 1200)
    loners = torch.arange(5, 1200, 120)
    own = torch.nn.functional.normalize(torch.randn(len(loners), 64), dim=1).bfloat16() * 14
    tensors.query[0, 0, loners], tensors.key[0, 0, loners] = own, own
    assert error(approximate(target, tensors, sparsity=0.6)[:, :, loners], exact(tensors)[:, :, loners]) < 0.02


@both_kernels
@pytest.mark.parametrize("precision", ["exact", "int8"])
@pytest.mark.sampled("fine-exact-*", "coarse-int8-*", "*-cuda")
def test_sparse_finds_structure_and_does_not_starve_text(target, precision, both_groupings):
    tensors = clustered(torch.bfloat16, 2200, text=77)
    got, want = approximate(target, tensors, sparsity=0.8, precision=precision), exact(tensors)
    assert error(got, want) < 0.08
    assert error(got[:, :, :77], want[:, :, :77]) < 0.08


@every_exact_kernel
@pytest.mark.parametrize(
    ("queries", "keys", "kind"),
    [(520, 777, "padding"), (700, 576, "graded"), (520, 600, "by head"), (520, 520, "all hidden"), (520, 777, "none")],
)
@pytest.mark.sampled("coarse-*-padding-*portable*", "*-cuda")
def test_key_masks_and_unequal_lengths_with_every_block_kept_are_dense(target, queries, keys, kind, both_groupings):
    tensors = inputs(torch.float16, queries, keys, 40, batch=2, heads=2, kv_heads=2 if kind == "by head" else 1)
    padding = torch.zeros(2, 1, 1, keys, dtype=torch.float16)
    padding[0, ..., 30:170], padding[1, ..., 500:] = torch.finfo(torch.float16).min, -math.inf
    masks = {
        "padding": padding,
        "graded": torch.randn(keys) + 50,
        "by head": torch.rand(2, 1, keys) > 0.3,
        "all hidden": torch.tensor([False, True]).view(2, 1, 1, 1),
    }
    if target is HOPPER:  # which needs an entry for each key
        masks["all hidden"] = masks["all hidden"].repeat(1, 1, 1, keys)
    tensors = tensors._replace(mask=masks.get(kind))
    assert_matches_reference((approximate(target, tensors, sparsity=1e-9), None), tensors, Options())


@both_kernels
@pytest.mark.parametrize("precision", ["exact", "int8"])
@pytest.mark.sampled("fine-exact-*", "*-cuda")
def test_a_summary_weighs_its_keys_by_their_mask(target, precision, both_groupings):
    """With equal scores the answer is the weighted mean of the values, whichever blocks are summarised."""
    query, key, value, *_ = inputs(torch.float16, 520, 1001, 16)
    bias = torch.randn(1001).masked_fill(torch.rand(1001) > 0.6, -math.inf)
    value[:, :, bias.isinf()] = 1e4
    tensors = Tensors(query * 0, key, value, bias)
    assert error(approximate(target, tensors, sparsity=0.9, precision=precision), exact(tensors)) < 2e-3


def padded_with_text():
    """The 500 hidden keys would draw all the attention, and their values would show."""
    query, key, value, *_ = clustered(torch.bfloat16, 2200, text=77)
    hidden_keys = key[:, :, 100:600] * 2
    key, value = torch.cat([hidden_keys, key], 2), torch.cat([torch.full_like(hidden_keys, 100), value], 2)
    return Tensors(query, key, value, torch.arange(2700) >= 500)


@both_kernels
def test_padding_takes_no_share_of_the_kept_groups(target, monkeypatch):
    seen = []
    monkeypatch.setattr(sparse, "Aids", lambda **given: seen.append(mode.Aids(**given)) or seen[0])
    tensors = padded_with_text()
    got, want = approximate(target, tensors, sparsity=0.8), exact(tensors)
    assert error(got, want) < 0.08
    assert error(got[:, :, :77], want[:, :, :77]) < 0.08
    masked_groups, all_groups = seen[0].lists[0, 0, :, :2].T
    assert masked_groups.max() <= 4 + 2  # the front, and the pair in which the padding starts
    assert (all_groups == 4 + 16).all()  # a fifth of 84


@both_kernels
@pytest.mark.sampled("*-cuda")
def test_max_error_looks_only_at_the_visible_keys(target, monkeypatch):
    kept, kept_groups = [], budget.kept_groups
    monkeypatch.setattr(budget, "kept_groups", lambda *given: kept.append(kept_groups(*given)) or kept[-1])
    tensors = padded_with_text()
    assert error(approximate(target, tensors, max_error=0.1, precision="int8"), exact(tensors)) < 0.1
    assert kept[0] <= 40  # of 84


@both_kernels
@pytest.mark.parametrize("mask", ["bool", "float16"])
@pytest.mark.sampled("*-cuda")
def test_the_first_use_check_passes_under_a_mask(target, mask, monkeypatch):
    monkeypatch.setattr(grouping, "SAMPLES", 1024)
    probe = Probe("float16", 64, 64, 4133, 4133, mask=mask, sparse=True)
    assert check.errors(target.kernel, probe, torch.device(target.device), aule.Settings(sparsity=0.9))["output"] < 0.5


@both_kernels
@pytest.mark.parametrize("settings", [{"sparsity": 0.8}, {"max_error": 0.1, "precision": "int8"}], ids=str)
def test_all_of_a_sparse_calls_programs_compile_side_by_side(target, settings, monkeypatch):
    loaded = []
    monkeypatch.setattr(Program, "load", lambda program, *_: loaded.append(repr(program)))
    call = describe(target.moved(inputs(torch.float16, 700, 700)), Options(), False), aule.Settings(**settings)
    target.kernel.prepare(*call)
    assert len(loaded) > 10 and set(loaded) == {repr(each) for each in target.kernel.programs(*call) if each}


@pytest.mark.gpu
@pytest.mark.trials
@both_kernels
@pytest.mark.parametrize("precision", ["exact", "int8"])
def test_a_long_call_has_a_first_use_check_of_its_own_kernel(target, precision):
    tensors = clustered(torch.bfloat16, 30000, head_dim=128, text=77)
    got = approximate(target, tensors, sparsity=0.8, precision=precision)
    assert error(got[:, :, :500], exact(tensors._replace(query=tensors.query[:, :, :500]))) < 0.08
    assert [entry.outcome for entry in cache.entries() if "keys 24037" in entry.key.subject] == ["passed"]


@pytest.mark.parametrize(
    ("shape", "reason"),
    [
        ((600, 600), "the call is causal, or has a mask for each query"),
        ((2, 1, 600), "heads that share their keys have masks of their own"),
    ],
)
def test_other_masks_are_not_sparse(shape, reason):
    tensors = inputs(torch.float16, 600, 600, heads=2, kv_heads=1)._replace(mask=torch.rand(shape) > 0.5)
    found = mode.approximation(describe(tensors, Options(), False), aule.Settings(sparsity=0.8))
    assert (found.applied, found.declined) == ((), (f"sparse not used: {reason}",))


@pytest.mark.parametrize(
    ("backend", "queries", "training", "reasons"),
    [
        ("cpu", 600, False, ["only the triton and vulkan back ends have it", "the call is short, or cross-attention"]),
        ("triton", 50, False, ["the call is short", "the call is short, or cross-attention"]),
        ("triton", 600, True, ["it is inference-only"] * 2),
    ],
)
def test_otherwise_attention_is_exact_and_says_so(backend, queries, training, reasons):
    tensors = inputs(torch.float16, queries, 600)
    tensors = PORTABLE.moved(tensors) if backend == "triton" else tensors
    tensors.query.requires_grad_(training)
    with aule.configure(backend=backend, precision="int8", sparsity=0.8), aule.record() as report:
        assert_matches_reference((aule.flash_attention(*tensors[:3], False), None), tensors, Options())
    assert list(report.fallbacks) == [f"int8 not used: {reasons[0]}", f"sparse not used: {reasons[1]}"]


@both_kernels
@pytest.mark.parametrize("precision", ["exact", "int8"])
@pytest.mark.sampled("int8-*", "*-cuda")
def test_max_error_gives_each_head_its_own_density(target, precision, monkeypatch):
    kept, kept_groups = [], budget.kept_groups
    monkeypatch.setattr(budget, "kept_groups", lambda *given: kept.append(kept_groups(*given)) or kept[-1])
    tensors = easy_and_hard_heads(1100)
    assert errors_by_head(approximate(target, tensors, max_error=0.1, precision=precision), tensors).max() < 0.13
    easy, hard = kept[0].tolist()
    assert easy <= 16 and hard >= 30  # of 34


@both_kernels
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.sampled("True-*", "*-cuda")
def test_the_trial_gives_its_rows_what_the_call_gives_them(target, masked, monkeypatch):
    tried, seen = [], []

    def keep_six(sample, attend, max_error):
        tried.append((sample.rows, attend(kept := torch.full_like(sample.rows[:, 0], 6).int())))
        return kept

    monkeypatch.setattr(budget.Sample, "fewest_kept", keep_six)
    monkeypatch.setattr(sparse, "Aids", lambda **given: seen.append(mode.Aids(**given)) or seen[0])
    tensors = inputs(torch.float16, 520, 610, 40, heads=2, kv_heads=1)._replace(
        mask=torch.randn(610) if masked else None
    )
    got, ((rows, results),) = approximate(target, tensors, max_error=0.1), tried
    tokens = seen[0].out_rows.gather(1, rows).cpu()
    assert error(results[..., :40].cpu(), got[0].take_along_dim(tokens[..., None], 1)) < 2e-3


def test_a_host_keeps_early_steps_and_fragile_layers_exact():
    host, tensors = (
        aule.Host(backend="triton", triton_hopper=False, precision="int8"),
        PORTABLE.moved(inputs(torch.float16, 128, 128)),
    )
    kernels = []
    for progress, may_quantise in ((0.1, True), (0.2, True), (None, True), (0.5, False)):
        with PORTABLE.pinned(), host.running(progress), aule.record() as report:
            host.attention(*tensors[:3], may_quantise=may_quantise)
        kernels += report.kernels
    assert ["int8" in kernel for kernel in kernels] == [False, True, False, False]
