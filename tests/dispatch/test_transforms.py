"""What torch can do around a call. Each gives plain attention's value or a named refusal, by every entry point."""

import io
import math
from types import SimpleNamespace

import onnx
import pytest
import torch
from diffusers.hooks import LayerSkipConfig, apply_layer_skip
from diffusers.models.attention_processor import Attention
from support.contract import DEVICE, normal
from support.families import FAMILIES, run
from torch.autograd import forward_ad
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import aule_kernels as aule
from aule_kernels.core.settings import NO_LAYER
from aule_kernels.dispatch import routing
from aule_kernels.flash_attn import flash_attn_func
from aule_kernels.integrations import transformers


def plain(query, key, value):
    return (query @ key.mT / math.sqrt(query.shape[-1])).softmax(-1) @ value


def through_transformers(*tensors):
    return transformers._attention(NO_LAYER, SimpleNamespace(is_causal=False), *tensors, None)[0].transpose(1, 2)


ENTRY_POINTS = {
    "flash_attention": lambda *tensors: aule.flash_attention(*tensors, causal=False),
    "sdpa": aule.scaled_dot_product_attention,
    "install": lambda *tensors: functional.scaled_dot_product_attention(*tensors),
    "flash_attn": lambda *tensors: flash_attn_func(*(each.transpose(1, 2) for each in tensors)).transpose(1, 2),
    "host": lambda *tensors: aule.Host.attention(*tensors, replaced=lambda q, k, v, mask: plain(q, k, v)),
    "transformers": through_transformers,
}
every_entry_point = pytest.mark.parametrize("attend", ENTRY_POINTS.values(), ids=ENTRY_POINTS)
TRAINING_BACKENDS = ["triton", "cpu", "torch"]


@pytest.fixture(autouse=True)
def installed():
    aule.install()
    yield
    aule.uninstall()
    torch.compiler.reset()


def operands(backend="cpu"):
    return normal(4, 1, 2, 6, 8).to("cpu" if backend == "cpu" else DEVICE)


def dual_tangent(function, point, direction):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(point, direction))).tangent


TRANSFORMS = {
    "dual tensors": dual_tangent,
    "jvp": lambda function, point, direction: torch.func.jvp(function, (point,), (direction,))[1],
    "grad": lambda function, point, _: torch.func.grad(lambda x: function(x).square().sum())(point),
    "hessian": lambda function, point, _: torch.func.hessian(lambda x: function(x).square().sum())(point),
    "vmap": lambda function, *points: torch.vmap(function)(torch.stack(points)),
    "functionalize": lambda function, point, _: torch.func.functionalize(function)(point),
}


@every_entry_point
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("backend", ["triton", "vulkan", "cpu", "torch"])
def test_transforms(attend, transform, backend):
    query, key, value, direction = operands(backend)
    # torch's fused kernels refuse some of these themselves.
    with aule.configure(backend=backend), aule.record() as report, sdpa_kernel(SDPBackend.MATH):
        got = TRANSFORMS[transform](lambda x: x + attend(x, key, value), query, direction)
    assert_close(got, TRANSFORMS[transform](lambda x: x + plain(x, key, value), query, direction), atol=1e-4, rtol=1e-4)
    assert report.calls.keys() <= {"torch", "host"}
    assert any("transform" in reason or "forward-mode" in reason for reason in report.fallbacks)


