"""The manual's examples run, and its links lead somewhere."""

import dataclasses
import json
import re
import runpy

import diffusers
import pytest
from support import ROOT
from support.families import FAMILIES, randn

import aule_kernels as aule

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {
    f"{page.stem}-{index}": code
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


class TinyPipeline(diffusers.StableDiffusionPipeline):
    def encode_prompt(self, *args, **kwargs):
        return randn(1, 7, 24), randn(1, 7, 24)


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples_run(name):
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    pipe = TinyPipeline(FAMILIES["vae_kl"]()[0], None, None, FAMILIES["unet"]()[0], scheduler, None, None, None, False)
    with aule.record() as report:
        exec(EXAMPLES[name], {"pipe": pipe, "prompt": "a boat"})
    assert report.calls or "register_transformers" in EXAMPLES[name] or "install" in EXAMPLES[name]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    targets = re.findall(r"\]\(([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def results(name):
    return json.loads((ROOT / f"docs/results/{name}.json").read_bytes())["results"]


def test_the_charts_show_the_results(tmp_path):
    def words(chart):
        return re.findall(r">([^<]+)</text>", chart.read_text())

    runpy.run_path(str(ROOT / "scripts/build_charts.py"))["draw"](tmp_path)
    for name in ("speed.svg", "quality.svg"):
        assert words(ROOT / "docs/images" / name) == words(tmp_path / name) != []


def test_the_tables_show_the_results():
    page = (ROOT / "docs/performance.md").read_text(encoding="utf-8")
    for row in results("speed"):
        assert re.search(rf"^\| {row['workload']} \|.* {row['ratio']:.2f} \|", page, re.MULTILINE), row["workload"]
    for row in results("quality"):
        if not row["max_error"]:
            assert f"| {row['precision']} | {row['sparsity']:g} | {row['ratio']:.2f} | {row['error']:.4f} |" in page


def test_every_setting_is_documented():
    manual = (ROOT / "docs/api.md").read_text()
    assert [field.name for field in dataclasses.fields(aule.Settings) if f"`{field.name}`" not in manual] == []
