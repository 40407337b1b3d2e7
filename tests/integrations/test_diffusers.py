"""AuleProcessor and enable, on every family of model and beside diffusers' own features."""

import copy
import functools
import io
import logging
import os
import socket
import subprocess
import sys

import diffusers
import pytest
import torch
from diffusers.hooks import LayerSkipConfig, apply_group_offloading, apply_layer_skip
from diffusers.models import attention_dispatch
from diffusers.models.attention_processor import Attention, AttnProcessor2_0, PAGIdentitySelfAttnProcessor2_0
from diffusers.models.transformers import transformer_flux
from diffusers.models.transformers.transformer_flux import FluxAttention
from peft import LoraConfig
from support import ROOT
from support.families import FAMILIES, flux_ip_state, run, unet_ip_state
from support.switches import both_ways, by_processor

import aule_kernels as aule
from aule_kernels.dispatch import cache
from aule_kernels.integrations.diffusers import twins

TESTS = ROOT / "tests"


both_models = pytest.mark.parametrize("family", ["unet", "flux"])


def profiled(model, inputs):
    """The output, and how many calls reached torch's SDPA."""
    with torch.no_grad(), torch.profiler.profile() as profile:
        out = run(model, inputs)
    return out, sum(event.name == "aten::scaled_dot_product_attention" for event in profile.events())


def assert_same(model, stock, inputs, atol=1e-4):
    want, stock_calls = profiled(stock, inputs)
    with aule.configure(backend="cpu"), aule.record() as report:
        got, escaped = profiled(model, inputs)
    torch.testing.assert_close(got, want, atol=atol, rtol=0)
    assert stock_calls > 0
    assert (report.calls, escaped) == ({"cpu": stock_calls}, 0)


def pair(family):
    model, inputs = FAMILIES[family]()
    return model, copy.deepcopy(model), inputs


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_matches_stock(family):
    model, stock, inputs = pair(family)
    profiled(model, inputs)  # some models add attributes on their first run
    before = [(dict(vars(module)), dict(module._modules)) for module in model.modules()]
    for switch in [aule.enable, by_processor] if hasattr(model, "set_attn_processor") else [aule.enable]:
        switch(model)
        assert_same(model, stock, inputs)
        assert list(model.state_dict()) == list(stock.state_dict())
        aule.disable(model)
        for module, (attributes, children) in zip(model.modules(), before, strict=True):
            assert vars(module).keys() == attributes.keys()
            assert vars(module).get("processor") is attributes.get("processor")
            assert module._modules == children
        with aule.record() as report:
            profiled(model, inputs)
        assert report.calls == {}


@pytest.mark.trials
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_with_default_settings(family):
    """As users run it: whichever back end passes its check and wins its race."""
    model, stock, inputs = pair(family)
    want, calls = profiled(stock, inputs)
    with aule.record() as report, torch.no_grad():
        torch.testing.assert_close(run(aule.enable(model), inputs), want, atol=1e-4, rtol=0)
    assert sum(report.calls.values()) == calls
    assert {entry.key.kind for entry in cache.entries()} == {"race"}


@both_models
def test_the_general_route_is_right_too(family, monkeypatch):
    monkeypatch.setattr(twins, "rebound", lambda *_: None)
    monkeypatch.setattr(twins, "_twin_class", twins._twin_class.__wrapped__)
    model, stock, inputs = pair(family)
    assert_same(aule.enable(model), stock, inputs)


@pytest.mark.parametrize("family", ["unet", "sd3", "flux", "wan"])
def test_common_processors_run_under_no_mode(family):
    model, inputs = FAMILIES[family]()
    depths = []
    for name, module in aule.enable(model).named_modules():
        if name.endswith("to_q"):
            module.register_forward_hook(lambda *_: depths.append(torch._C._len_torch_function_stack()))
    profiled(model, inputs)
    assert set(depths) == {0}


def test_settings_belong_to_one_model_and_configure_overrides_them():
    model, other, inputs = pair("unet")
    by_processor(model, backend="torch")
    with aule.record() as report:
        profiled(other, inputs)
        assert report.calls == {}
        _, calls = profiled(model, inputs)
        with aule.configure(backend="cpu"):
            profiled(model, inputs)
    assert report.calls == {"torch": calls, "cpu": calls}


def test_setting_the_old_processors_back_undoes_it():
    model, _ = FAMILIES["unet"]()
    old = model.attn_processors
    by_processor(model)
    model.set_attn_processor(dict(old))
    assert model.attn_processors == old


@both_ways
@both_models
@pytest.mark.parametrize("loaded", ["before", "after"])
def test_ip_adapter(switch, family, loaded):
    model, stock, inputs = pair(family)
    state = unet_ip_state(model) if family == "unet" else flux_ip_state()
    inputs = FAMILIES[f"{family}_ip_adapter"]()[1]
    stock._load_ip_adapter_weights([copy.deepcopy(state)])
    steps = [lambda: model._load_ip_adapter_weights([state]), lambda: switch(model)]
    for step in steps if loaded == "before" else reversed(steps):
        step()
    for processor in (*model.attn_processors.values(), *stock.attn_processors.values()):
        if hasattr(processor, "scale"):
            processor.scale = [0.6]
    assert_same(model, stock, inputs)


