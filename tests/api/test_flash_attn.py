"""FlashAttention's API: its conventions and its errors."""

import inspect
import math

import pytest
import torch
from support.contract import normal

import aule_kernels as aule
from aule_kernels import flash_attn as fa
from aule_kernels.core.problem import Options, Tensors
from aule_kernels.core.reference import reference_attention

OPTIONS = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic return_attn_probs"
STARTS = torch.tensor([0, 6, 12], dtype=torch.int32)
FORMS = {
    "flash_attn_func": ("q k v", lambda qkv: qkv.unbind(2)),
    "flash_attn_qkvpacked_func": ("qkv", lambda qkv: [qkv]),
    "flash_attn_kvpacked_func": ("q kv", lambda qkv: [qkv[:, :, 0], qkv[:, :, 1:]]),
    "flash_attn_varlen_func": (
        "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k",
        lambda qkv: [*qkv.flatten(0, 1).unbind(1), STARTS, STARTS, 6, 6],
    ),
    "flash_attn_varlen_qkvpacked_func": ("qkv cu_seqlens max_seqlen", lambda qkv: [qkv.flatten(0, 1), STARTS, 6]),
    "flash_attn_varlen_kvpacked_func": (
        "q kv cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k",
        lambda qkv: [qkv.flatten(0, 1)[:, 0], qkv.flatten(0, 1)[:, 1:], STARTS, STARTS, 6, 6],
    ),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_every_form(name, backend):
    function, (leading, arrange) = getattr(fa, name), FORMS[name]
    assert " ".join(inspect.signature(function).parameters).removesuffix(" block_table") == f"{leading} {OPTIONS}"
    qkv, slopes = normal(2, 6, 3, 4, 8).requires_grad_(), torch.rand(2, 4)
    with aule.configure(backend=backend, fallback=False):
        out, lse, _ = function(*arrange(qkv), 0.0, 0.3, False, (3, 1), 2.0, slopes, True, True)
    options = Options(scale=0.3, window_left=3, window_right=1, softcap=2.0, bottom_right=True)
    want, want_lse = reference_attention(Tensors(*qkv.permute(2, 0, 3, 1, 4), slopes=slopes), options, torch.float32)
    want = want.transpose(1, 2)
    if "varlen" in name:
        want, want_lse = want.flatten(0, 1), want_lse.transpose(0, 1).flatten(1)
    torch.testing.assert_close((out, lse), (want, want_lse))
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), qkv) for each in (out, want)))


def test_causality_aligns_bottom_right_and_an_empty_row_has_an_infinite_lse():
    ramp = torch.arange(5.0).view(1, 5, 1, 1).expand(1, 5, 1, 8)
    assert fa.flash_attn_func(ramp[:, :2] * 0, ramp, ramp, causal=True)[0, :, 0, 0].tolist() == [1.5, 2]
    out, lse, _ = fa.flash_attn_func(ramp[:, :2] * 0, ramp[:, 4:], ramp[:, 4:], causal=True, return_attn_probs=True)
    assert (out[0, :, 0, 0].tolist(), lse.flatten().tolist()) == ([0, 4], [math.inf, 0])


@pytest.mark.parametrize(
    ("starts", "message"),
    [
        (STARTS.long(), "cu_seqlens_q must be int32"),
        (STARTS[None], r"must be a tensor of \(sequences \+ 1\)"),
        ([0, 12], "is a list"),
        (STARTS.new_tensor([0, 9, 6, 12]), "must rise from 0 to at most the token count, 12"),
        (STARTS.new_tensor([0, 6, 13]), "must rise from 0 to at most the token count, 12"),
        (STARTS.new_tensor([1, 12]), "must rise from 0"),
    ],
)
def test_wrong_starts(starts, message):
    with pytest.raises(aule.AuleError, match=message):
        fa.flash_attn_varlen_qkvpacked_func(torch.zeros(12, 3, 1, 8), starts, 6)


def test_other_errors():
    tokens = torch.zeros(12, 1, 8)
    with pytest.raises(aule.AuleError, match="block_table"):
        fa.flash_attn_varlen_func(tokens, tokens, tokens, STARTS, STARTS, 6, 6, block_table=STARTS)
    with pytest.raises(aule.AuleError, match="must have as many"):
        fa.flash_attn_varlen_func(tokens, tokens, tokens, STARTS, STARTS[::2], 6, 6)
    with pytest.raises(aule.AuleError, match="qkv must have size 3 before its heads"):
        fa.flash_attn_qkvpacked_func(torch.zeros(1, 4, 2, 1, 8))
