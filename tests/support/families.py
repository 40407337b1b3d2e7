"""Tiny random-weight diffusers models, one function per family: f() -> (model.eval(), kwargs).

    model, inputs = FAMILIES["flux"](); out = run(model, inputs)

Batch 2, ragged text masks where the model takes one. No downloads.
All-zero parameters are re-drawn: zero-initialised gates (ControlNet...) would hide a wrong attention.
"""

import diffusers
import torch
from torch import randn

FAMILIES = {}


def family(fn):
    def build():
        torch.manual_seed(0)
        model, inputs = fn()
        with torch.no_grad():
            for p in model.parameters():
                if not p.any():
                    p.normal_(std=0.1)
        return model.eval(), inputs

    build.__name__ = fn.__name__
    FAMILIES[fn.__name__] = build
    return build


def run(model, inputs):
    """Forward pass, flattened to one tensor."""

    def flat(x):
        return [x.flatten()] if torch.is_tensor(x) else [t for y in x if y is not None for t in flat(y)]

    return torch.cat(flat(model(**inputs, return_dict=False)))


def _mask(n=7, dtype=torch.long):
    mask = torch.ones(2, n, dtype=dtype)
    mask[1, n - 3 :] = 0
    return mask


def _timesteps():
    return torch.tensor([10.0, 500.0])


_UNET = {
    "block_out_channels": (16, 32),
    "layers_per_block": 1,
    "norm_num_groups": 8,
    "cross_attention_dim": 24,
    "attention_head_dim": 2,
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
}


@family
def unet():
    model = diffusers.UNet2DConditionModel(sample_size=8, up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"), **_UNET)
    return model, {
        "sample": randn(2, 4, 8, 8),
        "timestep": _timesteps(),
        "encoder_hidden_states": randn(2, 7, 24),
        "encoder_attention_mask": _mask(),
    }


def unet_ip_state(model):
    """A random IP-Adapter checkpoint for unet(), for model._load_ip_adapter_weights([...])."""
    g = torch.Generator().manual_seed(1)
    ip = {}
    for i, n in enumerate(n for n in model.attn_processors if "attn2" in n):
        dim = model.get_submodule(n.removesuffix(".processor")).to_q.out_features
        for w in ("to_k_ip", "to_v_ip"):
            ip[f"{2 * i + 1}.{w}.weight"] = randn(dim, 24, generator=g) * 0.3
    proj = {
        "proj.weight": randn(96, 12, generator=g),
        "proj.bias": torch.full((96,), 0.1),
        "norm.weight": torch.ones(24),
        "norm.bias": torch.full((24,), 0.1),
    }
    return {"image_proj": proj, "ip_adapter": ip}


@family
def unet_ip_adapter():
    model, inputs = unet()
    model._load_ip_adapter_weights([unet_ip_state(model)])
    return model, dict(inputs, added_cond_kwargs={"image_embeds": [randn(2, 1, 12)]})


@family
def unet_pag():
    from diffusers.models.attention_processor import PAGIdentitySelfAttnProcessor2_0

    model, inputs = unet()
    model.mid_block.attentions[0].transformer_blocks[0].attn1.processor = PAGIdentitySelfAttnProcessor2_0()
    return model, inputs


@family
def unet2d():
    model = diffusers.UNet2DModel(
        sample_size=8,
        block_out_channels=(16, 32),
        layers_per_block=1,
        norm_num_groups=8,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )
    return model, {"sample": randn(2, 3, 8, 8), "timestep": _timesteps()}


@family
def controlnet():
    model = diffusers.ControlNetModel(conditioning_embedding_out_channels=(8, 16), **_UNET)
    return model, {
        "sample": randn(2, 4, 8, 8),
        "timestep": _timesteps(),
        "encoder_hidden_states": randn(2, 7, 24),
        "controlnet_cond": randn(2, 3, 16, 16),
    }


@family
def vae_kl():
    return diffusers.AutoencoderKL(block_out_channels=(16,), norm_num_groups=8), {"sample": randn(2, 3, 8, 8)}


_VAE3D = {"base_dim": 4, "z_dim": 4, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1}


@family
def vae_wan():
    return diffusers.AutoencoderKLWan(**_VAE3D), {"sample": randn(2, 3, 5, 16, 16)}


@family
def vae_qwen():
    return diffusers.AutoencoderKLQwenImage(**_VAE3D), {"sample": randn(2, 3, 1, 16, 16)}


_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}


