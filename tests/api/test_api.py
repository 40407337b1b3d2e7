"""The public functions: their arguments, their errors, and torch.compile."""

import inspect
from unittest import mock

import numpy as np
import pytest
import torch
from support.contract import between, for_examples, normal, one_of
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa

import aule_kernels as aule
from aule_kernels.backends.torch import TILES, fused
from aule_kernels.core.problem import Options, Tensors, describe
from aule_kernels.core.steps import NO_LOOP
from aule_kernels.dispatch import trials
from aule_kernels.dispatch.graph import inference_op, ops

Q = torch.zeros(2, 4, 5, 8)


def test_causal_is_the_default():
    query, key, value = normal(3, 1, 2, 9, 8)
    torch.testing.assert_close(aule.flash_attention(query, key, value), torch_sdpa(query, key, value, is_causal=True))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", ">f4"])
def test_numpy_in_and_out(dtype):
    arrays = np.random.default_rng(0).standard_normal((3, 1, 2, 9, 8)).astype(dtype)[..., ::-1, :]
    arrays.flags.writeable = False
    mask = np.arange(9) < 6
    out, lse = aule.flash_attention(*arrays, causal=False, mask=mask, return_lse=True)
    want = torch_sdpa(*torch.from_numpy(arrays.astype("float64")), torch.from_numpy(mask)[None])
    assert (out.dtype, lse.dtype, lse.shape) == (np.dtype(dtype).newbyteorder("="), np.float32, (1, 2, 9))
    np.testing.assert_allclose(out, want, atol=2e-3 if dtype == "float16" else 1e-6)
    np.testing.assert_array_equal(aule.scaled_dot_product_attention(*arrays, mask).dtype, out.dtype)


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(5, 8), (7, 8), (7, 3)], {}),
        ([(2, 5, 8), (2, 7, 8), (2, 7, 8), (2, 5, 7)], {}),
        ([(2, 3, 4, 5, 8), (2, 3, 4, 7, 8), (2, 3, 4, 7, 8), (3, 1, 5, 7)], {"scale": 0.5}),
        ([(2, 4, 5, 8), (1, 1, 7, 8), (1, 1, 7, 8)], {"is_causal": True}),
        ([(1, 1, 5, 8), (2, 4, 7, 8), (2, 4, 7, 8)], {}),
        ([(2, 4, 5, 8), (7, 8), (4, 7, 8)], {}),
        ([(2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8)], {"enable_gqa": True}),
        ([(2, 4, 5, 8), (2, 2, 7, 8), (2, 1, 7, 8)], {"enable_gqa": True}),
        ([(4, 5, 8), (2, 7, 8), (2, 7, 8)], {"enable_gqa": True}),
    ],
    ids=str,
)
def test_sdpa_means_what_torchs_does(shapes, options):
    tensors = [normal(*shape) for shape in shapes]
    with aule.configure(backend="cpu"), aule.record() as report:
        got = aule.scaled_dot_product_attention(*tensors, **options)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        torch.testing.assert_close(got, torch_sdpa(*tensors, **options))
    assert report.calls == {"cpu": 1}


def test_shapes_with_zeros_and_ones_broadcast_as_torchs_do():
    def attend(draw):
        outer = [draw(one_of(0, 1, 2)) for _ in range(draw(between(0, 3)))]
        queries, keys, width = draw(between(0, 2)), draw(between(0, 2)), draw(one_of(0, 3))
        tensors = [
            normal(*[draw(one_of(size, 1)) for size in outer][draw(between(0, len(outer))) :], *last)
            for last in ((queries, 4), (keys, 4), (keys, width))
        ]
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            want = torch_sdpa(*tensors)
        with aule.configure(backend=draw(one_of("cpu", "torch"))):
            torch.testing.assert_close(aule.scaled_dot_product_attention(*tensors), want)

    for_examples(300, attend)


def test_a_new_length_in_every_call_needs_few_decisions_and_report_lines(monkeypatch):
    monkeypatch.setattr(trials, "decide", decide := mock.Mock(wraps=trials.decide))
    query, keys = normal(1, 2, 1, 16), normal(1, 2, 512, 16)
    with aule.record() as report:
        for length in range(257, 512):
            seen = keys[:, :, :length]
            torch.testing.assert_close(
                aule.scaled_dot_product_attention(query, seen, seen), torch_sdpa(query, seen, seen)
            )
    assert (decide.call_count, len(report.shapes)) == (1, 255)
    assert str(report).splitlines()[21].split() == ["235", "x", "in", "235", "rarer", "shapes"]


def test_sdpa_follows_autocast_and_leaves_special_tensors_to_torch():
    tensors = normal(3, 2, 1, 2, 5, 8)
    with torch.autocast("cpu"):
        assert aule.scaled_dot_product_attention(*tensors[:, 0]).dtype == torch.bfloat16
    with aule.record() as report:
        torch.testing.assert_close(torch.vmap(aule.scaled_dot_product_attention)(*tensors), torch_sdpa(*tensors))
        assert aule.scaled_dot_product_attention(*tensors.to("meta")).is_meta
    assert report.calls == {"torch": 2}


