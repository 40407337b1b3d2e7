"""Every entry point compiles to one graph. What torch can trace varies by release: see scripts/test_torch.sh."""

import subprocess
import sys

import pytest
import torch
from support.contract import normal
from torch.nn import functional

import aule_kernels as aule
from aule_kernels import flash_attn, sageattention

LENGTH = 8
STARTS = torch.tensor([0, 3, LENGTH], dtype=torch.int32)
KEPT = torch.arange(LENGTH)[None] < 5
COS, SIN = aule.precompute_rope_frequencies(LENGTH, 16, device="cpu")
SLOPES = torch.tensor([0.5, 0.25])


def under_autocast(*tensors):
    with torch.autocast("cpu", torch.bfloat16):
        return aule.scaled_dot_product_attention(*tensors)


def packed(attend):
    return lambda q, k, v: attend(*(each[0].transpose(0, 1) for each in (q, k, v)), STARTS, STARTS, 5, 5)


CALLS = {
    "sdpa": lambda *tensors: aule.scaled_dot_product_attention(*tensors),
    "sdpa, masked and scaled": lambda *tensors: aule.scaled_dot_product_attention(*tensors, KEPT, scale=0.5),
    "sdpa, causal": lambda *tensors: aule.scaled_dot_product_attention(*tensors, is_causal=True),
    "sdpa, broadcast": lambda q, k, v: aule.scaled_dot_product_attention(q[0], k[0, :1], v[0, :1]),
    "sdpa, under autocast": under_autocast,
    "sdpa, installed": lambda *tensors: functional.scaled_dot_product_attention(*tensors),
    "flash_attention": lambda *tensors: aule.flash_attention(*tensors, causal=False),
    "window and ALiBi": lambda *tensors: aule.flash_attention(*tensors, window_size=3, alibi_slopes=SLOPES),
    "RoPE": lambda *tensors: aule.flash_attention(*tensors, rot_cos=COS, rot_sin=SIN),
    "flash_attn_func": lambda *tensors: flash_attn.flash_attn_func(*tensors, causal=True),
    "flash_attn_qkvpacked_func": lambda *tensors: flash_attn.flash_attn_qkvpacked_func(torch.stack(tensors, 2)),
    "flash_attn_varlen_func": packed(flash_attn.flash_attn_varlen_func),
    "sageattn": lambda *tensors: sageattention.sageattn(*tensors),
    "sageattn_varlen": packed(sageattention.sageattn_varlen),
}


@pytest.fixture(autouse=True)
def installed():
    torch.compiler.reset()
    aule.install()
    yield
    aule.uninstall()


def assert_compiles(attend, *tensors):
    found = []
    for run in (attend, torch.compile(attend, fullgraph=True, backend="aot_eager")):
        with aule.record() as report:
            out = run(*tensors)
        assert report.calls
        found.append((out, torch.autograd.grad(out.square().sum(), tensors) if out.requires_grad else ()))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("name", CALLS)
def test_attention(name, training):
    assert_compiles(CALLS[name], *(each.requires_grad_(training) for each in normal(3, 2, 2, LENGTH, 16).unbind()))


@pytest.mark.parametrize("filled", [3, torch.tensor([3, 5], dtype=torch.int32)], ids=["one length", "lengths"])
def test_a_kv_cache(filled):
    def attend(q, k, v, k_cache, v_cache):
        return flash_attn.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=filled)

    assert_compiles(attend, *(normal(2, length, 2, 16) for length in (1, 1, 1, LENGTH, LENGTH)))


AFTER_UNINSTALL = """
import torch, aule_kernels as aule

class Doubling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        return out * 2 if func is torch.nn.functional.scaled_dot_product_attention else out

def attend(x):
    with Doubling():
        return torch.nn.functional.scaled_dot_product_attention(x, x, x)

x = torch.ones(1, 1, 4, 8)
aule.install()
torch.compile(lambda x: torch.sin(x), backend="eager")(x)
aule.uninstall()
torch.testing.assert_close(torch.compile(attend, fullgraph=True, backend="eager")(x), 2 * x)
"""


@pytest.mark.skipif(torch.__version__ < "2.6", reason="its compiler ignores modes, with or without Aule")
def test_a_first_compile_under_install_leaves_torchs_sdpa_visible_to_modes():
    subprocess.run([sys.executable, "-c", AFTER_UNINSTALL], check=True)
