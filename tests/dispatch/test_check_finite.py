"""`check_finite` mends what attention spoilt, and says so when the cause lies before it."""

import math

import pytest
import torch
from support.contract import assert_matches_reference, inputs, normal
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa

import aule_kernels as aule
from aule_kernels.backends import cpu
from aule_kernels.core.problem import Options


def overflowing_attention(query, key, value, mask):
    """The classic cause of a black picture: fp16 scores."""
    return (query @ key.mT / 8).softmax(-1) @ value


def test_a_hosts_overflow_is_recomputed_and_named(caplog):
    mild = inputs(torch.float16, 20, 30)
    large = mild._replace(query=mild.query * 100, key=mild.key * 100)
    with aule.configure(cpu=False):
        assert aule.Host.attention(*large[:3], replaced=overflowing_attention).isnan().any()
    with aule.configure(cpu=False, check_finite=True), aule.record() as report:
        outs = [aule.Host.attention(*each[:3], replaced=overflowing_attention) for each in (mild, mild, large, large)]
    assert_matches_reference((outs[2], None), large, Options())
    assert report.kernels == {"host/replaced": 2, "torch/tiles": 2}
    finding = (
        "call 3: host/replaced gave NaN or infinity (batch 1, 1 heads of 64, 20 x 30, float16). "
        "Its inputs were finite, so this attention is the cause. Recomputed in fp32, it is finite."
    )
    assert report.non_finite == {finding: 2}
    assert finding in str(report)
    assert [record.levelname for record in caplog.records] == ["WARNING"]


@pytest.mark.parametrize("name", ["query", "key", "value", "mask"])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_inputs_that_were_already_non_finite_are_named_and_not_hidden(name, bad):
    tensors = inputs(torch.float32, 20, 30)._replace(mask=torch.zeros(1, 1, 20, 30))
    tensors.mask[..., 9] = -math.inf
    getattr(tensors, name)[0, 0, 3, 5] = bad
    with aule.configure(check_finite=True), aule.record() as report:
        out = aule.flash_attention(*tensors[:3], False, mask=tensors.mask)
    (finding,) = report.non_finite
    assert f"already non-finite ({name}), so the cause lies before it. In fp32 it is still not finite" in finding
    assert not out.isfinite().all()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_recomputed_call_has_the_right_gradients(compiled, monkeypatch):
    forward = cpu.forward
    monkeypatch.setattr(cpu, "forward", lambda *call: tuple(each * math.nan for each in forward(*call)))
    leaves = normal(3, 1, 2, 9, 8).requires_grad_()
    attend = torch.compile(aule.flash_attention, fullgraph=True, backend="aot_eager", disable=not compiled)
    with aule.configure(check_finite=True):
        outs = attend(*leaves), torch_sdpa(*leaves, is_causal=True)
    torch.testing.assert_close(*outs)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), leaves) for out in outs))


def test_a_finite_result_is_untouched():
    tensors = normal(3, 1, 2, 9, 8)
    with aule.configure(backend="cpu", check_finite=True), aule.record() as report:
        checked = aule.flash_attention(*tensors)
        aule.flash_attention(*tensors[..., :0, :])
    with aule.configure(backend="cpu"):
        assert torch.equal(checked, aule.flash_attention(*tensors))
    assert (report.calls, report.non_finite) == ({"cpu": 1}, {})
