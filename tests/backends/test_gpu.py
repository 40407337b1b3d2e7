"""What only a GPU can show."""

import itertools
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import ROOT, wrong_indices
from support.contract import (
    CARD,
    FUSED,
    GEFORCE,
    GEFORCE_INT8,
    HOPPER,
    PORTABLE,
    PORTABLE_HELD,
    TARGETS,
    TILES,
    assert_matches_reference,
    check,
    check_gradients,
    inputs,
)
from torch.nn.attention import SDPBackend, sdpa_kernel

import aule_kernels as aule
from aule_kernels import flash_attn
from aule_kernels.backends.torch import tiles
from aule_kernels.backends.triton.runtime import memory
from aule_kernels.bench import calls
from aule_kernels.bench.workloads import parse
from aule_kernels.core.problem import Options, Tensors, describe
from aule_kernels.core.reference import reference_attention
from aule_kernels.core.scope import current_scope
from aule_kernels.core.settings import NO_LAYER
from aule_kernels.dispatch import cache, hot_path
from aule_kernels.dispatch.trials import race

pytestmark = pytest.mark.gpu

TRITON = [target for target in (HOPPER, PORTABLE) if target in TARGETS]
both_kernels = pytest.mark.parametrize("target", TRITON, ids=str)
CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("heads", "queries", "keys", "head_dim"),
    [(1, 100, 9000, 64), (7, 4100, 4250, 64), (5, 5500, 3000, 128), (140, 300, 300, 40), (1, 700, 3000, 512)],
)
def test_rounds_of_jobs_and_split_ones(dtype, heads, queries, keys, head_dim):
    tensors = inputs(dtype, queries, keys, head_dim, heads=heads)
    for sharpness in (1, 8, 64):
        check(TRITON[0], tensors._replace(query=tensors.query * sharpness), return_lse=sharpness == 8)


@pytest.mark.parametrize(("dtype", "head_dim", "value_dim"), [(torch.float16, 40, 64), (torch.bfloat16, 128, 72)])
@pytest.mark.parametrize("causal", ["no", "top left", "bottom right"])
def test_gradients_over_several_waves(dtype, head_dim, value_dim, causal):
    options = {"causal": causal != "no", "bottom_right": causal == "bottom right"}
    for queries, keys in ((1500, 1500), (700, 2100), (2100, 700)):
        tensors = inputs(dtype, queries, keys, head_dim, batch=2, heads=22, kv_heads=11, value_dim=value_dim)
        check_gradients(TRITON[0], tensors, **options)
        check_gradients(TRITON[0], tensors._replace(query=tensors.query * 8), **options)


@both_kernels
@pytest.mark.parametrize("asked_of", ["aule", "torch"])
def test_deterministic_gradients(target, asked_of):
    leaves = [tensor.requires_grad_() for tensor in target.moved(inputs(torch.float16, 3000, 3000, heads=8))[:3]]

    def gradients(deterministic):
        out = aule.flash_attention(*leaves, False, deterministic=deterministic)
        return torch.stack(torch.autograd.grad(out, leaves, out.detach()))

    with target.pinned():
        gradients(False)  # its route must not outlive torch's switch
        torch.use_deterministic_algorithms(asked_of == "torch")
        try:
            first, *others = [gradients(asked_of == "aule") for _ in range(10)]
        finally:
            torch.use_deterministic_algorithms(False)
    assert all(torch.equal(first, other) for other in others)


def test_fp32_without_triton_gets_torchs_fused_kernel():
    tensors = PORTABLE.moved(inputs(torch.float32, 5000, 5000))[:3]
    with aule.configure(triton=False, vulkan=False), aule.record() as report:
        aule.flash_attention(*tensors, False)
    assert report.kernels == {"torch/sdpa": 1}


@pytest.mark.parametrize("masked", [False, True])
def test_training_stays_off_cudnn_even_where_it_is_the_only_kernel_left(masked):
    mask = torch.rand(192) > 0.2 if masked else None
    tensors = inputs(torch.bfloat16, 192, 192, heads=4, kv_heads=2)._replace(mask=mask)
    tensors.query[..., 0], tensors.key[..., 0] = 32, -32
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        check_gradients(FUSED, tensors)


