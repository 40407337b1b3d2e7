"""QK-norm and RoPE in one pass: the kernel, and the diffusers layers that run on it."""

import copy
import functools
import types

import gguf
import peft
import pytest
import torch
from diffusers.models import embeddings
from diffusers.models.transformers import transformer_flux
from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter
from support import dits
from support.contract import DEVICE, DTYPES, between, for_examples, normal, one_of
from support.dits import run
from torch.nn import functional
from torch.testing import assert_close

import aule_kernels as aule
from aule_kernels.backends.triton.prologue import plan
from aule_kernels.core.prologue import Recipe, Stream, plain_prologue
from aule_kernels.dispatch.prologue import fused_prologue
from aule_kernels.integrations.diffusers import fusion

BOTH = "QK-norm and RoPE"
FUSED = {"flux": {BOTH: 2}}


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def on_device(model, given):
    return dits.moved(model, given, DEVICE, torch.float32)


def build(family):
    return on_device(*dits.build(f"{family.title()}Transformer2DModel"))


def matching_stock(model, given, **settings):
    """The report of a run on Aule that matches the same model without it."""
    want = run(model, given)
    with aule.record() as report:
        assert_close(run(aule.enable(model, backend="triton", **settings), given), want, atol=1e-4, rtol=0)
    aule.disable(model)
    return report


