"""Run transformers and diffusers on the aliases, which change the process for good.

python with_aliases.py before|after: whether the aliases are made before or after those libraries have looked.
"""

import importlib.metadata
import sys

import torch

import aule_kernels as aule

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if sys.argv[1] == "before":
    assert aule.alias_flash_attn() and aule.alias_sageattention()
    assert not {"transformers", "diffusers"} & set(sys.modules)

import transformers
from families import FAMILIES, run


def llama(implementation):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=99, initializer_range=0.5)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=implementation).to(DEVICE).eval()


def texts(model):
    """Without padding and with it, which takes the varlen function."""
    tokens = torch.arange(3, 21, device=DEVICE).view(2, 9)
    masks = (torch.ones_like(tokens), (tokens > 5).long())
    return [model.generate(tokens, attention_mask=mask, max_new_tokens=8, pad_token_id=0).tolist() for mask in masks]


eager_texts = texts(llama("eager"))
wan, given = FAMILIES["wan"]()
stock_clip = run(wan, given)
assert not transformers.utils.is_flash_attn_greater_or_equal("2.9")

assert aule.alias_flash_attn() and aule.alias_sageattention()
assert [importlib.metadata.version(name) for name in ("flash-attn", "sageattention")] == ["2.8.0", "2.2.0"]
assert transformers.utils.is_flash_attn_greater_or_equal("2.3")
with aule.record() as report:
    assert texts(llama("flash_attention_2")) == eager_texts
assert sum(report.calls.values()) == 2 * 2 * 8
assert any("packed sequences" in shape for shape in report.shapes)

for backend in (
    "flash",
    "flash_varlen",
    "sage",
    "sage_varlen",
    "_sage_qk_int8_pv_fp8_cuda",
    "_sage_qk_int8_pv_fp16_triton",
):
    wan.set_attention_backend(backend)
    with aule.record() as report:
        torch.testing.assert_close(run(wan, given), stock_clip, atol=1e-4, rtol=0)
    assert sum(report.calls.values()) == 4, backend
    assert any("int8 not used" in reason for reason in report.fallbacks) == ("sage" in backend)

# What HunyuanVideo and OmniGen2 import once they have found the package.
from flash_attn.flash_attn_interface import _flash_attn_forward
from flash_attn.ops.activations import swiglu

zeros, ramp = torch.zeros(1, 4, 1, 8), torch.arange(4.0).view(1, 4, 1, 1).expand(1, 4, 1, 8)
plain = {"window_size_left": -1, "window_size_right": -1, "softcap": 0.0, "alibi_slopes": None, "return_softmax": False}
torch.testing.assert_close(_flash_attn_forward(zeros, zeros, ramp, 0.0, 1.0, False, **plain)[0], zeros + 1.5)
torch.testing.assert_close(swiglu(ramp.half(), ramp.half() + 1), (ramp * ramp.sigmoid() * (ramp + 1)).half())