@pytest.mark.parametrize("target", [PORTABLE, TILES], ids=str)
@pytest.mark.parametrize("shape", ["2,10,4096,4096,64,fp32", "1,2,4096,16500,256,fp32"])
def test_long_sums_in_fp32(target, shape):
    """Against plain attention on the CPU, whose products round less than a GPU's."""
    tensors = parse(shape).tensors(CUDA)
    assert calls.checked_error(target.run(tensors, Options())[0], tensors) < 1e-6


@pytest.mark.parametrize("target", GEFORCE + GEFORCE_INT8 + [PORTABLE_HELD] * (not CARD.is_hopper), ids=str)
@pytest.mark.parametrize(("dtype", "head_dim"), [(torch.float16, 40), (torch.bfloat16, 80)], ids=str)
@pytest.mark.parametrize("masked", [False, True])
def test_ragged_lengths_on_consumer_kernels(target, dtype, head_dim, masked):
    for queries, keys, sharpness in ((1025, 1024, 1), (1100, 1351, 1), (1030, 2113, 6)):
        tensors = inputs(dtype, queries, keys, head_dim, heads=2, kv_heads=1)
        tensors = tensors._replace(query=tensors.query * sharpness, mask=torch.rand(keys) > 0.3 if masked else None)
        tensors = target.moved(tensors)
        with target.pinned(precision="int8" if target in GEFORCE_INT8 else "exact"):
            out = aule.flash_attention(*tensors[:3], False, mask=tensors.mask)
        want = reference_attention(tensors, Options())[0]
        assert (out - want).norm() < (0.05 if target in GEFORCE_INT8 else 0.004) * want.norm()


@both_kernels
@pytest.mark.parametrize("kind", ["plain", "masked", "causal", "int8", "sparse", "both"])
def test_ragged_lengths(target, kind):
    """The one to run under compute-sanitizer: see docs/architecture.md."""
    if kind in ("plain", "masked", "causal"):
        for queries, keys in ((1, 1), (63, 257), (333, 1741), (449, 77)):
            tensors = inputs(torch.bfloat16, queries, keys, 40, batch=2, heads=2, kv_heads=1)
            mask = torch.rand(queries, keys) > 0.3 if kind == "masked" else None
            check_gradients(target, tensors._replace(mask=mask), causal=kind == "causal")
        return
    settings = {"precision": "exact" if kind == "sparse" else "int8", "sparsity": 0 if kind == "int8" else 1e-9}
    for queries, keys, head_dim in ((4096, 4096, 40), (4133, 4133, 40), (4223, 4223, 40), (4100, 24_101, 128)):
        tensors = target.moved(inputs(torch.bfloat16, queries, keys, head_dim, heads=2, kv_heads=1))
        with target.pinned(**settings), aule.record() as report:
            out = aule.flash_attention(*tensors[:3], False)
        want = reference_attention(tensors, Options())[0]
        assert (out - want).norm() < 0.02 * want.norm()
        assert "+" in next(iter(report.kernels))


@both_kernels
def test_many_masked_jobs(target):
    mask = torch.arange(1500) < torch.tensor([1500, 700, 1, 0]).view(4, 1, 1, 1)
    check(target, inputs(torch.bfloat16, 1500, 1500, 128, batch=4, heads=6)._replace(mask=mask))


