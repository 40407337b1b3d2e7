"""Cases that need ComfyUI as a library: python library_cases.py COMFYUI_DIR MODELS_DIR."""

import ast
import collections
import inspect
import itertools
import re
import sys
import textwrap
import traceback
import types
from pathlib import Path
from unittest import mock

sys.path[:0] = [sys.argv[1], str(Path(__file__).parent.parent.parent)]
MODELS = Path(sys.argv[2])

import comfy.cli_args

comfy.cli_args.args.cpu = True

import comfy.model_base
import comfy.model_patcher
import comfy.sample
import comfy.sd
import comfy.supported_models
import comfy.utils
import torch
from comfy.ldm.modules import attention
from comfy_extras.nodes_train import TrainLoraNode

import aule_kernels as aule
import comfyui_aule
from comfyui_aule import runs
from comfyui_aule.nodes import compare
from comfyui_aule.nodes.measure import Step
from comfyui_aule.results import gain, texts


def patch(model, **widgets):
    return comfyui_aule.AuleAttentionPatch().patch(model, **{"backend": "cpu"} | widgets)[0]


def wan():
    return comfy.sd.load_diffusion_model(str(MODELS / "diffusion_models/tiny_wan.safetensors"))


def sample(model, shape=(1, 16, 1, 8, 8), width=4096, steps=2, cfg=1.0, **more):
    torch.manual_seed(0)
    prompts = [[[torch.randn(1, 8, width), {}]] for _ in range(2)]
    noise, latent = torch.randn(shape), torch.zeros(shape)
    with torch.inference_mode():
        return comfy.sample.sample(
            model, noise, steps, cfg, "euler", "simple", *prompts, latent, disable_pbar=True, **more
        )


def random_model(config):
    torch.manual_seed(0)
    config.set_inference_dtype(torch.float32, None)
    model = config.get_model({}, "", device=torch.device("cpu"))
    for weight in model.diffusion_model.parameters():
        weight.data.normal_(std=weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.5)
    return comfy.model_patcher.ModelPatcher(model, torch.device("cpu"), torch.device("cpu"))


def assert_runs_on_aule(model, calls, *sampling):
    with runs.opened(runs.Run()) as run:
        got = sample(patch(model), *sampling)
    assert run.report.startswith(f"{calls} attention calls: cpu {calls}") and not run.bypassed, run
    torch.testing.assert_close(got, sample(model, *sampling), atol=1e-3, rtol=1e-4)


def ernie_image():
    sizes = {"hidden_size": 256, "num_attention_heads": 2, "num_layers": 2, "ffn_hidden_size": 64, "text_in_dim": 32}
    config = comfy.supported_models.ErnieImage({"image_model": "ernie", **sizes})
    assert_runs_on_aule(random_model(config), 4, (1, 128, 4, 4), 32)


def pixart():
    sizes = {
        "depth": 2,
        "hidden_size": 64,
        "num_heads": 2,
        "caption_channels": 32,
        "input_size": 8,
        "pe_interpolation": 1,
    }
    config = comfy.supported_models.PixArtSigma({"image_model": "pixart_sigma", "micro_condition": False, **sizes})
    model = random_model(config)
    # The first step multiplies the output by a sigma of 157, and with it the rounding of any fp32 attention.
    for weight in model.model.diffusion_model.final_layer.linear.parameters():
        weight.data *= 0.1
    assert_runs_on_aule(model, 8, (1, 4, 64, 64), 32)


def network_classes():
    """For each model class of this ComfyUI, the class of its network, found without building it."""

    class Found(Exception):
        pass

    def stop(self, *args, unet_model=comfy.model_base.UNetModel, **kwargs):
        raise Found(unet_model)

    stock, comfy.model_base.BaseModel.__init__ = comfy.model_base.BaseModel.__init__, stop
    try:
        for kind in comfy.supported_models.models:
            try:
                kind(collections.defaultdict(lambda: 64, kind.unet_config)).get_model(
                    collections.defaultdict(lambda: torch.zeros(1, 1)), ""
                )
            except Found as found:
                yield kind.__name__, found.args[0]
    finally:
        comfy.model_base.BaseModel.__init__ = stock


