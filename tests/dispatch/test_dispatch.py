"""Settings, fallback, reports and threads."""

import contextlib
import random
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import threadpoolctl
import torch
from support.contract import DEVICE, GEFORCE, GPU, NUMPY, PORTABLE, SCALAR, TILES, inputs, normal
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa
from torch.utils.checkpoint import checkpoint

import aule_kernels as aule
from aule_kernels.backends import cpu
from aule_kernels.backends.cpu import fixed_max
from aule_kernels.backends.torch.switches import without_cudnn
from aule_kernels.core import settings
from aule_kernels.dispatch import hot_path

QKV = normal(3, 1, 2, 9, 8)


def ran(*tensors, **overrides):
    with aule.configure(**overrides), aule.record() as report:
        aule.flash_attention(*(tensors or QKV))
    return report


def test_layers_of_settings(monkeypatch):
    monkeypatch.setenv("AULE_BACKEND", "torch")
    assert ran().calls == {"torch": 1}
    with aule.Host(backend="cpu").running():
        assert ran().calls == {"cpu": 1}
        assert ran(backend="torch").calls == {"torch": 1}
    with aule.configure(cpu=False), aule.configure(backend="cpu") as in_force:
        assert in_force == aule.Settings(backend="cpu", cpu=False)


def test_a_toggle_that_the_environment_switches_off_stays_off(monkeypatch):
    monkeypatch.setenv("AULE_CPU", "off")
    report = ran(backend="cpu", cpu=True)
    assert (report.calls, report.fallbacks) == ({"torch": 1}, {"cpu: switched off by the cpu setting or AULE_CPU": 1})
    assert "cpu" not in aule.get_available_backends()


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        *(
            ("backend", typed, "vulkan")
            for typed in ("Vulkan", " VULKAN ", '"vulkan"', "'vulkan'\r", "\u201cvulkan\u201d")
        ),
        *(("vulkan", typed, False) for typed in ("off", "0", "False", " No", '"FALSE"')),
        *(("vulkan", typed, True) for typed in ("on", "1", "", "  ", '""')),
        ("vulkan_max_head_dim", " 128 ", 128),
        *(("sparsity", typed, 0.8) for typed in ("0.8", "0,8", "80%", " .8")),
        *(("approximate_range", typed, (0.1, 0.9)) for typed in ("0.1,0.9", "(0.1, 0.9)", "0.1 0.9", "10%-90%")),
        ("vulkan_device", '"RTX 4090"', "RTX 4090"),
    ],
)
def test_settings_as_people_type_them(name, typed, value, monkeypatch):
    monkeypatch.setenv(f"AULE_{name.upper()}", typed)
    assert getattr(settings.resolve(), name) == value


def test_a_wrong_setting_names_the_valid_ones(monkeypatch):
    with (
        pytest.raises(aule.AuleError, match=r"Unknown setting 'vulcan'\. Did you mean 'vulkan'"),
        aule.configure(vulcan=0),
    ):
        pass
    with pytest.raises(aule.AuleError, match="fallback is 'maybe', but it must be true or false"):
        aule.Settings(fallback="maybe")
    monkeypatch.setenv("AULE_BACKEND", "cuda")
    with pytest.raises(aule.AuleError, match="AULE_BACKEND is 'cuda', but it must be one of auto, triton, vulkan"):
        aule.flash_attention(*QKV)


def test_a_misspelt_variable_is_pointed_out(monkeypatch, caplog):
    for name in ("AULE_VULCAN", "aule_backend", "AULE_OF_ANOTHER_PROGRAM"):
        monkeypatch.setenv(name, "off")
    assert settings.resolve() == aule.Settings()
    assert [record.message.split()[-1] for record in caplog.records] == ["AULE_VULKAN?", "AULE_BACKEND?"]


def test_without_fallback_a_refusal_gives_every_reason():
    with pytest.raises(aule.AuleError, match=r"(?s)float64 is not supported.*inference-only"):
        ran(*QKV.double().requires_grad_(), backend="vulkan", fallback=False)


def test_a_failing_kernel_warns_once_and_stays_off(monkeypatch, caplog):
    attempts = []

    def broken(problem, tensors):
        attempts.append(problem)
        raise RuntimeError("the compiler crashed")

    monkeypatch.setattr(cpu, "forward", broken)
    with pytest.raises(aule.AuleError, match="the compiler crashed"):
        ran(backend="cpu", fallback=False)
    with aule.configure(backend="cpu"), aule.record() as report:
        for tensors in (QKV, QKV[..., :5, :]):
            torch.testing.assert_close(aule.flash_attention(*tensors), torch_sdpa(*tensors, is_causal=True))
    assert len(attempts) == 2
    assert report.calls == {"torch": 2}
    assert report.fallbacks == {"cpu: the numpy kernel failed (RuntimeError: the compiler crashed)": 2}
    assert [record.levelname for record in caplog.records] == ["WARNING"]


