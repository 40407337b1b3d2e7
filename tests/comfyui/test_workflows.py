"""The bundled workflows, in ComfyUI's own validation and in its frontend under Chromium."""

import itertools
import json
import os
import re
import runpy
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from support.comfyui import ROOT, serve

pytestmark = pytest.mark.xdist_group("comfyui")

WORKFLOWS, RELEASED = ROOT / "workflows", ROOT / "tests/released/workflows"
NAMES = sorted(path.stem for path in WORKFLOWS.glob("*.json"))
ALIKE = ("aule_sd15", "aule_sdxl", "aule_vulkan_fallback", "aule_z_image")  # other tests open these, or their like
FOLDERS = {"ckpt_name": "checkpoints", "unet_name": "diffusion_models", "vae_name": "vae"}
FOLDERS |= dict.fromkeys(["clip_name", "clip_name1", "clip_name2"], "text_encoders")
_seeds = itertools.count()


def api_graph(name):
    return json.loads((WORKFLOWS / "api" / f"{name}.json").read_text())


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("comfyui")) as running:
        # The tiny SD 1.5 file stands under every standard name.
        models = running.base / "models"
        inputs = (item for name in NAMES for node in api_graph(name).values() for item in node["inputs"].items())
        for path in {models / FOLDERS[key] / value for key, value in inputs if key in FOLDERS}:
            path.parent.mkdir(exist_ok=True)
            path.symlink_to(models / "checkpoints/tiny_sd15.safetensors")
        yield running


@pytest.fixture(scope="module")
def page(server):
    server.request("/settings", {"Comfy.TutorialCompleted": True, "Comfy.Minimap.Visible": False})
    flags = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-gpu"]
    with sync_playwright() as playwright:
        chromium = shutil.which("chromium") or shutil.which("chromium-browser")
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        page = browser.new_page(viewport={"width": 1800, "height": 900})
        page.route(lambda url: not url.startswith(server.url), lambda route: route.abort())
        # The tests' ComfyUI lacks the package of stock templates.
        page.route("**/templates/index*.json", lambda route: route.fulfill(json=[]))
        page.set_default_timeout(120_000)
        page.goto(server.url)
        page.wait_for_function("window.app?.graph && window.app.extensionManager?.command")
        yield page
        browser.close()


def open_template(page, name):
    page.evaluate("app.extensionManager.command.execute('Comfy.BrowseTemplates')")
    page.get_by_role("dialog").get_by_placeholder("Search").first.fill(name)  # the list shows one page at a time
    card = page.get_by_test_id(f"template-workflow-{name}")
    page.wait_for_function("image => image.naturalWidth > 0", arg=card.locator("img").first.element_handle())
    card.click()
    expect(card).to_be_hidden(timeout=60_000)
    page.wait_for_function(f"app.extensionManager.workflow.activeWorkflow.filename.startsWith('{name}')")


def screenshot(page, name):
    """AULE_TEST_SCREENSHOTS names a folder to keep them in."""
    if folder := os.environ.get("AULE_TEST_SCREENSHOTS"):
        page.evaluate("app.extensionManager.command.execute('Comfy.Canvas.FitView')")
        for theme in ("light", "dark"):
            page.evaluate("theme => app.extensionManager.setting.set('Comfy.ColorPalette', theme)", theme)
            page.wait_for_timeout(700)
            page.screenshot(path=Path(folder, f"{name}_{theme}.png"))


def test_the_files_are_what_the_script_writes():
    built = runpy.run_path(str(ROOT / "scripts/build_workflows.py"))["workflows"]()
    assert sorted(built) == NAMES
    for name, workflow in built.items():
        assert (workflow.canvas(), workflow.api()) == (
            json.loads((WORKFLOWS / f"{name}.json").read_text()),
            api_graph(name),
        )


@pytest.mark.parametrize("name", NAMES)
def test_api_workflows_pass_validation(server, name):
    prompt_id = server.queue(api_graph(name))
    server.wait(lambda: server.request("/interrupt", {}) or server.request(f"/history/{prompt_id}"))


