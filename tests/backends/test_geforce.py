"""The kernels with fp16 sums and with 8-bit values, on inputs long enough for their own loops, and their guards."""

import math

import pytest
import torch
from support.contract import (
    CARD,
    GEFORCE,
    GEFORCE_INT8,
    GPU,
    PORTABLE,
    PORTABLE_HELD,
    between,
    check,
    check_gradients,
    every_pair,
    for_examples,
    inputs,
    normal,
    one_of,
    target_param,
    with_dropout,
)

import aule_kernels as aule
from aule_kernels.backends.triton import mode
from aule_kernels.backends.triton.geforce import plan
from aule_kernels.core.problem import Options, Tensors
from aule_kernels.core.reference import reference_attention

exact_kernels, int8_kernels = every_pair(GEFORCE), every_pair(GEFORCE_INT8)


def relative_error(got, tensors, causal=False):
    want = reference_attention(tensors, Options(causal))[0]
    return float((got.cpu() - want).norm() / want.norm())


@exact_kernels
@pytest.mark.parametrize("head_dim", [40, 64, 80, 128])
def test_the_narrow_loop_runs_and_is_as_accurate(target, dtype, head_dim):
    """More than one span of tiles, and a ragged end."""
    tensors = inputs(dtype, 70, 1200, head_dim, heads=2, kv_heads=1)
    tensors = tensors._replace(key=tensors.key + normal(head_dim, dtype=dtype) * 2)  # as real keys have, a large mean
    narrow, wide = check(target, tensors), check(PORTABLE, tensors)
    assert (narrow != wide).float().mean() > 0.05  # where the guard has stepped in, nearly every bit is the same
    assert relative_error(narrow, tensors) < (1.15 if dtype == torch.bfloat16 else 2) * relative_error(wide, tensors)


def huge_hidden_value(tensors, largest):
    tensors.query[..., 0], tensors.key[..., 0] = 4, 0
    tensors.key[:, :, 101, 0], tensors.value[:, :, 101] = -34, min(largest / 8, 2.0**24)  # a weight of 2^-25


def cancelling_products(tensors, largest):
    tensors.query[..., 0], tensors.query[..., -1] = 64, -64
    tensors.key[..., 0] = tensors.key[..., -1] = normal(*tensors.key.shape[:3]) * 100


def in_range(factor, largest):
    return min(max(factor, 8 / largest), largest / 8)


SPOILERS = {
    "a huge value with a tiny weight": huge_hidden_value,
    "products that cancel": cancelling_products,
    "huge values": lambda tensors, largest: tensors.value.mul_(in_range(2.0**100, largest)),
    "tiny values": lambda tensors, largest: tensors.value.mul_(in_range(2.0**-100, largest)),
    "one value beyond the sample": lambda tensors, largest: tensors.value[:, :, 103].fill_(in_range(2.0**30, largest)),
    "one column far above the rest": lambda tensors, largest: tensors.value[..., 3].mul_(4096),
    "values that are nearly all 0": lambda tensors, largest: tensors.value.mul_(torch.arange(400)[:, None] == 7),
    "values with a large mean": lambda tensors, largest: tensors.value.add_(100),
    "huge queries and tiny keys": lambda tensors, largest: (
        tensors.query.mul_(in_range(2.0**30, largest)),
        tensors.key.div_(in_range(2.0**30, largest)),
    ),
    "one huge key": lambda tensors, largest: tensors.key[:, :, 103].fill_(in_range(2.0**20, largest)),
    "keys with a huge mean": lambda tensors, largest: tensors.key[..., 0].fill_(2.0**13),
    "scores at the limit of fp16 sums": lambda tensors, largest: tensors.query.mul_(3),
    "a first key that takes nearly all": lambda tensors, largest: (
        tensors.query[..., 0].fill_(4),
        tensors.key[:, :, 0, 0].fill_(20),
    ),
}


@exact_kernels
@pytest.mark.parametrize("spoiler", SPOILERS)
def test_every_finite_input_stays_right(target, dtype, spoiler):
    tensors = inputs(dtype, 70, 400)
    SPOILERS[spoiler](tensors, torch.finfo(dtype).max)
    check(target, tensors)


@exact_kernels
@pytest.mark.parametrize("hidden", [-math.inf, "lowest", -10000.0, -30.0, 90.0])
def test_biases_of_any_size(target, dtype, hidden):
    mask = normal(70, 400, dtype=dtype)
    mask[:, :150] = mask[5] = torch.finfo(dtype).min if hidden == "lowest" else hidden
    check(target, inputs(dtype, 70, 400)._replace(mask=mask))


@exact_kernels
def test_what_it_refuses_goes_to_the_portable_kernel(target, dtype):
    tensors = inputs(dtype, 20, 200)
    check_gradients(target, tensors)
    check(target, with_dropout(tensors), dropout_p=0.1, softcap=9.0, window_left=50)
    with target.pinned(fp16_sums=False), pytest.raises(aule.AuleError, match="switched off by the fp16_sums setting"):
        aule.flash_attention(*target.moved(tensors)[:3], causal=False)


