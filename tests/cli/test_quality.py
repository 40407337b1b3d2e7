"""`aule bench --quality`, on a clip and a tiny video model."""

import dataclasses
import json

import av
import numpy as np
import pytest
import torch
import transformers

from aule_kernels.backends import sparse
from aule_kernels.bench import activations, quality, workloads
from aule_kernels.cli import main

COMMAND = ["bench", "--quality", "--device=cpu", "--json"]


def write_clip(path, frames):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=24, width=96, height=64)
        for pixels in np.random.default_rng(0).integers(256, size=(frames, 64, 96, 3), dtype=np.uint8):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
    return path


@pytest.fixture
def tiny(monkeypatch, tmp_path):
    sizes = {"hidden_size": 48, "num_attention_heads": 2, "num_hidden_layers": 2, "initializer_range": 0.2}
    predictor = {"pred_hidden_size": 24, "pred_num_attention_heads": 1, "pred_num_hidden_layers": 1}
    transformers.VJEPA2Model(transformers.VJEPA2Config(crop_size=64, **sizes, **predictor)).save_pretrained(tmp_path)
    for name, value in {"VIDEO_MODEL": str(tmp_path), "VIDEO_PIXELS": 64, "VIDEO_HEADS": {0: 1, 1: 0}}.items():
        monkeypatch.setattr(activations, name, value)
    short = dataclasses.replace(workloads.standard()["wan_self"], queries=600, keys=600)
    monkeypatch.setattr(quality, "standard", lambda: {"wan_self": short})
    monkeypatch.setattr(sparse, "MIN_LENGTH", 500)


def test_the_heads_of_a_single_entry_are_judged_apart(tmp_path):
    torch.save(list(torch.randn(3, 1, 5, 64, 8)), tmp_path / "heads.pt")
    assert [layer.query.shape for layer in activations.load(tmp_path / "heads.pt")] == [(1, 1, 64, 8)] * 5


def test_a_clip_is_judged_saved_and_loaded(tiny, tmp_path, capfd):
    clip, saved = write_clip(tmp_path / "my clip é.mp4", 81), tmp_path / "heads.pt"
    runs = []
    for arguments in (["--clip", f'"{clip}"', "--save", str(saved)], ["--load", str(saved)]):
        assert main([*COMMAND, *arguments]) == 0
        runs.append([(row["kernel"], row["error"]) for row in json.loads(capfd.readouterr().out)["results"]])
    kernels, errors = zip(*runs[0], strict=True)
    assert runs[0] == runs[1]
    assert kernels == ("cpu/numpy", *["cpu/numpy+sparse"] * 4)
    assert errors[0] < 0.003 < errors[1] < errors[2] < errors[3]
    assert errors[4] < 0.13
    assert [part.shape for part in torch.load(saved)] == [(2, 1, 512, 24)] * 3


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--clip", "absent.mp4"], "Could not read absent.mp4 as a video"),
        (["--clip", "notes.json"], "Could not read notes.json as a video"),
        (["--clip", "short.mp4"], "has 10 frames of video, but must have at least 64"),
        (["--load", "absent.pt"], "Could not read absent.pt"),
        (["--load", "short.mp4"], "does not hold a saved query, key and value"),
        (["--save", "notes.json"], "notes.json exists already"),
    ],
)
def test_a_wrong_file_gets_a_clear_error(arguments, words, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    write_clip(tmp_path / "short.mp4", 10)
    (tmp_path / "notes.json").write_text("{}")
    assert main([*COMMAND, *arguments]) != 0
    assert words in capfd.readouterr().err
    assert (tmp_path / "notes.json").read_text() == "{}"