@both_ways
@both_models
@pytest.mark.parametrize("feature", ["lora", "fused projections", "offload", "deepcopy", "pickle", "save"])
def test_features(switch, family, feature, tmp_path):
    model, stock, inputs = pair(family)
    switch(model)
    if feature == "lora":
        for each in (model, stock):
            torch.manual_seed(1)
            each.add_adapter(LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False))
    elif feature == "fused projections":
        model.fuse_qkv_projections()
    elif feature == "offload":
        apply_group_offloading(model, torch.device("cpu"), offload_type="leaf_level")
    elif feature == "deepcopy":
        model = copy.deepcopy(original := model)
        aule.disable(original)
    elif feature == "pickle":
        torch.save(model, buffer := io.BytesIO())
        model = torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)
    else:
        model.save_pretrained(tmp_path)
        stock = type(model).from_pretrained(tmp_path)
    assert_same(model, stock, inputs)


@pytest.mark.parametrize("family", ["unet", "vae_wan"])
@pytest.mark.parametrize("offloaded", ["before", "after"])
def test_accelerate_offload(family, offloaded):
    from accelerate import cpu_offload

    model, stock, inputs = pair(family)
    steps = [lambda: cpu_offload(model, torch.device("cpu")), lambda: aule.enable(model)]
    for step in steps if offloaded == "before" else reversed(steps):
        step()
    assert_same(model, stock, inputs)
    with aule.record() as report:
        profiled(aule.disable(model), inputs)
    assert report.calls == {}


@both_ways
def test_perturbed_attention_guidance(switch):
    model, stock, inputs = pair("unet")
    switch(model)
    for each in (model, stock):
        each.mid_block.attentions[0].transformer_blocks[0].attn1.processor = PAGIdentitySelfAttnProcessor2_0()
    assert_same(model, stock, inputs)


@both_ways
@pytest.mark.parametrize("skipped", ["skip_attention", "skip_attention_scores"])
def test_layer_skipping(switch, skipped):
    model, stock, inputs = pair("pixart")
    switch(model)
    options = {"skip_attention": False, "skip_ff": False, skipped: True}
    for each in (model, stock):
        apply_layer_skip(each, LayerSkipConfig([0], "transformer_blocks", **options))
    assert_same(model, stock, inputs)


@both_models
def test_autocast(family):
    model, stock, inputs = pair(family)
    want, calls = profiled(stock, inputs)
    with torch.autocast("cpu"), aule.configure(backend="cpu"), aule.record() as report:
        got, rounded = profiled(aule.enable(model), inputs)[0], profiled(stock, inputs)[0]
    assert report.calls == {"cpu": calls}
    assert all("bfloat16" in shape for shape in report.shapes)
    assert (got - want).norm() < 1.5 * (rounded - want).norm()


