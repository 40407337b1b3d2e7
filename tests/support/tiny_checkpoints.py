"""Write seeded random-weight files that ComfyUI 0.30's stock loaders accept (about 25 s, 1 GB).

    python tiny_checkpoints.py COMFYUI_DIR BASE_DIR     # then start ComfyUI with --base-directory BASE_DIR

At 128 px and 2 steps a sampler makes 28 attention calls on tiny_sd15, 4 on tiny_flux, 4 on tiny_sd3
and 8 on tiny_wan. tiny_sd15's CLIP can condition the Flux and SD3 files; Wan needs 4096-wide conditioning.
"""

import json
import sys
from pathlib import Path

comfyui, base = map(Path, sys.argv[1:3])
sys.path.insert(0, str(comfyui))

import comfy.cli_args

comfy.cli_args.args.cpu = True

import comfy.ops
import torch
from comfy.cldm.cldm import ControlNet
from comfy.clip_model import CLIPTextModel
from comfy.ldm.flux.model import Flux
from comfy.ldm.models.autoencoder import AutoencoderKL
from comfy.ldm.modules.diffusionmodules.mmdit import OpenAISignatureMMDITWrapper
from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel
from comfy.ldm.wan.model import WanModel
from safetensors.torch import save_file

OPS = comfy.ops.disable_weight_init
UNET = {
    "image_size": 32,
    "in_channels": 4,
    "model_channels": 320,
    "num_res_blocks": [1, 1],
    "channel_mult": [1, 2],
    "num_heads": 8,
    "use_spatial_transformer": True,
    "transformer_depth": [1, 1],
    "transformer_depth_output": [1, 1, 1, 1],
    "transformer_depth_middle": 1,
    "context_dim": 768,
    "legacy": False,
    "operations": OPS,
}


def random_weights(model, prefix=""):
    """Fill every tensor: ComfyUI leaves them uninitialised, and zeroed gates would hide a wrong attention."""

    def draw(name, like):
        if like.ndim > 1:
            return torch.randn(like.shape) * like[0].numel() ** -0.5
        return torch.zeros(like.shape) if name.endswith("bias") else torch.ones(like.shape)

    return {prefix + name: draw(name, like).half() for name, like in model.state_dict().items()}


def save(weights, folder, name):
    path = base / "models" / folder / f"{name}.safetensors"
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(weights, path)


def vae(channels):
    config = {
        "double_z": True,
        "z_channels": channels,
        "resolution": 256,
        "in_channels": 3,
        "out_ch": 3,
        "ch": 128,
        "ch_mult": [1, 2, 4, 4],
        "num_res_blocks": 2,
        "attn_resolutions": [],
        "dropout": 0.0,
    }
    return AutoencoderKL(embed_dim=channels, ddconfig=config)


torch.manual_seed(0)
clip = CLIPTextModel(json.loads((comfyui / "comfy/sd1_clip_config.json").read_text()), torch.float32, "cpu", OPS)
save(
    random_weights(UNetModel(out_channels=4, **UNET), "model.diffusion_model.")
    | random_weights(vae(4), "first_stage_model.")
    | random_weights(clip, "cond_stage_model.transformer."),
    "checkpoints",
    "tiny_sd15",
)
save(random_weights(ControlNet(hint_channels=3, **UNET), "control_model."), "controlnet", "tiny_controlnet")
save(random_weights(vae(16)), "vae", "tiny_vae16")

flux = Flux(
    in_channels=16,
    out_channels=16,
    vec_in_dim=768,
    context_in_dim=768,
    hidden_size=256,
    mlp_ratio=4.0,
    num_heads=2,
    depth=1,
    depth_single_blocks=1,
    axes_dim=[16, 56, 56],
    theta=10000,
    patch_size=2,
    qkv_bias=True,
    guidance_embed=True,
    txt_ids_dims=[],
    operations=OPS,
)
wan = WanModel(dim=256, ffn_dim=512, num_heads=2, num_layers=2, operations=OPS)
sd3 = OpenAISignatureMMDITWrapper(
    input_size=None,
    depth=2,
    in_channels=16,
    adm_in_channels=768,
    num_patches=1024,
    pos_embed_max_size=32,
    qk_norm="rms",
    operations=OPS,
    context_embedder_config={"target": "torch.nn.Linear", "params": {"in_features": 768, "out_features": 128}},
)
for name, model in {"tiny_flux": flux, "tiny_wan": wan, "tiny_sd3": sd3}.items():
    save(random_weights(model), "diffusion_models", name)
