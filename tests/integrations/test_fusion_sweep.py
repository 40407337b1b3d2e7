"""Every diffusers transformer that has a QK-norm, against itself without Aule."""

import pytest
import torch
from support import dits
from support.contract import DEVICE
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import aule_kernels as aule
from aule_kernels.dispatch import routing

pytestmark = pytest.mark.filterwarnings("ignore")

# Some of these models' layers run their own operations, for this reason. All layers of all the others are fused.
NOT_FUSED = {
    "Kandinsky5Transformer3DModel": "the pass differed",  # in fp32, since it rounds to bf16 on the way
    "Kandinsky6SRTransformer3DModel": "reshapes across its tokens",
    "MochiTransformer3DModel": "reshapes across its tokens",
    "WanAnimate2Transformer3DModel": "reshapes across its tokens",
    "WanAnimateTransformer3DModel": "reshapes across its tokens",
}
IN_USE = ["Flux", "Flux3", "HunyuanVideo15", "Krea2", "LTX2Video", "MiniMaxH3", "QwenImage", "SD3", "Wan"]
SAMPLE = [f"{name}Transformer?DModel" for name in IN_USE if name != "LTX2Video"]


@pytest.fixture(autouse=True)
def fusing(monkeypatch):
    """Attention itself runs on torch, which is quick without a GPU."""
    monkeypatch.setattr(routing, "prefers_triton", lambda *_: True)
    with torch.inference_mode():
        yield


def observed(model, inputs):
    """Its result, each module's calls with their inputs, and the random state. Every module draws a number."""
    calls = []

    def before(module, args):
        calls.append((module, [each.clone() for each in tree_leaves(args) if torch.is_tensor(each)]))

    def after(module, *_):
        calls.append((module, [torch.rand(())]))

    torch.manual_seed(1)
    handles = [
        each
        for module in model.modules()
        for each in (module.register_forward_pre_hook(before), module.register_forward_hook(after))
    ]
    result = dits.run(model, inputs)
    for handle in handles:
        handle.remove()
    return result, calls, torch.get_rng_state()


def test_no_model_is_left_out():
    assert set(dits.with_qk_norms()) == set(dits.DITS)


@pytest.mark.parametrize("name", dits.DITS)
@pytest.mark.sampled(*SAMPLE, "Mochi*")
def test_a_model_does_what_it_does_without_aule(name):
    model, inputs = dits.moved(*dits.build(name), DEVICE, torch.float32)
    want, stock_calls, stock_state = observed(model, inputs)
    aule.enable(model, backend="torch")
    results = []
    for _ in ("watched", "put off"):
        with aule.record() as report:
            got, calls, state = observed(model, inputs)
        results.append(got)
        assert [module for module, _ in calls] == [module for module, _ in stock_calls] and torch.equal(
            state, stock_state
        )
        assert_close(
            [got, *(seen for _, seen in calls)], [want, *(seen for _, seen in stock_calls)], atol=1e-4, rtol=1e-4
        )
        refusals = [reason for reason in report.fallbacks if reason.startswith("not fused")]
        assert [NOT_FUSED.get(name, "none") in reason for reason in refusals] == [True] * (name in NOT_FUSED), refusals
        assert report.fused or name in NOT_FUSED
    assert name in NOT_FUSED or torch.equal(*results)  # a seed's first picture is its second


@pytest.mark.parametrize("name", IN_USE)
@pytest.mark.parametrize("way", ["bf16", "autocast"])
@pytest.mark.sampled("bf16-MiniMaxH3", "autocast-Flux")
def test_todays_models_are_fused_in_16_bits(name, way):
    (name,) = (each for each in dits.DITS if each.startswith(f"{name}Transformer"))
    model, inputs = dits.moved(*dits.build(name), DEVICE, torch.bfloat16 if way == "bf16" else torch.float32)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=way == "autocast"):
        want = dits.run(model, inputs)
        with aule.record() as report:
            results = [dits.run(aule.enable(model, backend="torch"), inputs) for _ in range(2)]
    assert ("QK-norm" if "SD3" in name else "QK-norm and RoPE") in report.fused and "not fused" not in str(report)
    assert torch.equal(*results) and (results[0] - want).norm() < 0.02 * want.norm()