@both_models
def test_gradient_checkpointing(family):
    model, stock, inputs = pair(family)
    _, calls = profiled(stock, inputs)
    by_processor(model, backend="cpu")
    with aule.record() as report:
        for each in (model, stock):
            each.enable_gradient_checkpointing()
            run(each, inputs).square().mean().backward()
    assert report.calls == {"cpu": 2 * calls}
    for got, want in zip(model.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(got.grad, want.grad, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("family", ["unet", "flux", "wan", "unet_ip_adapter", "flux_ip_adapter", "sana", "custom"])
@pytest.mark.sampled("unet", "flux")
def test_compiles_to_one_graph(family):
    class Custom(AttnProcessor2_0):
        def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None):
            return super().__call__(attn, hidden_states, encoder_hidden_states, attention_mask) * 0.5

    model, stock, inputs = pair("unet" if family == "custom" else family)
    for each in (model, stock) if family == "custom" else ():
        each.set_attn_processor(Custom())
    by_processor(model)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    profiled(compiled, inputs)
    assert_same(compiled, stock, inputs)


@pytest.mark.parametrize("family", ["unet", "sana"])
def test_says_once_when_there_is_no_call_to_take(family, caplog):
    model, inputs = FAMILIES[family]()
    by_processor(model)
    if family == "unet":
        model.set_attention_slice("max")
    profiled(model, inputs), profiled(model, inputs)
    warnings = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert len(warnings) == 1
    assert "runs as before" in warnings[0]


def test_takes_over_from_a_chosen_diffusers_backend():
    model, stock, inputs = pair("flux")
    for processor in model.attn_processors.values():
        processor._attention_backend = attention_dispatch.AttentionBackendName.FLEX
    assert_same(aule.enable(model), stock, inputs)


def test_a_whole_pipeline():
    parts = {name: FAMILIES[family]()[0] for name, family in [("unet",) * 2, ("controlnet",) * 2, ("vae", "vae_kl")]}
    absent = dict.fromkeys(["text_encoder", "tokenizer", "safety_checker", "feature_extractor"])
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    pipe = diffusers.StableDiffusionControlNetPipeline(
        **parts, **absent, scheduler=scheduler, requires_safety_checker=False
    )
    arguments = {
        "prompt_embeds": torch.randn(1, 7, 24),
        "image": torch.rand(1, 3, 16, 16),
        "latents": torch.randn(1, 4, 8, 8),
    }

    def draw():
        with torch.profiler.profile() as profile, aule.configure(backend="cpu"), aule.record() as report:
            image = pipe(**arguments, num_inference_steps=2, guidance_scale=1, output_type="pt").images
        return image, report.calls, sum(e.name == "aten::scaled_dot_product_attention" for e in profile.events())

    want, _, calls = draw()
    aule.enable(pipe)
    got, *counts = draw()
    torch.testing.assert_close(got, want, atol=1e-4, rtol=0)
    assert counts == [{"cpu": calls}, 0]
    aule.disable(pipe)
    restored, *counts = draw()
    assert torch.equal(restored, want)
    assert counts == [{}, calls]


def test_the_first_layer_that_a_process_gives_to_aule():
    code = """
import torch, aule_kernels as aule
from diffusers.models.attention_processor import Attention
layer, x = Attention(16, heads=2, dim_head=8), torch.randn(1, 6, 16)
want = layer(x)
layer.set_processor(aule.AuleProcessor())
with aule.record() as report:
    torch.testing.assert_close(layer(x), want)
assert report.calls
"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


@pytest.mark.parametrize("kind", [Attention, FluxAttention])
def test_a_processor_given_to_a_layers_constructor(kind):
    stock, layer = (kind(16, heads=2, dim_head=8, processor=each) for each in (None, aule.AuleProcessor()))
    layer.load_state_dict(stock.state_dict())
    with aule.record() as report:
        torch.testing.assert_close(layer(x := torch.randn(1, 4, 16)), stock(x))
    assert sum(report.calls.values()) == 1


@both_ways
@both_models
def test_unfusing_does_not_bring_aule_back(switch, family):
    model, inputs = FAMILIES[family]()
    switch(model)
    model.fuse_qkv_projections()
    aule.disable(model).unfuse_qkv_projections()
    with aule.record() as report:
        profiled(model, inputs)
    assert report.calls == {}


@pytest.mark.parametrize("patched", ["a global", "the class"])
def test_another_librarys_later_patch_takes_effect(patched, monkeypatch):
    model, stock, inputs = pair("flux")
    assert_same(aule.enable(model), stock, inputs)
    if patched == "a global":
        monkeypatch.setattr(transformer_flux, "apply_rotary_emb", lambda x, *args, **kwargs: x * 3)
    else:
        call = transformer_flux.FluxAttnProcessor.__call__

        @functools.wraps(call)
        def doubled(self, attn, hidden_states, *args, **kwargs):
            return call(self, attn, hidden_states * 2, *args, **kwargs)

        monkeypatch.setattr(transformer_flux.FluxAttnProcessor, "__call__", doubled)
    assert_same(model, stock, inputs)


def test_a_later_patch_of_torchs_functions_takes_effect(monkeypatch):
    from diffusers.models.attention_processor import MochiAttention, MochiAttnProcessor2_0

    stock = MochiAttention(16, 16, MochiAttnProcessor2_0(), heads=2, dim_head=8, out_context_dim=16)
    layer, inputs = aule.enable(copy.deepcopy(stock)), (torch.randn(1, 9, 16), torch.randn(1, 4, 16), torch.ones(1, 4))
    before, pad = layer(*inputs)[0], torch.nn.functional.pad
    monkeypatch.setattr(torch.nn.functional, "pad", lambda *given: 3 * pad(*given))
    with aule.record() as report:
        torch.testing.assert_close(after := layer(*inputs)[0], stock(*inputs)[0])
    assert report.calls and not torch.allclose(before, after)


def test_bad_arguments(caplog):
    with pytest.raises(aule.AuleError, match="Did you mean 'backend'"):
        aule.AuleProcessor(backnd="cpu")
    with pytest.raises(aule.AuleError, match="pipeline or a torch module, not str"):
        aule.enable("stable-diffusion")
    aule.enable(torch.nn.Linear(2, 2))
    assert "found no attention in Linear" in caplog.text


def test_two_processes_match_one_under_ulysses_and_ring():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*torchrun, f"--master-port={port}", TESTS / "support/context_parallel.py"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    assert done.stdout.count("all match") == 2, done.stderr[-3000:]


def test_this_file_on_the_oldest_diffusers(full):
    oldest = ROOT / ".cache/diffusers-oldest"
    version = next(oldest.glob("diffusers-*.dist-info")).name.split("-")[1].removesuffix(".0.dist")
    assert f'"diffusers>={version}"' in (ROOT / "pyproject.toml").read_text()
    everything = "not (oldest or every_pipeline or every_scheduler)"  # the sweeps name models that came later
    chosen = everything if full else "every_family_matches_stock or general_route or when_fused and flux"
    files = [__file__, TESTS / "integrations/test_diffusers_steps.py", TESTS / "integrations/test_fusion.py"]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *files, "-k", chosen]
    done = subprocess.run(
        command,
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONPATH": str(oldest), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
    )
    assert done.returncode == 0, done.stdout[-6000:]
