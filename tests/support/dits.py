"""Every diffusers transformer that has a QK-norm, built tiny: model, inputs = build("Krea2Transformer2DModel").

A class gets those of SIZES and of `_inputs` that it has a name for. Its entry in DITS gives what differs.
"""

import inspect
import re
from pathlib import Path

import diffusers.models.transformers
import torch
from torch import arange, ones, randn, zeros
from torch.utils._pytree import tree_leaves, tree_map_only


def _each(value, names):
    return dict.fromkeys(names.split(), value)


SIZES = {
    **_each(1, "num_layers num_single_layers num_refiner_layers n_layers n_refiner_layers num_hidden_layers depth"),
    **_each(1, "num_mmdit_layers num_single_dit_layers mmdit_layers num_text_blocks num_visual_blocks dit_depth"),
    **_each(1, "num_audio_blocks approximator_layers num_layerwise_text_blocks num_refiner_text_blocks"),
    **_each(1, "num_key_value_heads num_kv_heads perceiver_num_layers"),
    **_each(2, "num_attention_heads n_heads n_kv_heads num_heads dit_heads num_cross_attention_heads"),
    **_each(2, "audio_num_attention_heads text_num_attention_heads text_num_key_value_heads num_text_layers"),
    **_each(4, "in_channels out_channels in_visual_dim out_visual_dim cond_in_channels latent_dim io_channels"),
    **_each(4, "audio_in_channels audio_out_channels out_audio_dim ref_in_channels vace_in_channels out_dim"),
    **_each(8, "sample_size sample_width sample_height multiple_of condition_dim adaln_lora_dim pos_embed_max_size"),
    **_each(12, "pooled_projection_dim in_text_dim2 text_emb_dim"),
    **_each(16, "attention_head_dim head_dim cross_attention_head_dim audio_attention_head_dim time_embed_dim"),
    **_each(16, "time_dim adaln_dim approximator_num_channels approximator_hidden_dim time_embed_hidden_dim"),
    **_each(24, "joint_attention_dim text_dim text_embed_dim caption_channels cap_feat_dim text_in_dim in_text_dim"),
    **_each(24, "context_in_dim llm_features_dim text_hidden_dim dit_text_dim cond_token_dim text_embed_2_dim"),
    **_each(24, "image_embed_dim image_proj_dim"),
    **_each(32, "hidden_size dim model_dim dit_dim embed_dim ffn_dim ff_dim intermediate_size ffn_hidden_size"),
    **_each(32, "cross_attention_dim audio_cross_attention_dim caption_projection_dim rope_max_seq_len"),
    **_each(32, "text_intermediate_size moe_intermediate_dim vocab_size"),
    **_each((4, 6, 6), "axes_dims_rope rope_axes_dim axes_dims axes_dim_rope rope_dim rope_dim_list"),
    "mrope_section": (4, 2, 2),
}
IMAGE, VIDEO, BY_FRAME, CHANNELS_LAST, TOKENS = (
    (2, 4, 4, 4),
    (2, 4, 2, 4, 4),
    (2, 2, 4, 4, 4),
    (2, 2, 4, 4, 4),
    (2, 6, 4),
)
TEXT = 3  # tokens


def _ids(tokens, axes=3):
    return (arange(tokens)[:, None] + 1.0) // arange(1, axes + 1)


def _inputs(shape):
    batch = shape[0]
    return {
        "hidden_states": randn(shape),
        **_each(randn(batch, TEXT, 24), "encoder_hidden_states text_bth"),
        **_each(ones(batch, TEXT, dtype=torch.bool), "encoder_attention_mask encoder_mask"),
        **_each(torch.full((batch,), 0.5), "timestep timesteps"),
        **_each(randn(batch, 12), "pooled_projections pooled_embeds"),
        **_each(ones(batch, 2), "original_size target_size crop_coords"),
        "img_ids": _ids(6),
        "txt_ids": _ids(TEXT),
    }


def _tables(*shape):
    angles = randn(*shape, 8).repeat_interleave(2, -1)
    return angles.cos(), angles.sin()


def _complex(*shape):
    return torch.polar(ones(*shape, 8), randn(*shape, 8))


