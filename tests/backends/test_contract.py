"""Inputs that break attention kernels, on every kernel in every dtype that it declares."""

import math

import pytest
import torch
from hypothesis.strategies import permutations
from support.contract import (
    between,
    check,
    every_target_and_dtype,
    for_examples,
    inputs,
    normal,
    one_of,
)

from aule_kernels.core.problem import Options, Tensors
from aule_kernels.core.reference import reference_attention
from aule_kernels.core.tolerance import largest_error, rounding_step

pytestmark = every_target_and_dtype


def ramp(dtype, keys, queries=1, head_dim=64):
    """Q = K = 0 and V[j] = j."""
    value = torch.arange(keys, dtype=dtype).view(1, 1, keys, 1).repeat(1, 1, 1, head_dim)
    return Tensors(torch.zeros(1, 1, queries, head_dim, dtype=dtype), torch.zeros_like(value), value)


def expect(target, tensors, rows, **options):
    out, _ = target.run(tensors, Options(**options))
    want = torch.as_tensor(rows, dtype=torch.float64).view(-1, 1).expand(out.shape)
    assert out.dtype == tensors.query.dtype
    # A sum of n equal fp32 terms drifts by up to n / 4 rounding steps, in any matrix product.
    steps = max(tensors.key.shape[2] / 4, 4) if out.dtype == torch.float32 else 1
    assert largest_error(out, want) <= rounding_step(want, out.dtype) * steps


@pytest.mark.parametrize("keys", [2, 300])
def test_products_beyond_the_range_of_fp16(target, dtype, keys):
    query, key, value, *_ = ramp(dtype, keys)
    value[:] = torch.arange(keys)[:, None] % 2
    for size, scale in ((100, None), (5120, 0.11), (7168, 0.13), (28672, 0.11)):  # sums that fp32 holds exactly
        expect(target, Tensors(query + size, key + size, value), 0.5, scale=scale)


def test_sums_beyond_the_range_of_fp16(target, dtype):
    large = 1000 if dtype == torch.float16 else 131072
    tensors = ramp(dtype, 128)
    expect(target, tensors._replace(value=torch.full_like(tensors.value, large)), large)


def test_constant_keys_and_values(target, dtype):
    ones = torch.ones(1, 1, 512, 64, dtype=dtype)
    expect(target, Tensors(normal(1, 1, 5, 64, dtype=dtype), ones, ones * 0.001), float(ones[0, 0, 0, 0] * 0.001))


@pytest.mark.parametrize("additive", [False, True])
def test_a_row_with_every_key_masked(target, dtype, additive):
    mask = torch.tensor([[True], [False], [True]]).repeat(1, 201)
    mask = torch.where(mask, 0, -math.inf).to(dtype) if additive else mask
    expect(target, ramp(dtype, 201, 3)._replace(mask=mask), [100, 0, 100])
    expect(target, ramp(dtype, 201, 3)._replace(mask=mask[1]), 0)


def test_only_the_last_key_allowed(target, dtype):
    expect(target, ramp(dtype, 257)._replace(mask=torch.arange(257) == 256), 256)


def test_a_mask_of_the_lowest_finite_value(target, dtype):
    expect(target, ramp(dtype, 4)._replace(mask=torch.full((4,), torch.finfo(dtype).min, dtype=dtype)), 1.5)


@pytest.mark.parametrize("where", [0, 300, 699])
@pytest.mark.parametrize("height", [2, 12, 400])
def test_one_score_far_above_the_rest(target, dtype, where, height):
    tensors = inputs(dtype, 70, 700)
    tensors.query[..., 0] = 8
    tensors.key[:, :, where, 0] = height * 4
    check(target, tensors)


@pytest.mark.parametrize("height", [16, 30, 40, 72, 83])
@pytest.mark.sampled("*-triton-*", "*-scalar-*", "16-*", "*-numpy-*", "*-torch-*")
def test_a_last_score_just_above_a_high_one(target, dtype, height):
    """The high one nears the end of exp's range from the first tile, and the last one passes it."""
    query, key, value = inputs(dtype, 140, 700, 128)[:3]
    query, key = torch.zeros_like(query), torch.zeros_like(key)
    query[..., 0], key[:, :, 300, 0], key[:, :, 699, 0] = 1, height, height + 5
    value[:, :, 699] /= 256  # which magnifies any error in the other's weight
    check(target, Tensors(query, key, value), scale=1.0)


def test_large_values_under_a_late_high_score(target, dtype):
    tensors = inputs(dtype, 70, 700)
    tensors.query[..., 0], tensors.key[:, :, 300, 0] = 8, 70
    check(target, tensors._replace(value=tensors.value * (2**10 if dtype == torch.float16 else 2.0**40)))


def test_all_scores_hugely_negative(target, dtype):
    tensors = inputs(dtype, 70, 700)
    tensors.query[..., 0], tensors.key[..., 0] = 100, -100
    check(target, tensors)


