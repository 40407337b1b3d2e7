"""python override_cases.py COMFYUI_DIR"""

import itertools
import sys
from pathlib import Path
from types import SimpleNamespace

sys.path[:0] = [sys.argv[1], str(Path(__file__).parent.parent.parent)]

import comfy.cli_args

comfy.cli_args.args.cpu = True

import torch
from comfy.ldm.modules.attention import attention_pytorch, attention_sub_quad

import aule_kernels as aule
from aule_kernels.dispatch import cache, routes
from aule_kernels.dispatch.trials import race
from comfyui_aule import memory, patch, runs
from comfyui_aule.coverage import Coverage
from comfyui_aule.override import KEY, Override

torch.manual_seed(0)
COVERAGE = Coverage(aule.Host(), runs.Owner("a test"))
race._CPU_THREAD_SLICE_FLOPS, race.ROUNDS, race.MAX_REGRET = 1, 2, float("inf")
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
    routes.forget_routes()
    if ours:
        torch.testing.assert_close(attention_pytorch(*tensors, HEADS, mask, **named), want)
        assert "host " in cache.entries()[0].detail

# A function of ComfyUI's that would add a bool mask is handed an additive one.
tensors, mask = torch.randn(3, BATCH, KEYS, HEADS * WIDTH), torch.eye(KEYS, dtype=torch.bool)
with aule.configure(cpu=False):
    got = attention_sub_quad(*tensors, HEADS, mask, transformer_options={KEY: Override(COVERAGE)})
torch.testing.assert_close(got, attention_pytorch(*tensors, HEADS, mask))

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