@family
def dit():
    model = diffusers.DiTTransformer2DModel(num_layers=2, sample_size=8, **_HEADS)
    return model, {
        "hidden_states": randn(2, 4, 8, 8),
        "timestep": _timesteps().long(),
        "class_labels": torch.tensor([1, 2]),
    }


@family
def sd3():
    model = diffusers.SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        joint_attention_dim=24,
        caption_projection_dim=32,
        pooled_projection_dim=12,
        dual_attention_layers=(0,),
        qk_norm="rms_norm",
        **_HEADS,
    )
    return model, {
        "hidden_states": randn(2, 4, 8, 8),
        "encoder_hidden_states": randn(2, 7, 24),
        "pooled_projections": randn(2, 12),
        "timestep": _timesteps(),
    }


def _ids(n, axes):
    return torch.stack([torch.arange(n) // (a + 1) for a in range(axes)], -1).float()


@family
def flux():
    model = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        joint_attention_dim=24,
        pooled_projection_dim=12,
        axes_dims_rope=(4, 4, 8),
        **_HEADS,
    )
    return model, {
        "hidden_states": randn(2, 16, 4),
        "encoder_hidden_states": randn(2, 8, 24),
        "pooled_projections": randn(2, 12),
        "timestep": _timesteps() / 1000,
        "img_ids": _ids(16, 3),
        "txt_ids": torch.zeros(8, 3),
    }


def flux_ip_state():
    g = torch.Generator().manual_seed(1)
    ip = {
        f"0.{w}.{k}": randn(*s, generator=g) * 0.3
        for w in ("to_k_ip", "to_v_ip")
        for k, s in (("weight", (32, 24)), ("bias", (32,)))
    }
    proj = {
        "proj.weight": randn(96, 12, generator=g),
        "proj.bias": torch.full((96,), 0.1),
        "norm.weight": torch.ones(24),
        "norm.bias": torch.full((24,), 0.1),
    }
    return {"image_proj": proj, "ip_adapter": ip}


@family
def flux_ip_adapter():
    model, inputs = flux()
    model._load_ip_adapter_weights([flux_ip_state()])
    return model, dict(inputs, joint_attention_kwargs={"ip_adapter_image_embeds": [randn(2, 1, 12)]})


@family
def flux2():
    model = diffusers.Flux2Transformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, joint_attention_dim=24, axes_dims_rope=(4, 4, 4, 4), **_HEADS
    )
    return model, {
        "hidden_states": randn(2, 16, 4),
        "encoder_hidden_states": randn(2, 8, 24),
        "timestep": _timesteps() / 1000,
        "guidance": torch.ones(2),
        "img_ids": _ids(16, 4),
        "txt_ids": _ids(8, 4),
    }


@family
def qwenimage():
    model = diffusers.QwenImageTransformer2DModel(
        in_channels=16, out_channels=4, num_layers=2, joint_attention_dim=24, axes_dims_rope=(8, 4, 4), **_HEADS
    )
    return model, {
        "hidden_states": randn(2, 16, 16),
        "encoder_hidden_states": randn(2, 8, 24),
        "encoder_hidden_states_mask": _mask(8),
        "timestep": _timesteps() / 1000,
        "img_shapes": [[(1, 4, 4)]] * 2,
    }