@pytest.mark.parametrize("direction", [1, -1])
def test_scores_that_keep_rising(target, dtype, direction):
    tensors = inputs(dtype, 70, 900)
    tensors.query[..., 0], tensors.key[..., 0] = 8 * direction, torch.arange(900) / 8
    check(target, tensors)


@pytest.mark.parametrize("sharpness", [8, 64])
def test_sharp_inputs(target, dtype, sharpness):
    tensors = inputs(dtype, 130, 1100, heads=2)
    check(target, tensors._replace(query=tensors.query * sharpness))


def test_a_bool_mask_is_not_a_prefix(target, dtype):
    expect(target, ramp(dtype, 4)._replace(mask=torch.tensor([False, True, False, True])), 2)


def test_an_additive_mask_is_not_a_bool_one(target, dtype):
    mask = torch.tensor([0, 1, 0, 1], dtype=dtype)
    expect(target, ramp(dtype, 4)._replace(mask=mask), (2 + 4 * math.e) / (2 + 2 * math.e))


def test_a_mask_broadcast_with_stride_zero(target, dtype):
    mask = torch.ones(1, dtype=torch.bool, device=target.device).expand(2, 2, 33, 77)
    check(target, inputs(dtype, 33, 77, batch=2, heads=2)._replace(mask=mask))


@pytest.mark.parametrize("shape", [(400,), (150, 400), (2, 1, 1, 400), (1, 2, 150, 400), (2, 2, 150, 400), (150, 1)])
@pytest.mark.parametrize("additive", [False, True])
def test_masks_that_broadcast(target, dtype, shape, additive):
    mask = torch.rand(shape) > 0.3
    mask[..., 128:256], mask[..., 256:384] = False, True  # whole tiles hidden, and whole tiles clear
    if additive:
        mask = torch.where(mask, torch.randn(shape) * (torch.arange(shape[-1]) < 200), -math.inf).to(dtype)
    tensors = inputs(dtype, 150, 400, batch=2, heads=2)._replace(mask=mask)
    check(target, tensors)


def test_a_mask_with_causality_in_another_dtype(target, dtype):
    tensors = inputs(dtype, 90, 140)._replace(mask=normal(140, 90).T)
    check(target, tensors, causal=True)


@pytest.mark.parametrize("head_dim", [40, 64, 128, 256])
def test_nothing_is_read_past_the_last_key(target, dtype, head_dim):
    query, key, value, *_ = ramp(dtype, 77, head_dim=head_dim)
    buffers = torch.full((2, 1, 1, 512, head_dim + 8), math.nan, dtype=dtype, device=target.device)
    buffers[..., :77, :head_dim] = torch.stack([key, value])
    expect(target, Tensors(query, *buffers[..., :77, :head_dim]), 38)


@pytest.mark.parametrize("head_dim", [1, 6, 40, 63, 80, 120, 160, 256, 512])
def test_head_sizes(target, dtype, head_dim):
    check(target, inputs(dtype, 67, 131, head_dim, heads=2))


@pytest.mark.parametrize(("head_dim", "value_dim"), [(64, 24), (40, 128)])
def test_values_of_another_width(target, dtype, head_dim, value_dim):
    check(target, inputs(dtype, 67, 131, head_dim, value_dim=value_dim))


@pytest.mark.parametrize("view", ["contiguous", "fused", "permuted", "expanded", "unaligned", "every other"])
def test_views(target, dtype, view):
    def fresh(*shape):
        return normal(*shape, dtype=dtype).to(target.device)

    views = {
        "contiguous": lambda: fresh(3, 2, 2, 70, 64),
        "fused": lambda: fresh(2, 70, 3, 2, 64).permute(2, 0, 3, 1, 4),
        "permuted": lambda: fresh(3, 64, 70, 2, 2).permute(0, 4, 3, 2, 1),
        "expanded": lambda: fresh(3, 1, 1, 70, 64).expand(3, 2, 2, 70, 64),
        "unaligned": lambda: fresh(3, 2, 2, 70, 67)[..., 1:65],
        "every other": lambda: fresh(3, 2, 2, 140, 128)[..., ::2, ::2],
    }
    check(target, Tensors(*views[view]()))


def test_offsets_beyond_32_bits(target, dtype):
    query, key, value, *_ = ramp(dtype, 3)
    # Only three rows of it are ever touched, so on the CPU it takes no real memory.
    spread = torch.empty(2**31 + 64, dtype=dtype, device=target.device).as_strided((1, 1, 3, 64), (0, 0, 2**30, 1))
    expect(target, Tensors(query, key, spread.copy_(value)), 1)


@pytest.mark.sampled("*-float32", "*matrix*")
def test_more_heads_than_a_grid_axis_holds(target, dtype):
    # The interpreter takes a Python call for each thread block, and has no such limit.
    batch, heads = (3, 7) if target.slow and target.backend == "triton" else (260, 256)
    check(target, inputs(dtype, 2, 3, 8, batch=batch, heads=heads))


