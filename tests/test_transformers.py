"""`attn_implementation="aule"`: every architecture matches eager attention, or is refused by name."""

from types import SimpleNamespace

import pytest
import torch
from support import architectures
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

import aule_kernels as aule

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def on_our_own_kernel():
    aule.register_transformers(backend="cpu")


def verdict(model_type):
    if (example := architectures.eager_example(model_type)) is None:
        return "no example"
    config, eager, examples = example
    try:
        model = architectures.build(config, "aule")
    except aule.AuleError as refusal:
        return "refused" if "aule" in str(refusal) else f"refused without a name: {refusal}"
    model.load_state_dict(eager.state_dict())
    with aule.record() as report:
        for inputs in examples:
            try:
                got, want = (architectures.result(each, inputs) for each in (model, eager))
            except aule.AuleError as refusal:
                return "refused for its indices" if "sparse key indices" in str(refusal) else str(refusal)
            if not (error := (got - want).abs().max() / want.abs().max().clamp(min=1)) < 1e-4:
                return f"off by {error:.2g}"
    return "matches" if report.calls else "has no attention"


@pytest.mark.parametrize("model_type", ["bert", "bart", "t5", "llama", "gemma2", "gpt_oss", "mistral", "vit"])
def test_common_architectures_match_eager(model_type):
    assert verdict(model_type) == "matches"


@pytest.mark.parametrize("model_type", ["splinter", "nllb-moe", "pegasus_x", "paligemma", "aimv2"])
def test_models_that_leave_causality_to_their_masks_match_eager(model_type):
    assert verdict(model_type) == "matches"


@pytest.mark.parametrize("model_type", ["bloom", "mpt", "deberta-v2", "git"])
def test_a_model_that_does_its_own_attention_is_refused_at_load(model_type):
    assert verdict(model_type) == "refused"


@pytest.mark.full
def test_every_architecture():
    verdicts = {model_type: verdict(model_type) for model_type in MODEL_MAPPING_NAMES}
    right = ("matches", "refused", "refused for its indices", "has no attention", "no example")
    assert {model_type: found for model_type, found in verdicts.items() if found not in right} == {}
    assert list(verdicts.values()).count("matches") > 250


def attend(*tensors, **keywords):
    return ALL_ATTENTION_FUNCTIONS["aule"](SimpleNamespace(is_causal=False), *tensors, None, **keywords)[0]


def test_a_sink_takes_its_share_of_each_row():
    value, sinks = torch.ones(1, 2, 3, 4), torch.tensor([1.0, 3.0, 9.0]).log().expand(1, 2, 3)[..., None]
    out = attend(torch.zeros_like(value), value, value, sinks=sinks)
    assert out[0, :, 0, 0].tolist() == pytest.approx([3 / 4, 3 / 6, 3 / 12])


def test_an_unknown_keyword_that_may_change_the_scores_is_refused():
    tensors = torch.ones(3, 1, 2, 3, 4)
    with pytest.raises(aule.AuleError, match="relative_bias"):
        attend(*tensors, relative_bias=torch.ones(3, 3))
    assert attend(*tensors, position_ids=torch.arange(3), use_cache=True).eq(1).all()
