"""One card standing in for another, and at its pace."""

import json
from types import SimpleNamespace

import pytest
import torch
from support.contract import CARD, inputs

import aule_kernels as aule
from aule_kernels.backends.triton.kernels import Fp16SumsKernel
from aule_kernels.backends.triton.portable.config import Tile
from aule_kernels.backends.triton.runtime import card as cards
from aule_kernels.backends.triton.runtime import program, stand_in
from aule_kernels.backends.triton.runtime.card import KIB, Card, Pace
from aule_kernels.bench import prediction, variants, workloads
from aule_kernels.bench.calls import Measurement
from aule_kernels.cli import main
from aule_kernels.core.problem import Options, describe
from aule_kernels.dispatch import routing

PACED = Card("sm89", processors=128, played_by="sm90", pace=Pace((6.0, 6.0, 6.0), 1.35))


@pytest.fixture
def on_an_h100(monkeypatch):
    facts = SimpleNamespace(major=9, minor=0, name="H100", multi_processor_count=132)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: facts)
    monkeypatch.setattr(cards, "interpreting", lambda: False)
    monkeypatch.delenv("AULE_STAND_IN_PACED", raising=False)
    return facts


@pytest.mark.parametrize("typed", ["sm89", " SM89 ", '"sm_89"'])
def test_a_stand_in_has_the_other_cards_limits_and_its_own_findings(typed, on_an_h100, monkeypatch):
    monkeypatch.setenv("AULE_STAND_IN", typed)
    played = cards.card_of.__wrapped__(torch.device("cuda"))
    assert (played.arch, played.played_by, played.shared_memory, played.is_hopper) == ("sm89", "sm90", 99 * 1024, False)
    assert routing.BACKENDS["triton"].identity(aule.Settings()).endswith("standing in as sm89")


@pytest.mark.parametrize(
    ("typed", "major", "words"), [("4090", 9, "must be one of sm80, sm86, sm89"), ("sm89", 8, "cannot run")]
)
def test_a_wrong_stand_in(typed, major, words, on_an_h100, monkeypatch):
    monkeypatch.setenv("AULE_STAND_IN", typed)
    on_an_h100.major = major
    with pytest.raises(aule.AuleError, match=words):
        cards.card_of.__wrapped__(torch.device("cuda"))


@pytest.mark.parametrize("typed", ["on", " 1 ", '"True"'])
def test_a_paced_stand_in_measures_the_card_and_has_findings_of_its_own(typed, on_an_h100, monkeypatch):
    monkeypatch.setenv("AULE_STAND_IN", "sm86")
    monkeypatch.setenv("AULE_STAND_IN_PACED", typed)
    monkeypatch.setattr(stand_in, "measure_pace", lambda *_: PACED.pace)
    assert cards.card_of.__wrapped__(torch.device("cuda")).pace == PACED.pace
    assert routing.BACKENDS["triton"].identity(aule.Settings()).endswith("standing in as sm86, at its pace")


@pytest.mark.parametrize(
    ("played", "typed", "words"),
    [("", "on", "needs AULE_STAND_IN=sm86"), ("sm80", "on", "a GeForce's pace"), ("sm89", "sm89", "true or false")],
)
def test_a_wrong_pace(played, typed, words, on_an_h100, monkeypatch):
    monkeypatch.setenv("AULE_STAND_IN", played)
    monkeypatch.setenv("AULE_STAND_IN_PACED", typed)
    with pytest.raises(aule.AuleError, match=words):
        cards.card_of.__wrapped__(torch.device("cuda"))


@pytest.mark.parametrize(("sums", "cycles"), list(cards.GEFORCE_CYCLES.items()))
def test_idle_instructions_make_up_a_geforces_cycles_and_assemble(sums, cycles):
    ptx = stand_in.timer_ptx(sums)
    paced = stand_in.paced(ptx, PACED.pace)
    assert paced.count("mma.sync") == round(ptx.count("mma.sync") * cycles / 6)
    assert len(stand_in._assembled(paced, "sm90")) > len(stand_in._assembled(ptx, "sm90"))


@pytest.mark.parametrize(("needed", "blocks"), [(16 * KIB, 5), (32 * KIB, 3), (33 * KIB, 2), (99 * KIB, 1)])
def test_as_many_blocks_share_a_multiprocessor_as_on_a_geforce(needed, blocks):
    assert 228 * KIB // (stand_in.shared_to_ask(needed, PACED) + KIB) == blocks
    assert stand_in.shared_to_ask(needed, Card("sm89", played_by="sm90")) == needed


def test_the_benchmark_calls_its_figures_a_prediction(monkeypatch, capfd):
    monkeypatch.setenv("AULE_STAND_IN", "sm89")
    monkeypatch.setenv("AULE_STAND_IN_PACED", "on")
    monkeypatch.setattr(prediction, "card_of", lambda device: PACED)
    flux, kernels = workloads.parse("flux"), ("8bit+int8", "fp16_sums+int8", "fp16_sums", "portable")
    seconds = flux.flops / 88.5e12  # at half an RTX 4090's clock
    rows = [Measurement.of(flux, f"triton/{name}", seconds, 1.0, 0.0, torch.device("cpu")) for name in kernels]
    monkeypatch.setattr(variants, "measure", lambda *_: rows)
    assert main(["bench", "--variants", "--json", "flux"]) == 0
    results = json.loads(capfd.readouterr().out)["results"]
    assert [(round(row["predicted_tops"]), round(row["share_of_ceiling"], 2)) for row in results] == [
        (177, share) for share in (0.25, 0.38, 0.5, 1)
    ]
    assert main(["bench", "--variants", "flux"]) == 0
    printed = capfd.readouterr().out
    assert "a prediction for an RTX 4090" in printed and "25%" in printed and "Ratio" not in printed


@pytest.mark.gpu
def test_pacing_changes_no_result(monkeypatch):
    device, results = torch.device("cuda", 0), []
    tensors = type(given := inputs(torch.bfloat16, 300, 1100, 128))(*(each.to(device) for each in given[:3]))
    present = CARD.played_by or CARD.arch
    for pace in (None, stand_in.measure_pace(device, present, CARD.processors)):
        card = Card("sm86", processors=CARD.processors, played_by=present, pace=pace)
        monkeypatch.setattr("aule_kernels.backends.triton.kernels.card_of", lambda device, card=card: card)
        monkeypatch.setattr(program, "_functions", {})
        kernel = Fp16SumsKernel(Tile(64, 64, 4, 2))
        results.append(kernel.prepare(describe(tensors, Options(), False), aule.Settings())(tensors)[0])
    assert torch.equal(*results)