@pytest.mark.gpu
@pytest.mark.parametrize("target", [] if CARD.is_hopper else [PORTABLE_HELD], ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("head_dim", [80, 128])
def test_the_portable_kernel_with_its_queries_held(target, dtype, head_dim):
    tensors = inputs(dtype, 300, 1100, head_dim, heads=2)
    check(target, tensors, return_lse=True)
    check(target, tensors._replace(query=tensors.query * 64), causal=True)
    check(target, tensors._replace(mask=torch.rand(300, 1100) > 0.3))


@pytest.fixture
def in_int8(monkeypatch):
    monkeypatch.setattr(mode, "MIN_INT8_LENGTH", 1)

    def attend(target, tensors, causal=False):
        with target.pinned(precision="int8"), aule.record() as report:
            moved = target.moved(tensors)
            out = aule.flash_attention(*moved[:3], causal, mask=moved.mask)
        assert report.kernels == {f"triton/{target.kernel.name}+int8": 1}
        return out.cpu()

    return attend


@int8_kernels
@pytest.mark.parametrize("head_dim", [40, 80, 128])
def test_int8_on_shifted_inputs(target, dtype, head_dim, in_int8):
    tensors = inputs(dtype, 70, 530, head_dim, batch=2, heads=2, kv_heads=1)
    columns = torch.logspace(-1, 0, head_dim).to(dtype)
    tensors = tensors._replace(key=tensors.key + 10, value=tensors.value * columns)
    assert 4e-3 < relative_error(in_int8(target, tensors), tensors) < 0.025


@int8_kernels
def test_int8_on_random_calls(target, dtype, in_int8, full):
    def attend(draw):
        queries, keys, kv_heads = draw(between(1, 200)), draw(between(1, 400)), draw(between(1, 2))
        tensors = inputs(dtype, queries, keys, heads=2, kv_heads=kv_heads)
        shape = draw(one_of((keys,), (queries, keys)))
        mask = [None, torch.rand(shape) > 0.3, normal(*shape, dtype=dtype)][draw(between(0, 2))]
        tensors, causal = tensors._replace(mask=mask), draw(one_of(False, True))
        want = reference_attention(tensors, Options(causal))[0]
        assert (in_int8(target, tensors, causal) - want).norm() <= 0.025 * want.norm()

    for_examples(12 if GPU or full else 4, attend)


@int8_kernels
def test_int8_at_the_extremes(target, dtype, in_int8):
    query, key, value = inputs(dtype, 70, 300)[:3]
    ones, outlier = torch.ones_like(key), key.clone()
    outlier[0, 0, 77, 5] = 60000
    for tensors in (Tensors(query * 0, key * 0, ones), Tensors(query, ones, ones), Tensors(query * 999, outlier, ones)):
        torch.testing.assert_close(in_int8(target, tensors), ones[:, :, :70], atol=0.01, rtol=0)
    padded = Tensors(query, key, value, torch.arange(300) >= 200)
    assert relative_error(in_int8(target, padded), padded) < 0.025
    for spoilt in range(3):
        tensors = [each.clone() for each in (query, key, value)]
        tensors[spoilt][0, 0, 7, 3] = math.nan
        assert torch.equal(
            in_int8(target, Tensors(*tensors)).isnan(), reference_attention(Tensors(*tensors), Options())[0].isnan()
        )


@pytest.mark.parametrize("target", [target_param(each) for each in GEFORCE[:1] + GEFORCE_INT8[-1:]])
def test_heads_that_take_turns_in_the_copies_get_the_same_result(target, in_int8, monkeypatch):
    tensors = inputs(torch.bfloat16, 70, 200, 40, batch=3, heads=2, kv_heads=1)
    tensors = tensors._replace(mask=torch.arange(200) < torch.tensor([200, 150, 130]).view(3, 1, 1, 1))
    attend = in_int8 if target in GEFORCE_INT8 else check
    at_once = attend(target, tensors)
    monkeypatch.setattr(plan, "LARGE_OUTPUT", 2**16 * (1 if target in GEFORCE_INT8 else 2))
    groups, head_groups = [], plan.Plan.head_groups
    monkeypatch.setattr(plan.Plan, "head_groups", lambda self: groups.extend(found := head_groups(self)) or found)
    assert torch.equal(attend(target, tensors), at_once)
    assert set(groups) == {range(2), range(2, 3)}


@pytest.mark.gpu
@pytest.mark.parametrize("target", [target_param(each) for each in GEFORCE[:1] + GEFORCE_INT8])
@pytest.mark.parametrize(("heads", "queries", "keys"), [(32, 32768, 32768), (56, 19000, 38000)])
def test_a_large_call_takes_at_most_half_its_output_more(target, heads, queries, keys):
    query, key = (torch.randn(1, heads, length, 128, device="cuda", dtype=torch.bfloat16) for length in (queries, keys))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with target.pinned(precision="int8" if target in GEFORCE_INT8 else "exact"):
        out = aule.scaled_dot_product_attention(query, key, key)
    assert torch.cuda.max_memory_allocated() - before <= 1.5 * out.nbytes
    want = torch.nn.functional.scaled_dot_product_attention(query[:, :, :64], key, key)
    assert ((out[:, :, :64] - want).norm(dim=(2, 3)) < 0.03 * want.norm(dim=(2, 3))).all()
