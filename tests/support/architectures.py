"""Any of transformers' architectures, shrunk to a few thousand random weights, with inputs for it."""

import contextlib
import copy
import inspect

import torch
import transformers

MAX_WEIGHTS = 20_000_000
_SIZES = {
    32: "hidden_size d_model n_embd embed_dim dim embedding_size intermediate_size ffn_dim d_ff n_inner hidden_dim "
    "encoder_ffn_dim decoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size ffn_hidden_size image_size",
    8: "head_dim d_kv patch_size kv_lora_rank q_lora_rank v_head_dim",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads "
    "num_key_value_heads num_kv_heads num_experts num_local_experts n_routed_experts sliding_window "
    "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers depth "
    "num_experts_per_tok",
    1: "n_group topk_group pad_token_id bos_token_id eos_token_id decoder_start_token_id",
    64: "vocab_size vocab_size_per_layer_input",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}


def _shrink(config):
    for name, given in list(vars(config).items()):
        if isinstance(given, transformers.PreTrainedConfig):
            _shrink(given)
        elif name in SIZES and (type(given) is int or (name, given) == ("head_dim", None)):
            setattr(config, name, SIZES[name])
        elif name.endswith("layer_types") and given:
            setattr(config, name, [given[0], given[-1]])
    if "qk_rope_head_dim" in vars(config):  # latent attention derives its widths
        vars(config).update(head_dim=4, qk_head_dim=8)
    if "mrope_section" in (rope := getattr(config, "rope_parameters", None) or {}):
        rope.update(mrope_section=[2, 1, 1], partial_rotary_factor=1.0)
    return config


def build(config, attention):
    return transformers.AutoModel.from_config(copy.deepcopy(config), attn_implementation=attention).float().eval()


def _kinds_of_input(model, padded):
    """The first that the model accepts is used."""
    takes = inspect.signature(model.forward).parameters
    tokens, kept = torch.randint(3, 50, (2, 9)), torch.arange(9) < torch.tensor([[9], [9 - 4 * padded]])
    text = {"input_ids": tokens, "attention_mask": kept.long()}
    picture = {"pixel_values": torch.randn(2, getattr(model.config, "num_channels", 3), 32, 32)}
    others = [{"pixel_values": torch.randn(2, 4, 3, 32, 32)}, {"input_values": torch.randn(2, 4000)}]
    others += [{"input_features": torch.randn(2, *shape)} for shape in ((80, 3000), (40, 80), (40, 128))]
    usual = {name: given for name, given in (("decoder_input_ids", tokens), ("use_cache", False)) if name in takes}
    return [kind | usual for kind in (text, picture, text | picture, *others) if kind.keys() <= takes.keys()]


def result(model, inputs):
    """Its first output, without the padded tokens."""
    torch.manual_seed(0)  # some draw noise, or hide patches
    with torch.no_grad():
        out = model(**inputs)[0]
    kept = inputs.get("attention_mask")
    return out[kept.bool()] if kept is not None and out.shape[:2] == kept.shape else out


def eager_example(model_type):
    """A config, its eager model, and inputs with and without padding. None where this recipe does not fit it."""
    with contextlib.suppress(Exception):
        config = _shrink(transformers.AutoConfig.for_model(model_type))
        with torch.device("meta"):
            if build(config, "eager").num_parameters() > MAX_WEIGHTS:
                return None
        model = build(config, "eager").requires_grad_(False)
        for weight in model.parameters():  # large enough that a wrong mask shows
            if weight.ndim > 1 and weight.is_floating_point():
                weight.normal_(std=0.15)
        for examples in zip(_kinds_of_input(model, False), _kinds_of_input(model, True), strict=True):
            with contextlib.suppress(Exception):
                if all(result(model, inputs).isfinite().all() for inputs in examples):
                    return config, model, examples
    return None
