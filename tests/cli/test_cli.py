"""The aule command, and the package as users install it."""

import io
import json
import os
import re
import subprocess
import sys
import zipfile
from unittest import mock

import diffusers
import pytest
import torch
import transformers
from PIL import Image
from support.comfyui import ROOT, copy_project
from support.contract import GPU
from support.families import FAMILIES

import aule_kernels as aule
from aule_kernels.backends import cpu
from aule_kernels.bench import models, workloads
from aule_kernels.cli import main


def test_doctor(capfd):
    assert main(["doctor", "--json"]) == 0
    backends = json.loads(capfd.readouterr().out)["backends"]
    assert list(backends) == ["triton", "vulkan", "cpu", "torch"]
    assert [name for name, facts in backends.items() if facts["available"]] == aule.get_available_backends()
    assert main(["doctor"]) == 0
    assert "cpu     available, NumPy" in capfd.readouterr().out


@pytest.mark.trials
def test_doctor_shows_and_clears_what_auto_found(capfd):
    assert main(["bench", "--auto", "1,2,64,64,8,fp32", "--device=cpu", "--json"]) == 0
    (row,) = json.loads(capfd.readouterr().out)["results"]
    assert row["ratio"] == row["best_seconds"] / row["seconds"]
    assert main(["doctor", "--json"]) == 0
    outcomes = [entry["outcome"] for entry in json.loads(capfd.readouterr().out)["cache"]["entries"]]
    assert [outcome for outcome in outcomes if outcome != "passed"] == [row["kernel"]]  # a GPU has been checked too
    assert main(["doctor", "--cache"]) == 0
    assert "cpu/numpy or torch/sdpa: up to 2 heads of 8, 64 x 64, float32" in capfd.readouterr().out
    assert main(["doctor", "--clear-cache"]) == main(["doctor"]) == 0
    assert "Timings: 0." in capfd.readouterr().out


def test_bench(capfd):
    assert main(["bench", "SD15_cross", "1, 2, 64, 64, 8, float16", "--device=cpu", "--backend=cpu", "--json"]) == 0
    rows = json.loads(capfd.readouterr().out)["results"]
    assert [(row["workload"], row["kernel"]) for row in rows] == [
        ("sd15_cross", "cpu/numpy"),
        ("1,2,64,64,8,float16", "cpu/numpy"),
    ]
    assert all(row["ratio"] == row["torch_seconds"] / row["seconds"] for row in rows)
    assert len(workloads.standard()) == 12


def test_bench_does_not_time_a_wrong_kernel(monkeypatch, capfd):
    forward = cpu.forward
    monkeypatch.setattr(cpu, "forward", lambda *call: (forward(*call)[0] * 1.001, None))
    assert main(["bench", "sdxl_cross", "--device=cpu", "--backend=cpu"]) == 1
    assert "sdxl_cross: Wrong result" in capfd.readouterr().out


@pytest.mark.parametrize(("name", "billions"), [("sd15", 0.86), ("sdxl", 2.57), ("flux", 11.89), ("wan", 1.42)])
def test_the_benchmark_models_are_the_real_size(name, billions):
    model, _ = models._build(name, torch.device("meta"))
    assert model.num_parameters() / 1e9 == pytest.approx(billions, abs=0.01)


def test_bench_models(monkeypatch, capfd):
    monkeypatch.setitem(models.MODELS, "wan", (lambda _: FAMILIES["wan"](), torch.float32))
    assert main(["bench", "--models", "wan", "--mode=eager", "--device=cpu", "--backend=cpu"]) == 0
    assert "cpu 4 (100%)" in capfd.readouterr().out


def test_bench_shaders(capfd):
    assert main(["bench", "--shaders", "1,2,64,64,64,fp16", "--json"]) == 0
    assert [row["kernel"] for row in json.loads(capfd.readouterr().out)["results"]] == [
        "vulkan/matrix",
        "vulkan/scalar",
    ]


@pytest.mark.full
def test_bench_training(capfd):
    assert main(["bench", "--training", "--device=cpu", "--json"]) == 0
    assert len(json.loads(capfd.readouterr().out)["results"]) == 5


