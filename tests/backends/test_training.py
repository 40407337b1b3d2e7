"""Gradients, and the options beyond masks, on every kernel."""

import itertools

import pytest
import torch
from support.contract import (
    GEFORCE,
    TARGETS,
    between,
    check,
    check_gradients,
    every_pair,
    for_examples,
    inputs,
    normal,
    one_of,
    with_dropout,
)

from aule_kernels.core.problem import Options
from aule_kernels.core.tolerance import rounding_step

# The GeForce kernels refuse all of this, and hand it to the portable one. test_geforce.py holds them to that.
pytestmark = every_pair([target for target in TARGETS if target not in GEFORCE])


def packed(tensors, query_lengths, key_lengths):
    starts = [
        torch.tensor([0, *itertools.accumulate(each)], dtype=torch.int32) for each in (query_lengths, key_lengths)
    ]
    return tensors._replace(query_starts=starts[0], key_starts=starts[1])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("head_dim", [40, 128])
def test_gradients(target, dtype, causal, head_dim):
    tensors = inputs(dtype, 210, 270, head_dim, heads=2, kv_heads=1)
    check_gradients(target, tensors, causal=causal)


def test_gradients_of_wide_and_unequal_heads(target, dtype):
    check_gradients(target, inputs(dtype, 70, 90, 256, value_dim=160))


@pytest.mark.parametrize("kind", ["bool", "padding", "lowest", "learned"])
def test_gradients_under_a_mask(target, dtype, kind):
    allowed = torch.rand(2, 1, 80, 150) > 0.4
    allowed[0, 0, 3] = False
    mask = {
        "bool": allowed,
        "padding": allowed[:, :, :1],
        "lowest": torch.where(allowed, 0, -30000 if dtype == torch.float16 else torch.finfo(dtype).min).to(dtype),
        "learned": normal(2, 80, 150, dtype=dtype).requires_grad_(),
    }[kind]
    check_gradients(target, inputs(dtype, 80, 150, batch=2, heads=2)._replace(mask=mask))


@pytest.mark.parametrize("scale", [0.0, -0.2, 1.0])
def test_gradients_at_any_scale(target, dtype, scale):
    check_gradients(target, inputs(dtype, 70, 140), scale=scale, causal=True)


@pytest.mark.parametrize(("queries", "keys"), [(70, 140), (70, 192), (1, 128)])
def test_rows_past_the_end_get_no_weight_under_very_low_scores(target, dtype, queries, keys):
    """They read as 0, and so would score far above every real one. cuDNN gives NaN on the last two."""
    tensors = inputs(dtype, queries, keys)
    tensors.query[..., 0], tensors.key[..., 0] = 32, -32
    check_gradients(target, tensors)


@pytest.mark.parametrize("queries", [1, 2, 3])
def test_a_few_queries_under_large_scores(target, dtype, queries):
    tensors = inputs(dtype, queries, 128)
    tensors.query[..., 0], tensors.key[..., 0] = 32, -32
    check(target, tensors)
    check_gradients(target, tensors)


@pytest.mark.sampled("triton-*", "vulkan-scalar-*", "cpu-*", "torch-*")
def test_one_query_with_every_option(target, dtype):
    tensors = inputs(dtype, 1, 300, 40, batch=2, heads=4, kv_heads=2, value_dim=24)
    tensors = with_dropout(tensors)._replace(mask=torch.rand(300) > 0.3, slopes=torch.rand(4) / 8)
    options = {"bottom_right": True, "window_left": 200, "softcap": 4.0, "dropout_p": 0.2, "return_lse": True}
    check_gradients(target, tensors, **options)
    check(target, inputs(dtype, 1, 150, 320))


def test_output_gradients_in_any_layout(target, dtype):
    """Flux's two kinds of block differ so. cuDNN reads them all with the strides of the first."""
    tensors = inputs(dtype, 75, 75, batch=2, heads=2)
    wide = normal(2, 75, 5, 64, dtype=dtype).to(target.device)[:, :, :2].transpose(1, 2)
    for out_grad in (wide.contiguous(), wide, wide.clone(), wide[:1, :1, :1].expand_as(wide)):
        check_gradients(target, tensors, out_grad)


def test_gradients_through_the_log_sum_exp(target, dtype):
    check_gradients(target, inputs(dtype, 80, 150), return_lse=True)


@pytest.mark.parametrize("window", [(0, 0), (70, 0), (150, 20), (-1, 9), (9, -1)])
@pytest.mark.parametrize("bottom_right", [False, True])
def test_windows(target, dtype, window, bottom_right):
    options = {"window_left": window[0], "window_right": window[1], "bottom_right": bottom_right}
    check_gradients(target, inputs(dtype, 330, 290), **options)


def test_softcap_and_alibi(target, dtype):
    tensors = inputs(dtype, 90, 140, batch=2, heads=2)
    check_gradients(target, tensors, softcap=1.5)
    check_gradients(target, tensors._replace(slopes=torch.rand(2, 2) / 8), softcap=50.0)


