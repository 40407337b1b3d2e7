"""The Triton kernels pass over the tiles of keys that a mask hides."""

import math

import pytest
import torch
from support.contract import CARD, DEVICE, GEFORCE, HOPPER, PORTABLE, TARGETS, check, every_pair, inputs, target_param

from aule_kernels.backends.triton.blocks.listing import Listing
from aule_kernels.core.problem import Options, describe

KERNELS = [each for each in (HOPPER, PORTABLE, *GEFORCE) if each in TARGETS]


def in_patches(*shape):
    """Whole patches of 64 queries and 128 keys are hidden, clear or mixed."""
    *leading, queries, keys = shape
    kinds = torch.randint(3, (*leading, -(-queries // 64), -(-keys // 128)))
    kinds = kinds.repeat_interleave(64, -2).repeat_interleave(128, -1)[..., :queries, :keys]
    return (kinds == 1) | ((kinds == 2) & (torch.rand(shape) > 0.99))


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("queries", [1, 150])
def test_the_lists(queries, additive):
    seen = in_patches(2, 1, queries, 1280)
    mask = seen.float().log() if additive else seen
    tensors = PORTABLE.moved(inputs(torch.float16, 150, 1280, batch=2, heads=2)._replace(mask=mask))
    listing = Listing(describe(tensors, Options(), False), 64, 64)
    listing.program.load(CARD, tensors.query.device)(Mask=tensors.mask, Lists=(lists := listing.allocator()))
    blocks = [block.unflatten(1, (20, 64)) for entry in seen[:, 0] for block in entry.split(64)]
    for block, (mixed, clear, *tiles) in zip(blocks, lists.view(-1, 22).tolist(), strict=True):
        is_clear = block.all(2).all(0)
        assert tiles[:mixed] == (block.any(2).any(0) & ~is_clear).nonzero().flatten().tolist()
        assert tiles[::-1][:clear] == is_clear.nonzero().flatten().tolist()


@every_pair(KERNELS)
@pytest.mark.parametrize("shape", [(2, 1, 1, 700), (200, 700), (2, 2, 200, 700)], ids=["keys", "rows", "heads"])
@pytest.mark.sampled("keys-*", "rows-*", "*-cuda-*")
def test_masks_with_hidden_tiles(target, dtype, shape):
    tensors = inputs(dtype, 200, 700, batch=2, heads=2, kv_heads=1)
    check(target, tensors._replace(mask=in_patches(*shape)))
    if target is not HOPPER:  # which needs a mask that is dense along the keys
        check(target, tensors._replace(mask=in_patches(*shape).float().log().to(dtype).mT.contiguous().mT))


@pytest.mark.parametrize("target", [target_param(each) for each in KERNELS])
def test_a_hidden_tile_is_not_read(target):
    tensors = inputs(torch.float16, 70, 600)._replace(mask=(torch.arange(600) // 128) % 2 == 0)
    want = check(target, tensors)
    tensors.value[:, :, ~tensors.mask] = math.nan
    assert torch.equal(target.run(tensors, Options())[0], want.to(DEVICE))
