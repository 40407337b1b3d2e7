"""The bundled workflows, in ComfyUI's own validation and in its frontend under Chromium."""

import json
import os
import runpy
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from support.comfyui import ROOT, serve

pytestmark = pytest.mark.xdist_group("comfyui")

WORKFLOWS, RELEASED = ROOT / "workflows", ROOT / "tests/released/workflows"
NAMES = sorted(path.stem for path in WORKFLOWS.glob("*.json"))
FOLDERS = {"ckpt_name": "checkpoints", "unet_name": "diffusion_models", "vae_name": "vae"}
FOLDERS |= dict.fromkeys(["clip_name", "clip_name1", "clip_name2"], "text_encoders")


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
    card = page.get_by_test_id(f"template-workflow-{name}")
    page.wait_for_function("image => image.naturalWidth > 0", arg=card.locator("img").first.element_handle())
    card.click()
    expect(card).to_be_hidden(timeout=60_000)
    page.wait_for_function(f"app.extensionManager.workflow.activeWorkflow.filename.startsWith('{name}')")


def screenshot(page, name):
    """AULE_TEST_SCREENSHOTS names a folder to keep them in."""
    if folder := os.environ.get("AULE_TEST_SCREENSHOTS"):
        page.evaluate("app.extensionManager.command.execute('Comfy.Canvas.FitView')")
        page.wait_for_timeout(1500)
        page.screenshot(path=Path(folder, f"{name}.png"))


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


@pytest.mark.parametrize("name", NAMES)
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


@pytest.mark.parametrize(("name", "text"), [("aule_vulkan_fallback", "vulkan 12"), ("aule_compare", "Time per step")])
def test_running_from_the_page_shows_the_text_on_the_canvas(page, name, text):
    open_template(page, name)
    page.evaluate("""() => {
        const small = {width: 128, height: 128, steps: 2};
        for (const widget of app.graph.nodes.flatMap(node => node.widgets ?? []))
            widget.value = small[widget.name] ?? widget.value;
    }""")
    page.get_by_test_id("queue-button").click()
    page.wait_for_function("app.graph.nodes.some(node => node.imgs?.length)")
    view = page.locator("textarea.aule-text:visible")
    assert text in view.input_value()
    assert text not in page.evaluate("JSON.stringify(app.graph.serialize())")
    screenshot(page, f"{name}_run")