def layers_of(network):
    """It, and every class and function of ComfyUI's models that it names, however indirectly."""
    found = [network]
    for each in found:
        tree, module = (
            ast.parse("if True:\n" + textwrap.indent(inspect.getsource(each), " ")),
            sys.modules[each.__module__],
        )
        yield each, tree
        for node in ast.walk(tree):
            if isinstance(node, (ast.Name, ast.Attribute)):
                first, *rest = ast.unparse(node).split(".")
                named = vars(module).get(first)
                for part in rest:
                    named = getattr(named, part, None)
                is_code = inspect.isclass(named) or inspect.isfunction(named)
                is_rerouted = named in vars(attention).values() and hasattr(named, "__wrapped__")
                if is_code and named.__module__.startswith("comfy.") and not is_rerouted and named not in found:
                    is_model_code = named.__module__.startswith(
                        ("comfy.ldm.", "comfy.image_encoders.", "comfy.clip_model")
                    )
                    found += [named] * (is_model_code and "<locals>" not in named.__qualname__)


def every_model_class_is_reached():
    ways_in = (
        "optimized_attention",
        "functional.scaled_dot_product",
        "F.scaled_dot_product",
        "ops.scaled_dot_product",
        "vae_attention",
    )
    ways_round = ("flash_attn", "memory_efficient_attention", "sageattn")
    networks, unreached = dict(network_classes()), {}
    assert len(networks) == len(comfy.supported_models.models)
    for network in set(networks.values()):
        called = {
            ast.unparse(node)
            for _, tree in layers_of(network)
            for node in ast.walk(tree)
            if isinstance(node, (ast.Name, ast.Attribute))
        }
        round_us = {
            name for name in called if name == "scaled_dot_product_attention" or any(way in name for way in ways_round)
        }
        if round_us or not any(way in name for way in ways_in for name in called):
            unreached[network] = round_us
    assert not unreached, unreached


def training_keeps_to_the_named_back_end():
    def loss(backend):
        torch.manual_seed(0)
        file = str(MODELS / "checkpoints/tiny_sd15.safetensors")
        model = comfy.sd.load_checkpoint_guess_config(file, output_vae=False, output_clip=False)[0]
        data = {"positive": [[torch.randn(1, 7, 768), {}]], "latents": {"samples": torch.randn(1, 4, 16, 16)}}
        given = data | dict.fromkeys(["batch_size", "steps", "grad_accumulation_steps", "checkpoint_depth"], 1)
        given |= dict.fromkeys(["quantized_backward", "offloading", "bucket_mode", "bypass_mode"], False)
        given |= {"learning_rate": 1e-3, "rank": 2, "optimizer": "SGD", "loss_function": "MSE", "seed": 0}
        given |= {"algorithm": "LoRA", "training_dtype": "fp32", "lora_dtype": "fp32", "existing_lora": "[None]"}
        given |= {"model": patch(model, backend=backend) if backend else model, "gradient_checkpointing": True}
        return TrainLoraNode.execute(**{name: [value] for name, value in given.items()}).result[1]["loss"]

    with aule.record() as report:
        got = loss("cpu")
    assert report.calls == {"cpu": 2 * 14}  # checkpointing repeats each call
    torch.testing.assert_close(got, loss(None), rtol=1e-2, atol=0)


def two_samplers_share_one_range():
    model = patch(wan(), precision="int8", approximate_start=0.2, approximate_end=0.7)

    def approximate_steps(steps=20, **part):
        asked = [0]
        with aule.record() as report:
            sample(model, steps=steps, callback=lambda *_: asked.append(sum(report.fallbacks.values())), **part)
        return [after > before for before, after in itertools.pairwise(asked)]

    whole = approximate_steps()
    assert whole == [4 <= step <= 14 for step in range(20)]
    assert approximate_steps(last_step=10) + approximate_steps(start_step=10) == whole

    # A distilled model's steps are far from even in the noise that they take away.
    sigmas = [1.0, 0.994, 0.988, 0.981, 0.975, 0.91, 0.725, 0.42, 0.0]
    whole = approximate_steps(8, sigmas=torch.tensor(sigmas))
    assert whole == [False] * 5 + [True] + [False] * 2, whole
    for cut in (1, 4, 6):
        parts = torch.tensor(sigmas[: cut + 1]), torch.tensor(sigmas[cut:])
        assert [each for part in parts for each in approximate_steps(len(part) - 1, sigmas=part)] == whole


