"""int8 on what real models do to their heads, on every kernel that has it."""

import math

import pytest
import torch
from support.contract import (
    DEVICE,
    GEFORCE_INT8,
    HOPPER,
    PORTABLE,
    TARGETS,
    Target,
    clustered,
    errors_by_head,
    inputs,
    target_param,
)

import aule_kernels as aule
from aule_kernels.backends import frames, sparse
from aule_kernels.backends.triton import mode
from aule_kernels.backends.triton.blocks import frames as places
from aule_kernels.backends.triton.blocks.framing import Framing
from aule_kernels.backends.triton.runtime.card import card_of
from aule_kernels.backends.vulkan import kernels as shaders
from aule_kernels.core.problem import Options, describe

SHADER = Target("vulkan", shaders.INT8, DEVICE)
INT8_TARGETS = [*(each for each in (HOPPER, PORTABLE) if each in TARGETS), *GEFORCE_INT8, SHADER]
every_int8_kernel = pytest.mark.parametrize("target", [target_param(each) for each in INT8_TARGETS])


@pytest.fixture(autouse=True)
def small_calls_count(monkeypatch):
    monkeypatch.setattr(mode, "MIN_INT8_LENGTH", 1)
    monkeypatch.setattr(mode, "MIN_SPARSE_LENGTH", 500)
    monkeypatch.setattr(sparse, "MIN_LENGTH", 500)


def attend(target, tensors, sparsity=0, **options):
    tensors, settings = target.moved(tensors), aule.Settings(precision="int8", sparsity=sparsity)
    kernel = target.kernel.sparse if sparsity and target is SHADER else target.kernel
    return kernel.prepare(describe(tensors, Options(**options), False), settings)(tensors)[0].cpu()


def large_channels(tensors, gain=20):
    gains = torch.ones(tensors.key.shape[3]).index_fill(0, torch.tensor([5, 21, 37, 38]), gain)
    tensors.query.div_(gains), tensors.key.mul_(gains)


HARD_HEADS = {
    "large key channels": large_channels,
    "very large key channels": lambda tensors: large_channels(tensors, 100),
    "large query channels": lambda tensors: large_channels(tensors, 1 / 20),
    "an offset on the queries": lambda tensors: tensors.query.add_(6),
    "a large offset on the queries": lambda tensors: tensors.query.add_(20 * torch.randn(tensors.query.shape[3])),
    "an offset in a few channels": lambda tensors: (tensors.query[..., :4].add_(40), tensors.key[..., :4].mul_(0.2)),
    "both, in one head of two": lambda tensors: (tensors.query[:1].add_(6), large_channels(tensors)),
}


@every_int8_kernel
@pytest.mark.parametrize("case", HARD_HEADS)
@pytest.mark.parametrize("head_dim", [40, 128])
@pytest.mark.sampled("128-large key*", "128-an offset on*", "40-both*", "*-cuda")
def test_hard_heads_lose_no_more_than_ordinary_ones(target, case, head_dim):
    tensors = inputs(torch.bfloat16, 100, 530, head_dim, batch=2, heads=2, kv_heads=1)
    HARD_HEADS[case](tensors)
    assert errors_by_head(attend(target, tensors), tensors).max() < 0.03


@every_int8_kernel
@pytest.mark.parametrize("mask", ["causal", "keys", "rows"])
@pytest.mark.sampled("keys-*", "*-cuda")
def test_offsets_under_a_mask(target, mask):
    tensors = inputs(torch.float16, 300, 400)
    tensors.query.add_(8)
    masks = {"keys": torch.arange(400) >= 70, "rows": torch.randn(300, 400).half()}
    tensors, options = tensors._replace(mask=masks.get(mask)), {"causal": mask == "causal"}
    assert errors_by_head(attend(target, tensors, **options), tensors, **options).max() < 0.03


def hiding(kind, hidden, queries):
    bias = torch.zeros(len(hidden), dtype=torch.bfloat16)
    return {
        "bool": ~hidden,
        "-inf": bias.masked_fill(hidden, -math.inf),
        "lowest": bias.masked_fill(hidden, torch.finfo(bias.dtype).min),
        "bool rows": ~hidden & (torch.rand(queries, len(hidden)) > 0.2),
        "a bias": torch.randn(queries, len(hidden)).bfloat16().masked_fill(hidden, -1e9),
    }.get(kind)


