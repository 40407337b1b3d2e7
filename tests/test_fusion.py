"""QK-norm and RoPE in one pass: the kernel, and the diffusers families that run on it."""

import copy
import functools
import inspect
import textwrap
import types

import peft
import pytest
import torch
from diffusers.models import embeddings
from diffusers.models.transformers import transformer_flux, transformer_wan
from support.contract import DEVICE, DTYPES, between, for_examples, normal, one_of
from support.families import FAMILIES, run
from torch.nn import functional
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import aule_kernels as aule
from aule_kernels.backends.triton.prologue import plan
from aule_kernels.core.prologue import Recipe, Stream, plain_prologue
from aule_kernels.dispatch.prologue import fused_prologue

BOTH = "QK-norm and RoPE"
FUSED = {
    "flux": {BOTH: 2},
    "flux2": {BOTH: 2},
    "wan": {BOTH: 2, "QK-norm": 2},
    "qwenimage": {BOTH: 2},
    "zimage": {BOTH: 3},
    "hunyuan_video": {BOTH: 2},
    "ltx": {BOTH: 2, "QK-norm": 2},
    "sd3": {"QK-norm": 3},
}


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def build(family, dtype=torch.float32):
    """A norm's weights start as ones, which would hide a mix-up between norms."""
    model, given = FAMILIES[family]()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if ".norm_" in name and parameter.ndim == 1:
                parameter.uniform_(0.5, 1.5)
    moved = tree_map_only(torch.Tensor, lambda t: t.to(DEVICE, dtype if t.is_floating_point() else None), given)
    return model.to(DEVICE).to(dtype), moved


def matching_stock(model, given, **settings):
    """The report of a run on Aule that matches the same model without it."""
    want = run(model, given)
    with aule.record() as report:
        assert_close(run(aule.enable(model, backend="triton", **settings), given), want, atol=1e-4, rtol=0)
    aule.disable(model)
    return report


def test_the_kernel_on_random_streams(full):
    def check(draw):
        dtype, batch, heads, head_dim = (
            draw(each) for each in (one_of(*DTYPES), between(1, 2), one_of(1, 3), one_of(16, 40))
        )
        streams, recipes = [], []
        for tokens in draw(one_of((5,), (2, 3))):
            recipe = Recipe(draw(one_of(None, 1e-5)), *(draw(one_of(False, True)) for _ in range(4)))
            stream = Stream(normal(batch, tokens, heads, 2 * head_dim, dtype=dtype).to(DEVICE)[..., head_dim:])
            if recipe.eps:
                width = head_dim * (heads if recipe.across_heads else 1)
                stream = Stream(stream.rows, *(normal(width).to(DEVICE) if draw(one_of(0, 1)) else None for _ in "wb"))
            if pairs := draw(one_of(0, 3, head_dim // 2)):
                sizes = (draw(one_of(1, batch)), draw(between(1, tokens)), draw(one_of(1, heads)))
                cos, sin = normal(*sizes, pairs * (1 + recipe.per_column), 2).to(DEVICE).unbind(-1)
                stream = stream._replace(cos=cos, sin=sin)
            streams.append(stream)
            recipes.append(recipe)
        assert_close(fused_prologue(streams, recipes), torch.cat(list(map(plain_prologue, streams, recipes)), 1))

    for_examples(200 if full else 25, check)


def test_the_definition():
    rows, weight, bias, angles = normal(2, 3, 2, 8), normal(16), normal(16), normal(1, 3, 1, 4)
    normalised = functional.layer_norm(rows.flatten(2), (16,), weight, bias, 0.1).view(2, 3, 2, 4, 2)
    want = torch.view_as_real(torch.view_as_complex(normalised) * torch.exp(1j * angles)).flatten(3)
    assert_close(plain_prologue(Stream(rows, weight, bias, angles.cos(), angles.sin()), Recipe(0.1, True, True)), want)
    assert_close(
        plain_prologue(Stream(rows, weight[:8]), Recipe(0.1)), functional.rms_norm(rows, (8,), weight[:8], 0.1)
    )


@pytest.mark.parametrize("family", FUSED)
@pytest.mark.sampled("flux", "wan", "qwenimage", "sd3")
def test_every_family_matches_when_fused(family):
    report = matching_stock(*build(family))
    assert (report.fused, report.fallbacks) == (FUSED[family], {})
    assert "Fused:" in str(report)


@pytest.mark.parametrize("family", [pytest.param(name, marks=[pytest.mark.full] * (name != "wan")) for name in FUSED])
def test_rounding_in_bf16_is_no_difference(family):
    model, given = build(family, torch.bfloat16)
    with aule.record() as report:
        run(aule.enable(model, backend="triton"), given)
    assert report.fused == FUSED[family]


def test_it_can_be_switched_off_and_leaves_training_and_compiled_models_alone():
    model, given = build("flux")
    assert matching_stock(model, given, fuse=False).fused == {}
    aule.enable(model, backend="triton")
    with aule.record() as report:
        with torch.enable_grad():
            run(model, given).sum().backward()
        run(torch.compile(model, backend="eager", fullgraph=True), given)
    assert (report.fused, report.calls) == ({}, {"triton": 4})
    assert model.transformer_blocks[0].attn.norm_q.weight.grad.any()


def test_lora_fused_projections_and_copies_stay_fused():
    model, given = build("flux")
    model.fuse_qkv_projections()
    assert matching_stock(model, given).fused == FUSED["flux"]
    model, given = build("flux")
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "add_k_proj"], init_lora_weights=False))
    assert matching_stock(model, given).fused == FUSED["flux"]
    with aule.record() as report:
        run(copy.deepcopy(aule.enable(model, backend="triton")), given)
    assert report.fused == FUSED["flux"]