@both_kernels
@pytest.mark.parametrize("masked", [False, True])
def test_side_streams_and_graph_replay(target, masked):
    query, key, value = target.moved(inputs(torch.float16, 500, 6000, heads=2))[:3]
    mask = torch.rand(6000, device=CUDA) > 0.5 if masked else None

    def attend():
        return aule.flash_attention(query, key, value, False, mask=mask)

    with target.pinned():
        eager, graph, side = attend(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(10**7)
            value *= 2
            doubled = attend()
        torch.cuda.current_stream().wait_stream(side)
        torch.testing.assert_close(doubled, eager * 2)
        with torch.cuda.graph(graph):
            replayed = attend()
        value.normal_()
        graph.replay()
        assert torch.equal(replayed, attend())


@pytest.mark.trials
def test_trials_wait_until_a_capture_is_over():
    tensors = PORTABLE.moved(inputs(torch.float16, 600, 600, heads=2))[:3]

    def captured():
        graph = torch.cuda.CUDAGraph()
        with aule.record() as report, torch.cuda.graph(graph):
            out = aule.flash_attention(*tensors, False)
        graph.replay()
        return out, report.calls

    want = torch.nn.functional.scaled_dot_product_attention(*tensors)
    out, served = captured()
    assert (served, cache.entries()) == ({"torch": 1}, [])
    torch.testing.assert_close(out, want)
    eager = aule.flash_attention(*tensors, False)
    assert {entry.key.kind for entry in cache.entries()} == {"check", "race"}
    assert "; driver " in cache.entries()[0].key.system or torch.version.hip
    assert torch.equal(captured()[0], eager)


@pytest.mark.trials
@pytest.mark.parametrize("backend", ["triton", "vulkan"])
def test_a_first_call_passes_its_check_and_compiles_once(backend):
    from aule_kernels.backends.triton.runtime import program

    tensors = PORTABLE.moved(inputs(torch.float16, 700, 900, 56, heads=3))[:3]
    with aule.configure(backend=backend, fallback=False):
        hot_path.find_route(Tensors(*tensors), Options(), False, NO_LAYER, current_scope())
        before = set(program._compiled)
        aule.flash_attention(*tensors, False)
    assert {entry.outcome for entry in cache.entries() if entry.key.kind == "check"} == {"passed"}
    assert set(program._compiled) == before


@pytest.mark.parametrize("backend", ["triton", "torch", "auto"])
def test_inductor_with_cuda_graphs(backend):
    torch.compiler.reset()
    query, key, value = PORTABLE.moved(inputs(torch.float16, 300, 300, heads=2))[:3]
    compiled = torch.compile(lambda *qkv: aule.flash_attention(*qkv, False) + 1, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        value.normal_()
        with aule.configure(backend=backend, fallback=False):
            got = compiled(query, key, value)
            assert torch.equal(got, aule.flash_attention(query, key, value, False) + 1)


@both_kernels
def test_a_new_length_compiles_nothing(target):
    from aule_kernels.backends.triton.runtime import program

    check(target, inputs(torch.float16, 256, 256, 40, heads=3))
    before = set(program._compiled)
    for queries, keys in ((1, 257), (1023, 4096), (77, 9001)):
        check(target, inputs(torch.float16, queries, keys, 40, batch=2, heads=3))
    assert set(program._compiled) == before


@pytest.mark.parametrize(
    ("head_dim", "value_dim", "strided"), [(24, 24, 1), (64, 16, None), (40, 32, None), (16, 32, None), (128, 64, 2)]
)
def test_tiles_of_different_swizzles(head_dim, value_dim, strided):
    tensors = list(PORTABLE.moved(inputs(torch.bfloat16, 124, 261, head_dim, value_dim=value_dim))[:3])
    if strided:
        tensors[strided] = tensors[strided].repeat_interleave(2, 3)[..., ::2]
    check(PORTABLE, Tensors(*tensors))
    check_gradients(PORTABLE, Tensors(*tensors))
    check(PORTABLE, inputs(torch.float16, 124, 261, value_dim, value_dim=head_dim))


def test_launches_follow_their_tensors_to_new_addresses(monkeypatch):
    from aule_kernels.backends.triton.runtime import launch

    monkeypatch.setattr(launch, "MAX_BINDINGS", 2)
    calls = [PORTABLE.moved(inputs(torch.float16, 100, 9000)) for _ in range(3)]
    with TRITON[0].pinned():
        outs = [aule.flash_attention(*calls[index][:3], False) for index in (0, 1, 0, 2, 1, 1)]
    for index, out in zip((0, 1, 0, 2, 1, 1), outs, strict=True):
        assert_matches_reference((out, None), calls[index], Options())


def test_tritons_own_launcher_which_amd_cards_use(monkeypatch):
    from aule_kernels.backends.triton.runtime import launch, program

    def load(self, card, device):
        return launch.through_triton(self.compile(card), self.blocks, device.index, self.ordered)

    monkeypatch.setattr(program.Program, "load", load)
    check_gradients(PORTABLE, inputs(torch.float16, 200, 300)._replace(mask=torch.rand(300) > 0.3))


@both_kernels
def test_a_launch_from_a_thread_that_has_not_used_the_gpu(target):
    tensors = target.moved(inputs(torch.float16, 300, 300))
    forward = target.kernel.prepare(describe(tensors, Options(), False), aule.Settings())
    want = forward(tensors)[0].clone()  # the first result's memory is now cached, so the thread allocates none
    with ThreadPoolExecutor(1) as thread:
        assert torch.equal(thread.submit(forward, tensors).result()[0], want)


def test_no_c_compiler_is_needed(tmp_path):
    code = """
import torch, aule_kernels as aule
assert aule.get_backend_info(test=True)["triton"]["available"]
for keys in (77, 600):
    query, key, value = (torch.randn(1, 2, n, 64, device="cuda", dtype=torch.float16) for n in (600, keys, keys))
    with aule.configure(backend="triton", fallback=False), aule.record() as report:
        out = aule.scaled_dot_product_attention(query, key, value)
    assert (out - torch.nn.functional.scaled_dot_product_attention(query, key, value)).abs().max() < 2e-3
    print(*report.kernels)
"""
    bare = {"CC": "/bin/false", "TRITON_CACHE_DIR": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | bare, cwd=ROOT, text=True)
    assert printed.split()[0] == "triton/portable"
    assert (printed.split()[1] == "triton/hopper") == CARD.is_hopper
    assert list(tmp_path.rglob("*.so")) == []


@pytest.mark.parametrize("current", [0, 1])
def test_allocation_whichever_gpu_is_current(monkeypatch, current):
    monkeypatch.setattr(memory, "current_gpu", lambda: current)
    allocate = memory.allocator(CUDA, torch.bfloat16, torch.Size([2, 3]), [1, 2])
    too_much = memory.allocator(CUDA, torch.bfloat16, [2**40], [1])
    tensor = allocate()
    assert (tensor.device, tensor.dtype, tensor.shape, tensor.stride()) == (CUDA, torch.bfloat16, (2, 3), (1, 2))
    with pytest.raises(torch.OutOfMemoryError):
        too_much()


def test_a_tile_that_does_not_fit_gives_way_to_a_smaller_one(monkeypatch):
    from aule_kernels.backends.triton.portable import config, plan

    monkeypatch.setattr(plan, "choose_tile", lambda *_: config.Tile(64, 64, 4, 12))
    check(PORTABLE, inputs(torch.float16, 200, 900, 128))


def test_every_tile_stops_at_the_last_key(monkeypatch):
    from aule_kernels.backends.triton.portable import config, plan

    query, key, value = PORTABLE.moved(inputs(torch.float16, 77, 512))[:3]
    key[:, :, 77:] = value[:, :, 77:] = torch.nan
    tensors = inputs(torch.float16, 1, 1)._replace(query=query, key=key[:, :, :77], value=value[:, :, :77])
    for tile in {
        *config._FORWARD_ROOMY.values(),
        *config._FORWARD_TIGHT.values(),
        *config.shrinking(config.Tile(64, 64, 4, 1)),
    }:
        monkeypatch.setattr(plan, "choose_tile", lambda *_, tile=tile: tile)
        check(PORTABLE, tensors)


@pytest.mark.parametrize("case", wrong_indices.CASES)
def test_wrong_indices_on_the_gpu_fail_loudly_without_a_wait(case):
    command, root = [sys.executable, "-m", "tests.support.wrong_indices", case], ROOT
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert "expecting" in done.stdout, done.stderr
    (words,) = re.findall("expecting (.*)", done.stdout)
    assert done.returncode and "device-side assert" in done.stderr, done.stderr
    assert "called a synchronizing" not in done.stderr and "kernel failed" not in done.stderr, done.stderr
    assert re.search(f"Aule: .*{words}", done.stdout + done.stderr), done.stderr


@pytest.mark.parametrize("case", ["full", "missing page", "shared slot"])
def test_wrong_indices_in_a_first_call_raise_an_error_that_can_be_caught(case, monkeypatch):
    monkeypatch.setattr("aule_kernels.dispatch.kv_cache._routes", {})
    right, wrong, _ = wrong_indices.CASES[case]()
    torch.cuda.synchronize()
    for _ in range(2):
        with pytest.raises(aule.AuleError, match=r"room for|names -1|both append"):
            wrong()
    assert right().isfinite().all()


@pytest.mark.parametrize("way", ["host", "subclass"])
def test_a_training_call_that_is_passed_on_avoids_cudnn(way, monkeypatch):
    """The host asks for cuDNN around its own call, as ComfyUI does."""

    def on_cudnn(*given):
        with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION], set_priority=True):
            return torch.nn.functional.scaled_dot_product_attention(*given)

    tensors = torch.randn(3, 1, 2, 256, 64, device=CUDA, dtype=torch.bfloat16, requires_grad=True)
    assert "Cudnn" in on_cudnn(*tensors).grad_fn.name()
    tensors = tensors.as_subclass(type("Mine", (torch.Tensor,), {})) if way == "subclass" else tensors
    monkeypatch.setattr(race, "run", lambda timers, _: race.Result({name: 1 + ("host" not in name) for name in timers}))
    with aule.record() as report:
        out = aule.Host.attention(*tensors, replaced=on_cudnn)
    assert report.calls == {"host": 1}
    node = out.grad_fn.next_functions[0][0] if way == "subclass" else out.grad_fn
    assert "ScaledDotProduct" in node.name() and "Cudnn" not in node.name()


