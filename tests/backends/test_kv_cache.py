"""`flash_attn_with_kvcache`, against a definition that is written here, token by token."""

import contextlib
import dataclasses
import math

import pytest
import torch
from support.contract import DEVICE, DTYPES, assert_matches_reference, between, for_examples, normal, one_of

import aule_kernels as aule
from aule_kernels.backends.triton import kv_cache
from aule_kernels.backends.triton.kv_cache import plan, validation
from aule_kernels.backends.triton.runtime.card import card_of
from aule_kernels.core.kv_cache import CacheOptions, CacheTensors, describe_cached, find_spans
from aule_kernels.core.problem import Options, Tensors
from aule_kernels.flash_attn import flash_attn_with_kvcache

BACKENDS = ("triton", "vulkan", "cpu", "torch")


def integers(values):
    return torch.as_tensor(values, dtype=torch.int32)


def moved(arguments, device):
    return {name: each.to(device, copy=True) if torch.is_tensor(each) else each for name, each in arguments.items()}


def turned(heads, position, given):
    """A pair of columns is a complex number, which RoPE multiplies by another."""
    if "rotary_cos" not in given:
        return heads
    factor = torch.complex(given["rotary_cos"][position].float(), given["rotary_sin"][position].float())
    pairs = torch.arange(len(factor))
    real, imaginary = (2 * pairs, 2 * pairs + 1) if given["rotary_interleaved"] else (pairs, pairs + len(pairs))
    product, result = torch.complex(heads[:, real].float(), heads[:, imaginary].float()) * factor, heads.clone()
    result[:, real], result[:, imaginary] = product.real.to(heads.dtype), product.imag.to(heads.dtype)
    return result


def place(given, entry, position):
    if "block_table" in given:
        page, row = divmod(position, given["k_cache"].shape[1])
        return int(given["block_table"][entry, page]), row
    return int(given["cache_batch_idx"][entry]) if "cache_batch_idx" in given else entry, position


def assert_is_right(given, backend, **settings):
    ours = moved(given, "cpu" if backend == "cpu" else DEVICE)
    with aule.configure(backend=backend, **settings), aule.record() as report:
        out, lse = flash_attn_with_kvcache(**ours, return_softmax_lse=True)
    assert out.is_contiguous() and lse.is_contiguous()
    ours, want = moved(ours, "cpu"), moved(given, "cpu")
    lengths, appended = want["cache_seqlens"].tolist(), want["k"].shape[1] if "k" in want else 0
    for entry, length in enumerate(lengths):
        for token in range(appended):
            where = place(want, entry, length + token)
            want["k_cache"][where] = turned(want["k"][entry, token], length + token, want)
            want["v_cache"][where] = want["v"][entry, token]
    torch.testing.assert_close(ours["k_cache"], want["k_cache"], equal_nan=True)
    torch.testing.assert_close(ours["v_cache"], want["v_cache"], equal_nan=True, rtol=0, atol=0)

    causal, window = want.get("causal", False), want.get("window_size", (-1, -1))
    options = Options(
        causal, want.get("softmax_scale"), *window, want.get("softcap", 0), bottom_right=True, return_lse=True
    )
    step = causal or window != (-1, -1)
    for entry, length in enumerate(lengths):
        start = int(want["cache_leftpad"][entry]) if "cache_leftpad" in want else 0
        places = [place(want, entry, position) for position in range(start, length + appended)]
        key, value = (
            ours[name][[page for page, _ in places], [row for _, row in places]] for name in ("k_cache", "v_cache")
        )
        query = torch.stack(
            [turned(heads, length + index * step, want) for index, heads in enumerate(want["q"][entry])]
        )
        slopes = want["alibi_slopes"].expand(len(lengths), -1)[entry] if "alibi_slopes" in want else None
        tensors = Tensors(*(rows.transpose(0, 1)[None] for rows in (query, key, value)), slopes=slopes)
        own_lse = lse[entry, None].masked_fill(lse[entry] == math.inf, -math.inf)
        assert_matches_reference((out[entry, None].transpose(1, 2), own_lse), tensors, options)
    return report


