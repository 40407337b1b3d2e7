"""Aule where code expects Aule-Attention, SageAttention, FlashAttention's package or a diffusers back end."""

import copy
import functools
import importlib
import inspect
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers.models.attention_dispatch import attention_backend, dispatch_attention_fn
from support import ROOT
from support.contract import DEVICE, PORTABLE, normal
from support.families import FAMILIES, run
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa
from torch.testing import assert_close

import aule_kernels as aule
from aule_kernels import aliases, sageattention
from aule_kernels.dispatch import prologue


def flash_attn_module(name):
    """Under its long name, which leaves this process without the alias."""
    return importlib.import_module(f"aule_kernels.aliases.flash_attn.flash_attn.{name}")


def test_the_module_aule():
    import aule as short

    assert all(getattr(short, name) is getattr(aule, name) for name in aule.__all__)
    assert (short.attention, short.__version__) == (aule.flash_attention, aule.__version__)


@pytest.mark.parametrize(
    ("causal", "window", "means"),
    [
        (True, -1, [0, 0.5, 1, 1.5]),
        (True, 2, [0, 0.5, 1.5, 2.5]),
        (False, np.int64(2), [0.5, 1, 2, 2.5]),
        (False, 1, [0, 1, 2, 3]),
    ],
)
def test_a_whole_number_window(causal, window, means):
    ramp = torch.arange(4.0).view(1, 1, 4, 1)
    assert aule.flash_attention(ramp * 0, ramp, ramp, causal, window_size=window).flatten().tolist() == means


def test_install_takes_a_back_end_and_can_say_what_runs(capfd):
    rows = normal(1, 2, 9, 8)
    try:
        for backend, verbose in ((None, False), ("cpu", True)):
            aule.install(backend, verbose=verbose)
            for _ in range(3):
                torch.nn.functional.scaled_dot_product_attention(rows, rows, rows)
    finally:
        aule.uninstall()
    assert capfd.readouterr().out == "Aule: cpu/numpy ran batch 1, 2 heads of 8, 9 x 9, float32\n"


def test_rope():
    query, key, value = normal(3, 1, 2, 9, 8).requires_grad_()
    cos, sin = aule.precompute_rope_frequencies(12, 8, device="cpu")
    turns = torch.exp(1j * torch.arange(9)[:, None] * torch.tensor([1, 0.1, 0.01, 0.001]))

    def turned(rows):
        product = torch.complex(rows[..., :4], rows[..., 4:]) * turns[: rows.shape[2]]
        return torch.cat((product.real, product.imag), -1)

    got = aule.flash_attention(query[:, :, :5], key, value, True, rot_cos=cos[None], rot_sin=sin[None])
    want = torch_sdpa(turned(query[:, :, :5]), turned(key), value, is_causal=True)
    assert_close(*([out, *torch.autograd.grad(out.square().sum(), (query, key))] for out in (got, want)))
    with aule.configure(backend="triton"), torch.no_grad():
        out = aule.flash_attention(
            *(each.to(DEVICE) for each in (query[:, :, :5], key, value)), True, rot_cos=cos, rot_sin=sin
        )
    assert_close(out.cpu(), want)
    assert len(prologue._routes) == 2 and all(map(callable, prologue._routes.values()))
    for width, tables, message in [
        (8, (cos[:8], sin[:8]), "have 8 positions, but this call needs 9"),
        (8, (cos[:, :2], sin[:, :2]), "need half of head_dim 8"),
        (8, (cos, None), "rot_sin must be a torch tensor"),
        (7, (cos, sin), "head_dim must be even"),
    ]:
        with pytest.raises(aule.AuleError, match=message):
            aule.flash_attention(query[..., :width], key[..., :width], value, rot_cos=tables[0], rot_sin=tables[1])


@pytest.mark.parametrize("family", ["flux", "wan"])
def test_diffusers_own_switch(family):
    model, given = FAMILIES[family]()
    want = run(model, given)
    aule.register_diffusers()
    aule.register_diffusers(backend="cpu")
    with aule.record() as report:
        with attention_backend("aule"):
            assert_close(run(model, given), want, atol=1e-4, rtol=0)
        calls = report.calls["cpu"]
        model.set_attention_backend("aule")
        assert_close(run(copy.deepcopy(model), given), want, atol=1e-4, rtol=0)
        model.reset_attention_backend()
        run(model, given)
    assert report.calls == {"cpu": 2 * calls}
    with pytest.raises(aule.AuleError, match="does not support return_lse"):
        dispatch_attention_fn(*normal(3, 1, 4, 2, 8), attention_kwargs={"return_lse": True}, backend="aule")