def test_varlen_never_waits_for_the_gpu():
    qkv = torch.randn(300, 3, 2, 64, device=CUDA, dtype=torch.float16, requires_grad=True)
    starts = [torch.tensor(each, dtype=torch.int32, device=CUDA) for each in ([0, 100, 300], [0, 0, 7], [0, 50, 90])]
    flash_attn.flash_attn_varlen_qkvpacked_func(qkv, starts[0], 200).sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with aule.record() as report:
            outs = [flash_attn.flash_attn_varlen_qkvpacked_func(qkv, each, 200) for each in starts]
            sum(outs).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert report.kernels == {"triton/portable": 3}
    assert all(out.isfinite().all() for out in outs)


def peak_bytes(run):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before


def test_ten_times_a_video_in_linear_memory():
    tensors = parse("1,2,327600,327600,128,bfloat16").tensors(CUDA)
    outs = []
    with aule.configure(backend="triton", fallback=False):
        assert peak_bytes(lambda: outs.append(aule.flash_attention(*tensors[:3], False))) < 1.2 * tensors.query.nbytes
    assert calls.checked_error(outs[0], tensors) < 1e-3


def test_the_torch_back_end_with_only_turings_kernels():
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        check_gradients(FUSED, inputs(torch.float16, 300, 300, heads=4, kv_heads=2), causal=True)
        check_gradients(TILES, inputs(torch.float16, 300, 300), window_left=40, softcap=5.0)
        for head_dim, causal, window in itertools.product([64, 63], [False, True], [-1, 500]):
            query, key, value = (
                t.cuda().requires_grad_()
                for t in inputs(torch.float16, 32768, 32768, head_dim, heads=2, kv_heads=1)[:3]
            )

            def step(query=query, key=key, value=value, causal=causal, window=window):
                aule.flash_attention(query, key, value, causal, window_size=(window, -1)).sum().backward()

            with aule.configure(backend="torch"):  # the whole score matrix would take 8 GiB
                assert peak_bytes(step) < 8 * 4 * tiles.GPU_TILE_SCORES
