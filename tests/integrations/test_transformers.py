"""`attn_implementation="aule"`: every architecture matches eager attention, or is refused by name."""

import functools
from types import SimpleNamespace

import pytest
import torch
import transformers
from support import architectures, generation
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.auto import modeling_auto

import aule_kernels as aule

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def on_our_own_kernel():
    aule.register_transformers(backend="cpu")


def compare(config, eager, uses, auto=transformers.AutoModel):
    """`uses` run a model, by name."""
    try:
        model = architectures.build(config, "aule", auto)
    except aule.AuleError as refusal:
        return "refused" if "aule" in str(refusal) else f"refused without a name: {refusal}"
    model.load_state_dict(eager.state_dict())
    with aule.record() as report, torch.no_grad():
        for name, use in uses.items():
            try:
                got, want = use(model), use(eager)
            except aule.AuleError as refusal:
                return f"{name}: {refusal}"
            if not (error := (got - want).abs().max() / want.abs().max().clamp(min=1)) < 1e-4:
                return f"{name}: off by {error:.2g}"
    return "matches" if report.calls else "has no attention"


def verdict(model_type):
    if (example := architectures.eager_example(model_type)) is None:
        return "no example"
    config, eager, examples = example
    uses = (functools.partial(architectures.result, inputs=inputs) for inputs in examples)
    return compare(config, eager, dict(zip(("unpadded", "padded"), uses, strict=True)))


def verdict_on_generation(model_type, auto=transformers.AutoModelForCausalLM):
    for config, eager in architectures.eager_models(model_type, auto):
        if uses := generation.uses_of(eager):
            return compare(config, eager, uses, auto)
    return "no example"


def assert_all_right(verdicts, least_matches):
    right = ("matches", "refused", "has no attention", "no example")
    assert {model_type: found for model_type, found in verdicts.items() if found not in right} == {}
    assert list(verdicts.values()).count("matches") >= least_matches


@pytest.mark.parametrize(
    "model_type", ["bert", "bart", "t5", "llama", "gemma2", "gpt_oss", "mistral", "qwen2_5_vl_vision", "vit"]
)
def test_common_architectures_match_eager(model_type):
    assert verdict(model_type) == "matches"


@pytest.mark.parametrize("model_type", ["splinter", "nllb-moe", "pegasus_x", "paligemma", "aimv2"])
def test_models_that_leave_causality_to_their_masks_match_eager(model_type):
    assert verdict(model_type) == "matches"


@pytest.mark.parametrize("model_type", ["bloom", "mpt", "deberta-v2", "git"])
def test_a_model_that_does_its_own_attention_is_refused_at_load(model_type):
    assert verdict(model_type) == "refused"


def test_a_model_that_picks_blocks_of_keys_is_refused_at_load():
    with pytest.raises(aule.AuleError, match="block_indices"), torch.device("meta"):
        architectures.build(transformers.AutoConfig.for_model("minimax_m3_vl"), "aule")


@pytest.mark.parametrize("model_type", ["llama", "deepseek_v32"])
def test_generation_matches_eager(model_type):
    assert verdict_on_generation(model_type) == "matches"


def test_a_model_that_drops_queries_keeps_their_positions():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 64, "vocab_size_per_layer_input": 64}
    layers = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    config = transformers.Gemma4TextConfig(**sizes, **layers, num_kv_shared_layers=2)
    auto = transformers.AutoModelForCausalLM
    assert compare(config, architectures.build(config, "eager", auto), generation.USES, auto) == "matches"


@pytest.mark.full
def test_every_architecture():
    assert_all_right({model_type: verdict(model_type) for model_type in modeling_auto.MODEL_MAPPING_NAMES}, 350)


@pytest.mark.full
@pytest.mark.parametrize(
    ("auto", "model_types", "least_matches"),
    [
        (transformers.AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, 130),
        (transformers.AutoModelForSeq2SeqLM, modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, 20),
        (transformers.AutoModelForImageTextToText, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, 50),
    ],
    ids=["causal", "seq2seq", "with pictures"],
)
def test_every_language_model_generates(auto, model_types, least_matches):
    assert_all_right({model_type: verdict_on_generation(model_type, auto) for model_type in model_types}, least_matches)


def attend(*tensors, **keywords):
    return ALL_ATTENTION_FUNCTIONS["aule"](SimpleNamespace(is_causal=False), *tensors, None, **keywords)[0]


def test_a_sink_takes_its_share_of_each_row():
    value, sinks = torch.ones(1, 2, 3, 4), torch.tensor([1.0, 3.0, 9.0]).log().expand(1, 2, 3)[..., None]
    out = attend(torch.zeros_like(value), value, value, sinks=sinks)
    assert out[0, :, 0, 0].tolist() == pytest.approx([3 / 4, 3 / 6, 3 / 12])


def test_each_query_sees_only_the_keys_that_it_lists():
    value = torch.tensor([1.0, 2.0, 4.0])[:, None].expand(1, 2, 3, 4)
    tensors = torch.zeros_like(value), value, value
    out = attend(*tensors, indices=torch.tensor([[[0, -1], [0, 2], [1, 2]]], dtype=torch.int32))
    assert out[0, :, 0, 0].tolist() == pytest.approx([1, 2.5, 3])
    with pytest.raises(aule.AuleError, match="takes indices as"):
        attend(*tensors, indices=torch.arange(3))


def test_a_layer_compiles_to_one_graph():
    layer, tensors = ALL_ATTENTION_FUNCTIONS["aule"], torch.randn(3, 1, 2, 5, 8).unbind()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    module = torch.nn.Module()
    torch.testing.assert_close(compiled(module, *tensors, None), layer(module, *tensors, None))


def test_an_unknown_keyword_that_may_change_the_scores_is_refused():
    tensors = torch.ones(3, 1, 2, 3, 4)
    with pytest.raises(aule.AuleError, match="relative_bias"):
        attend(*tensors, relative_bias=torch.ones(3, 3))
    assert attend(*tensors, position_ids=torch.arange(3), use_cache=True).eq(1).all()
