"""Real architectures at their real sizes, with random weights, and the inputs of one step."""

import math
from collections.abc import Callable
from typing import Any

import torch

Built = tuple[torch.nn.Module, dict[str, Any]]


def _sd15(diffusers: Any) -> Built:
    model = diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
    inputs = {"sample": torch.randn(2, 4, 64, 64), "encoder_hidden_states": torch.randn(2, 77, 768)}
    return model, inputs | {"timestep": torch.tensor([500.0] * 2)}


def _sdxl(diffusers: Any) -> Built:
    model = diffusers.UNet2DConditionModel(
        sample_size=128,
        block_out_channels=(320, 640, 1280),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(5, 10, 20),
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )
    return model, {
        "sample": torch.randn(2, 4, 128, 128),
        "timestep": torch.tensor([500.0] * 2),
        "encoder_hidden_states": torch.randn(2, 77, 2048),
        "added_cond_kwargs": {"text_embeds": torch.randn(2, 1280), "time_ids": torch.randn(2, 6)},
    }


def _flux(diffusers: Any) -> Built:
    return diffusers.FluxTransformer2DModel(), {
        "hidden_states": torch.randn(1, 4096, 64),
        "encoder_hidden_states": torch.randn(1, 512, 4096),
        "pooled_projections": torch.randn(1, 768),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.cartesian_prod(torch.zeros(1), *[torch.arange(64.0).to(torch.get_default_dtype())] * 2),
        "txt_ids": torch.zeros(512, 3),
    }


def _wan(diffusers: Any) -> Built:
    return diffusers.WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=30), {
        "hidden_states": torch.randn(1, 16, 21, 60, 104),
        "timestep": torch.tensor([500.0]),
        "encoder_hidden_states": torch.randn(1, 512, 4096),
    }


def _flux2(diffusers: Any) -> Built:
    sizes = {"num_layers": 5, "num_single_layers": 20, "num_attention_heads": 24, "joint_attention_dim": 7680}
    zero, side = torch.zeros(1), torch.arange(64).to(torch.get_default_dtype())
    return diffusers.Flux2Transformer2DModel(**sizes), {
        "hidden_states": torch.randn(1, 4096, 128),
        "encoder_hidden_states": torch.randn(1, 512, 7680),
        "timestep": torch.tensor([0.5]),
        "guidance": torch.ones(1),
        "img_ids": torch.cartesian_prod(zero, side, side, zero),
        "txt_ids": torch.zeros(512, 4),
    }


def _qwen_image(diffusers: Any) -> Built:
    return diffusers.QwenImageTransformer2DModel(), {
        "hidden_states": torch.randn(1, 83 * 83, 64),
        "encoder_hidden_states": torch.randn(1, 128, 3584),
        "timestep": torch.tensor([0.5]),
        "img_shapes": [[(1, 83, 83)]],
    }


def _z_image(diffusers: Any) -> Built:
    model = diffusers.ZImageTransformer2DModel()
    for token in (model.x_pad_token, model.cap_pad_token):  # diffusers leaves them unset
        torch.nn.init.normal_(token)
    return model, {"x": [torch.randn(16, 1, 128, 128)], "t": torch.tensor([0.5]), "cap_feats": [torch.randn(128, 2560)]}


def _hunyuan_video(diffusers: Any) -> Built:
    return diffusers.HunyuanVideoTransformer3DModel(), {
        "hidden_states": torch.randn(1, 16, 9, 68, 120),
        "timestep": torch.tensor([500.0]),
        "encoder_hidden_states": torch.randn(1, 256, 4096),
        "encoder_attention_mask": (torch.arange(256) < 60).long()[None],
        "pooled_projections": torch.randn(1, 768),
        "guidance": torch.tensor([6000.0]),
    }


def _ltx(diffusers: Any) -> Built:
    latent = {"num_frames": 21, "height": 15, "width": 22}
    return diffusers.LTXVideoTransformer3DModel(), latent | {
        "hidden_states": torch.randn(2, 21 * 15 * 22, 128),
        "encoder_hidden_states": torch.randn(2, 128, 4096),
        "encoder_attention_mask": torch.ones(2, 128),
        "timestep": torch.tensor([500.0] * 2),
    }


def _sd35(diffusers: Any) -> Built:
    model = diffusers.SD3Transformer2DModel(
        num_layers=24,
        num_attention_heads=24,
        caption_projection_dim=1536,
        dual_attention_layers=tuple(range(13)),
        qk_norm="rms_norm",
    )
    return model, {
        "hidden_states": torch.randn(2, 16, 128, 128),
        "encoder_hidden_states": torch.randn(2, 333, 4096),
        "pooled_projections": torch.randn(2, 2048),
        "timestep": torch.tensor([500.0] * 2),
    }


def _ltx2(diffusers: Any) -> Built:
    latent = {"num_frames": 16, "height": 16, "width": 24, "audio_num_frames": 126}
    return diffusers.LTX2VideoTransformer3DModel(rope_type="split"), latent | {
        "hidden_states": torch.randn(2, 16 * 16 * 24, 128),
        "audio_hidden_states": torch.randn(2, 126, 128),
        "encoder_hidden_states": torch.randn(2, 1024, 3840),
        "audio_encoder_hidden_states": torch.randn(2, 1024, 3840),
        "timestep": torch.tensor([500.0] * 2),
    }


def _minimax_h3(diffusers: Any) -> Built:
    text, audio, grid = 256, 414, (37, 15, 26)
    lengths = torch.tensor([text, audio, math.prod(grid)])
    text_indices, audio_indices, video_indices = torch.arange(int(lengths.sum())).split(lengths.tolist())
    in_a_row = torch.arange(text + audio)[:, None].expand(-1, 3)
    return diffusers.MiniMaxH3Transformer3DModel(), {
        "hidden_states": torch.randn(1, math.prod(grid), 96),
        "audio_hidden_states": torch.randn(1, audio, 32),
        "encoder_hidden_states": torch.randn(1, text, 5120),
        "timestep": torch.tensor([0.5]),
        "timestep_indices": torch.zeros(int(lengths.sum()), dtype=torch.long),
        "token_tags": torch.tensor([1, 2, 0]).repeat_interleave(lengths),
        "position_ids": torch.cat([in_a_row, torch.cartesian_prod(*map(torch.arange, grid))]).float(),
        "video_indices": video_indices,
        "audio_indices": audio_indices,
        "text_indices": text_indices,
    }


# Pictures are 1024 x 1024, unless a size is given.
MODELS: dict[str, tuple[Callable[[Any], Built], torch.dtype]] = {
    "sd15": (_sd15, torch.float16),  # 512 x 512
    "sdxl": (_sdxl, torch.float16),
    "flux": (_flux, torch.bfloat16),
    "wan": (_wan, torch.bfloat16),  # 1.3B, 480p, 81 frames
    "flux2": (_flux2, torch.bfloat16),  # at the size of klein 4B
    "qwen_image": (_qwen_image, torch.bfloat16),  # 1328 x 1328
    "z_image": (_z_image, torch.bfloat16),
    "hunyuan_video": (_hunyuan_video, torch.bfloat16),  # 544p, 33 frames
    "ltx": (_ltx, torch.bfloat16),  # 2B, 480p, 161 frames
    "sd35": (_sd35, torch.bfloat16),  # Medium
    "ltx2": (_ltx2, torch.bfloat16),  # its pipeline's defaults: 512 x 768, 121 frames, with guidance
    "minimax_h3": (_minimax_h3, torch.bfloat16),  # 480p, 124 frames
}