def test_a_failing_backward_pass_falls_back(monkeypatch, caplog):
    monkeypatch.setattr(cpu, "backward", lambda *_: 1 / 0)
    leaves = QKV.clone().requires_grad_()
    with aule.configure(backend="cpu"):
        outs = aule.flash_attention(*leaves), torch_sdpa(*leaves, is_causal=True)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), leaves) for out in outs))
    assert "ZeroDivisionError" in caplog.text


def test_a_second_derivative_is_refused_and_the_first_is_right():
    leaves = QKV.clone().requires_grad_()
    with aule.configure(backend="cpu"):
        outs = aule.flash_attention(*leaves), torch_sdpa(*leaves, is_causal=True)
    ours, theirs = (torch.autograd.grad(out.square().sum(), leaves, create_graph=True)[0] for out in outs)
    torch.testing.assert_close(ours, theirs)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        ours.sum().backward()


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_a_saved_tensor_hooks_error_is_no_kernels_failure(backend, caplog):
    leaves = QKV.clone().requires_grad_()
    with aule.configure(backend=backend):
        with torch.autograd.graph.saved_tensors_hooks(lambda _: 1 / 0, id), pytest.raises(ZeroDivisionError):
            aule.flash_attention(*leaves)
        # Checkpointing raises from its hook as soon as the last saved tensor has been recomputed.
        outs = checkpoint(aule.flash_attention, *leaves, use_reentrant=False), torch_sdpa(*leaves, is_causal=True)
        torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), leaves) for out in outs))
    assert caplog.records == []


@pytest.mark.parametrize("error", [torch.cuda.OutOfMemoryError(), MemoryError(), KeyboardInterrupt()], ids=repr)
def test_running_out_of_memory_passes_through(error, monkeypatch):
    errors, forward = [error], cpu.forward

    def short_once(*arguments):
        if errors:
            raise errors.pop()
        return forward(*arguments)

    monkeypatch.setattr(cpu, "forward", short_once)
    with pytest.raises(type(error)):
        ran(backend="cpu")
    assert ran(backend="cpu").calls == {"cpu": 1}


def test_an_interrupt_that_breaks_a_threads_start_is_still_an_interrupt(monkeypatch, caplog):
    """As when Ctrl+C lands in `Condition.wait` before that has taken its lock back."""

    def interrupted_start(thread):
        with (lock := threading.Lock()):
            lock.release()
            raise KeyboardInterrupt

    long = normal(3, 1, 2, 1024, 16)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", interrupted_start)
        patch.setattr(torch, "get_num_threads", lambda: 2)
        with pytest.raises(KeyboardInterrupt):
            ran(*long, backend="cpu")
    assert ran(*long, backend="cpu").calls == {"cpu": 1} and not caplog.records


def test_a_kernel_that_fails_while_the_caller_handles_an_interrupt_falls_back(monkeypatch):
    monkeypatch.setattr(cpu, "forward", lambda *_: 1 / 0)
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        assert ran(backend="cpu").calls == {"torch": 1}


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_cancel_passes_through(backend):
    def cancel():
        raise InterruptedError

    long = normal(3, 1, 1, 2000, 8)
    with aule.Host(cancel=cancel, backend=backend).running(), pytest.raises(InterruptedError):
        aule.flash_attention(*long, softcap=9.0)
    assert ran(*long, backend=backend).fallbacks == {}


def test_a_host_gets_back_arguments_that_we_do_not_take():
    query, key, value = QKV
    with aule.record() as report:
        assert aule.Host.attention(query, key, value.half(), replaced=lambda *_: query) is query
    assert report.calls == {"host": 1}
    assert "value is torch.float16" in next(iter(report.fallbacks))


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_an_empty_call_has_zero_gradients(backend):
    query = QKV[0].clone().requires_grad_()
    with aule.configure(backend=backend):
        aule.flash_attention(query, *QKV[1:, :, :, :0], causal=True).sum().backward()
    assert torch.equal(query.grad, torch.zeros_like(query))


@pytest.mark.parametrize(
    ("chosen", "left"), [("CUDNN FLASH MATH", "FLASH MATH"), ("CUDNN", "FLASH EFFICIENT MATH"), ("FLASH", "FLASH")]
)
def test_cudnn_is_switched_off_for_one_call_only(chosen, left):
    names = {"CUDNN": "cudnn", "FLASH": "flash", "EFFICIENT": "mem_efficient", "MATH": "math"}

    def enabled():
        return " ".join(
            name for name, switch in names.items() if getattr(torch.backends.cuda, f"{switch}_sdp_enabled")()
        )

    with sdpa_kernel([getattr(SDPBackend, name + "_ATTENTION" * (name != "MATH")) for name in chosen.split()]):
        with contextlib.suppress(LookupError), without_cudnn():
            inside = enabled()
            raise LookupError
        assert (inside, enabled()) == (left, chosen)