def test_demo_with_a_text_to_image_folder(tmp_path, capfd):
    config = transformers.CLIPTextConfig(
        hidden_size=24, intermediate_size=24, num_hidden_layers=1, num_attention_heads=2
    )
    tokenizer = transformers.CLIPTokenizer(
        vocab={"<|startoftext|>": 0, "<|endoftext|>": 1}, merges=[], model_max_length=8
    )
    parts = (FAMILIES["vae_kl"]()[0], transformers.CLIPTextModel(config), tokenizer, FAMILIES["unet"]()[0])
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    diffusers.StableDiffusionPipeline(*parts, scheduler, None, None, None, False).save_pretrained(tmp_path / "my model")
    picture = tmp_path / "new folder/boat.JPG"
    arguments = ["--model", str(tmp_path / "my model"), "--prompt=a boat", "--steps=2", "--backend=Torch"]
    assert main(["demo", *arguments, "--output", str(picture)]) == 0
    assert "attention calls: torch" in capfd.readouterr().out
    assert Image.open(picture).format == "JPEG"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["demo", "--model=no such model"], "Could not download the model 'no such model'"),
        (["demo", "--model=."], "does not load as a diffusers pipeline"),
        (["demo", "--prompt=a cat"], "takes no prompt"),
        (["demo", "--backend=cuda"], "must be one of auto, triton"),
        (["demo", "--output=picture.txt"], "extension of a picture format"),
        (["demo", "--output=/dev/null/picture.png"], "cannot be written"),
        (["demo", "--steps=0"], "--steps must be from 1"),
        (["bench", "fluxx"], "Unknown workload 'fluxx'"),
        (["bench", "--device=voodoo"], "torch cannot use the device"),
        (["bench", "--models", "sd3"], "Unknown model 'sd3'"),
    ],
)
def test_mistakes_get_one_sentence(arguments, message, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    assert main(arguments) == 1
    (line,) = [line for line in capfd.readouterr().err.splitlines() if line.startswith(("aule:", "Traceback"))]
    assert message in line
    assert not list(tmp_path.iterdir())


def test_output_that_its_code_page_cannot_hold(tmp_path, monkeypatch):
    monkeypatch.setenv("AULE_CACHE_DIR", str(tmp_path / "模型"))
    monkeypatch.setattr(sys, "stdout", output := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert main(["doctor"]) == 0
    output.seek(0)
    assert r"\u6a21\u578b" in output.read()


@pytest.mark.parametrize("suite", [[], ["--auto"]])
def test_a_shape_too_large_for_memory(suite, capfd):
    assert main(["bench", *suite, "60000,60000,60000,60000,128,fp32", "--device=cpu"]) == 1
    assert "allocate memory" in capfd.readouterr().out


def test_a_failed_download_is_tried_again_and_its_cause_is_named(tmp_path, monkeypatch, capfd):
    download = mock.Mock(side_effect=[OSError("first"), OSError("second"), OSError("the disk is full")])
    monkeypatch.setattr("diffusers.DiffusionPipeline.download", download)
    monkeypatch.setattr("aule_kernels.cli.demo.DOWNLOAD_PAUSES", (0, 0))
    assert main(["demo", f"--output={tmp_path / 'picture.png'}"]) == 1
    assert "(OSError: the disk is full)" in capfd.readouterr().err


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.sampled("wheel")
def test_the_demo_runs_outside_the_checkout(source, tmp_path):
    project = copy_project(tmp_path / "project")
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--wheel", project], check=True, capture_output=True)
        package = next(project.glob("dist/*.whl"))
        tops = {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(package).namelist()}
        assert tops == {"aule.py", "aule_kernels"}
    else:
        git = ["git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for step in (["init"], ["add", "."], ["commit", "-m", "test"]):
            subprocess.run([*git, *step], check=True, capture_output=True)
        package = f"git+{project.as_uri()}"
    site = tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, package],
        check=True,
        capture_output=True,
    )

    def run(*command, **environment):
        environment = os.environ | {"PYTHONPATH": str(site)} | environment
        return subprocess.check_output([sys.executable, *command], cwd=tmp_path, env=environment, text=True)

    assert run("-c", "import aule_kernels; print(aule_kernels.__file__)").startswith(str(site))
    drop_ins = "import aule, importlib.metadata as m; aule.alias_flash_attn(); import flash_attn.layers.rotary"
    found = run("-c", f"{drop_ins}; print(m.version('flash-attn'), aule.__file__, flash_attn.__file__)").split()
    assert found[:2] == ["2.8.0", str(site / "aule.py")] and found[2].startswith(str(site))
    command = [site / "bin/aule"] if source == "wheel" else ["-m", "aule_kernels"]
    flags, backend = (["--backend=vulkan"], "vulkan") if source == "wheel" else ([], "triton" if GPU else "cpu")
    printed = run(*command, "demo", "--steps=2", *flags, AULE_VULKAN_MAX_HEAD_DIM="256")
    assert f"12 attention calls: {backend} 12" in printed
    assert len(re.findall(r"tokens +exact +[\d.]+x on \w+/", printed)) == 2
    assert float(printed.split("stock attention: ")[1].split()[0]) < 0.1
    assert Image.open(tmp_path / "aule-demo.png").size == (512, 512)


def test_the_version_is_the_packages():
    assert f'version = "{aule.__version__}"' in (ROOT / "pyproject.toml").read_text()