def _packed(*streams):
    """MiniMax H3's text and its other streams, in one sequence."""
    lengths = [TEXT, *(length for _, length in streams)]
    indices = arange(sum(lengths)).split(lengths)
    return {
        "timestep_indices": zeros(sum(lengths), dtype=torch.long),
        "token_tags": arange(len(lengths)).repeat_interleave(torch.tensor(lengths)),
        "position_ids": _ids(sum(lengths)),
        **{f"{name}_indices": each for (name, _), each in zip([("text", TEXT), *streams], indices, strict=True)},
    }


def _ideogram(text_tokens):
    return {
        "encoder_hidden_states": randn(2, text_tokens, 24),
        "position_ids": _ids(6).long().expand(2, -1, -1),
        "segment_ids": ones(2, 6),
        "indicator": torch.tensor([[3] * TEXT + [2] * 3] * 2),
    }


def _grid(*sizes):
    return [arange(size) for size in sizes]


_GUIDED = {"guidance": ones(2)}
_FLUX2 = {"axes_dims_rope": (4, 4, 4, 4)}, {"img_ids": _ids(6, 4), "txt_ids": _ids(TEXT, 4)}
_COGVIDEO = {"use_rotary_positional_embeddings": True, "max_text_seq_length": TEXT}, {"image_rotary_emb": _tables(8)}
_ANYFLOW = {"timestep": ones(2, 2), "r_timestep": ones(2, 2)}
_LTX = {"num_frames": 1, "height": 2, "width": 3}
_LTX2 = _LTX | {
    "audio_hidden_states": randn(2, 5, 4),
    "audio_encoder_hidden_states": randn(2, TEXT, 24),
    "audio_num_frames": 5,
}
_IMAGE_SHAPES = {"img_shapes": [[(1, 2, 3)]] * 2}
_NORMED = {"qk_norm": "rms_norm_across_heads"}

