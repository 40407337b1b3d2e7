"""Cards with no Triton, or a broken one. Each is a stand-in that answers as torch's source says it would."""

import dataclasses
import subprocess
import sys

import pytest
import torch
from support import contract
from support.contract import assert_matches_reference, between, for_examples, inputs, one_of
from torch.nn.attention import SDPBackend
from torch.torch_version import TorchVersion

import aule_kernels as aule
from aule_kernels.backends import triton, vulkan
from aule_kernels.backends.torch import FUSED, fused, slices, tiles
from aule_kernels.backends.triton.runtime.card import Card
from aule_kernels.core.problem import Options, Tensors, describe
from aule_kernels.dispatch import hot_path, routing


def large_call(device, head_dim=64):
    """Its tensors are never read."""
    problem = describe(inputs(torch.float16, 8, 8, head_dim), Options(), False)
    return problem._replace(queries=8192, keys=8192, device=torch.device(device))


def racing(problem, **settings):
    return [choice.label for choice in routing.candidates(problem, aule.Settings(**settings))]


@pytest.fixture
def vulkan_gpu(monkeypatch):
    adapter = dataclasses.replace(vulkan.chosen_adapter(aule.Settings()), kind="discrete")
    monkeypatch.setattr(vulkan.discovery, "discover", lambda: (adapter,))


@pytest.fixture(autouse=True)
def untuned(monkeypatch):
    monkeypatch.setattr(routing.tuned, "labels", lambda *_: set())  # which would ask for the card's name


FUSED_ALONE, UNFUSED = ["torch/sdpa"], ["torch/sdpa_slices", "torch/tiles (16-bit)", "torch/tiles"]


@pytest.mark.parametrize(
    ("version", "head_dim", "kernels"),
    [("2.14.0", 128, FUSED_ALONE), ("2.14.0", 40, UNFUSED), ("2.14.0", 512, UNFUSED), ("2.9.1", 128, UNFUSED)],
)
def test_torchs_own_attention_races_on_a_mac(version, head_dim, kernels, monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    assert racing(large_call("mps", head_dim), backend="torch") == kernels


@pytest.mark.parametrize(("answer", "kernels"), [(SDPBackend.OVERRIDEABLE, FUSED_ALONE), (SDPBackend.MATH, UNFUSED)])
def test_torchs_own_attention_races_on_an_arc(answer, kernels, monkeypatch):
    problem, empty = large_call("xpu"), torch.empty
    monkeypatch.setattr(torch, "empty", lambda *shape, device, **rest: empty(*shape, **rest))
    monkeypatch.setattr(fused, "sdpa_choice", lambda *_, **__: answer.value)
    assert racing(problem, backend="torch") == kernels


def test_slices_make_up_the_whole_call(monkeypatch):
    def attend(draw):
        monkeypatch.setattr(slices, "SLICE_SCORES", draw(one_of(500, 20000, 200000)))
        batch, kv_heads, group = (draw(between(1, 3)) for _ in range(3))
        queries, keys = (draw(between(1, 150)) for _ in range(2))
        tensors = inputs(torch.float32, queries, keys, 8, batch=batch, heads=kv_heads * group, kv_heads=kv_heads)
        shape = [draw(one_of(1, size)) for size in (batch, kv_heads * group, queries, keys)][draw(between(0, 3)) :]
        tensors = tensors._replace(mask=[None, torch.randn(shape), torch.rand(shape) > 0.2][draw(between(0, 2))])
        options = Options(scale=draw(one_of(None, 0.2)))
        forward = slices.SLICED.prepare(describe(tensors, options, False), aule.Settings())
        assert_matches_reference(forward(tensors), tensors, options)

    for_examples(25, attend)


@pytest.mark.trials
@pytest.mark.parametrize("launches", [True, False])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("kind", ["plain", "causal", "masked", "training"])
def test_a_torch_kernel_that_never_launches_is_caught(launches, dtype, kind, monkeypatch):
    lengths = FUSED.probe_lengths(large_call("cuda"), aule.Settings())
    monkeypatch.setattr(fused.FusedKernel, "probe_lengths", lambda *_: lengths)
    if not launches:
        monkeypatch.setattr(fused, "stock_sdpa", lambda query, *_, **__: torch.zeros_like(query))
    tensors = inputs(dtype, 40, 40)._replace(mask=torch.rand(40, 40) > 0.3 if kind == "masked" else None)
    tensors.query.requires_grad_(kind == "training" and dtype.itemsize > 2)
    with aule.configure(backend="torch"), aule.record() as report:
        hot_path.dispatch(tensors, Options(causal=kind == "causal", bottom_right=True))
    assert report.kernels == {"torch/sdpa" if launches else "torch/tiles": 1}
    assert ["its first-use check gave a wrong output" in each for each in report.fallbacks] == [True] * (not launches)


def test_a_triton_that_fails_lets_vulkan_in(vulkan_gpu, monkeypatch):
    """Under ZLUDA, a Radeon calls itself an NVIDIA card."""
    for module in (triton, triton.kernels):
        monkeypatch.setattr(module, "card_of", lambda device: Card("sm86"))
    monkeypatch.setattr(fused, "_is_fused", lambda *_: True)
    problem, settings = large_call("cuda"), aule.Settings()
    choices = routing.candidates(problem, settings)
    assert {choice.backend for choice in choices} == {"triton", "torch"}
    for choice in choices[:-1]:
        routing.fail(choice, problem, settings, RuntimeError("device kernel image is invalid"))
    assert [choice.backend for choice in routing.candidates(problem, settings)] == ["torch", "vulkan"]


def test_the_limit_that_keeps_vulkan_out_is_named_once(vulkan_gpu, caplog):
    for quiet in (large_call("mps", 64), large_call("mps", 768), large_call("mps", 128)._replace(needs_grad=True)):
        racing(quiet)
    racing(large_call("mps", 128), vulkan=False)
    racing(large_call("mps", 128), backend="torch")
    assert not caplog.records
    for _ in range(2):
        assert not any("vulkan" in label for label in racing(large_call("mps", 128)))
    assert caplog.text.count("With vulkan_max_head_dim=128") == 1
    assert "vulkan" in racing(large_call("mps", 128), vulkan_max_head_dim=128)[-1]


def test_a_tensor_with_no_data_pointer_goes_back_to_stock():
    """torch's lazy device has none, as DirectML has none."""
    code = """
import torch, torch._lazy.ts_backend, aule_kernels as aule
torch._lazy.ts_backend.init()
given = torch.randn(3, 1, 2, 20, 8)
with aule.record() as report:
    out = aule.Host.attention(*(each.to("lazy") for each in given), replaced=lambda query, *_: query)
assert out.cpu().equal(given[0])
assert report.fallbacks == {"a kernel cannot read a tensor that has no data pointer": 1}, report
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("sharpness", "hidden", "dtype"),
    [(1, -torch.inf, torch.float16), (100, -torch.inf, torch.float32), (1, -60000, torch.float32)],
)
def test_the_tiles_multiply_in_16_bits_unless_a_score_may_be_large(sharpness, hidden, dtype, monkeypatch):
    seen, softmax = [], tiles._softmax
    monkeypatch.setattr(tiles, "_softmax", lambda *given: seen.append(given[3].dtype) or softmax(*given))
    query, key, value, *_ = inputs(torch.float16, 50, 70)
    contract.check(
        contract.HALF_TILES, Tensors(query * sharpness, key, value, torch.tensor([0, hidden]).repeat(35).half())
    )
    assert seen == [dtype]
