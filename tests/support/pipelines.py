"""diffusers pipelines around tiny denoisers: pipe, inputs = build("Flux").

They have no text encoder and no VAE. Each gets those of `_inputs` that it has a name for, and those of its own entry.
"""

import inspect

import diffusers
import torch
from torch import ones, randn

from support import dits
from support.families import FAMILIES

STEPS = 10


class NoVae(torch.nn.Module):
    """What pipelines ask of a VAE when they only return latents."""

    dtype, device, temperal_downsample = torch.float32, torch.device("cpu"), (False, True, True)
    spatial_compression_ratio, temporal_compression_ratio = 8, 4

    def __init__(self):
        super().__init__()
        self.bn = torch.nn.BatchNorm2d(4)
        self.config = diffusers.configuration_utils.FrozenDict(
            **dict.fromkeys(
                ("block_out_channels", "encoder_block_out_channels", "latents_std", "latents_mean"), (1, 1, 1, 1)
            ),
            **dict.fromkeys(("latent_channels", "z_dim", "scale_factor_temporal", "temporal_compression_ratio"), 4),
            **dict.fromkeys(("scale_factor_spatial", "spatial_compression_ratio"), 8),
            **dict.fromkeys(("scaling_factor", "shift_factor", "batch_norm_eps"), 1.0),
        )


def _inputs():
    return {
        **dict.fromkeys(("prompt_embeds", "prompt_embeds_t5"), randn(1, dits.TEXT, 24)),
        **dict.fromkeys(("prompt_attention_mask", "prompt_embeds_mask"), ones(1, dits.TEXT, dtype=torch.bool)),
        "pooled_prompt_embeds": randn(1, 12),
        "prompt": None,
        "negative_prompt": None,
        "height": 32,
        "width": 32,
        "num_frames": 1,
        "guidance_scale": 1.0,
        "true_cfg_scale": 1.0,
        "use_resolution_binning": False,
        "num_inference_steps": STEPS,
        "output_type": "latent",
    }


_DDIM = {"scheduler": lambda: diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)}
_COG_DDIM = {"scheduler": diffusers.CogVideoXDDIMScheduler}
_GUIDER = {"guider": lambda: diffusers.ClassifierFreeGuidance(enabled=False)}
_SECOND_PROMPT = {"prompt_embeds_2": randn(1, 2, 24), "prompt_embeds_mask_2": ones(1, 2)}
_IMG2IMG = {"image": randn(1, 4, 4, 4), "strength": 0.9}
_AS_THEY_ARE = {
    **{
        name: f"{name}Transformer2DModel"
        for name in ["AuraFlow", "Bria", "Chroma", "CogView4", "ErnieImage", "Flux", "Flux2"]
    },
    **{name: f"{name}Transformer2DModel" for name in ["Lumina2", "OvisImage", "PRX", "QwenImage", "Sana"]},
    **{
        name: f"{name}Transformer3DModel"
        for name in ["AnyFlow", "EasyAnimate", "HunyuanVideo", "SanaVideo", "SkyReelsV2", "Wan"]
    },
    **dict.fromkeys(("Flux2Klein", "Flux2KleinKV"), "Flux2Transformer2DModel"),
    "LTX": "LTXVideoTransformer3DModel",
    "Lumina": "LuminaNextDiT2DModel",
    "PRXPixel": "PRXTransformer2DModel",
    "StableDiffusion3": "SD3Transformer2DModel",
}

# For each: its denoiser, that one's own sizes, the makers of its other components, and its own inputs.
PIPELINES = {
    **{name: (denoiser, {}, {}, {}) for name, denoiser in _AS_THEY_ARE.items()},
    "CogVideoX": ("CogVideoXTransformer3DModel", {}, _COG_DDIM, {}),
    "CogView3Plus": ("CogView3PlusTransformer2DModel", {}, _COG_DDIM, {}),
    "DDIM": ("unet2d", {}, _DDIM, {"output_type": "np"}),
    "DDPM": ("unet2d", {}, {"scheduler": diffusers.DDPMScheduler}, {"output_type": "np"}),
    "HiDreamImage": (
        "HiDreamImageTransformer2DModel",
        {},
        {},
        {"prompt_embeds_llama3": randn(1, 1, dits.TEXT, 24)},
    ),
    "HunyuanImage": ("HunyuanImageTransformer2DModel", {}, _GUIDER, _SECOND_PROMPT),
    "HunyuanVideo15": ("HunyuanVideo15Transformer3DModel", {"in_channels": 9}, _GUIDER, _SECOND_PROMPT),
    "Krea2": ("Krea2Transformer2DModel", {}, {}, {"prompt_embeds": randn(1, dits.TEXT, 2, 24), "guidance_scale": 0.0}),
    "Mochi": ("MochiTransformer3DModel", {}, {}, {"prompt_embeds": randn(1, dits.TEXT, 32)}),
    "MotifVideo": ("MotifVideoTransformer3DModel", {"in_channels": 9}, _GUIDER, {}),
    "NucleusMoEImage": ("NucleusMoEImageTransformer2DModel", {"out_channels": 1}, {}, {}),
    "StableDiffusion": ("unet", {}, {}, {}),
    "StableDiffusionImg2Img": ("unet", {}, _DDIM, _IMG2IMG),
    "StableDiffusion3Img2Img": ("SD3Transformer2DModel", {}, {}, _IMG2IMG),
    "ZImage": ("ZImageTransformer2DModel", {}, {}, {"prompt_embeds": [randn(dits.TEXT, 24)], "guidance_scale": 0.0}),
}


def minimax_h3():
    """It is only a modular pipeline, whose time runs from 0 to 1."""
    blocks = diffusers.modular_pipelines.minimax_h3.modular_blocks_minimax_h3.MiniMaxH3CoreDenoiseStep()
    pipe = diffusers.MiniMaxH3ModularPipeline(blocks=blocks)
    model = dits.build_model("MiniMaxH3Transformer3DModel", in_channels=24, audio_in_channels=32)
    schedulers = {name: diffusers.MiniMaxH3Scheduler() for name in ("scheduler", "audio_scheduler")}
    pipe.update_components(transformer=model, **schedulers)
    pipe.set_progress_bar_config(disable=True)
    sizes = {"height": 32, "width": 32, "num_frames": 124, "num_inference_steps": STEPS + 1}
    return pipe, sizes | {
        "prompt_embeds": randn(1, dits.TEXT, 24),
        "text_token_tags": ones(dits.TEXT, dtype=torch.long),
    }


def build(name):
    if name == "MiniMaxH3":
        return minimax_h3()
    denoiser, sizes, components, own = PIPELINES[name]
    owner = getattr(diffusers, f"{name}Pipeline")
    needed = inspect.signature(owner.__init__).parameters
    given = {
        each: None for each, parameter in needed.items() if parameter.default is parameter.empty and each != "self"
    }
    given |= dits.named_by(owner.__init__, {"vae": NoVae(), "requires_safety_checker": False})
    if denoiser in FAMILIES:
        given |= {"unet": FAMILIES[denoiser]()[0], "scheduler": diffusers.EulerDiscreteScheduler(steps_offset=1)}
    else:
        given |= {
            "transformer": dits.build_model(denoiser, **sizes),
            "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(),
        }
    pipe = owner(**given | {each: make() for each, make in components.items()})
    pipe.set_progress_bar_config(disable=True)
    return pipe, dits.named_by(pipe.__call__, _inputs()) | own