# For each class: the shape of its hidden states, its own sizes, and its own inputs.
DITS = {
    "AceStepTransformer1DModel": (
        TOKENS,
        {"in_channels": 12, "audio_acoustic_hidden_dim": 4},
        {"timestep_r": ones(2), "encoder_hidden_states": randn(2, TEXT, 32), "context_latents": randn(2, 6, 8)},
    ),
    "AnyFlowFARTransformer3DModel": (
        BY_FRAME,
        {"chunk_partition": (1, 1)},
        _ANYFLOW | {"chunk_partition": [1, 1]},
    ),
    "AnyFlowTransformer3DModel": (BY_FRAME, {}, _ANYFLOW),
    "AuraFlowTransformer2DModel": (IMAGE, {"pos_embed_max_size": 16}, {}),
    "BriaFibo2Transformer2DModel": (
        IMAGE,
        {"injection_layer_ids": (0,), "min_num_gist_tokens": 4, "max_num_gist_tokens": 4, "gist_step": 2},
        {"encoder_hidden_states": randn(2, 2, TEXT, 24)},
    ),
    "BriaFiboTransformer2DModel": (TOKENS, {"text_encoder_dim": 8}, {"text_encoder_layers": [randn(2, TEXT, 8)] * 2}),
    "BriaTransformer2DModel": (TOKENS, {}, {}),
    "ChromaTransformer2DModel": (TOKENS, {}, {}),
    "ChronoEditTransformer3DModel": (VIDEO, {}, {}),
    "CogVideoXTransformer3DModel": (BY_FRAME, *_COGVIDEO),
    "CogView3PlusTransformer2DModel": (IMAGE, {}, {}),
    "CogView4Transformer2DModel": (IMAGE, {"rope_axes_dim": (8, 8)}, {}),
    "ConsisIDTransformer3DModel": (BY_FRAME, *_COGVIDEO),
    "Cosmos3OmniTransformer": (
        VIDEO,
        {"latent_channel": 4, "patch_latent_dim": 16, "rope_axes_dim": (4, 2, 2), "dtype": "float32"},
        {
            **_each(arange(TEXT), "input_ids text_indexes"),
            **_each(arange(TEXT, TEXT + 4), "vision_sequence_indexes vision_mse_loss_indexes"),
            "position_ids": _ids(TEXT + 4).T.long(),
            "und_len": TEXT,
            "sequence_length": TEXT + 4,
            "vision_tokens": [randn(1, 4, 1, 4, 4)],
            "vision_token_shapes": [(1, 2, 2)],
            "vision_timesteps": ones(4),
            "vision_noisy_frame_indexes": [arange(1)],
        },
    ),
    "CosmosTransformer3DModel": (VIDEO, {"max_size": (4, 8, 8), "concat_padding_mask": False}, {}),
    "DreamLiteTransformer2DModel": (
        IMAGE,
        {"norm_num_groups": 2, "cross_attention_dim": 24, "qk_norm": "rms_norm", "num_kv_heads": None},
        {},
    ),
    "EasyAnimateTransformer3DModel": (VIDEO, {"patch_size": 2}, {}),
    "ErnieImageTransformer2DModel": (IMAGE, {}, {"text_lens": torch.tensor([TEXT, 2])}),
    "Flux2Transformer2DModel": (TOKENS, _FLUX2[0], _FLUX2[1] | _GUIDED),
    "Flux3Transformer2DModel": (TOKENS, *_FLUX2),
    "FluxTransformer2DModel": (TOKENS, {}, {}),
    "GlmImageTransformer2DModel": (
        IMAGE,
        {"prior_vq_quantizer_codebook_size": 8},
        {"prior_token_id": ones(2, 4, dtype=torch.long), "prior_token_drop": zeros(2, 4, dtype=torch.bool)},
    ),
    "HeliosTransformer3DModel": (VIDEO, {}, {}),
    "HiDreamImageTransformer2DModel": (
        IMAGE,
        {
            "patch_size": 2,
            "caption_channels": (24, 24),
            "llama_layers": (0, 0),
            "axes_dims_rope": (8, 4, 4),
            "max_resolution": (4, 4),
        },
        {
            "encoder_hidden_states_t5": randn(2, TEXT, 24),
            "encoder_hidden_states_llama3": randn(1, 2, TEXT, 24),
            "img_ids": None,
        },
    ),
    "HunyuanDiT2DModel": (
        IMAGE,
        {
            "patch_size": 2,
            "num_layers": 2,
            "cross_attention_dim": 24,
            "cross_attention_dim_t5": 24,
            "text_len": TEXT,
            "text_len_t5": TEXT,
            "activation_fn": "gelu-approximate",
        },
        {
            **_each(ones(2, TEXT), "text_embedding_mask text_embedding_mask_t5"),
            "encoder_hidden_states_t5": randn(2, TEXT, 24),
            "image_meta_size": ones(2, 6),
            "style": zeros(2, dtype=torch.long),
            "image_rotary_emb": _tables(4),
        },
    ),
    "HunyuanImageTransformer2DModel": (IMAGE, {"rope_axes_dim": (8, 8), "text_embed_2_dim": None}, {}),
    "HunyuanVideo15Transformer3DModel": (
        (2, 4, 2, 2, 2),
        {},
        {**_each(randn(2, 2, 24), "encoder_hidden_states_2 image_embeds"), "encoder_attention_mask_2": ones(2, 2)},
    ),
    "HunyuanVideoFramepackTransformer3DModel": (
        VIDEO,
        {"has_image_proj": True, "has_clean_x_embedder": True},
        _GUIDED
        | {
            "image_embeds": randn(2, 2, 24),
            **_each(randn(VIDEO), "latents_clean latents_history_2x latents_history_4x"),
            **_each(
                arange(2), "indices_latents indices_latents_clean indices_latents_history_2x indices_latents_history_4x"
            ),
        },
    ),
    "HunyuanVideoTransformer3DModel": (VIDEO, {}, _GUIDED),
    "Ideogram46Transformer2DModel": (TOKENS, {}, _ideogram(TEXT)),
    "Ideogram4Transformer2DModel": (TOKENS, {}, _ideogram(6)),
    "JoyImageEditPlusTransformer3DModel": ((2, 4, 4, 1, 2, 2), {}, {"shape_list": [[(1, 2, 2)]] * 2}),
    "JoyImageEditTransformer3DModel": (VIDEO, {}, {}),
    "Kandinsky5Transformer3DModel": (
        CHANNELS_LAST,
        {},
        {"visual_rope_pos": _grid(2, 2, 2), "text_rope_pos": arange(TEXT)},
    ),
    "Kandinsky6SRTransformer3DModel": ((1, 1, 8, 16, 9), {}, {}),
    "Kandinsky6Transformer3DModel": (
        CHANNELS_LAST,
        {"visual_cond": False, "in_audio_dim": 4},
        {"audio_hidden_states": randn(2, 5, 4)},
    ),
    "KandinskyS2VTransformer3DModel": (
        (1, 2, 4, 4, 4),
        {"in_audio_dim": 4, "enable_framepack": False, "audio_inject_layers": (0,)},
        {
            "audio_hidden_states": randn(1, 8, 4),
            "reference_hidden_states": randn(1, 1, 4, 4, 4),
            "memory_hidden_states": [randn(1, 1, 4, 4, 4)] * 3,
            "visual_rope_pos": _grid(2, 2, 2),
            "reference_rope_pos": _grid(1, 2, 2),
            "memory_rope_pos": [_grid(1, 2, 2)] * 3,
            "text_rope_pos": arange(TEXT),
            "audio_rope_pos": arange(8),
        },
    ),
    "Krea2Transformer2DModel": (
        TOKENS,
        {},
        {"encoder_hidden_states": randn(2, TEXT, 2, 24), "position_ids": _ids(TEXT + 6)},
    ),
    "LTX2VideoTransformer3DModel": (TOKENS, {"rope_type": "split"}, _LTX2),
    "LTXVideoTransformer3DModel": (TOKENS, {}, _LTX),
    "LongCatAudioDiTTransformer": (TOKENS, {}, {}),
    "LongCatImageTransformer2DModel": (TOKENS, {}, {}),
    "Lumina2Transformer2DModel": (IMAGE, {}, {}),
    "LuminaNextDiT2DModel": (
        IMAGE,
        {"cross_attention_dim": 24},
        {"image_rotary_emb": _complex(2, 2), "cross_attention_kwargs": {}},
    ),
    "MiniMaxH3ImageTransformer2DModel": (
        (2, 4, 16),
        {"rope_freq_dim": 2},
        _packed(("image", 4)) | {"pdd_step_index": 0},
    ),
    "MiniMaxH3Transformer3DModel": (
        (2, 4, 16),
        {"rope_freq_dim": 2},
        _packed(("video", 4), ("audio", 2)) | {"audio_hidden_states": randn(2, 2, 4)},
    ),
    "MochiTransformer3DModel": (
        VIDEO,
        {"pooled_projection_dim": 32, "text_embed_dim": 32},
        {"encoder_hidden_states": randn(2, TEXT, 32)},
    ),
    "MotifVideoTransformer3DModel": (VIDEO, {"enable_text_cross_attention_dual": True, "image_embed_dim": None}, {}),
    "NucleusMoEImageTransformer2DModel": (TOKENS, {"moe_enabled": False}, {"img_shapes": [(1, 2, 3)] * 2}),
    "OvisImageTransformer2DModel": (TOKENS, {}, {}),
    "PAN2Transformer3DModel": (VIDEO, {}, {}),
    "PRXTransformer2DModel": (IMAGE, {"axes_dim": [8, 8]}, {}),
    "QwenImage21Transformer2DModel": (
        (2, 4, 4),
        {},
        {"img_shapes": [[(1, 2, 2)]] * 2, "img_mask": torch.tensor([[False] * TEXT + [True]] * 2)},
    ),
    "QwenImageTransformer2DModel": (TOKENS, {"out_channels": 1}, _IMAGE_SHAPES),
    "RFD4ProteinaTransformer": (
        TOKENS,
        {
            "nlayers": 1,
            "token_dim": 32,
            "nheads": 2,
            "dim_cond": 16,
            "pair_repr_dim": 8,
            "tri_mult_c": 8,
            "feats_seq": ("xt_bb_ca",),
            "feats_cond_seq": ("time_emb_bb_ca",),
            "feats_pair_repr": ("xt_bb_ca_pair_dists",),
        },
        {
            **_each(ones(2), "bb_ca_time local_latents_time"),
            "bb_ca": randn(2, 6, 3),
            "local_latents": randn(2, 6, 4),
            "padding_mask": ones(2, 6),
            "conditioning": {"is_in_context_conditioning": zeros(2, 6), "supports_local_latent": ones(2, 6)},
        },
    ),
    "SD3Transformer2DModel": (IMAGE, {"num_layers": 2, "qk_norm": "rms_norm", "dual_attention_layers": (0,)}, {}),
    "SanaTransformer2DModel": (IMAGE, _NORMED, {}),
    "SanaVideoTransformer3DModel": (VIDEO, {}, {}),
    "SanaWMLTX2RefinerTransformer3DModel": (
        TOKENS,
        {},
        {"video_rotary_emb": tuple(each.flatten(2) for each in _tables(2, 6, 2))},
    ),
    "SanaWMTransformer3DModel": (
        (2, 4, 2, 2, 2),
        {"linear_head_dim": 16, "softmax_every_n": 1},
        {"encoder_hidden_states": randn(2, 1, TEXT, 24), "timestep": ones(2, 1, 2)},
    ),
    "SkyReelsV2Transformer3DModel": (VIDEO, {}, {}),
    "StableAudio3DiTModel": (
        (2, 4, 6),
        {"global_cond_dim": 12, "num_memory_tokens": 2, "embed_dim": 64},
        {"global_hidden_states": randn(2, 12)},
    ),
    "WanAnimate2Transformer3DModel": (
        VIDEO,
        {"in_dim": 8, "text_len": 4, "use_img_emb": False},
        {
            "condition_latents": randn(VIDEO),
            "kv_cache_mode": "extract",
            "seq_len": 8,
            "offset_grid_sizes": torch.tensor([[2, 2, 2]] * 2),
        },
    ),
    "WanAnimateTransformer3DModel": (
        (2, 12, 2, 4, 4),
        {
            "in_channels": 12,
            "latent_channels": 4,
            "image_dim": None,
            "motion_encoder_size": 16,
            "motion_encoder_channel_sizes": {"4": 8, "8": 8, "16": 8},
            "motion_style_dim": 8,
            "motion_dim": 4,
            "motion_encoder_dim": 8,
            "face_encoder_hidden_dim": 8,
            "face_encoder_num_heads": 2,
            "inject_face_latents_blocks": 1,
        },
        {"pose_hidden_states": randn(2, 4, 1, 4, 4), "face_pixel_values": randn(2, 3, 1, 16, 16)},
    ),
    "WanTransformer3DModel": (VIDEO, {}, {}),
    "WanVACETransformer3DModel": (VIDEO, {"vace_layers": [0]}, {"control_hidden_states": randn(VIDEO)}),
    "ZImageTransformer2DModel": (
        IMAGE,
        {},
        {"x": list(randn(2, 4, 1, 4, 4)), "t": ones(2) / 2, "cap_feats": list(randn(2, TEXT, 24))},
    ),
}