@family
def wan():
    model = diffusers.WanTransformer3DModel(
        in_channels=4, out_channels=4, text_dim=24, ffn_dim=32, num_layers=2, rope_max_seq_len=32, **_HEADS
    )
    return model, {
        "hidden_states": randn(2, 4, 2, 8, 8),
        "timestep": _timesteps(),
        "encoder_hidden_states": randn(2, 8, 24),
    }


@family
def hunyuan_video():
    model = diffusers.HunyuanVideoTransformer3DModel(
        in_channels=4,
        out_channels=4,
        num_layers=1,
        num_single_layers=1,
        num_refiner_layers=1,
        text_embed_dim=24,
        pooled_projection_dim=12,
        rope_axes_dim=(4, 6, 6),
        **_HEADS,
    )
    return model, {
        "hidden_states": randn(2, 4, 2, 8, 8),
        "timestep": _timesteps(),
        "encoder_hidden_states": randn(2, 7, 24),
        "encoder_attention_mask": _mask(),
        "pooled_projections": randn(2, 12),
        "guidance": torch.ones(2),
    }


@family
def ltx():
    model = diffusers.LTXVideoTransformer3DModel(
        in_channels=4, out_channels=4, cross_attention_dim=32, num_layers=2, caption_channels=24, **_HEADS
    )
    return model, {
        "hidden_states": randn(2, 32, 4),
        "encoder_hidden_states": randn(2, 8, 24),
        "timestep": _timesteps(),
        "encoder_attention_mask": _mask(8),
        "num_frames": 2,
        "height": 4,
        "width": 4,
    }


@family
def cogvideox():
    model = diffusers.CogVideoXTransformer3DModel(
        in_channels=4,
        out_channels=4,
        time_embed_dim=8,
        text_embed_dim=24,
        num_layers=2,
        sample_width=8,
        sample_height=8,
        sample_frames=5,
        max_text_seq_length=7,
        use_rotary_positional_embeddings=True,
        **_HEADS,
    )
    a = randn(32, 8).repeat_interleave(2, -1)
    return model, {
        "hidden_states": randn(2, 2, 4, 8, 8),
        "encoder_hidden_states": randn(2, 7, 24),
        "timestep": _timesteps(),
        "image_rotary_emb": (a.cos(), a.sin()),
    }


@family
def pixart():
    model = diffusers.PixArtTransformer2DModel(
        num_layers=2, cross_attention_dim=32, sample_size=8, caption_channels=24, **_HEADS
    )
    return model, {
        "hidden_states": randn(2, 4, 8, 8),
        "encoder_hidden_states": randn(2, 7, 24),
        "timestep": _timesteps(),
        "encoder_attention_mask": _mask(),
        "added_cond_kwargs": {"resolution": None, "aspect_ratio": None},
    }


@family
def sana():
    model = diffusers.SanaTransformer2DModel(
        in_channels=4,
        out_channels=4,
        num_layers=2,
        num_cross_attention_heads=2,
        cross_attention_head_dim=16,
        cross_attention_dim=32,
        caption_channels=24,
        sample_size=4,
        **_HEADS,
    )
    return model, {
        "hidden_states": randn(2, 4, 4, 4),
        "encoder_hidden_states": randn(2, 7, 24),
        "timestep": _timesteps(),
        "encoder_attention_mask": _mask(),
    }


@family
def zimage():
    model = diffusers.ZImageTransformer2DModel(
        in_channels=4,
        dim=32,
        n_layers=1,
        n_refiner_layers=1,
        n_heads=2,
        n_kv_heads=2,
        cap_feat_dim=24,
        axes_dims=[8, 4, 4],
        axes_lens=[256, 32, 32],
    )
    with torch.no_grad():  # may be created with torch.empty
        model.x_pad_token.normal_(), model.cap_pad_token.normal_()
    return model, {
        "x": [randn(4, 1, 8, 8), randn(4, 1, 8, 8)],
        "t": _timesteps() / 1000,
        "cap_feats": [randn(7, 24), randn(40, 24)],
    }
