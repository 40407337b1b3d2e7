"""Which Triton kernels race on which card, `aule tune`, and compiling beside the user's work."""

import json
import threading

import pytest
import torch
from support.contract import DEVICE, inputs

import aule_kernels as aule
from aule_kernels.backends import triton
from aule_kernels.backends.triton import kernels, mode
from aule_kernels.backends.triton.runtime.card import Card
from aule_kernels.bench import timing
from aule_kernels.cli import main
from aule_kernels.core.problem import Options, Tensors, describe
from aule_kernels.dispatch import cache, hot_path, routing
from aule_kernels.dispatch.trials import check, compiling, race
from aule_kernels.platform.torch_private import stock_sdpa

FLUX = describe(inputs(torch.bfloat16, 1024, 1024, 128), Options(), False)


@pytest.fixture
def card(monkeypatch):
    """`card(arch)` routes as that card would. Its kernels are stubs that give torch's result, and list themselves."""
    ran = []

    def prepare(kernel, problem, settings):
        label = routing.choice_of("triton", kernel, problem, settings).label
        return lambda tensors: ran.append(label) or (stock_sdpa(*tensors[:4]), None)

    def pretend(arch):
        for module in (triton, kernels):
            monkeypatch.setattr(module, "card_of", lambda device: Card(arch))
        for kind in (kernels.PortableKernel, kernels.Fp16SumsKernel):
            monkeypatch.setattr(kind, "prepare", prepare)
        monkeypatch.setattr(kernels.TritonKernel, "compile", lambda *_: None)
        monkeypatch.setattr(triton, "interpreting", lambda: True)  # so that it takes tensors on the CPU
        return ran

    return pretend


def contenders(problem=FLUX, **settings):
    return routing.candidates(problem, aule.Settings(backend="triton", **settings))


def attend(**settings):
    with aule.configure(**{"backend": "triton"} | settings), aule.record() as report:
        aule.flash_attention(*(tensor.to(DEVICE) for tensor in inputs(torch.bfloat16, 1024, 1024, 128)[:3]), False)
    return report


def fastest(monkeypatch, words, by=0.5):
    monkeypatch.setattr(race, "run", lambda timers, _: race.Result({n: by if words in n else 1.0 for n in timers}))


@pytest.mark.parametrize(
    ("arch", "settings", "names"),
    [
        ("sm89", {}, "fp16_sums fp16_sums portable portable"),
        ("sm121", {}, "fp16_sums fp16_sums portable portable"),
        ("sm89", {"fp16_sums": False}, "portable portable"),
        ("sm89", {"precision": "int8"}, "8bit+int8 8bit+int8 fp16_sums fp16_sums portable portable"),
        ("sm86", {"precision": "int8"}, "8bit+int8 8bit+int8 fp16_sums fp16_sums portable portable"),
        ("sm120", {"precision": "int8", "fp16_sums": False}, "8bit+int8 8bit+int8 portable portable"),
        ("sm80", {"precision": "int8"}, "portable+int8 portable portable"),
        ("sm80", {}, "portable portable"),
        ("sm90", {"precision": "int8"}, "hopper+int8 hopper"),
        ("gfx1100", {"precision": "int8"}, "portable+int8 portable"),
        ("gfx1201", {"precision": "int8"}, "8bit+int8 portable"),
    ],
    ids=str,
)
def test_the_kernels_that_race(arch, settings, names, card):
    card(arch)
    choices = contenders(**settings)
    assert " ".join(choice.name for choice in choices) == names
    assert len({choice.label for choice in choices}) == len(choices)


@pytest.mark.parametrize(("queries", "keys", "masked"), [(4096, 512, False), (4096, 512, True), (1024, 4096, True)])
def test_cross_attention_and_key_masks_get_the_geforce_kernels(queries, keys, masked, card):
    card("sm86")
    tensors = inputs(torch.bfloat16, queries, keys)._replace(mask=torch.arange(keys) < 300 if masked else None)
    problem = describe(tensors, Options(), False)
    assert [contenders(problem, precision=each)[0].name for each in ("int8", "exact")] == ["8bit+int8", "fp16_sums"]


def test_a_sparse_race_times_the_groups_that_will_serve(card, monkeypatch):
    card("sm89")
    sizes, prepare = [], kernels.PortableKernel.prepare
    for kind in (kernels.PortableKernel, kernels.Fp16SumsKernel):
        monkeypatch.setattr(
            kind, "prepare", lambda *call: sizes.append((call[1].keys, mode.key_group(*call[1:]))) or prepare(*call)
        )
    monkeypatch.setattr(mode, "COARSE_LENGTH", 5000)
    monkeypatch.setattr(race, "slice_of", lambda _, tensors: Tensors(*(each[:, :, :4096] for each in tensors[:3])))
    with aule.configure(backend="triton", sparsity=0.8):
        aule.flash_attention(*(each.to(DEVICE) for each in inputs(torch.bfloat16, 5000, 5000, 8)[:3]), False)
    assert set(sizes) == {(4096, 64), (5000, 64)}


def test_hopper_takes_sparsity_without_int8(card):
    card("sm90")
    problem = describe(inputs(torch.bfloat16, 4096, 4096), Options(), False)
    (choice,) = contenders(problem, precision="int8", sparsity=0.8)
    declined = choice.kernel.approximation(problem, aule.Settings(precision="int8", sparsity=0.8)).declined
    assert (choice.name, declined) == ("hopper+sparse", ("int8 not used: on Hopper it adds nothing to sparsity",))


def test_short_and_training_calls_have_one_kernel(card):
    card("sm89")
    for keys, training in ((77, False), (1024, True)):
        assert len(contenders(describe(inputs(torch.float16, 1024, keys), Options(), training))) == 1