def test_dropout_follows_torchs_seed():
    def draw(seed):
        torch.manual_seed(seed)
        return aule.scaled_dot_product_attention(Q, Q, Q + 1, dropout_p=0.5)

    assert torch.equal(draw(1), draw(1))
    assert not torch.equal(draw(1), draw(2))
    assert not aule.flash_attention(Q, Q, Q + 1, dropout_p=1).any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query": Q[0]}, r"query must be \(batch, heads, length, head_dim\), but has shape \(4, 5, 8\)"),
        ({"key": Q.half()}, "key is torch.float16, but must match query's torch.float32"),
        ({"query": Q.long()}, "query must be float16, bfloat16, float32 or float64"),
        ({"value": Q.to("meta")}, "value is on meta, but must be on query's device"),
        ({"key": Q[:1]}, "key has batch 1"),
        ({"key": Q[..., :4]}, "key has head_dim 4"),
        ({"value": Q[:, :, :3]}, "value has length 3"),
        ({"value": Q[:, :2]}, "value has 2 heads"),
        ({"key": Q[:, :3], "value": Q[:, :3]}, "4 heads, which must be a multiple of key's 3"),
        ({"mask": torch.ones(5, 6, dtype=torch.bool)}, r"mask has shape \(5, 6\), which does not broadcast"),
        ({"mask": torch.ones(5, 5, dtype=torch.long)}, "mask must be bool or floating point"),
        ({"key": Q.numpy()}, "must all be torch tensors or all be NumPy arrays"),
        ({"mask": [True]}, "mask must be a torch tensor or a NumPy array, not list"),
        ({"scale": float("nan")}, "scale must be finite"),
        ({"scale": "big"}, "scale must be a number"),
        ({"causal": 0.125}, "causal must be True or False"),
        ({"causal": Q}, "causal must be True or False"),
        ({"window_size": 3.5}, "window_size must be two whole numbers"),
        ({"window_size": 0}, "must be 1 or more, or -1 for no window"),
        ({"window_size": (-2, 0)}, "each side must be 0 or more"),
        ({"softcap": -1}, "softcap must be finite and 0 or more"),
        ({"dropout_p": 2}, "dropout_p must be between 0 and 1"),
        ({"alibi_slopes": torch.ones(3)}, "alibi_slopes has shape"),
        ({"query": Q[:, :, :1].expand(2, 4, 2**29, 8), "causal": False}, "above the limit of 268435456"),
    ],
)
def test_bad_input_names_the_argument(changes, message):
    aule.flash_attention(Q, Q, Q)  # a cached decision must not let it through
    with pytest.raises(aule.AuleError, match=message):
        aule.flash_attention(**{"query": Q, "key": Q, "value": Q} | changes)


def test_sdpa_errors():
    with pytest.raises(aule.AuleError, match="pass enable_gqa=True"):
        aule.scaled_dot_product_attention(Q, Q[:, :2], Q[:, :2])
    with pytest.raises(aule.AuleError, match="must broadcast"):
        aule.scaled_dot_product_attention(Q, *[torch.zeros(3, 4, 5, 8)] * 2)


def test_explain_takes_flash_attentions_arguments():
    assert inspect.signature(aule.explain).parameters == inspect.signature(aule.flash_attention).parameters
    explanation = aule.explain(*[Q.double()] * 3)
    assert (explanation.backend, explanation.kernel) == ("torch", "sdpa")
    assert explanation.reasons.keys() == {"triton", "vulkan", "cpu"}
    assert "cpu: float64 is not supported" in str(explanation)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("training", [False, True])
def test_compiles_to_one_graph(backend, training):
    def model(query, key, value, bias):
        out, lse = aule.flash_attention(query, key, value, mask=bias, softcap=3.0, return_lse=True)
        return (
            aule.scaled_dot_product_attention(out, key, value, enable_gqa=True).transpose(1, 2).flatten(2) * lse.mean()
        )

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for length in (9, 12, 17):
        shapes = [(2, length, 4, 8), (2, length, 2, 8), (2, length, 2, 8)]
        tensors = [*(normal(*shape).transpose(1, 2) for shape in shapes), normal(length, length)]
        tensors = [tensor.requires_grad_(training and (backend == "torch" or tensor.ndim == 4)) for tensor in tensors]
        with aule.configure(backend=backend), aule.record() as report:
            got, want = compiled(*tensors), model(*tensors)
            assert report.calls == {backend: 4}
            torch.testing.assert_close(got, want)
            if leaves := [tensor for tensor in tensors if tensor.requires_grad]:
                torch.testing.assert_close(
                    *(torch.autograd.grad(out.sum(), leaves) for out in (got, want)), atol=1e-4, rtol=1e-4
                )


def test_the_op_is_registered_correctly():
    tensors = [normal(2, 5, 2, 8).transpose(1, 2).requires_grad_() for _ in range(3)]
    torch.library.opcheck(
        torch.ops.aule.attention, (*tensors, *[None] * 5, *Options(return_lse=True), ops.NO_LAYER, True)
    )