SAGE_ARGUMENTS = {
    "sageattn": "is_causal sm_scale",
    "sageattn_qk_int8_pv_fp16_triton": "quantization_backend is_causal attn_mask sm_scale smooth_k",
    "sageattn_qk_int8_pv_fp16_cuda": "is_causal qk_quant_gran sm_scale pv_accum_dtype smooth_k smooth_v",
    "sageattn_qk_int8_pv_fp8_cuda": "is_causal qk_quant_gran sm_scale pv_accum_dtype smooth_k smooth_v",
    "sageattn_qk_int8_pv_fp8_cuda_sm90": "is_causal qk_quant_gran sm_scale pv_accum_dtype smooth_k",
}


@pytest.mark.parametrize("layout", ["HND", "NHD"])
@pytest.mark.parametrize("name", SAGE_ARGUMENTS)
def test_sage_signatures_and_layouts(name, layout):
    function = getattr(sageattention, name)
    assert (
        " ".join(inspect.signature(function).parameters)
        == f"q k v tensor_layout {SAGE_ARGUMENTS[name]} return_lse {'attn_mask ' * (name == 'sageattn')}kwargs"
    )
    query, (key, value), mask = normal(2, 4, 9, 8), normal(2, 2, 2, 9, 8), normal(9, 9)
    arranged = (lambda rows: rows) if layout == "HND" else (lambda rows: rows.transpose(1, 2))
    out, lse = function(*map(arranged, (query, key, value)), layout, sm_scale=0.3, return_lse=True, attn_mask=mask)
    scores = 0.3 * query @ key.repeat_interleave(2, 1).mT + mask
    assert_close((arranged(out), lse), (scores.softmax(-1) @ value.repeat_interleave(2, 1), scores.logsumexp(-1)))
    assert out.is_contiguous()


def test_sage_is_the_int8_mode():
    rows = normal(3, 1, 1, 1024, 32, dtype=torch.float16).to(DEVICE)
    with PORTABLE.pinned(), aule.record() as report:
        out = sageattention.sageattn(*rows, is_causal=True, scale=0.2, dropout_p=0.0, smooth_k=False)
    want = torch_sdpa(*rows.float(), is_causal=True, scale=0.2)
    assert report.kernels == {"triton/portable+int8": 1}
    assert (out - want).norm() / want.norm() < 0.02


def test_sage_varlen():
    rows, starts = normal(3, 12, 2, 8), torch.tensor([0, 5, 12])
    want = [torch_sdpa(*part.transpose(1, 2), is_causal=True).transpose(0, 1) for part in rows.split([5, 7], 1)]
    assert_close(sageattention.sageattn_varlen(*rows, starts, starts, 7, 7, True), torch.cat(want))


@pytest.mark.parametrize(
    "wrong",
    [{"tensor_layout": "BHSD"}, {"pv_accum_dtype": "fp8"}, {"window_size": (3, 0)}, {"scale": 1, "sm_scale": 2}],
)
def test_sage_refuses_by_name(wrong):
    with pytest.raises(aule.AuleError, match=next(iter(wrong))):
        sageattention.sageattn(*normal(3, 1, 1, 4, 8), **wrong)