def test_scopes_belong_to_their_thread():
    barrier = threading.Barrier(2)

    def work(backend):
        with aule.configure(backend=backend), aule.record() as report:
            barrier.wait()
            aule.flash_attention(*QKV)
            barrier.wait()
        return report.calls

    assert list(ThreadPoolExecutor(2).map(work, ["cpu", "torch"])) == [{"cpu": 1}, {"torch": 1}]


@pytest.mark.parametrize("target", [NUMPY, SCALAR, PORTABLE, TILES, *GEFORCE[:GPU]], ids=str)
@pytest.mark.sampled("vulkan-*", "torch-*", "*-cuda")
def test_a_long_life_on_several_threads(target, monkeypatch, full):
    monkeypatch.setattr(hot_path, "MAX_ROUTES", 64)
    blas, draw = threadpoolctl.threadpool_info(), random.Random(0)
    interpreted = target.slow and target is PORTABLE
    shapes, calls = (80, 80) if interpreted else (500, 10_000) if full else (300, 400)
    dtype, limit = (torch.bfloat16, 0.02) if target in GEFORCE else (torch.float32, 1e-5)
    longest = 40 if target.slow else 600
    cases = [
        target.moved(inputs(dtype, draw.randint(1, longest), draw.randint(1, longest), 16, heads=2))[:3]
        for _ in range(shapes)
    ]
    wanted = [torch_sdpa(*(tensor.double() for tensor in case)) for case in cases]

    def work(index):
        with aule.configure(backend=target.backend, fallback=False):
            return float((aule.flash_attention(*cases[index % shapes], False) - wanted[index % shapes]).abs().max())

    def held():
        import psutil

        return psutil.Process().memory_info().rss + (torch.cuda.memory_allocated() if DEVICE == "cuda" else 0)

    with target.pinned(), ThreadPoolExecutor(4) as pool:
        assert max(pool.map(work, range(shapes))) < limit
        before = held()
        assert max(pool.map(work, range(calls))) < limit
        assert held() - before < 64 * 2**20
        assert len(hot_path._routes) <= 64
    assert threadpoolctl.threadpool_info()[: len(blas)] == blas


def test_cpu_memory_is_linear():
    def peak(length):
        tensors = normal(3, 1, 1, length, 64)
        tracemalloc.start()
        with aule.configure(backend="cpu"):
            out = aule.flash_attention(*tensors, False)
        traced = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return traced + out.nbytes

    assert peak(20_480) < 11 * peak(2048)


def test_a_mask_that_broadcasts_over_the_keys_stays_small_on_torch():
    query, mask = normal(1, 1, 8192, 16), torch.rand(8192, 1) < 0.9
    with aule.configure(backend="torch"), torch.profiler.profile(profile_memory=True) as profile:
        out = aule.scaled_dot_product_attention(query, query, query, mask)
    assert max(event.cpu_memory_usage for event in profile.events()) < 8192**2
    torch.testing.assert_close(out, torch_sdpa(query, query, query) * mask)


def test_cpu_without_avx512_panels(monkeypatch):
    monkeypatch.setattr(fixed_max, "_recipe", lambda: fixed_max.Recipe(panels=False, base_two=False))
    tensors = normal(3, 1, 1, 1300, 40)
    with aule.configure(backend="cpu"):
        torch.testing.assert_close(aule.flash_attention(*tensors), torch_sdpa(*tensors, is_causal=True))


def test_a_program_can_tell_causes_apart_without_their_words():
    wide = torch.randn(3, 1, 1, 9, 80)
    with aule.configure(backend="vulkan"), aule.record() as report:
        aule.flash_attention(*wide)
    assert aule.Cause.ABOVE_VULKAN_LIMIT in map(aule.Cause.of, report.fallbacks)
    with aule.configure(backend="vulkan", fallback=False), pytest.raises(aule.AuleError) as refusal:
        aule.flash_attention(*wide)
    assert aule.Cause.of(refusal.value) is aule.Cause.FALLBACK_OFF
    with aule.configure(vulkan_device="no such card"):
        assert aule.Cause.of(aule.get_backend_info()["vulkan"]["reason"]) is aule.Cause.NO_SUCH_VULKAN_DEVICE
    assert [aule.Cause.of(each) for each in (None, "With fallback=False", ValueError())] == [None] * 3