def graph_to_send(page):
    assert page.evaluate("app.graph.nodes.filter(node => node.has_errors).map(node => node.type)") == []
    sent = page.evaluate("async () => (await app.graphToPrompt()).output")
    return {key: {"class_type": node["class_type"], "inputs": node["inputs"]} for key, node in sent.items()}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.full] * (name in ALIKE)) for name in NAMES])
def test_templates_open_whole(page, name):
    """What the frontend would send must be the API copy: every node, link and widget value."""
    open_template(page, name)
    assert graph_to_send(page) == api_graph(name)
    screenshot(page, name)


@pytest.mark.parametrize("path", sorted(RELEASED.glob("*.json")), ids=lambda path: path.stem)
def test_released_workflows_open_with_every_value_in_place(page, path):
    page.evaluate("graph => app.loadGraphData(graph)", json.loads(path.read_text()))
    sent = graph_to_send(page)
    for key, node in json.loads((RELEASED / "api" / path.name).read_text()).items():
        assert sent[key]["class_type"] == node["class_type"]
        assert node["inputs"].items() <= sent[key]["inputs"].items()


def test_every_model_file_has_a_download_link():
    for name in NAMES:
        for node in json.loads((WORKFLOWS / f"{name}.json").read_text())["nodes"]:
            files = [value for value in node["widgets_values"] if str(value).endswith(".safetensors")]
            assert [model["url"].rsplit("/", 1)[1] for model in node["properties"].get("models", [])] == files


def set_widgets(page, **values):
    page.evaluate(
        """values => {
        for (const widget of app.graph.nodes.flatMap(node => node.widgets ?? []))
            widget.value = values[widget.name] ?? widget.value;
        app.extensionManager.workflow.activeWorkflow.changeTracker.checkState();
    }""",
        values,
    )


def open_small(page, name, **values):
    open_template(page, name)
    set_widgets(page, **{"width": 64, "height": 64, "steps": 2, "seed": next(_seeds)} | values)


def run(page):
    page.evaluate("app.queuePrompt(0)")


TEXT = "kind => app.graph.nodes.find(node => node.type == kind)?.widgets.find(w => w.name == 'text').element.value"


def wait_for_text(page, words, kind="AuleAttentionReport"):
    page.wait_for_function(f"([kind, words]) => ({TEXT})(kind)?.includes(words)", arg=[kind, words])
    return page.evaluate(TEXT, kind)


def command(page, name):
    page.evaluate("name => app.extensionManager.command.execute(name)", name)


def test_a_run_shows_on_the_canvas_and_outlives_undo_a_reload_and_a_second_run(page):
    open_small(page, "aule_vulkan_fallback", width=128, height=128)
    page.get_by_test_id("queue-button").click()
    assert "vulkan 12" in (report := wait_for_text(page, "VAEDecode #"))
    assert re.search(
        r"vulkan 12.*: attention [\d.]+x as fast, [\d.]+ s \w+ \(estimate\)",
        wait_for_text(page, "vulkan 12", "AuleAttentionPatch"),
    )
    visible = "app.graph.nodes.find(node => node.type == 'AuleAttentionPatch').getLayoutWidgets()"
    assert page.evaluate(f"{visible}.map(w => w.name)") == ["backend", "precision", "sparsity", "max_error", "text"]
    assert "vulkan 12" not in page.evaluate("JSON.stringify(app.graph.serialize())")
    screenshot(page, "report")

    set_widgets(page, filename_prefix="undone")
    command(page, "Comfy.Undo")
    page.wait_for_function("!JSON.stringify(app.graph.serialize()).includes('undone')")
    wait_for_text(page, "VAEDecode #")
    page.wait_for_timeout(1500)  # for the frontend to save its tabs
    page.reload()
    page.wait_for_function("window.app?.graph && window.app.extensionManager?.command")
    assert wait_for_text(page, "VAEDecode #").replace("Running...\n\n", "") == report.replace("Running...\n\n", "")
    run(page)
    assert "vulkan 12" in wait_for_text(page, "(reused from an earlier run): 28 attention calls")