def test_the_kernel_on_random_streams(full):
    def check(draw):
        dtype, out_dtype = draw(one_of(*DTYPES)), draw(one_of(*DTYPES))
        batch, heads, head_dim = draw(between(1, 2)), draw(one_of(1, 3)), draw(one_of(16, 40))
        streams, recipes = [], []
        for tokens in draw(one_of((5,), (2, 3))):
            flags = (draw(one_of(False, True)) for _ in range(4))
            recipe = Recipe(draw(one_of(None, 1e-5)), *flags, signs=draw(one_of((-1, 1), (1, 1), (1, -1))))
            stream = Stream(normal(batch, tokens, heads, 2 * head_dim, dtype=dtype).to(DEVICE)[..., head_dim:])
            if recipe.eps:
                width = head_dim * (heads if recipe.across_heads else 1)
                stream = Stream(stream.rows, *(normal(width).to(DEVICE) if draw(one_of(0, 1)) else None for _ in "wb"))
            if pairs := draw(one_of(0, 3, head_dim // 2)):
                sizes = (draw(one_of(1, batch)), tokens, draw(one_of(1, heads)))
                cos, sin, *seconds = normal(*sizes, pairs * (1 + recipe.per_column), 4).to(DEVICE).unbind(-1)
                seconds = [each if draw(one_of(0, 1)) and not recipe.per_column else None for each in seconds]
                stream = Stream(*stream[:3], cos, sin, *seconds)
            streams.append(stream)
            recipes.append(recipe)
        want = torch.cat(list(map(plain_prologue, streams, recipes)), 1).to(out_dtype)
        assert_close(fused_prologue(streams, recipes, torch.empty_like(want)), want)

    for_examples(200 if full else 25, check)


def test_the_definition():
    rows, weight, bias, angles = normal(2, 3, 2, 8), normal(16), normal(16), normal(1, 3, 1, 4)
    normalised = functional.layer_norm(rows.flatten(2), (16,), weight, bias, 0.1).view(2, 3, 2, 4, 2)
    want = torch.view_as_real(torch.view_as_complex(normalised) * torch.exp(1j * angles)).flatten(3)
    assert_close(plain_prologue(Stream(rows, weight, bias, angles.cos(), angles.sin()), Recipe(0.1, True, True)), want)
    assert_close(
        plain_prologue(Stream(rows, weight[:8]), Recipe(0.1)), functional.rms_norm(rows, (8,), weight[:8], 0.1)
    )


def test_it_can_be_switched_off_and_leaves_training_and_compiled_models_alone():
    model, given = build("flux")
    assert matching_stock(model, given, fuse=False).fused == {}
    aule.enable(model.requires_grad_(), backend="triton")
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


def flux_layer(processor=None):
    """On Aule, with its first call made; the same without Aule; and the inputs."""
    stock = transformer_flux.FluxAttention(query_dim=32, heads=2, dim_head=16, processor=processor).to(DEVICE).eval()
    for norm in (stock.norm_q, stock.norm_k):
        norm.weight.uniform_(0.5, 1.5)
    angles = normal(6, 8).repeat_interleave(2, 1).to(DEVICE)
    given = {"hidden_states": normal(1, 6, 32).to(DEVICE), "image_rotary_emb": (angles.cos(), angles.sin())}
    ours = aule.enable(copy.deepcopy(stock), backend="triton")
    ours(**copy.deepcopy(given))
    return ours, stock, given


def calls_like_stock(ours, stock, given, calls=3):
    """What each of some calls fused, or why it did not."""
    outcomes = []
    for _ in range(calls):
        with aule.record() as report:
            assert_close(ours(**copy.deepcopy(given)), stock(**copy.deepcopy(given)), atol=1e-5, rtol=0)
        outcomes += [*report.fused, *report.fallbacks]
    return outcomes


class Scripted:
    """A processor whose work on its queries can change from one call to the next, with no change to its code."""

    def __init__(self, work):
        self.work = work

    def __call__(self, attn, hidden_states, encoder_hidden_states=None, attention_mask=None, image_rotary_emb=None):
        query, key, value = (each(hidden_states).unflatten(2, (2, 16)) for each in (attn.to_q, attn.to_k, attn.to_v))
        query, key = self.work(attn, query, image_rotary_emb), usual(attn, key, image_rotary_emb)
        return functional.scaled_dot_product_attention(*(each.transpose(1, 2) for each in (query, key, value)))


def turned(rows, tables):
    return embeddings.apply_rotary_emb(rows, tables, sequence_dim=1)


def usual(attn, rows, tables):
    return turned(attn.norm_q(rows), tables)


def overwriting(what):
    def work(attn, rows, tables):
        query = usual(attn, rows, tables)
        (rows if what == "rows" else tables[1]).neg_()
        return query

    return work


def through_a_view(attn, rows, tables):
    query = attn.norm_q(rows)
    first, whole = query[:, :2], query.view(1, 6, 32)
    first[...] = turned(first, [table[:2] for table in tables])
    return whole.view(rows.shape)


def behind_torchs_back(attn, rows, tables):
    with torch._C.DisableTorchFunction():
        return turned(rows, tables)


def without_autocast(attn, rows, tables):
    with torch.autocast(DEVICE, torch.bfloat16):
        return (attn.norm_q(rows) @ torch.eye(16, device=DEVICE)).float()


# What a processor may do, and what comes of it once it has been watched.
WORK = {
    "the other way": (lambda attn, rows, tables: usual(attn, rows, (tables[0], -tables[1])), BOTH),
    "scaled": (lambda *given: usual(*given) * 2, BOTH),
    "squashed": (lambda attn, rows, tables: turned(attn.norm_q(rows).tanh(), tables), BOTH),
    "through a view": (through_a_view, BOTH),
    "under autocast": (without_autocast, BOTH),
    "turned twice": (lambda attn, rows, tables: turned(usual(attn, rows, tables), tables), "two tables"),
    "normalised twice": (lambda attn, rows, tables: attn.norm_k(usual(attn, rows, tables)), "norm"),
    "heads swapped": (lambda *given: torch.cat(usual(*given).chunk(2, 2)[::-1], 2), "heads"),
    "rounded": (lambda *given: usual(*given).half().float(), "differed"),
    "its rows overwritten": (overwriting("rows"), "overwrite"),
    "its table overwritten": (overwriting("table"), "not fused"),
}


@pytest.mark.parametrize("name", WORK)
@pytest.mark.parametrize("later", [False, True], ids=["from the start", "later"])
@pytest.mark.sampled("later-*")
def test_whatever_a_processor_does_is_done(name, later):
    work, outcome = WORK[name]
    ours, stock, given = flux_layer(Scripted(usual if later else work))
    ours.processor.work = stock.processor.work = work
    assert outcome in calls_like_stock(ours, stock, given)[-1]


def test_code_that_torch_cannot_see_is_never_given_a_blank():
    ours, stock, given = flux_layer(
        Scripted(lambda attn, rows, tables: behind_torchs_back(attn, attn.norm_q(rows), tables))
    )
    assert (
        calls_like_stock(ours, stock, given)
        == ["not fused: it hands its queries or keys to code that Aule cannot follow"] * 3
    )


def test_a_tensor_that_the_layer_keeps_is_real():
    kept = []

    def keeping(attn, rows, tables):
        kept.append(attn.norm_q(rows))
        return turned(kept[-1], tables)

    assert calls_like_stock(*flux_layer(Scripted(keeping)), calls=1) == [BOTH]
    assert {(type(each), each.device.type) for each in kept} == {(torch.Tensor, DEVICE)}
    assert torch.equal(kept[0], kept[1]) and torch.equal(kept[1], kept[2])


class Shifted(torch.nn.RMSNorm):
    @torch.autocast("cpu", enabled=False)
    def forward(self, rows):
        return functional.rms_norm(rows, self.normalized_shape, 1 + self.weight, self.eps)


@pytest.mark.parametrize("change", ["hook", "forward", "class", "functional", "rotation"])
def test_a_later_change_takes_effect(change, monkeypatch):
    ours, stock, given = flux_layer()
    assert calls_like_stock(ours, stock, given, calls=1) == [BOTH]
    for norm in (ours.norm_q, stock.norm_q):
        if change == "hook":
            norm.register_forward_hook(lambda module, args, out: 2 * out)
        elif change == "forward":
            norm.forward = types.MethodType(Shifted.forward, norm)
        elif change == "class":
            norm.__class__ = Shifted
    if change == "functional":
        plain = functional.rms_norm
        monkeypatch.setattr(functional, "rms_norm", functools.wraps(plain)(lambda *given: 1.3 * plain(*given)))
    if change == "rotation":
        monkeypatch.setattr(
            transformer_flux, "apply_rotary_emb", lambda rows, tables, **_: behind_torchs_back(None, rows, tables)
        )
    assert (calls_like_stock(ours, stock, given)[-1] == BOTH) == (change in ("forward", "class"))


def test_what_stock_refuses_is_still_refused():
    ours, stock, given = flux_layer()
    halved = given | {"image_rotary_emb": [table[:, ::2] for table in given["image_rotary_emb"]]}
    with pytest.raises(RuntimeError, match="must match the size"):
        ours(**halved)
    assert calls_like_stock(ours, stock, given, calls=1) == [BOTH]
    assert not ours.norm_q._forward_pre_hooks


def test_conjugated_factors_turn_the_other_way():
    model, given = dits.build("LuminaNextDiT2DModel")
    model, given = on_device(model, given)
    assert matching_stock(model, given).fused == {BOTH: 2}
    matching_stock(model, given | {"image_rotary_emb": given["image_rotary_emb"].conj()})


def test_one_bad_first_call_does_not_decide():
    ours, stock, given = flux_layer()
    fusion._kinds.clear()
    ours(**given | {"hidden_states": given["hidden_states"] * torch.nan})
    assert calls_like_stock(ours, stock, given, calls=2) == [BOTH] * 2


@pytest.mark.parametrize("way", ["fullgraph", "with breaks", "one projection"])
@pytest.mark.parametrize(
    "processor", [transformer_flux.FluxAttnProcessor, functools.partial(Scripted, usual)], ids=["diffusers", "own"]
)
@pytest.mark.sampled("own-*")
def test_gguf_weights_compile(way, processor):
    ours, stock, given = flux_layer(processor())
    kind = gguf.GGMLQuantizationType.Q8_0
    packed = torch.from_numpy(gguf.quants.quantize(stock.to_q.weight.cpu().numpy(), kind)).to(DEVICE)
    for layer in (ours, stock):
        layer.to_q = GGUFLinear(32, 32, False, compute_dtype=torch.float32)
        layer.to_q.weight = GGUFParameter(packed, quant_type=kind)
    if way == "with breaks":
        ours.to_k.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    torch.compiler.reset()
    (ours.to_q if way == "one projection" else ours).compile(backend="eager", fullgraph=way != "with breaks")
    with aule.record() as report:
        assert_close(ours(**given), stock(**given), atol=1e-5, rtol=0)
    assert report.calls == {"triton": 1}


def test_a_broken_kernel_is_caught(monkeypatch, caplog):
    prepare = plan.prepare
    monkeypatch.setattr(
        plan, "prepare", lambda *planned: lambda streams, out: (prepare(*planned)(streams, out), out.mul_(1.001))
    )
    assert matching_stock(*build("flux")).fallbacks == {"not fused: the prologue kernel failed its first-use check": 2}
    assert "are not fused" in caplog.text