def edited(owner, old, new):
    """As a later diffusers might have it. A new class, since Aule reads each class's code once."""

    source = textwrap.dedent(inspect.getsource(owner.__call__))
    assert old in source
    scope = dict(owner.__call__.__globals__)
    exec(source.replace(old, new, 1), scope)
    return type(owner.__name__, (owner,), {"__call__": scope["__call__"]})()


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("x1 * cos - x2 * sin", "x1 * cos + x2 * sin", "differed"),
        (
            "key = apply_rotary_emb(key, *rotary_emb)",
            "key, value = (apply_rotary_emb(t, *rotary_emb) for t in (key, value))",
            "differed",
        ),
        ("attn.norm_k(key)", "attn.norm_k(key) * 2", "does more with queries or keys"),
        ("attn.norm_k(key)", "torch.tanh(attn.norm_k(key))", "passes queries or keys to tanh"),
    ],
)
@pytest.mark.sampled("x1*")
def test_an_altered_processor_is_left_unfused(old, new, reason):
    model, given = build("wan")
    model.blocks[0].attn1.set_processor(edited(transformer_wan.WanAttnProcessor, old, new))
    report = matching_stock(model, given)
    assert report.fused == {BOTH: 1, "QK-norm": 2}
    assert [reason in each for each in report.fallbacks] == [True]


@pytest.mark.parametrize("change", ["hook", "forward", "subclass"])
@pytest.mark.sampled("hook")
def test_a_norm_that_is_changed_later_runs_again(change):
    model, given = build("flux")
    assert matching_stock(model, given).fused == {BOTH: 2}
    norm = model.transformer_blocks[0].attn.norm_added_k

    def doubled(self, rows):
        return 2 * torch.nn.RMSNorm.forward(self, rows)

    if change == "hook":
        norm.register_forward_hook(lambda module, args, out: 2 * out)
    elif change == "forward":
        norm.forward = types.MethodType(doubled, norm)
    else:
        norm.__class__ = type("RMSNorm", (torch.nn.RMSNorm,), {"forward": doubled})
    report = matching_stock(model, given)
    assert report.fused == {BOTH: 1}
    assert [each.startswith("not fused: norm_added_k") for each in report.fallbacks] == [True]


@pytest.mark.parametrize(("family", "home"), [("flux", transformer_flux), ("hunyuan_video", embeddings)])
@pytest.mark.sampled("flux-*")
def test_a_rotation_that_is_patched_later_runs(family, home, monkeypatch):
    model, given = build(family)
    assert matching_stock(model, given).fused == {BOTH: 2}
    monkeypatch.setattr(home, "apply_rotary_emb", functools.wraps(home.apply_rotary_emb)(lambda rows, *_, **__: rows))
    report = matching_stock(model, given)
    assert report.fused == {}
    assert ["patched" in each for each in report.fallbacks] == [True]


def test_a_broken_kernel_is_caught(monkeypatch, caplog):
    prepare = plan.prepare
    monkeypatch.setattr(plan, "prepare", lambda *planned: lambda streams: prepare(*planned)(streams) * 1.001)
    assert matching_stock(*build("flux")).fallbacks == {"not fused: the prologue kernel failed its first-use check": 2}
    assert "are not fused" in caplog.text