def test_a_report_that_is_wired_to_the_sampler_alone_still_counts_vae_decode(page):
    page.evaluate("graph => app.loadGraphData(graph)", json.loads((RELEASED / "aule_sd15.json").read_text()))
    set_widgets(page, width=64, height=64, steps=2, seed=next(_seeds))
    run(page)
    assert "1 heads of 512" in wait_for_text(page, "VAEDecode #")


def test_a_failed_or_cancelled_run_does_not_leave_the_old_text(page, server):
    open_small(page, "aule_sd15")
    run(page)
    wait_for_text(page, "VAEDecode #")
    set_widgets(page, steps=5000)
    run(page)
    wait_for_text(page, "Running")
    server.wait(lambda: server.request("/interrupt", {}) or not server.request("/queue")["queue_running"])
    assert "VAEDecode" not in wait_for_text(page, "was cancelled")
    set_widgets(page, steps=2, backend="vulkan", fallback=False)
    run(page)
    wait_for_text(page, "last run failed", "AuleAttentionPatch")
    screenshot(page, "failed")
    page.keyboard.press("Escape")


def test_a_run_that_ends_under_another_tab_stays_with_its_own(page, server):
    open_small(page, "aule_sd15", steps=30)
    page.evaluate("window.first = app.extensionManager.workflow.activeWorkflow.filename")
    run(page)
    wait_for_text(page, "Running")
    open_template(page, "aule_sdxl")
    server.wait(lambda: not server.request("/queue")["queue_running"])
    page.wait_for_timeout(1000)
    assert page.evaluate(TEXT, "AuleAttentionReport") == ""
    command(page, "Workspace.PreviousOpenedWorkflow")
    wait_for_text(page, "420 attention calls")


def test_the_switch_moves_an_unedited_graph_onto_aule_and_off_again(page, server):
    open_small(page, "aule_sd15")
    page.evaluate(
        "app.graph.nodes.filter(node => node.type.endsWith('Patch')).forEach(node => node.mode = 4)"
    )  # bypassed
    for words in ("28 attention calls", "no attention ran on Aule"):
        command(page, "Comfy.ShowSettingsDialog")
        page.get_by_role("dialog").get_by_text("Aule", exact=True).click()
        with page.expect_response("**/settings/Aule.EveryWorkflow"):
            page.locator("[id='Aule.EveryWorkflow']").click()
        screenshot(page, "switch")
        page.keyboard.press("Escape")
        set_widgets(page, seed=next(_seeds))
        run(page)
        wait_for_text(page, words)
        if words.startswith("28"):
            message = page.locator(".p-toast-detail", has_text="(estimate)").inner_text()
            assert sum(map(int, re.findall(r"[a-z] (\d+)[,:]", message))) == 28 + 1


def test_compare_shows_its_verdict_and_says_when_it_is_cached(page):
    open_small(page, "aule_compare")
    run(page)
    assert "reused" not in wait_for_text(page, "Verdict", "AuleAttentionCompare")
    screenshot(page, "compare")
    run(page)
    wait_for_text(page, "reused from an earlier run", "AuleAttentionCompare")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.full] * (name != "aule_wan22")) for name in NAMES]
)
def test_no_node_covers_another_with_nodes_2(page, name):
    page.evaluate("app.extensionManager.setting.set('Comfy.VueNodes.Enabled', true)")
    try:
        open_template(page, name)
        screenshot(page, f"{name}_nodes_2")
        boxes = page.locator(".lg-node").evaluate_all(
            "nodes => nodes.map(node => node.getBoundingClientRect().toJSON())"
        )
    finally:
        page.evaluate("app.extensionManager.setting.set('Comfy.VueNodes.Enabled', false)")
    assert len(boxes) > 4
    for one, other in itertools.combinations(boxes, 2):
        assert any(
            one[near] >= other[far] or other[near] >= one[far] for near, far in (("left", "right"), ("top", "bottom"))
        )
