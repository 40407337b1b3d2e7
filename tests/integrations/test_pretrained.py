"""Real pretrained models, transformers' features, and training."""

import copy

import diffusers
import pytest
import torch
import transformers
from peft import LoraConfig
from support.families import FAMILIES, run

import aule_kernels as aule

TEXTS = ["The quick brown fox jumps over the", "Attention is"]
TINY = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 8}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.5}


@pytest.fixture(autouse=True)
def registered():
    aule.register_transformers()


@pytest.fixture(autouse=True)
def on_our_own_kernel():
    with aule.configure(backend="cpu"):
        yield


def both(kind, name, **options):
    return [kind.from_pretrained(name, attn_implementation=way, **options) for way in ("aule", "eager")]


def test_ddpm_pictures():
    pipe = diffusers.DDIMPipeline.from_pretrained("google/ddpm-cifar10-32")

    def draw():
        return pipe(generator=torch.Generator().manual_seed(0), num_inference_steps=8, output_type="np").images

    want = draw()
    aule.enable(pipe)
    with aule.record() as report:
        assert abs(draw() - want).max() < 1e-4
    assert report.calls == {"cpu": 8 * 6}


@pytest.mark.parametrize(("texts", "cache"), [(TEXTS[:1], None), (TEXTS, None), (TEXTS[:1], "static")])
def test_gpt2_greedy_text(texts, cache):
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2", padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    inputs = tokenizer(texts, return_tensors="pt", padding=True)
    with aule.record() as report:
        got, want = (
            model.generate(**inputs, max_new_tokens=10, do_sample=False, cache_implementation=cache)
            for model in both(transformers.AutoModelForCausalLM, "openai-community/gpt2")
        )
    assert torch.equal(got, want)
    assert report.calls == {"cpu": 10 * 12}


def test_t5_encoder_states():
    inputs = transformers.AutoTokenizer.from_pretrained("google/flan-t5-small")(
        TEXTS, return_tensors="pt", padding=True
    )
    with torch.no_grad(), aule.record() as report:
        got, want = (model(**inputs)[0] for model in both(transformers.T5EncoderModel, "google/flan-t5-small"))
    torch.testing.assert_close(got, want, atol=1e-4, rtol=0)
    assert report.calls == {"cpu": 8}


@pytest.mark.parametrize(
    "config",
    [
        transformers.LlamaConfig(**TINY),
        transformers.Gemma2Config(**TINY, attn_logit_softcapping=0.5, sliding_window=4),
        transformers.GptOssConfig(**TINY, num_local_experts=2, num_experts_per_tok=1, sliding_window=4),
    ],
    ids=["grouped heads", "softcap and window", "sinks"],
)
@pytest.mark.parametrize("padded", [False, True])
def test_architectures(config, padded):
    stock = transformers.AutoModel.from_config(copy.deepcopy(config), attn_implementation="eager").eval()
    model = transformers.AutoModel.from_config(copy.deepcopy(config), attn_implementation="aule").eval()
    model.load_state_dict(stock.state_dict())
    mask = torch.arange(9) >= torch.tensor([[0], [3 * padded]])
    tokens = torch.randint(1, 50, (2, 9))
    with torch.no_grad(), aule.record() as report:
        got, want = (each(tokens, attention_mask=mask.long())[0][mask] for each in (model, stock))
    torch.testing.assert_close(got, want, atol=1e-4, rtol=0)
    assert report.calls == {"cpu": 2}


def test_what_cannot_be_honoured_is_refused():
    model = transformers.AutoModel.from_config(transformers.LlamaConfig(**TINY), attn_implementation="aule")
    with pytest.raises(aule.AuleError, match="output_attentions"):
        model(torch.ones(1, 3).long(), output_attentions=True)


def losses(model, loss_of, steps, rate):
    optimiser = torch.optim.SGD([weight for weight in model.parameters() if weight.requires_grad], rate)
    curve = []
    for _ in range(steps):
        optimiser.zero_grad()
        (loss := loss_of(model)).backward()
        optimiser.step()
        curve.append(loss.item())
    return curve


def test_a_flux_lora_follows_the_stock_loss_curve():
    stock, inputs = FAMILIES["flux"]()
    stock.add_adapter(LoraConfig(r=4, target_modules=["to_q", "to_k", "to_v"]))
    model = aule.enable(copy.deepcopy(stock))
    with aule.record() as report:
        got, want = (losses(each, lambda each: run(each, inputs).square().mean(), 10, 10.0) for each in (model, stock))
    assert got == pytest.approx(want, rel=1e-4)
    assert got[-1] < 0.95 * got[0]
    assert report.calls == {"cpu": 20}


def test_gpt2_follows_the_stock_loss_curve():
    tokens = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")(
        TEXTS[0], return_tensors="pt"
    ).input_ids
    with aule.record() as report:
        got, want = (
            losses(model, lambda model: model(tokens, labels=tokens).loss, 3, 1e-3)
            for model in both(transformers.AutoModelForCausalLM, "openai-community/gpt2")
        )
    assert got == pytest.approx(want, rel=1e-3)
    assert got[-1] < 0.9 * got[0]
    assert report.calls == {"cpu": 36}