def model_class(name):
    return getattr(diffusers.models.transformers, name)


def with_qk_norms():
    """By diffusers' own source, so that a new model is noticed."""
    for name, owner in vars(diffusers.models.transformers).items():
        is_model = inspect.isclass(owner) and issubclass(owner, diffusers.ModelMixin)
        if is_model and re.search(
            r"norm_q\b|q_norm|query_norm|qk_norm|q_rms", Path(inspect.getfile(owner)).read_text()
        ):
            yield name


def named_by(function, values):
    return {name: value for name, value in values.items() if name in inspect.signature(function).parameters}


def build_model(name, **sizes):
    """Weights that start as zeros, as ones or unset would hide a mix-up, so all are drawn anew."""
    torch.manual_seed(0)
    owner = model_class(name)
    model = owner(**named_by(owner.__init__, SIZES) | DITS[name][1] | sizes).eval().requires_grad_(False)
    for label, weight in model.named_parameters():
        if weight.ndim == 1 and "norm" in label and "bias" not in label:
            weight.uniform_(0.5, 1.5)
        else:
            weight.normal_(std=0.7 * max(weight.shape[1:].numel(), 1) ** -0.5 if weight.ndim > 1 else 0.2)
    return model


def build(name, **sizes):
    model, (shape, _, own) = build_model(name, **sizes), DITS[name]
    inputs = named_by(model.forward, _inputs(shape) | {"return_dict": False}) | own
    if name == "WanAnimate2Transformer3DModel":
        inputs["kv_cache"] = inspect.getmodule(model).WanAnimate2KVCache(1)
    return model, inputs


def run(model, inputs):
    return torch.cat([each.flatten() for each in tree_leaves(model(**inputs)) if torch.is_tensor(each)])


def moved(model, inputs, device, dtype):
    def move(tensor):
        return tensor.to(device, dtype if tensor.is_floating_point() else None)

    return model.to(device).to(dtype), tree_map_only(torch.Tensor, move, inputs)