def test_dropout_is_the_same_in_both_passes(target, dtype):
    """With V = I the output is the dropped weights, and so is the gradient of V, transposed."""
    tensors = with_dropout(target.moved(inputs(dtype, 64, 64, heads=2)))
    identity = torch.eye(64, dtype=dtype, device=target.device).repeat(1, 2, 1, 1)
    value = identity.clone().requires_grad_()
    out, _ = target.run(tensors._replace(value=value), Options(dropout_p=0.3))
    out.backward(identity)
    assert torch.equal(out == 0, value.grad.mT == 0)
    assert 0.27 < float((out == 0).float().mean()) < 0.33


def test_the_outputs_rounding_does_not_add_up_in_a_key_gradient(target, dtype):
    """A lone key's true gradient is 0. Without a correction, 700 queries leave it at five 16-bit rounding steps."""
    tensors = with_dropout(target.moved(inputs(dtype, 700, 1, 40)))
    out, _ = target.run(tensors._replace(key=tensors.key.requires_grad_()), Options(dropout_p=0.2))
    out.backward(torch.randn_like(out))
    assert tensors.key.grad.abs().max() < rounding_step(out, torch.float16) / 10


@pytest.mark.parametrize("dropout_p", [0.0, 0.1, 0.2])
def test_gradients_with_one_key(target, dtype, dropout_p):
    """Those of query and key are exactly 0, so any rounding shows, and adds up in the key's."""
    tensors = inputs(dtype, 700, 1, 40)
    check_gradients(target, with_dropout(tensors) if dropout_p else tensors, dropout_p=dropout_p)


@pytest.mark.parametrize("cause", ["mask", "scores"])
def test_gradients_when_one_key_fills_each_row(target, dtype, cause):
    tensors = inputs(dtype, 300, 300)
    if cause == "mask":
        tensors = tensors._replace(mask=torch.arange(300) == 200)
    else:
        key = torch.nn.functional.normalize(tensors.key.float(), dim=3).mul(8).to(dtype)
        tensors = tensors._replace(query=key * 4, key=key)
    check_gradients(target, tensors)


def test_causal_gradients_over_more_heads_than_a_band(target, dtype):
    check_gradients(target, inputs(dtype, 70, 70, 16, batch=3, heads=3), causal=True)


def test_packed_sequences_with_empty_ones(target, dtype):
    query_lengths, key_lengths = [0, 130, 1, 5, 0, 64], [3, 200, 1, 0, 0, 64]
    tensors = packed(inputs(dtype, sum(query_lengths), sum(key_lengths), heads=2), query_lengths, key_lengths)
    check(target, tensors, bottom_right=True, return_lse=True)
    check_gradients(target, tensors, bottom_right=True, causal=True)


def test_tokens_after_the_last_sequence_get_zeros(target, dtype):
    tensors = packed(inputs(dtype, 150, 170, heads=2), [40, 0, 70], [90, 5, 30])
    check_gradients(target, tensors, causal=True, bottom_right=True)
    out = check(target, tensors, return_lse=True)
    assert not out[:, :, 110:].any()


def test_a_window_that_leaves_whole_blocks_of_queries_no_keys(target, dtype):
    for bottom_right in (False, True):
        check(target, inputs(dtype, 1024, 77, 16), window_left=8, window_right=8, bottom_right=bottom_right)


def test_random_combinations(target, dtype, full):
    def train(draw):
        kv_heads, group, entries = draw(between(1, 2)), draw(between(1, 2)), draw(between(1, 3))
        lengths = [[draw(between(2, 150) | one_of(0, 1)) for _ in range(entries)] for _ in range(2)]
        is_packed = draw(one_of(False, True))
        # Packed, these are the tokens after the last sequence. Otherwise they make the call lopsided.
        spare = [draw(one_of(0, 0, 7, 140 if target.slow else 700)) for _ in range(2)]
        queries, keys = (
            (sum(own) if is_packed else max(own) + 1) + more for own, more in zip(lengths, spare, strict=True)
        )
        shape = {"batch": 1 if is_packed else entries, "heads": kv_heads * group, "kv_heads": kv_heads}
        tensors = inputs(dtype, queries, keys, draw(one_of(16, 40)), **shape)
        options = {
            "causal": draw(one_of(False, True)),
            "window_left": draw(one_of(-1) | between(0, 80)),
            "window_right": draw(one_of(-1, -1, 0, 30)),
            "softcap": draw(one_of(0.0, 4.0)),
            "dropout_p": draw(one_of(0.0, 0.2)),
            "bottom_right": is_packed or draw(one_of(False, True)),
        }
        tensors = packed(tensors, *lengths) if is_packed else tensors
        tensors = with_dropout(tensors) if options["dropout_p"] else tensors
        slopes = torch.rand(kv_heads * group) / 8 if draw(one_of(False, True)) else None
        check_gradients(target, tensors._replace(slopes=slopes), **options)

    for_examples(12 if full and target.backend != "triton" else 4, train)
