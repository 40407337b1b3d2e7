"""The fp32 tolerance lets torch's own fused kernels through, and stops tf32."""

import pytest
import torch
from support.contract import (
    FUSED,
    assert_matches_reference,
    between,
    check,
    check_gradients,
    for_examples,
    inputs,
    one_of,
)

from aule_kernels.core.problem import Options, Tensors
from aule_kernels.core.reference import reference_attention


def drawn_call(draw):
    tensors = inputs(torch.float32, draw(between(1, 300)), draw(between(1, 1500)), draw(one_of(8, 40, 64, 128)))
    return tensors._replace(query=tensors.query * draw(one_of(1, 8, 64)))


def test_torchs_fused_kernel_passes(full):
    def attend(draw):
        tensors, causal = drawn_call(draw), draw(one_of(False, True))
        check(FUSED, tensors, causal=causal)
        check_gradients(FUSED, tensors, causal=causal)

    for_examples(200 if full else 30, attend)


def test_tf32_products_fail():
    def to_tf32(tensor):
        return ((tensor.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)

    def attend(draw):
        tensors = inputs(torch.float32, 200, draw(between(2, 1500)), draw(one_of(8, 40, 64, 128)))
        out, _ = reference_attention(Tensors(*map(to_tf32, tensors[:3])), Options())
        with pytest.raises(AssertionError, match="times the limit"):
            assert_matches_reference((out.float(), None), tensors, Options())

    for_examples(30, attend)