def a_vae_is_exact_whatever_the_environment():
    vae = comfy.sd.VAE(comfy.utils.load_torch_file(str(MODELS / "vae/tiny_vae16.safetensors")))
    asked = {"precision": "int8", "approximate_range": (0, 1)}
    with mock.patch("aule_kernels.core.settings.environment", lambda: asked), aule.record() as report, torch.no_grad():
        comfyui_aule.AuleVAEPatch().patch(vae, backend="cpu")[0].decode(torch.randn(1, 16, 4, 4))
    assert report.calls == {"cpu": 1} and "int8" not in str(report)


def max_error_shows_its_error_on_the_node():
    run = runs.Run("prompt", "3", "KSampler")
    with runs.opened(runs.Run("prompt", "2")):
        model = patch(wan(), max_error=0.1)
    with mock.patch("aule_kernels.backends.sparse.MIN_LENGTH", 500), runs.opened(run):
        sample(model, (1, 16, 1, 48, 48), steps=3)
    assert "cpu/numpy+sparse: mean error" in run.report
    prompt = types.SimpleNamespace(id="prompt", graph={"2": {"class_type": "AuleAttentionPatch"}})
    mean, worst = re.search(r"; mean error (.+)%, worst head (.+)%", texts._patch_text("2", [run], prompt)).groups()
    assert float(mean) <= float(worst) < 13


def worker_threads_are_counted():
    model = patch(wan())
    other = model.deepclone_multigpu(new_load_device=torch.device("cpu", 1))
    other.is_multigpu_base_clone = True
    model.set_additional_models("multigpu", [other])
    model.match_multigpu_clones()
    with runs.opened(runs.Run()) as run:
        sample(model, cfg=3.0)
    assert run.report.startswith("16 attention calls: cpu 16") and not run.warnings


def nothing_stays_rerouted():
    def functions():
        return torch.nn.functional.scaled_dot_product_attention, attention.attention_sub_quad.__closure__[
            0
        ].cell_contents

    before = functions()
    sample(patch(wan()))
    assert functions() == before


def aule_is_among_comfyuis_attention_functions():
    comfyui_aule.join()
    tensors = torch.randn(3, 1, 9, 32)
    with aule.record() as report:
        got = attention.get_attention_function("aule")(*tensors, 2)
    torch.testing.assert_close(got, attention.attention_pytorch(*tensors, 2))
    assert sum(report.calls.values()) == 1


def the_gain_weighs_each_kind_of_call_by_its_count():
    calls = {gain.Timing(0.01, 0.03): 100, gain.Timing(0.1, 0.1): 10, gain.Timing(): 5}
    assert gain.describe(calls) == "attention 2.00x as fast, 2.0 s saved (estimate)"
    assert gain.describe({gain.Timing(0.2, 0.1): 3}) == "attention 0.50x as fast, 0.3 s lost (estimate)"


def the_verdict_takes_only_a_clear_gain():
    def verdict(**seconds):
        return compare.verdict({name: Step(each, None, torch.ones(1)) for name, each in seconds.items()})

    assert "no exact setting" in verdict(stock=1, auto=0.99)
    assert "choose backend = auto. A step is 2.00x" in verdict(stock=1, auto=0.5, triton=0.495, int8=0.5)
    assert "sparsity = 0.8 gives 4.00x" in verdict(stock=1, auto=0.5, sparse=0.25)


CASES = [
    ernie_image, pixart, every_model_class_is_reached, two_samplers_share_one_range, worker_threads_are_counted,
    nothing_stays_rerouted, aule_is_among_comfyuis_attention_functions, the_verdict_takes_only_a_clear_gain,
    the_gain_weighs_each_kind_of_call_by_its_count, training_keeps_to_the_named_back_end,
    max_error_shows_its_error_on_the_node, a_vae_is_exact_whatever_the_environment,
]  # fmt: skip
for case in CASES:
    try:
        case()
    except Exception:
        print("FAILED", case.__name__, traceback.format_exc(-4))
print("finished")