@pytest.mark.parametrize(("order", "oldest"), [("before", False), ("after", False), ("after", True)])
@pytest.mark.sampled("before-*")
def test_transformers_and_diffusers_run_on_the_aliases(order, oldest):
    folders = [str(ROOT / ".cache/transformers-oldest") * oldest, str(ROOT), os.environ.get("PYTHONPATH")]
    path = os.pathsep.join(filter(None, folders))
    command = [sys.executable, ROOT / "tests/support/with_aliases.py", order]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": path})
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize("name", ["flash_attn", "sageattention"])
def test_an_alias_leaves_the_real_package_alone(name, tmp_path, monkeypatch):
    (tmp_path / f"{name}.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert not getattr(aule, f"alias_{name}")()
    assert name not in sys.modules
    assert not any(entry.startswith(aliases.__path__[0]) for entry in sys.path)


def test_padding_round_trip():
    padding = flash_attn_module("bert_padding")
    states, mask = normal(2, 3, 4).requires_grad_(), torch.tensor([[0, 1, 1], [1, 0, 0]])
    tokens, indices, starts, longest, in_use = padding.unpad_input(states, mask)
    assert (indices.tolist(), starts.tolist(), longest, in_use.tolist()) == ([1, 2, 3], [0, 2, 3], 2, [2, 1])
    assert starts.dtype == in_use.dtype == torch.int32
    assert_close(tokens, padding.index_first_axis(states.flatten(0, 1), indices))
    assert_close(padded := padding.pad_input(tokens, indices, 2, 3), states * mask[..., None])
    assert_close(torch.autograd.grad(padded.sum(), states)[0], mask[..., None].expand(2, 3, 4).float())


@pytest.mark.parametrize("interleaved", [False, True])
def test_apply_rotary_emb(interleaved):
    """Position p turns by p quarter turns."""
    apply, angles = (
        flash_attn_module("layers.rotary").apply_rotary_emb,
        torch.arange(4.0)[:, None].expand(4, 2) * torch.pi / 2,
    )
    tables, rows = (angles.cos().round(), angles.sin().round()), torch.arange(1.0, 6).expand(2, 2, 1, 5)
    none, half, quarter = [1, 2, 3, 4, 5], [-1, -2, -3, -4, 5], [-2, 1, -4, 3, 5] if interleaved else [-3, -4, 1, 2, 5]
    assert apply(rows, *tables, interleaved, seqlen_offsets=1)[0, :, 0].tolist() == [quarter, half]
    offsets, want = torch.tensor([0, 1]), [none, quarter, quarter, half]
    assert apply(rows, *tables, interleaved, seqlen_offsets=offsets).flatten(0, 2).tolist() == want
    packed = rows.flatten(0, 1).clone()
    apply(packed, *tables, interleaved, True, offsets, torch.tensor([0, 2, 4], dtype=torch.int32), 2)
    assert packed[:, 0].tolist() == want


def test_the_two_halves_of_a_flash_attn_call():
    interface, rows, out_grad = flash_attn_module("flash_attn_interface"), normal(3, 2, 9, 2, 8), normal(2, 9, 2, 8)
    options, gradients = (0.25, None, True, -1, -1, 0.0, None, False), torch.empty_like(rows)
    torch.manual_seed(1)
    out, lse, _, rng_state = interface._wrapped_flash_attn_forward(*rows, *options)
    interface._wrapped_flash_attn_backward(out_grad, *rows, out, lse, *gradients, *options, rng_state)
    torch.manual_seed(1)
    want = interface.flash_attn_func(*rows.requires_grad_(), 0.25, causal=True)
    assert_close((out, gradients), (want, *torch.autograd.grad(want, rows, out_grad)))


def test_the_keywords_that_sageattentions_callers_pass():
    query, starts = torch.zeros(9, 2, 8), torch.tensor([0, 4, 9], dtype=torch.int32)
    call = functools.partial(
        aule.sageattention.sageattn_varlen,
        query,
        query,
        torch.arange(9.0).view(9, 1, 1).expand(9, 2, 8),
        starts,
        starts,
        5,
        5,
    )
    out = call(dropout_p=0, attn_mask=None, deterministic=False, window_size=(-1, -1))
    assert out[:, 0, 0].tolist() == pytest.approx([1.5] * 4 + [6] * 5)
    assert not call(dropout_p=1.0).any()
    with pytest.raises(aule.AuleError, match="window_size"):
        call(window_size=(2, 2))
    assert "attn_mask" in inspect.signature(aule.sageattention.sageattn).parameters  # which ComfyUI looks for


def test_the_sage_toggle_leaves_the_packs_folder_off_the_path(tmp_path):
    code = """
import runpy, sys, types
sys.meta_path[:] = [each for each in sys.meta_path if "editable" not in repr(each).lower()]
sys.modules["folder_paths"], before = types.ModuleType("folder_paths"), set(sys.path)
runpy.run_path(sys.argv[1])
import sageattention, aule_kernels
assert sageattention.sageattn is aule_kernels.sageattention.sageattn
print(*set(sys.path) - before)
"""
    root, toggled = Path(aule.__file__).parent.parent, os.environ | {"AULE_AS_SAGEATTENTION": "on"}
    command = [sys.executable, "-c", code, root / "prestartup_script.py"]
    added = subprocess.check_output(command, cwd=tmp_path, env=toggled, text=True)
    assert Path(added.strip()) == root / "aule_kernels/aliases/sageattention"