def random_call(draw):
    dtype, head_dim = draw(one_of(*DTYPES)), draw(one_of(16, 40, 64))
    batch, kv_heads, group, queries = (
        draw(each) for each in (between(1, 3), between(1, 2), one_of(1, 3), one_of(1, 2, 13))
    )
    kind, appended = draw(one_of("paged", "indexed", "plain")), draw(one_of(0, 1, queries))
    page_size, width = draw(one_of((16, 10), (256, 1), (7, 23))) if kind == "paged" else (160, 1)
    order = torch.randperm(batch * width + 1, dtype=torch.int32)
    lengths = [draw(one_of(0, 1, 64, 100, 147)) for _ in range(batch)]
    given = {
        "q": normal(batch, queries, kv_heads * group, head_dim, dtype=dtype),
        # Whatever lies past a sequence's end must not reach its result.
        **{
            name: torch.full((len(order), page_size, kv_heads, head_dim), math.nan, dtype=dtype)
            for name in ("k_cache", "v_cache")
        },
        "cache_seqlens": integers(lengths),
        "causal": draw(one_of(False, True)),
        "window_size": draw(one_of((-1, -1), (70, -1), (3, 1))),
        "softcap": draw(one_of(0.0, 2.0)),
        "softmax_scale": draw(one_of(None, 0.2)),
        "num_splits": draw(one_of(0, 2, 5)),
    }
    if kind == "paged":
        given["block_table"] = order[1:].view(batch, width)
        for entry, length in enumerate(lengths):
            given["block_table"][entry, -(-(length + appended) // page_size) :] = -1
    if kind == "indexed":
        given |= {"cache_batch_idx": order[1:], "cache_leftpad": integers([draw(between(0, each)) for each in lengths])}
    if appended:
        given |= {name: normal(batch, appended, kv_heads, head_dim, dtype=dtype) for name in "kv"}
    if appended and draw(one_of(False, True)):
        angles = normal(256, draw(one_of(3, head_dim // 2)))
        given |= {"rotary_cos": angles.cos().to(dtype), "rotary_sin": angles.sin().to(dtype)}
        given["rotary_interleaved"] = draw(one_of(False, True))
    if draw(one_of(False, True)):
        given["alibi_slopes"] = torch.rand(*draw(one_of((), (batch,))), kv_heads * group) / 8
    for entry, length in enumerate(lengths):
        for position in range(length):
            for name in ("k_cache", "v_cache"):
                given[name][place(given, entry, position)].normal_()
    return given


def paged_call(dtype=torch.float16):
    angles = normal(96, 8)
    return {
        "q": normal(2, 1, 4, 16, dtype=dtype),
        **{name: normal(7, 32, 2, 16, dtype=dtype) for name in ("k_cache", "v_cache")},
        **{name: normal(2, 1, 2, 16, dtype=dtype) for name in "kv"},
        "rotary_cos": angles.cos(),
        "rotary_sin": angles.sin(),
        "rotary_interleaved": False,
        "cache_seqlens": integers([95, 32]),
        "block_table": integers([[5, 0, 3], [6, 2, -1]]),
    }


@pytest.mark.parametrize("backend", BACKENDS)
def test_random_calls(backend, full):
    for_examples(100 if full else 20, lambda draw: assert_is_right(random_call(draw), backend))


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_named_back_end_runs(backend):
    report = assert_is_right(paged_call(), backend, fallback=False)
    assert report.kernels == {"triton/kv_cache": 1} if backend == "triton" else report.calls == {backend: 2}


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_a_whole_number_of_keys_a_full_cache_and_strided_caches(backend):
    q, caches = normal(2, 1, 2, 16).to(DEVICE), normal(2, 2, 2, 40, 16).to(DEVICE)
    with aule.configure(backend=backend, fallback=False):
        for length in (None, 9):
            got = flash_attn_with_kvcache(q, *caches.transpose(2, 3), cache_seqlens=length)
            want = torch.nn.functional.scaled_dot_product_attention(q.transpose(1, 2), *caches[..., :length, :])
            torch.testing.assert_close(got, want.transpose(1, 2))
        assert flash_attn_with_kvcache(q[:0], *caches.transpose(2, 3)).shape == (0, 1, 2, 16)


@pytest.mark.parametrize("backend", ["triton", "cpu"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cache_seqlens": integers([3, 96])}, r"cache_seqlens\[1\] is 96, but the cache has room for 96 keys, and 1"),
        ({"cache_seqlens": integers([-1, 0])}, r"cache_seqlens\[0\] is -1"),
        ({"cache_seqlens": 96}, "cache_seqlens is 96"),
        ({"cache_seqlens": [3, 4]}, "a whole number or an int32 tensor"),
        ({"cache_seqlens": torch.tensor([3, 4])}, "cache_seqlens must be torch.int32"),
        ({"cache_seqlens": integers([3, 64])}, r"block_table\[1\] names -1, but the cache has 0 to 6"),
        ({"block_table": integers([[5, 7, 3], [6, 2, 1]])}, r"block_table\[0\] names 7"),
        ({"block_table": integers([[5, 0, 3]])}, r"block_table must be torch.int32 of shape \(2, 3\)"),
        (
            {"block_table": None, "cache_seqlens": 3, "cache_batch_idx": integers([0, 7])},
            r"cache_batch_idx\[1\] names 7",
        ),
        ({"block_table": None, "cache_seqlens": 3, "cache_leftpad": integers([0, 4])}, r"cache_leftpad\[1\] is 4"),
        ({"cache_batch_idx": integers([0, 1])}, "cache_batch_idx cannot be used with block_table"),
        ({"cache_seqlens": None}, "k needs cache_seqlens"),
        ({"k": None, "v": None}, "rotary_cos needs k"),
        ({"v": normal(2, 1, 2, 16)}, "v must be torch.float16"),
        ({"rotary_cos": normal(9, 8), "rotary_sin": normal(9, 8)}, "have 9 positions, but this call needs 96"),
        (
            {"cache_seqlens": integers([33, 33]), "block_table": integers([[5, 0, 3], [6, 0, 1]])},
            "Sequences 0 and 1 both append to row 1 of page 0",
        ),
        ({"block_table": None, "cache_seqlens": 3, "cache_batch_idx": integers([4, 4])}, "row 3 of page 4"),
        ({"num_splits": -1}, "num_splits must be"),
    ],
)
def test_a_wrong_call_is_named_and_changes_nothing(backend, changes, message):
    given = paged_call() | changes
    before = given["k_cache"].clone()
    with aule.configure(backend=backend), pytest.raises(aule.AuleError, match=message):
        flash_attn_with_kvcache(**given)
    assert torch.equal(given["k_cache"], before)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("given_back", [False, True])
def test_nothing_before_the_window_is_read(backend, given_back):
    given = moved(paged_call() | {"window_size": (20, 0)}, "cpu" if backend == "cpu" else DEVICE)
    with aule.configure(backend=backend):
        want = flash_attn_with_kvcache(**given)
        for name in ("k_cache", "v_cache"):
            given[name][[5, 0]] = given[name][3, :11] = math.nan
        if given_back:
            given["block_table"][0, :2] = -1
        assert torch.equal(flash_attn_with_kvcache(**given), want)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cache_seqlens": integers([3, 96])}, r"cache_seqlens\[1\] is 96"),
        ({"cache_seqlens": 64, "block_table": integers([[5, 0, 3], [6, 2, -1]])}, r"block_table\[1\] names -1"),
    ],
)
def test_indices_on_the_cpu_are_checked_there(changes, message):
    with pytest.raises(aule.AuleError, match=message):
        flash_attn_with_kvcache(**moved(paged_call(), DEVICE) | changes)


def test_the_gpus_check_agrees_with_the_cpus(monkeypatch, full):
    """Its assertions are noted, since a real one would end the process's use of the GPU."""
    if DEVICE != "cpu":
        pytest.skip("only the interpreter's assertions can be caught, and test_gpu.py has real ones")
    failed = []
    monkeypatch.setattr(validation.tl, "device_assert", lambda holds, _: failed.append(not holds.handle.data.all()))

    def compare(draw):
        batch, appended, paged = draw(between(1, 3)), draw(one_of(0, 1, 6)), draw(one_of(False, True))

        def indices(low, high, *shape):
            return integers([draw(between(low, high)) for _ in range(math.prod(shape))]).view(shape)

        cache, new = torch.zeros(6, 4 if paged else 12, 1, 16), torch.zeros(batch, max(appended, 1), 1, 16)
        given = {"cache_seqlens": indices(-draw(one_of(0, 0, 1)), draw(one_of(2, 6, 13)), batch)}
        pages = indices(-draw(one_of(0, 0, 1)), draw(one_of(1, 5, 6)), batch, 3)
        given |= (
            {"block_table": pages}
            if paged
            else {"cache_batch_idx": pages[:, 0].contiguous(), "cache_leftpad": indices(0, 1, batch)}
        )
        call = CacheTensors(new, cache, cache, *[new if appended else None] * 2, **given)
        options = CacheOptions(Options(window_left=draw(one_of(-1, 2)), bottom_right=True))
        problem, card = describe_cached(call, options), card_of(cache.device)
        failed.clear()
        plan.make_plan(call, options, problem, card).validate.load(card, cache.device)(call=call)
        with pytest.raises(aule.AuleError) if any(failed) else contextlib.nullcontext():
            find_spans(call, options)
        outcomes.add(any(failed))

    outcomes = set()
    for_examples(1000 if full else 150, compare)
    assert outcomes == {False, True}


@pytest.mark.parametrize("paged", [True, False])
def test_the_kernels_stay_in_bounds_whatever_the_indices(paged, monkeypatch):
    """The checks are skipped. The cache lies between pages of NaN."""
    make_plan = plan.make_plan
    monkeypatch.setattr(
        plan,
        "make_plan",
        lambda *given: (made := make_plan(*given))._replace(validate=dataclasses.replace(made.validate, options={})),
    )
    memory = torch.full((2, 9, 16, 1, 16), math.nan, device=DEVICE)
    caches, new = memory[:, 3:6].normal_(), normal(4, 2, 1, 16).to(DEVICE)
    table = torch.ones(32, 8, device=DEVICE)
    indices = (
        {"block_table": [[-1, 3], [4, -3], [1, 2**31 - 1], [0, 2]]} if paged else {"cache_batch_idx": [-1, 3, 0, 2]}
    )
    indices |= {"cache_seqlens": [15, 20, 2**31 - 1, -5]} | ({} if paged else {"cache_leftpad": [-20, 0, -9, 99]})
    call = CacheTensors(new, *caches, new, new, table, table, **{k: integers(v).to(DEVICE) for k, v in indices.items()})
    options = CacheOptions(Options(causal=True, bottom_right=True), splits=2)
    out, _ = kv_cache.prepare(call, options, describe_cached(call, options))(call)
    assert out.isfinite().all() and caches.isfinite().all()
    assert memory[:, :3].isnan().all() and memory[:, 6:].isnan().all()


@pytest.mark.trials
def test_the_first_use_check(monkeypatch, caplog):
    assert assert_is_right(paged_call(), "triton").kernels == {"triton/kv_cache": 1}
    prepare = kv_cache.prepare
    monkeypatch.setattr(kv_cache, "prepare", lambda *planned: lambda call: prepare(*planned)(call._replace(q=-call.q)))
    assert assert_is_right(paged_call(torch.bfloat16), "triton").kernels == {"triton/portable": 2}
    assert "its first-use check gave a wrong output" in caplog.text
    with pytest.raises(aule.AuleError, match="fallback=False"):
        assert_is_right(paged_call(torch.bfloat16), "triton", fallback=False)


def test_a_compiled_graph_appends_too():
    eager, compiled = (moved(given, DEVICE) for given in [paged_call()] * 2)
    got = torch.compile(flash_attn_with_kvcache, backend="aot_eager", fullgraph=True)(**compiled)
    torch.testing.assert_close((got, compiled), (flash_attn_with_kvcache(**eager), eager))


def test_a_backward_pass_is_refused():
    given = paged_call()
    given["k"].requires_grad_()
    out = flash_attn_with_kvcache(**given)
    assert not given["k_cache"].requires_grad
    with pytest.raises(aule.AuleError, match="no backward pass"):
        out.sum().backward()


@pytest.mark.gpu
@pytest.mark.trials
def test_a_cuda_graph_follows_the_lengths():
    given = moved(paged_call(), DEVICE)
    flash_attn_with_kvcache(**given)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = flash_attn_with_kvcache(**given)
    given["cache_seqlens"] -= 20
    eager = moved(given, DEVICE)
    graph.replay()
    torch.testing.assert_close((out, given), (flash_attn_with_kvcache(**eager), eager))
