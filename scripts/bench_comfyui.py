"""Sample real-size models with random weights in ComfyUI: unpatched, by the patch node, and by the switch.

python scripts/bench_comfyui.py COMFYUI_DIR [MODEL ...]

Without a GPU it shrinks the models, and only shows that it runs.
"""

import argparse
import contextlib
import statistics
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

GPU = torch.cuda.is_available()
STEPS, ROUNDS = 5, 3


class Model(NamedTuple):
    kind: str
    config: dict[str, Any]
    shrunk: dict[str, Any]
    dtype: torch.dtype
    latent: tuple[int, ...]
    prompt: tuple[int, int, int]  # tokens, width, and the pooled output's width
    cfg: float = 1.0


SDXL: dict[str, Any] = {
    "image_size": 32,
    "in_channels": 4,
    "out_channels": 4,
    "model_channels": 320,
    "channel_mult": [1, 2, 4],
}
SDXL |= {"num_res_blocks": [2, 2, 2], "context_dim": 2048, "adm_in_channels": 2816, "num_classes": "sequential"}
SDXL |= {"transformer_depth": [0, 0, 2, 2, 10, 10], "transformer_depth_output": [0, 0, 0, 2, 2, 2, 10, 10, 10]}
SDXL |= {
    "transformer_depth_middle": 10,
    "use_spatial_transformer": True,
    "use_linear_in_transformer": True,
    "legacy": False,
}
SMALL_SDXL = {
    "model_channels": 64,
    "transformer_depth": [0] * 6,
    "transformer_depth_output": [0] * 9,
    "transformer_depth_middle": 1,
}
FLUX: dict[str, Any] = {
    "image_model": "flux",
    "in_channels": 16,
    "out_channels": 16,
    "vec_in_dim": 768,
    "context_in_dim": 4096,
}
FLUX |= {
    "hidden_size": 3072,
    "mlp_ratio": 4.0,
    "num_heads": 24,
    "depth": 19,
    "depth_single_blocks": 38,
    "patch_size": 2,
}
FLUX |= {"axes_dim": [16, 56, 56], "theta": 10000, "qkv_bias": True, "guidance_embed": True, "txt_ids_dims": []}
SMALL_FLUX = {"hidden_size": 256, "num_heads": 2, "depth": 1, "depth_single_blocks": 1}
WAN = {"image_model": "wan2.1", "model_type": "t2v", "dim": 1536, "ffn_dim": 8960, "num_heads": 12, "num_layers": 30}
SMALL_WAN = {"dim": 256, "ffn_dim": 512, "num_heads": 2, "num_layers": 1}
MODELS = {
    "sdxl": Model("SDXL", SDXL, SMALL_SDXL, torch.float16, (1, 4, 128, 128), (77, 2048, 1280), cfg=7.0),
    "flux": Model("Flux", FLUX, SMALL_FLUX, torch.bfloat16, (1, 16, 128, 128), (512, 4096, 768)),
    "wan": Model("WAN21_T2V", WAN, SMALL_WAN, torch.float16, (1, 16, 21, 60, 104), (512, 4096, 768)),
}


class Sampled(NamedTuple):
    latent: torch.Tensor
    seconds: float
    peak_bytes: int


def build(model: Model) -> Any:
    import comfy.model_management
    import comfy.model_patcher
    import comfy.supported_models

    device = comfy.model_management.get_torch_device()
    config = getattr(comfy.supported_models, model.kind)(model.config | ({} if GPU else model.shrunk))
    config.set_inference_dtype(model.dtype if GPU else torch.float32, None)
    built = config.get_model({}, "", device=device)
    for name, weight in built.diffusion_model.named_parameters():
        if weight.ndim > 1:
            weight.data.normal_(std=weight[0].numel() ** -0.5)
        else:
            weight.data.fill_(not name.endswith("bias"))
    return comfy.model_patcher.ModelPatcher(built, load_device=device, offload_device=device)


def sample(patcher: Any, model: Model) -> Sampled:
    import comfy.sample

    torch.manual_seed(0)
    (tokens, width, pooled), shape = model.prompt, model.latent if GPU else (*model.latent[:-2], 8, 8)
    prompts = [[[torch.randn(1, tokens, width), {"pooled_output": torch.randn(1, pooled)}]] for _ in range(2)]
    noise, empty = torch.randn(shape), torch.zeros(shape)
    if GPU:
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    with torch.inference_mode():
        latent = comfy.sample.sample(
            patcher, noise, STEPS, model.cfg, "euler", "simple", *prompts, empty, disable_pbar=True
        )
    return Sampled(latent.cpu(), time.perf_counter() - start, torch.cuda.max_memory_allocated() if GPU else 0)


def compare(name: str) -> None:
    import aule_kernels as aule
    from comfyui_aule import switch
    from comfyui_aule.nodes import patch

    model = MODELS[name]
    stock = build(model)
    patchers = {"unpatched": stock, "node": patch.AuleAttentionPatch().patch(stock)[0], "switch": stock}
    runs: dict[str, list[Sampled]] = {way: [] for way in patchers}
    served = {}
    for _ in range(2 + ROUNDS):  # the first two compile, check and race
        for way, patcher in patchers.items():
            covered = switch.covering([stock], [stock]) if way == "switch" else contextlib.nullcontext()
            with aule.record() as report, covered:
                runs[way].append(sample(patcher, model))
            served[way] = report.calls
    seconds = {way: statistics.median(run.seconds for run in own[2:]) for way, own in runs.items()}
    want = runs["unpatched"][-1].latent
    for way, (first, *_, last) in runs.items():
        memory = f", peak {max(run.peak_bytes for run in runs[way]) / 2**20:.0f} MiB" * GPU
        speed = f"{seconds['unpatched'] / seconds[way]:.2f}x ({seconds[way]:.2f} s, first {first.seconds:.1f} s)"
        difference = (last.latent - want).norm() / want.norm()
        print(f"{name}, {way}: {speed}{memory}, difference {difference:.0e}, calls {served[way]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comfyui", help="ComfyUI's folder")
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    options = parser.parse_args()
    sys.path[:0] = [options.comfyui, str(Path(__file__).resolve().parent.parent)]
    import comfy.cli_args
    import comfyui_version

    comfy.cli_args.args.cpu, comfy.cli_args.args.highvram = not GPU, GPU
    device = torch.cuda.get_device_name() if GPU else "the CPU, with shrunk models"
    print(f"ComfyUI {comfyui_version.__version__} on {device}")
    for name in options.models or MODELS:
        compare(name)


if __name__ == "__main__":
    main()