def test_the_plain_op_is_registered_correctly():
    tensors = [normal(2, 5, 2, 8).transpose(1, 2) for _ in range(3)]
    torch.library.opcheck(torch.ops.aule.plain_attention, (*tensors, None, 0.5, ops.NO_LAYER))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (1, 2, 0, 3), (2, 1, 0, 3)])
def test_the_plain_op_has_the_strides_and_dtype_that_the_graph_expects(order):
    query = normal(2, 3, 4, 8, dtype=torch.float16).permute(order)
    with aule.configure(backend="torch"):
        out = torch.ops.aule.plain_attention(query, query, query, None, None, ops.NO_LAYER)
    assert out.stride() == inference_op._fake(query, query, query).stride()
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.ops.aule.plain_attention(query, query, query, None, None, ops.NO_LAYER).dtype == torch.float16


def test_install_and_uninstall():
    functional, tensors = torch.nn.functional, normal(3, 1, 2, 5, 8)
    try:
        aule.install(backend="torch")
        aule.install(backend="cpu")
        with aule.record() as report:
            torch.testing.assert_close(functional.scaled_dot_product_attention(*tensors), torch_sdpa(*tensors))
            torch.nn.MultiheadAttention(8, 2)(*tensors[:, 0], need_weights=False)
            aule.uninstall()
            assert functional.scaled_dot_product_attention is torch_sdpa

            aule.install(backend="cpu")
            ours = functional.scaled_dot_product_attention
            functional.scaled_dot_product_attention = theirs = lambda *arguments: ours(*arguments)
            theirs(*tensors)
            aule.uninstall()
            assert functional.scaled_dot_product_attention is theirs
            torch.testing.assert_close(theirs(*tensors), torch_sdpa(*tensors))
        assert report.calls == {"cpu": 3}
    finally:
        aule.uninstall()
        functional.scaled_dot_product_attention = torch_sdpa


def test_random_calls_match_torch():
    def attend(draw):
        batch, heads, queries, keys, width = (draw(between(1, top)) for top in (3, 3, 700, 700, 70))
        query, key, value = (normal(batch, heads, length, width) for length in (queries, keys, keys))
        mask = [None, torch.rand(batch, 1, 1, keys) > 0.5, torch.rand(queries, keys) > 0.5][draw(between(0, 2))]
        options = {"is_causal": mask is None and draw(one_of(False, True)), "scale": draw(one_of(None, 0.01, 2.0))}
        want = torch_sdpa(query.double(), key.double(), value.double(), mask, **options)
        with aule.configure(backend=draw(one_of("cpu", "torch"))):
            got = aule.scaled_dot_product_attention(query, key, value, mask, **options)
        torch.testing.assert_close(got.double(), want, atol=1e-4, rtol=0)

    for_examples(60, attend)


@pytest.mark.parametrize("function", [aule.flash_attention, aule.explain])
def test_causality_must_be_named_when_the_lengths_differ(function):
    query, ramp = torch.zeros(1, 1, 1, 8), torch.arange(5.0).view(1, 1, 5, 1).expand(1, 1, 5, 8)
    with pytest.raises(aule.AuleError, match=r"length 1 and key has 5.*causal=False.*causal=True"):
        function(query, ramp, ramp)
    means = [float(aule.flash_attention(query, ramp, ramp, causal).mean()) for causal in (False, True)]
    assert means == pytest.approx([2, 0])
    assert not aule.flash_attention(ramp, ramp, ramp)[0, 0, 0].any()


@pytest.mark.parametrize("typed", [1, 1.0, "1", "100%", "on", True, 10])
def test_a_max_error_that_reads_as_on_is_refused(typed):
    with pytest.raises(aule.AuleError, match=r"max_error is .* below 1, such as 0\.1"):
        aule.Settings(max_error=typed)


def test_what_a_hosts_layer_demands_wins_over_configure(monkeypatch):
    """The CPU plays a GPU that has no fused kernel."""
    monkeypatch.setattr(fused, "_is_fused", lambda *_: False)
    tensors = torch.randn(3, 1, 1, 9, 8).half()
    with aule.configure(backend="torch", precision="int8", fp32_scores=False), aule.record() as report:
        aule.Host.attention(*tensors, may_quantise=False, fp32_scores=True)
    assert (report.kernels, report.fallbacks) == ({"torch/tiles": 1}, {})
    long = describe(Tensors(*tensors), Options(), False)._replace(device=torch.device("mps"), keys=2**22)
    for upcast, rivals in ((False, 3), (True, 1)):
        assert len(TILES.rivals(long, aule.Settings(fp32_scores=upcast))) == rivals


def test_a_host_that_names_no_step_stays_exact_and_says_why():
    tensors = torch.randn(3, 1, 1, 9, 8)
    with aule.Host(backend="cpu", precision="int8").running() as settings, aule.record() as report:
        aule.Host.attention(*tensors)
    assert (settings.precision, report.fallbacks) == ("exact", {NO_LOOP.reason: 1})
    with aule.Host(backend="cpu").running(), aule.record() as report:
        aule.sageattention.sageattn(*tensors)
    assert "int8 not used" in str(report)
