"""Any of transformers' architectures, shrunk to a few thousand random weights, with inputs for it."""

import contextlib
import copy
import inspect
import itertools

import torch
import transformers

MAX_WEIGHTS = 70_000_000
_SIZES = {
    32: "hidden_size d_model n_embd embed_dim dim embedding_size intermediate_size ffn_dim d_ff n_inner hidden_dim "
    "encoder_ffn_dim decoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size ffn_hidden_size image_size "
    "encoder_hidden_size out_hidden_size",
    16: "mamba_d_head mamba_headdim mamba_d_state mamba_chunk_size",
    8: "head_dim d_kv patch_size kv_lora_rank q_lora_rank v_head_dim",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads "
    "num_key_value_heads num_kv_heads num_experts num_local_experts n_routed_experts sliding_window "
    "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads n_mamba_heads index_topk",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers depth "
    "num_experts_per_tok num_experts_per_token attn_layer_period",
    1: "n_group topk_group n_shared_experts attn_layer_offset "
    "pad_token_id bos_token_id eos_token_id decoder_start_token_id",
    64: "vocab_size vocab_size_per_layer_input",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}


def _shrink(config, fills_gaps):
    """Some defaults leave out what every checkpoint sets. For others, a size that is left out has a meaning."""
    for name, given in list(vars(config).items()):
        if isinstance(given, transformers.PreTrainedConfig):
            _shrink(given, fills_gaps)
        elif name in SIZES and (type(given) is int or (given is None and (fills_gaps or name == "head_dim"))):
            setattr(config, name, SIZES[name])
        elif name.endswith("layer_types") and given:
            kinds = list(dict.fromkeys(given))
            setattr(config, name, [kinds[0], kinds[-1]])
    if "qk_rope_head_dim" in vars(config):  # latent attention derives its widths
        vars(config).update(head_dim=4, qk_head_dim=8)
    rope = getattr(config, "rope_parameters", None) or {}
    if "mrope_section" in rope or (fills_gaps and "rope_theta" in rope):
        rope.update(mrope_section=[2, 1, 1], partial_rotary_factor=1.0)
    return config


def build(config, attention, auto=transformers.AutoModel):
    return auto.from_config(copy.deepcopy(config), attn_implementation=attention).float().eval()


def _packed_pictures():
    """Two pictures' patches in one sequence, as the vision towers of language models take them."""
    grid = torch.tensor([[1, 4, 4], [1, 2, 4]])
    return [
        {patches: torch.randn(shape), sizes: grid}
        for patches, sizes in itertools.product(("hidden_states", "pixel_values"), ("grid_thw", "image_grid_thw"))
        for shape in ((24, 384), (24, 192), (24, 3, 8, 8), (1, 24, 3, 8, 8))
    ]


def _sounds(padded):
    kinds = [{"input_values": torch.randn(2, *shape)} for shape in ((4000,), (1, 4000), (1024, 128))]
    for shape in ((80, 3000), (128, 3000), (40, 80), (40, 128), (40, 160), (40, 320)):
        frames = shape[shape[1] == 3000]
        kept = (torch.arange(frames) < torch.tensor([[frames], [frames // (1 + padded)]])).long()
        features = {"input_features": torch.randn(2, *shape)}
        kinds += [features | {"input_features_mask": kept}, features | {"attention_mask": kept}, features]
    return kinds


def _kinds_of_input(model, padded):
    """The first that the model accepts is used."""
    takes = inspect.signature(model.forward).parameters
    tokens, kept = torch.randint(3, 50, (2, 9)), torch.arange(9) < torch.tensor([[9], [9 - 4 * padded]])
    text = {"input_ids": tokens, "attention_mask": kept.long()}
    picture = {"pixel_values": torch.randn(2, getattr(model.config, "num_channels", 3), 32, 32)}
    clips = [{name: torch.randn(2, 4, 3, 32, 32)} for name in ("pixel_values", "pixel_values_videos")]
    embedded = [
        {name: torch.randn(2, 9, 32), "attention_mask": kept.long()} for name in ("inputs_embeds", "query_embeds")
    ]
    kinds = text, picture, text | picture, *clips, *_packed_pictures(), *_sounds(padded), *embedded
    usual = {"decoder_input_ids": tokens, "qformer_input_ids": tokens, "use_cache": False}
    usual = {name: given for name, given in usual.items() if name in takes}
    return [kind | usual for kind in kinds if kind.keys() <= takes.keys()]


def result(model, inputs):
    """Its first output, without the padded tokens."""
    torch.manual_seed(0)  # some draw noise, or hide patches
    with torch.no_grad():
        out = model(**inputs)[0]
    kept = inputs.get("attention_mask")
    return out[kept.bool()] if kept is not None and out.shape[:2] == kept.shape else out


def eager_models(model_type, auto=transformers.AutoModel):
    """Each config that this recipe can build, with its eager model."""
    for fills_gaps in (False, True):
        try:
            config = _shrink(transformers.AutoConfig.for_model(model_type), fills_gaps)
            with torch.device("meta"):
                if build(config, "eager", auto).num_parameters() > MAX_WEIGHTS:
                    continue
            model = build(config, "eager", auto).requires_grad_(False)
        except Exception:
            continue
        for weight in model.parameters():  # large enough that a wrong mask shows
            if weight.ndim > 1 and weight.is_floating_point():
                weight.normal_(std=0.15)
        yield config, model


def eager_example(model_type):
    """A config, its eager model, and inputs with and without padding. None where this recipe does not fit it."""
    for config, model in eager_models(model_type):
        for examples in zip(_kinds_of_input(model, False), _kinds_of_input(model, True), strict=True):
            with contextlib.suppress(Exception):
                if all(result(model, inputs).isfinite().all() for inputs in examples):
                    return config, model, examples
    return None