@pytest.mark.parametrize(("batch", "queries", "keys"), [(1, 3, 0), (1, 0, 3), (0, 3, 3)])
def test_empty_inputs(target, dtype, batch, queries, keys):
    out, _ = target.run(inputs(dtype, queries, keys, batch=batch), Options())
    assert torch.equal(out.cpu(), torch.zeros(batch, 1, queries, 64, dtype=dtype))


def test_causal_alignment(target, dtype):
    expect(target, ramp(dtype, 5, 2), [0, 0.5], causal=True)
    expect(target, ramp(dtype, 5, 2), [1.5, 2], causal=True, bottom_right=True)


@pytest.mark.parametrize(("queries", "keys"), [(450, 450), (140, 530), (530, 140)])
@pytest.mark.parametrize("bottom_right", [False, True])
def test_causal_over_many_tiles(target, dtype, queries, keys, bottom_right):
    tensors = inputs(dtype, queries, keys)
    check(target, tensors, causal=True, bottom_right=bottom_right)


def test_grouped_heads(target, dtype):
    value = torch.arange(2, dtype=dtype).view(1, 2, 1, 1).repeat(1, 1, 3, 64)
    out, _ = target.run(Tensors(torch.zeros(1, 4, 1, 64, dtype=dtype), torch.zeros_like(value), value), Options())
    assert out[0, :, 0, 0].tolist() == [0, 0, 1, 1]
    check(target, inputs(dtype, 40, 150, batch=2, heads=3, kv_heads=1))


@pytest.mark.parametrize("scale", [1.0, 0.0, -1.0])
def test_scale(target, dtype, scale):
    tensors = ramp(dtype, 2)
    tensors.query[..., 0] = tensors.key[:, :, 1, 0] = 1
    expect(target, tensors, 1 / (1 + math.exp(-scale)), scale=scale)
    check(target, inputs(dtype, 200, 300), scale=scale / 4, causal=True)


def test_one_dominant_key_in_every_position(target, dtype):
    tensors = ramp(dtype, 200, 200, head_dim=64)
    codes = torch.nn.functional.normalize(torch.randn(200, 64), dim=1) * 48
    expect(target, tensors._replace(query=codes.to(dtype)[None, None], key=codes.to(dtype)[None, None]), range(200))


def test_the_log_sum_exp(target, dtype):
    mask = torch.rand(90, 300) > 0.5
    mask[7] = False
    for tensors in (plain := inputs(dtype, 90, 300, batch=2, heads=2), plain._replace(mask=mask)):
        check(target, tensors, return_lse=True)


def test_a_nan_is_not_hidden(target, dtype):
    tensors = inputs(dtype, 4, 400)
    tensors.key[0, 0, 150, 3] = math.nan
    assert target.run(tensors, Options())[0].isnan().all()


@pytest.mark.parametrize("head_dim", [40, 128])
def test_absolute_error_on_normal_inputs(target, dtype, head_dim):
    tensors = inputs(dtype, 200, 1100, head_dim, heads=2)
    bound = {torch.float32: 1e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}[dtype]
    error = largest_error(check(target, tensors), reference_attention(tensors, Options())[0])
    assert error < bound or (target.fused and dtype == torch.float32)  # that figure is for our own kernels


def test_random_calls(target, dtype, full):
    def view(draw, *shape):
        """Any order of the outer dimensions, cut out of a larger buffer."""
        order, margin, step = [*draw(permutations(range(3))), 3], draw(one_of(0, 0, 8, 3)), draw(one_of(1, 1, 1, 2))
        buffer = normal(*(shape[axis] * step + margin for axis in order), dtype=dtype).to(target.device)
        return buffer.permute(*map(order.index, range(4)))[(slice(margin, None, step),) * 4]

    def attend(draw):
        batch, kv_heads, group = (draw(between(1, 2)) for _ in range(3))
        queries, keys = (draw(one_of(1) | between(2, 70) | between(71, 300)) for _ in range(2))
        width, heads = 64 if target.slow else draw(one_of(24, 64, 128)), kv_heads * group
        shape = [draw(one_of(1, size)) for size in (batch, heads, queries, keys)][draw(between(0, 3)) :]
        mask = [None, torch.rand(shape) > 0.3, normal(*shape, dtype=dtype)][draw(between(0, 2))]
        sizes = ((heads, queries), (kv_heads, keys), (kv_heads, keys))
        tensors = Tensors(*(view(draw, batch, *size, width) for size in sizes), mask)
        check(target, tensors, causal=draw(one_of(False, False, True)), scale=draw(one_of(None, 0.01, 0.5, -0.2)))

    for_examples(40 if full and not target.slow else 6, attend)


def test_the_gradient_of_a_sum(target, dtype):
    tensors = Tensors(*(t.to(target.device).requires_grad_() for t in ramp(dtype, 4, 4)[:3]))
    target.run(tensors, Options())[0].sum().backward()
    assert torch.equal(tensors.value.grad, torch.ones_like(tensors.value))