@pytest.mark.parametrize("winner", ["fp16_sums (128 x 64", "fp16_sums (64 x 64", "portable (64 x 32"])
def test_the_fastest_variant_serves_now_and_after_a_restart(winner, card, monkeypatch):
    ran = card("sm89")
    fastest(monkeypatch, winner)
    assert attend().kernels == {f"triton/{winner.split()[0]}": 1}
    hot_path.forget_routes()
    cache._known.clear()
    monkeypatch.setattr(race, "run", lambda *_: pytest.fail("it raced again"))
    assert attend().fallbacks == {}
    assert [winner in label for label in ran] == [True, True]


@pytest.mark.parametrize(("time", "runs"), [(0.9, True), (0.99, False), (1.5, False)])
def test_int8_runs_only_where_it_beats_exact(time, runs, card, monkeypatch):
    card("sm89")
    fastest(monkeypatch, "+int8", time)
    report = attend(precision="int8")
    assert ("triton/8bit+int8" in report.kernels) == runs
    assert list(report.fallbacks) == ["int8 not used: exact attention was as fast when timed"] * (not runs)


def test_a_variant_that_fails_leaves_the_others(card, monkeypatch, caplog):
    card("sm89")
    monkeypatch.setattr(kernels.Fp16SumsKernel, "prepare", lambda *_: 1 / 0)
    assert attend().kernels == {"triton/portable": 1}
    assert "ZeroDivisionError" in caplog.text


def test_tune_adds_its_findings_to_the_race_and_writes_what_can_be_shared(card, monkeypatch, tmp_path, capfd):
    card("sm89")
    unusual = "fp16_sums (128 x 32, 8 warps, 2 stages"

    def times(runners, *_):
        return {name: 1.0 if unusual in name else 2.0 for name in runners}

    monkeypatch.setattr(timing, "race", times)
    monkeypatch.setattr(timing, "race_on_gpu", times)
    monkeypatch.setattr(check, "require", lambda *_: None)
    for _ in range(2):
        assert main(["tune", "1,1,256,256,128,bf16", "--output", f' "{tmp_path}/card.json" ']) == 0
    assert unusual in capfd.readouterr().out
    shared = json.loads((tmp_path / "card.json").read_text())
    assert list(shared) == ["card", "driver", "torch", "triton", "aule", "results"]
    assert (unusual in shared["results"][0]["kernel"], shared["results"][0]["ratio"]) == (True, 2)
    assert str(tmp_path) not in json.dumps(shared)

    cache._known.clear()
    ran = card("sm89")
    fastest(monkeypatch, unusual)
    attend()
    assert unusual in ran[-1]
    assert "fp16_sums" not in next(iter(attend(fp16_sums=False).kernels))


def test_the_variants_benchmark_and_its_errors(card, capfd, tmp_path):
    card("sm89")
    assert main(["bench", "--variants", "--json", "1,1,256,256,128,bf16"]) == 0
    assert [row["kernel"] for row in json.loads(capfd.readouterr().out)["results"]] == [
        each.label for each in contenders()
    ]
    assert main(["tune", "--output", str(tmp_path / "nowhere/card.json")]) == 1
    assert "a folder that exists" in capfd.readouterr().err
    with aule.configure(triton=False):
        assert main(["tune", "1,1,9,9,8,fp16"]) == 1
    assert "switched off" in capfd.readouterr().err


@pytest.mark.trials
def test_a_slow_compile_does_not_hold_up_the_first_picture(card, monkeypatch):
    card("sm89")
    finished = threading.Event()
    monkeypatch.setattr(kernels.TritonKernel, "compile", lambda *_: finished.wait(60))
    monkeypatch.setattr(triton.TritonBackend, "passed_over", lambda *_: None)
    monkeypatch.setattr(check, "_try", lambda *_: None)
    monkeypatch.setattr(compiling, "patience_seconds", 0.2)
    fastest(monkeypatch, "fp16_sums")
    for _ in range(2):
        report = attend(backend="auto")
        assert report.calls == {"torch": 1}
        assert list(report.fallbacks) == ["triton: its kernels were still compiling, which happens once"]
    assert cache.entries() == []
    threading.Timer(0.3, finished.set).start()
    assert attend().kernels == {"triton/fp16_sums": 1}  # a named back end is waited for
    assert attend(backend="auto").kernels == {"triton/fp16_sums": 1}


@pytest.mark.trials
@pytest.mark.parametrize(("asked", "applied"), [({"sparsity": 0.8}, "sparse"), ({"precision": "int8"}, "int8")])
def test_an_exact_step_compiles_the_later_steps_kernel_without_waiting_for_it(asked, applied, card, monkeypatch):
    card("sm80")
    begun, finished, compiled = threading.Event(), threading.Event(), []

    def compile(kernel, problem, settings):
        if approximations := kernel.approximation(problem, settings).applied:
            begun.set()
            finished.wait(60)
            compiled.append(approximations)

    monkeypatch.setattr(kernels.TritonKernel, "compile", compile)
    monkeypatch.setattr(check, "_try", lambda *_: None)
    fastest(monkeypatch, "int8")
    host, tensors = aule.Host(backend="triton", **asked), inputs(torch.float16, 4096, 4096, 16)[:3]

    def step(progress):
        with host.running(progress), aule.record() as report:
            host.attention(*tensors)
        return list(report.kernels)

    assert step(0.0) == ["triton/portable"]
    assert begun.wait(60)
    assert compiled == []
    finished.set()
    assert step(0.5) == [f"triton/portable+{applied}"]
    assert compiled == [(applied,)]