@every_int8_kernel
@pytest.mark.parametrize("kind", ["bool", "-inf", "lowest", "bool rows", "a bias", "causal"])
@pytest.mark.sampled("bool-*", "a bias-*", "causal-*8bit*", "*-cuda")
def test_what_no_query_sees_changes_nothing(target, kind):
    keys, causal = torch.arange(530), kind == "causal"
    hidden = keys >= 150 if causal else (keys >= 20) & (keys < 300)
    tensors = inputs(torch.bfloat16, 150, 530)._replace(mask=hiding(kind, hidden, 150))
    before = attend(target, tensors, causal=causal)
    tensors.key[:, :, hidden], tensors.value[:, :, hidden] = 300 * torch.randn(2, 64).bfloat16()
    assert torch.equal(attend(target, tensors, causal=causal), before)
    assert 2e-3 < errors_by_head(before, tensors, causal=causal).max() < 0.025


@every_int8_kernel
@pytest.mark.parametrize("seen", [1, 3, 12])
@pytest.mark.sampled("3-*", "*-cuda")
def test_a_short_prompt_among_padding(target, seen):
    tensors = inputs(torch.bfloat16, 100, 256, heads=2)._replace(mask=torch.arange(256) < seen)
    assert errors_by_head(attend(target, tensors), tensors).max() < 0.02


@every_int8_kernel
def test_a_mask_of_nothing_but_the_lowest_float_hides_no_value(target):
    tensors = inputs(torch.bfloat16, 70, 300)._replace(
        mask=torch.full((300,), torch.finfo(torch.bfloat16).min).bfloat16()
    )
    tensors.value.add_(torch.linspace(0, 4, 300)[:, None])
    torch.testing.assert_close(attend(target, tensors)[0, 0, 9], tensors.value[0, 0].mean(0), atol=0.03, rtol=0)


@pytest.mark.parametrize("target", [target_param(each) for each in INT8_TARGETS if each is not HOPPER])
@pytest.mark.sampled("*8bit*", "vulkan*", "*-cuda")
def test_sparse_calls_have_frames_too(target):
    tensors = clustered(torch.bfloat16, 700, heads=1)._replace(mask=torch.arange(700) >= 70)
    tensors.query.add_(6), large_channels(tensors), tensors.key[:, :, :70].fill_(3000)
    assert errors_by_head(attend(target, tensors, sparsity=1e-9), tensors).max() < 0.03


@pytest.mark.parametrize("target", [target_param(PORTABLE)])
def test_the_kernel_finds_the_frames_of_the_definition(target):
    tensors = inputs(torch.float16, 333, 5000, 40, batch=2, heads=4, kv_heads=2)
    large_channels(tensors)
    tensors.query[0].add_(9)
    tensors.key[:, :, 0], tensors.query[:, :, 0, 3] = 60000, math.nan  # both in the sample, which must drop them
    tensors = target.moved(tensors._replace(mask=(torch.rand(2, 4, 1, 5000) > 0.8) & (torch.arange(5000) < 4000)))
    tensors.mask[..., 0] = True
    problem = describe(tensors, Options(), False)
    framing, seen = Framing(problem, mode.EXACT), frames.seen_keys(problem, tensors.mask)
    found = torch.zeros(2, 2, 1, places.FRAME_FLOATS.value, device=target.device)
    framing.program.load(card_of(problem.device), problem.device)(
        Query=tensors.query, Key=tensors.key, Seen=seen, Frames=found
    )
    starts = (places.QUERY + places.CENTRE, places.KEY + places.CENTRE, places.KEY + places.UNIT)
    want = frames.frame_of(tensors.query, tensors.key, seen, problem.scale)
    torch.testing.assert_close(
        [found[..., start.value :][..., :40] for start in starts], list(want), atol=1e-4, rtol=1e-4
    )
    assert found[..., places.HAS_OFFSETS.value].flatten().tolist() == [1, 1, 0, 0]
    assert want.key_centre.abs().max() < 20