@every_entry_point
@pytest.mark.parametrize("transform", ["grad", "jvp"])
def test_compiled_transforms(attend, transform):
    query, key, value, direction = map(torch.clone, operands())  # torch cannot compile a jvp over views

    def derivative(attend):
        return lambda point: TRANSFORMS[transform](lambda x: x + attend(x, key, value), point, direction)

    with sdpa_kernel(SDPBackend.MATH):
        got = torch.compile(derivative(attend), backend="aot_eager")(query)
    assert_close(got, derivative(plain)(query), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("backend", TRAINING_BACKENDS)
@pytest.mark.parametrize("traced", [False, True])
def test_second_derivatives_are_refused_even_where_autograd_would_prune_them(backend, traced):
    query, _, _, direction = operands(backend)

    def block(x):
        with FlopCounterMode(display=False) if traced else torch.enable_grad():
            return x + aule.flash_attention(x, x, x, softcap=9.0)

    def gradient_penalty():
        weight, point = torch.eye(8, device=query.device, requires_grad=True), query.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(block(point @ weight).sum(), point, create_graph=True)
        gradient.square().sum().backward()

    for twice in (gradient_penalty, lambda: torch.autograd.functional.jvp(block, query, direction)):
        with aule.configure(backend=backend), pytest.raises(aule.AuleError, match="cannot differentiate twice"):
            twice()


@pytest.mark.parametrize("backend", TRAINING_BACKENDS)
def test_batched_gradients(backend):
    query, key, value, _ = operands(backend)

    def jacobian(attend):
        return torch.autograd.functional.jacobian(lambda x: attend(x, key, value).sum(-1), query, vectorize=True)

    with aule.configure(backend=backend, fallback=False):
        assert_close(
            jacobian(lambda *tensors: aule.flash_attention(*tensors, False, return_lse=True)[0]), jacobian(plain)
        )
    assert routing._failures == {}


@pytest.mark.parametrize("backend", ["torch", "auto"])
@pytest.mark.parametrize("masked", [False, True])
def test_compiled_training_gets_the_kernel_that_eager_training_does(backend, masked):
    leaves = normal(3, 2, 2, 64, 16).to(DEVICE).requires_grad_()
    mask = (torch.rand(64, 64) > 0.3).to(DEVICE) if masked else None
    found = []

    def attend(tensors):
        return aule.scaled_dot_product_attention(tensors[0], tensors[1], tensors[2], mask)

    for each in (torch.compile(attend, backend="aot_eager", fullgraph=True), attend):
        with aule.configure(backend=backend, triton=False), aule.record() as report:
            out = each(leaves)
        # Under other settings, as on autograd's own thread, the backward pass must still fit the forward one.
        with aule.configure(backend="cpu" if DEVICE == "cpu" else "triton"):
            found.append((report.kernels, torch.autograd.grad(out.square().sum(), leaves)))
    assert found[0][0] == found[1][0]
    assert backend == "auto" or found[0][0] == {"torch/sdpa": 1}
    assert_close(found[0][1], found[1][1], atol=1e-4, rtol=1e-4)
    assert routing._failures == {}


@pytest.mark.parametrize(("bias", "rows"), [(causal_lower_right, [1.5, 2.0]), (causal_upper_left, [0.0, 0.5])])
def test_torchs_causal_biases_survive_install(bias, rows):
    value = torch.arange(5.0)[:, None].expand(1, 1, 5, 4)
    for attend in (functional.scaled_dot_product_attention, aule.scaled_dot_product_attention):
        out = attend(torch.zeros(1, 1, 2, 4), torch.zeros(1, 1, 5, 4), value, bias(2, 5))
        assert out.as_subclass(torch.Tensor)[0, 0, :, 0].tolist() == pytest.approx(rows)


def test_diffusers_hooks_survive_install():
    model, inputs = FAMILIES["pixart"]()
    unskipped = run(model, inputs)
    skipped = {"skip_attention": False, "skip_attention_scores": True, "skip_ff": False}
    apply_layer_skip(model, LayerSkipConfig([0], "transformer_blocks", **skipped))
    with aule.record() as report:
        got = run(model, inputs)
    aule.uninstall()
    assert_close(got, run(model, inputs), atol=1e-4, rtol=0)
    assert report.calls and not torch.allclose(got, unskipped, atol=1e-3)


class SelfAttention(torch.nn.Module):
    def forward(self, x):
        return functional.scaled_dot_product_attention(x, x, x, is_causal=True)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_jit_script_survives_install():
    assert_close(torch.jit.script(SelfAttention())(x := operands()[0]), SelfAttention()(x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_export_gives_the_stock_graph(dynamo):
    aule.uninstall()
    layer, x = Attention(16, heads=2, dim_head=8).eval().requires_grad_(False), normal(1, 6, 16)

    def operators():
        if dynamo:
            model = torch.onnx.export(layer, (x,), dynamo=True, verbose=False).model_proto
        else:
            torch.onnx.export(layer, (x,), saved := io.BytesIO(), dynamo=False)
            model = onnx.load_from_string(saved.getvalue())
        return [node.op_type for node in model.graph.node]

    stock = operators()
    aule.enable(layer)
    assert operators() == stock


@pytest.mark.parametrize("backend", TRAINING_BACKENDS)
def test_the_flop_counter_counts_both_passes(backend):
    query, key, value = (each.to(operands(backend).device) for each in (normal(1, 2, 6, 8), *normal(2, 1, 1, 5, 8)))
    product = 2 * 2 * 6 * 5 * 8
    for training, products in ((False, 2), (True, 7)):
        with aule.configure(backend=backend), FlopCounterMode(display=False) as counter:
            out = aule.flash_attention(query.requires_grad_(training), key, value, False)
            if training:
                out.sum().backward()
        assert counter.get_total_flops() == products * product
