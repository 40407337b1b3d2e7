"""`auto` times its candidates once, and holds to the fastest. A pretend clock stands in for speed."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch
from support.contract import DEVICE, assert_matches_reference, between, for_examples, inputs, normal, one_of
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa
from torch.utils.checkpoint import checkpoint

import aule_kernels as aule
from aule_kernels.backends import cpu, triton, vulkan
from aule_kernels.backends.torch import fused
from aule_kernels.backends.triton.runtime.card import Card
from aule_kernels.bench import workloads
from aule_kernels.core.problem import Options, Tensors, describe
from aule_kernels.dispatch import cache, hot_path, routing
from aule_kernels.dispatch.trials import check, race
from aule_kernels.platform import system

pytestmark = pytest.mark.trials

QKV = normal(3, 1, 2, 100, 8)


@pytest.fixture
def clock(monkeypatch):
    """Each back end's calls take its `costs` entry, and are listed in `ran`."""
    clock = SimpleNamespace(now=0.0, costs={"cpu": 1e-3, "torch": 1e-3, "host": 1e-3}, ran=[])

    def costing(name, function):
        def run(*args, **kwargs):
            clock.now += clock.costs[name]
            clock.ran.append(name)
            return function(*args, **kwargs)

        return run

    for module in ("dispatch.trials.race", "platform.clock"):
        monkeypatch.setattr(f"aule_kernels.{module}.time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(cpu, "forward", costing("cpu", cpu.forward))
    monkeypatch.setattr(fused, "stock_sdpa", costing("torch", fused.stock_sdpa))
    clock.host = costing("host", torch_sdpa)
    return clock


def restart():
    hot_path.forget_routes()
    cache._known.clear()


def ran(*tensors, **settings):
    with aule.configure(**settings), aule.record() as report:
        aule.flash_attention(*(tensors or QKV), False)
    return report


@pytest.mark.parametrize(("cost", "winner"), [(0.5e-3, "cpu"), (1.02e-3, "cpu"), (1.05e-3, "torch"), (9.0, "torch")])
def test_the_fastest_serves_the_first_call_and_every_later_one(cost, winner, clock):
    clock.costs["cpu"] = cost
    assert aule.explain(*QKV, False).rivals == ("torch",)
    report = ran()
    assert (report.calls, clock.ran[-1]) == ({winner: 1}, winner)
    assert ["torch was faster when timed (cpu " in reason for reason in report.fallbacks] == [True] * (winner != "cpu")

    clock.costs[winner], clock.ran = 99.0, []
    restart()
    assert (aule.explain(*QKV, False).backend, aule.explain(*QKV, False).rivals) == (winner, ())
    assert ran().calls == ran(*QKV[..., :70, :]).calls == {winner: 1}
    assert clock.ran == [winner] * 2


def test_another_class_of_shape_or_another_system_is_timed_anew(clock, monkeypatch):
    assert ran().calls == {"cpu": 1}
    clock.costs["cpu"] = 1.0
    assert ran(*QKV[..., :30, :]).calls == ran(*QKV.half()).calls == {"torch": 1}
    restart()
    assert ran().calls == {"cpu": 1}
    restart()
    monkeypatch.setattr(system, "build", lambda: "a later release")
    assert ran().calls == {"torch": 1}


def test_a_named_back_end_is_not_timed(clock):
    clock.costs["cpu"] = 9.0
    assert ran(backend="cpu").calls == {"cpu": 1}
    assert (clock.ran, cache.entries()) == (["cpu"], [])


def test_a_slow_candidate_gets_two_turns_and_a_close_race_has_a_deadline(clock):
    clock.costs["cpu"] = 1.0
    ran()
    assert clock.ran.count("cpu") == 2
    clock.costs["torch"], clock.ran = 1.0, []
    ran(*QKV.half())
    assert clock.ran.count("torch") == 3


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_a_damaged_finding_is_made_again(backend, clock):
    clock.costs["cpu"] = 9.0
    tensors = QKV.to(DEVICE if backend == "triton" else "cpu")
    calls, (entry,) = ran(*tensors, backend=backend).calls, cache.entries()
    cache.replace(entry._replace(outcome=entry.outcome.replace("s", "r")))
    restart()
    assert ran(*tensors, backend=backend).calls == calls
    assert [each.outcome for each in cache.entries()] == [entry.outcome]


@pytest.mark.parametrize("fastest", ["cpu", "torch", "host"])
def test_the_replaced_attention_is_a_candidate(fastest, clock):
    clock.costs[fastest] /= 2
    with aule.record() as report:
        out = aule.Host.attention(*QKV, replaced=clock.host, replaced_name="theirs")
    assert report.calls == {fastest: 1}
    assert ("host/theirs" in report.kernels) == (fastest == "host")
    torch.testing.assert_close(out, torch_sdpa(*QKV))


def test_a_host_that_cannot_take_a_slice_loses_with_a_warning(clock, monkeypatch, caplog):
    monkeypatch.setattr(race, "_CPU_THREAD_SLICE_FLOPS", 1e3)
    with aule.record() as report:
        aule.Host.attention(*QKV, replaced=lambda query, *_: query.view(QKV[0].shape))
    assert report.calls == {"cpu": 1}
    assert caplog.text.count("host/replaced could not be timed (RuntimeError") == 1


def test_a_host_that_calls_aule_is_not_counted_while_it_is_timed(clock):
    with aule.record() as report:
        aule.Host.attention(*QKV, replaced=aule.scaled_dot_product_attention)
    assert report.calls == {"cpu": 1}


def test_a_kernel_that_fails_in_a_race(monkeypatch, caplog):
    monkeypatch.setattr(cpu, "forward", lambda *_: 1 / 0)
    assert ran().fallbacks == {"cpu: the numpy kernel failed (ZeroDivisionError: division by zero)": 1}
    assert [record.levelname for record in caplog.records] == ["WARNING"]


def test_cancel_in_a_race_decides_nothing(clock):
    def cancel():
        if len(clock.ran) > 3:
            raise InterruptedError

    with aule.Host(cancel=cancel).running(), pytest.raises(InterruptedError):
        ran()
    assert cache.entries() == []
    assert ran().calls == {"cpu": 1}


@pytest.mark.parametrize("reentrant", [False, True])
def test_training_is_timed_without_disturbing_the_gradients(reentrant):
    ours, theirs = (QKV.clone().requires_grad_() for _ in range(2))
    checkpoint(aule.flash_attention, *ours, use_reentrant=reentrant).square().sum().backward()
    torch_sdpa(*theirs, is_causal=True).square().sum().backward()
    torch.testing.assert_close(ours.grad, theirs.grad)
    assert any("gradients" in entry.key.subject for entry in cache.entries())


@pytest.mark.parametrize("trace", [torch.jit.trace, lambda f, given: make_fx(f)(*given)], ids=["jit", "make_fx"])
@pytest.mark.filterwarnings("ignore")
def test_a_trace_is_right_for_new_inputs_and_times_nothing(trace, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.jit._trace, "_check_trace", lambda *_, **__: None)  # which would make an ordinary call
        traced = trace(lambda q, k, v: aule.scaled_dot_product_attention(q, k, v), tuple(QKV))
    assert cache.entries() == []
    other = normal(*QKV.shape)
    torch.testing.assert_close(traced(*other), torch_sdpa(*other))


def test_a_capture_times_and_checks_nothing(clock, monkeypatch):
    monkeypatch.setattr(check, "_try", lambda *_: None)
    capturing = [True]
    monkeypatch.setattr(hot_path, "is_capturing", lambda device: capturing[0])
    clock.costs["cpu"] = 9.0
    assert ran().calls == {"cpu": 1}
    unchecked = ran(*QKV.cuda() if torch.cuda.is_available() else QKV, backend="triton")
    assert "cannot run in a capture" in next(iter(unchecked.fallbacks))
    assert cache.entries() == []

    capturing[0] = False
    assert (ran().calls, ran(backend="vulkan").calls) == ({"torch": 1}, {"vulkan": 1})
    capturing[0] = True
    assert ran().calls == {"torch": 1}
    assert ran(backend="vulkan").fallbacks == {"vulkan: a CUDA graph cannot capture its work": 1} | ran().fallbacks


@pytest.mark.parametrize(
    ("device", "arch", "order"),
    [
        ("cpu", None, ["vulkan", "cpu", "torch"]),
        ("mps", None, ["torch", "vulkan"]),
        ("xpu", None, ["torch", "vulkan"]),
        ("cuda", "gfx1030", ["torch", "vulkan"]),
        ("cuda", "sm86", ["triton", "torch"]),
    ],
)
def test_the_candidates_for_each_device(device, arch, order, monkeypatch):
    adapter = dataclasses.replace(vulkan.chosen_adapter(aule.Settings()), kind="discrete")
    monkeypatch.setattr(vulkan.discovery, "discover", lambda: (adapter,))
    for module in (triton, triton.kernels):
        monkeypatch.setattr(module, "card_of", lambda device: Card(arch))
    monkeypatch.setattr(routing.tuned, "labels", lambda *_: set())  # which would ask for the card's name
    problem = describe(inputs(torch.float16, 2048, 2048), Options(), False)
    problem = problem._replace(device=torch.device(device))
    assert list(dict.fromkeys(choice.backend for choice in routing.candidates(problem, aule.Settings()))) == order


def test_vulkan_races_with_its_copies(monkeypatch):
    adapter = dataclasses.replace(vulkan.chosen_adapter(aule.Settings()), kind="integrated")
    monkeypatch.setattr(vulkan.discovery, "discover", lambda: (adapter,))
    tensors = inputs(torch.float32, 1500, 1500)
    assert_matches_reference((aule.flash_attention(*tensors[:3], False), None), tensors, Options())
    checked, timed = cache.entries()
    assert (checked.outcome, [part.split()[0] for part in timed.detail.split(", ")]) == (
        "passed",
        ["vulkan", "cpu", "torch"],
    )


@pytest.mark.parametrize("device", ["cpu", "cuda", "mps"])
def test_slices_are_capped(device):
    cap = {"cpu": 32e9, "cuda": 300e9, "mps": 50e9}[device]
    for each in (*workloads.standard().values(), workloads.parse("4,40,327600,327600,128,bf16")):
        query, key = (
            torch.empty(each.batch, each.heads, n, each.head_dim, device="meta") for n in (each.queries, each.keys)
        )
        tensors = Tensors(query, key, key)
        problem = describe(tensors, Options(), False)._replace(device=torch.device(device))
        sample = race.slice_of(problem, tensors)
        assert 4 * sample.query.numel() * sample.key.shape[2] < 1.3 * cap
        assert sample.key.shape[2] >= min(each.keys, 256)


def test_races_over_random_calls(monkeypatch):
    monkeypatch.setattr(race, "_CPU_THREAD_SLICE_FLOPS", 1e6)
    monkeypatch.setattr(race, "ROUNDS", 2)

    def attend(draw):
        batch, kv_heads, group = (draw(between(1, 3)) for _ in range(3))
        queries, keys = (draw(between(1, 700)) for _ in range(2))
        tensors = inputs(torch.float32, queries, keys, 8, batch=batch, heads=kv_heads * group, kv_heads=kv_heads)
        shape = [draw(one_of(1, size)) for size in (batch, kv_heads * group, queries, keys)][draw(between(0, 4)) :]
        tensors = tensors._replace(
            mask=[None, torch.randn(shape), torch.rand(shape) > 0.2][draw(between(0, 2))],
            slopes=torch.rand(kv_heads * group) / 99 if draw(one_of(False, False, True)) else None,
        )
        options = Options(causal=draw(one_of(False, True)), return_lse=draw(one_of(False, True)))
        cache.clear()
        restart()
        with aule.configure(fallback=False):
            assert_matches_reference(hot_path.dispatch(tensors, options), tensors, options)
        assert [entry.key.kind for entry in cache.entries()].count("race") == 1

    for_examples(30, attend)
