"""python override_cases.py COMFYUI_DIR"""

import importlib
import itertools
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

sys.path[:0] = [sys.argv[1], str(Path(__file__).parent.parent.parent)]

import comfy.cli_args

comfy.cli_args.args.cpu = True

import torch
from comfy.ldm.modules import attention
from comfy.ldm.modules.attention import attention_pytorch, attention_sub_quad

import aule_kernels as aule
from aule_kernels.dispatch import cache, hot_path
from aule_kernels.dispatch.trials import race
from comfyui_aule import runs
from comfyui_aule.nodes import patch
from comfyui_aule.takeover import memory
from comfyui_aule.takeover.coverage import Coverage
from comfyui_aule.takeover.override import KEY, Override

torch.manual_seed(0)
COVERAGE = Coverage(aule.Host(), runs.Owner("a test"))
race._CPU_THREAD_SLICE_FLOPS, race.ROUNDS = 1, 2
race.MAX_REGRET = race.QUIET_SECONDS = float("inf")  # the other worker must not postpone a race
BATCH, HEADS, QUERIES, KEYS, WIDTH = 2, 4, 5, 7, 8
MASKS = [None, torch.randn(QUERIES, KEYS), torch.randn(BATCH, 1, KEYS), torch.randn(1, HEADS, QUERIES, KEYS)]
MASKS += [
    (torch.rand(shape) > 0.5).index_fill(-1, torch.tensor(0), True)
    for shape in [(QUERIES, KEYS), (BATCH, QUERIES, KEYS)]
]
KEYWORDS = [{}, {"scale": 0.7}, {"enable_gqa": True}, {"low_precision_attention": False, "from_the_future": object()}]

for layout, split_out, mask, keywords, ours in itertools.product(
    ["flat", "heads", "sd3"], [False, True], MASKS, KEYWORDS, [True, False]
):
    kv_heads = 2 if "enable_gqa" in keywords else HEADS
    q, k, v = (torch.randn(BATCH, *size, WIDTH) for size in [(QUERIES, HEADS), (KEYS, kv_heads), (KEYS, kv_heads)])
    tensors = {
        "flat": (q.flatten(2), k.flatten(2), v.flatten(2)),
        "heads": (q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)),
        "sd3": (q.flatten(2), k.flatten(2), v),
    }[layout]
    if layout == "sd3" and kv_heads != HEADS:
        continue
    named = {"skip_reshape": layout == "heads", "skip_output_reshape": split_out, **keywords}
    want = attention_pytorch(*tensors, HEADS, mask, **named)
    named["transformer_options"] = {KEY: Override(COVERAGE)}
    with aule.configure(backend="cpu", cpu=ours), aule.record() as report:
        torch.testing.assert_close(attention_pytorch(*tensors, HEADS, mask, torch.float32, **named), want)
        torch.testing.assert_close(attention_pytorch(*tensors, heads=HEADS, mask=mask, **named), want)
        with COVERAGE.entered():  # and with no hook
            torch.testing.assert_close(
                attention_pytorch(*tensors, HEADS, mask, **named | {"transformer_options": None}), want
            )
    assert report.calls == {"cpu" if ours else "host": 3}

    # A race hands ComfyUI's function a slice, which it must take.
    cache.clear()
    hot_path.forget_routes()
    if ours:
        torch.testing.assert_close(attention_pytorch(*tensors, HEADS, mask, **named), want)
        assert "host " in cache.entries()[0].detail

# A function of ComfyUI's that would add a bool mask is handed an additive one.
tensors, mask = torch.randn(3, BATCH, KEYS, HEADS * WIDTH), torch.eye(KEYS, dtype=torch.bool)
with aule.configure(cpu=False):
    got = attention_sub_quad(*tensors, HEADS, mask, transformer_options={KEY: Override(COVERAGE)})
torch.testing.assert_close(got, attention_pytorch(*tensors, HEADS, mask))

# A request for fp32 scores reaches the kernels, whether the layer makes it or the whole program does.
for precision, forced in itertools.product([None, torch.float32], [None, {torch.float16: torch.float32}]):
    with (
        mock.patch.object(attention, "FORCE_UPCAST_ATTENTION_DTYPE", forced),
        mock.patch.object(aule.Host, "attention", wraps=aule.Host.attention) as hosted,
    ):
        attention_sub_quad(*tensors.half(), HEADS, None, precision, transformer_options={KEY: Override(COVERAGE)})
    assert hosted.call_args.kwargs["fp32_scores"] == bool(precision or forced)

# On the alias, ComfyUI's own function still chooses the calls that go to SageAttention.
assert aule.alias_sageattention() and importlib.import_module("sageattention")
for takes_masks, mask in itertools.product([False, True], [None, torch.zeros(KEYS, KEYS)]):
    sage = {"sageattn": aule.sageattention.sageattn, "SAGE_ATTENTION_SUPPORTS_MASK": takes_masks}
    with mock.patch.multiple(attention, create=True, **sage), COVERAGE.entered(), aule.record() as report:
        attention.attention_sage(*tensors, HEADS, mask)
    assert ("int8" in str(report)) == (takes_masks or mask is None)

# In the newer contract, a checkpoint's layers can name an attention of their own.
network = torch.nn.Sequential(torch.nn.Identity())
assert not patch._has_preferred_attention(SimpleNamespace(model=network))
network[0].comfy_attention = SimpleNamespace(function=attention_pytorch)
assert patch._has_preferred_attention(SimpleNamespace(model=network))


# ComfyUI is told to reserve less only while our kernels serve the model.
class Model:
    def memory_required(self, shape):
        return 750

    def get_dtype(self):
        return torch.float16


patcher = SimpleNamespace(model=Model(), load_device=torch.device("cpu"))
for settings, reserved in (({}, 100), ({"cpu": False}, 750)):
    with memory.reserving_less(aule.Host(**settings), patcher):
        assert round(patcher.model.memory_required(None)) == reserved
    assert patcher.model.memory_required(None) == 750
print("all match")
