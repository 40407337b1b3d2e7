"""The nodes, through a real ComfyUI's /prompt."""

import itertools
import json
import re
import subprocess
import sys

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from support.comfyui import OPTIONAL, Graph, copy_project, output, serve

pytestmark = pytest.mark.xdist_group("comfyui")

CALLS = {"sd15": 28, "flux": 4, "sd3": 4, "wan": 8}
TOLERANCE = 2e-5  # of the largest value
_seeds = itertools.count()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("comfyui")) as running:
        running.run({"1": {"class_type": "Instrument", "inputs": {}}})
        yield running


class Scene:
    """One model and prompt. Each scene has its own seed, so the cache holds none of its samplers."""

    def __init__(self, server, family="sd15", pixels=128):
        self.server, self.family, self.pixels, self.seed = server, family, pixels, next(_seeds)
        self.cfg = 1.0

    def start(self):
        self.graph = graph = Graph()
        self.model = checkpoint = graph.CheckpointLoaderSimple(ckpt_name="tiny_sd15.safetensors")
        self.clip, self.vae = output(checkpoint, 1), output(checkpoint, 2)
        self.prompt = graph.CLIPTextEncode(clip=self.clip, text="a boat")
        size = {"width": self.pixels, "height": self.pixels, "batch_size": 1}
        if self.family == "sd15":
            self.latent = graph.EmptyLatentImage(**size)
            return graph
        self.model = graph.UNETLoader(unet_name=f"tiny_{self.family}.safetensors", weight_dtype="default")
        if self.family == "wan":
            self.prompt, self.latent = graph.WideConditioning(), graph.EmptyHunyuanLatentVideo(**size, length=5)
        else:
            self.latent = graph.EmptySD3LatentImage(**size)
        return graph

    def sample(self, model):
        fixed = {"steps": 2, "cfg": self.cfg, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0}
        links = {"positive": self.prompt, "negative": self.prompt, "latent_image": self.latent}
        return self.graph.KSampler(model=model, seed=self.seed, **links, **fixed)

    def finish(self, value, latent=None):
        """The values, the calls that reached a kernel, and the report's text."""
        probe, report = self.graph.Probe(value=value), self.graph.AuleAttentionReport(latent=latent or value)
        outputs = self.server.run(self.graph)
        found = outputs[probe[0]]
        return torch.tensor(found["values"]), found["calls"][0], outputs[report[0]]["text"][0]

    def run(self, *steps):
        """Each step is a node's name and inputs, applied to the model in turn."""
        graph, model = self.start(), self.model
        for name, inputs in steps:
            model = getattr(graph, name)(model=model, **inputs)
        return self.finish(self.sample(model))


def patch(**settings):
    """On our kernel. `auto` would give calls this small to whichever was faster."""
    return "AuleAttentionPatch", {"backend": "cpu"} | settings


def error(got, want):
    return float((got - want).abs().max() / want.abs().max())


def test_a_plain_clone_draws_a_picture(tmp_path):
    with serve(tmp_path, hidden=OPTIONAL, clones=("aule", "aule-copy")) as bare:
        bare.run({"1": {"class_type": "Instrument", "inputs": {}}})
        scene = Scene(bare)
        graph = scene.start()
        latent = scene.sample(graph.AuleAttentionPatch(model=scene.model, backend="cpu"))
        graph.SaveImage(images=graph.VAEDecode(samples=latent, vae=scene.vae), filename_prefix="aule")
        got, calls, report = scene.finish(latent)
        want, later_calls, _ = scene.run()
        missing = scene.run(patch(backend="vulkan"))[2]
    assert (calls, later_calls) == (28, 0)
    assert "28 attention calls: cpu 28" in report
    assert error(got, want) < TOLERANCE
    assert Image.open(next((tmp_path / "output").glob("aule*.png"))).size == (128, 128)
    assert "pip install vulkan" in missing
    assert re.search("the copy in .*aule.* is not used", bare.log)


def test_a_server_is_switched_on_by_its_environment(tmp_path):
    with serve(tmp_path, AULE_EVERY_WORKFLOW=" On", AULE_BACKEND="cpu") as switched:
        switched.run({"1": {"class_type": "Instrument", "inputs": {}}})
        scene = Scene(switched, pixels=64)
        graph = scene.start()
        network = graph.ControlNetLoader(control_net_name="tiny_controlnet.safetensors")
        hint = graph.EmptyImage(width=64, height=64, batch_size=1, color=0x336699)
        scene.prompt = graph.ControlNetApply(conditioning=scene.prompt, control_net=network, image=hint, strength=1)
        picture = graph.VAEDecode(samples=scene.sample(scene.model), vae=scene.vae)
        _, calls, report = scene.finish(graph.VAEEncode(pixels=picture, vae=scene.vae))
        assert calls == 28 + 12 + 2  # and none of the text encoder's
        assert re.search(r"KSampler #\d+: 40 attention calls: cpu 40", report)
        assert "28 attention calls: torch 28" in scene.run(patch(backend="torch"))[2]


def test_sage_choices_can_run_on_aule(tmp_path):
    """ComfyUI imports SageAttention before it loads any pack, and would exit without it."""
    with serve(tmp_path, flags=["--use-sage-attention"], AULE_AS_SAGEATTENTION='"On" ', AULE_BACKEND="cpu") as aliased:
        aliased.run({"1": {"class_type": "Instrument", "inputs": {}}})
        scene = Scene(aliased, pixels=64)
        for steps in ([], [patch(backend="auto", cpu=False)]):  # Sage is not raced, and so is never credited
            _, calls, report = scene.run(*steps)
            assert calls == 28
            assert f"28 attention calls: {'torch' if steps else 'cpu'} 28" in report
            assert "28 x int8 not used" in report
            assert "as fast" not in report
    assert "its calls run on Aule" in aliased.log


def test_install_py_never_fails(tmp_path):
    script = copy_project(tmp_path) / "install.py"
    ready = subprocess.check_output([sys.executable, script], cwd="/", text=True)
    assert "Aule is ready" in ready
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError('no torch')")
    assert "could not run (ModuleNotFoundError: no torch)" in subprocess.check_output(
        [sys.executable, script], text=True
    )


@pytest.mark.parametrize("family", CALLS)
def test_matches_stock_and_a_broken_kernel_does_not(server, family):
    scene = Scene(server, family)
    got, calls, report = scene.run(patch())
    want, stock_calls, stock_report = scene.run()
    assert (calls, stock_calls) == (CALLS[family], 0)
    assert f"{calls} attention calls: cpu {calls}" in report
    assert "WARNING: no attention ran on Aule" in stock_report
    assert error(got, want) < TOLERANCE
    assert error(scene.run(patch(), ("Faults", {"fault": "wrong"}))[0], want) > 10 * TOLERANCE


@pytest.mark.parametrize("family", CALLS)
def test_auto_races_comfyuis_own_attention_and_a_seed_keeps_its_picture(server, family):
    scene = Scene(server, family)
    got, _, report = scene.run(patch(backend="auto"))
    assert f"{CALLS[family]} attention calls" in report
    assert error(got, scene.run()[0]) < TOLERANCE
    assert torch.equal(got, scene.run(patch(backend="auto", vulkan_max_head_dim=8))[0])
    races = [json.loads(path.read_text()) for path in server.base.glob("cache/*/*.json")]
    assert all("host " in race["detail"] for race in races if "host/attention_sub_quad" in race["subject"])
    assert any("host/attention_sub_quad" in race["subject"] for race in races)


def test_check_finite_mends_a_nan_and_names_the_call(server):
    scene = Scene(server, "flux")
    assert scene.run(patch(), ("Faults", {"fault": "nan"}))[0].isnan().any()
    got, _, report = scene.run(patch(check_finite=True), ("Faults", {"fault": "nan"}))
    assert "call 1: cpu/numpy gave NaN or infinity" in report
    assert "Its inputs were finite" in report
    assert error(got, scene.run()[0]) < TOLERANCE


def test_sd15_splits_between_vulkan_and_the_fallback(server):
    scene = Scene(server)
    got, _, report = scene.run(patch(backend="vulkan"))
    assert re.search(r"28 attention calls: .*vulkan 12", report)
    assert "16 x vulkan: head_dim 80 is above vulkan_max_head_dim (64)" in report
    assert server.log.count("head_dim 80 is above") == 1
    assert error(got, scene.run()[0]) < TOLERANCE


HALVING = ("ForeignOverride", {"kind": "halving"})


def test_calls_that_we_do_not_take_go_to_the_attention_that_we_replaced(server):
    scene = Scene(server, "flux")
    got, calls, report = scene.run(patch(), patch(cpu=False))
    assert calls == 0
    assert "4 attention calls: host 4" in report
    assert torch.equal(got, scene.run()[0])


@pytest.mark.parametrize("steps", [(HALVING, patch()), (patch(), HALVING)], ids=["earlier", "later"])
def test_another_override_keeps_its_effect_with_aule_inside_it(server, steps):
    scene = Scene(server, "flux")
    got, calls, _ = scene.run(*steps)
    assert calls == 4
    assert error(got, scene.run(HALVING)[0]) < TOLERANCE
    assert error(got, scene.run()[0]) > 10 * TOLERANCE


def test_an_override_that_does_not_call_on_is_kept_counted_and_named(server):
    scene, own = Scene(server, "flux"), ("ForeignOverride", {"kind": "own"})
    got, _, report = scene.run(own, patch())
    assert re.search(r"WARNING: Aule Attention Patch #\d+ did nothing", report)
    assert "4 x another node's attention (probe_nodes.own_attention) ran them" in report
    assert torch.equal(got, scene.run(own)[0])


def test_two_plain_overrides_of_one_name_are_raced_apart(server):
    scene = Scene(server, "flux")
    for mode in ("int8", "fp8"):
        scene.run(("ForeignOverride", {"kind": mode}), patch(backend="auto"))
    subjects = [json.loads(path.read_text())["subject"] for path in server.base.glob("cache/*/*.json")]
    assert len({*re.findall(r"attention_override_sage \w+", " ".join(subjects))}) == 2


def test_replaced_layers_that_drop_the_hook_are_reached(server):
    scene, replacing = Scene(server), ("ReplacedCrossAttention", {})
    got, calls, report = scene.run(replacing, patch())
    assert calls == 28 and "went round" not in report
    assert error(got, scene.run(replacing)[0]) < TOLERANCE


def test_attention_by_hand_is_counted(server):
    scene = Scene(server)
    scene.cfg = 2.0
    report = scene.run(("SelfAttentionGuidance", {"scale": 0.5, "blur_sigma": 2.0}), patch())[2]
    assert re.search(r"went round Aule:\n +2 x their layer computes attention by hand", report)


def test_the_switch_covers_a_pack_with_a_model_of_its_own(server):
    def run():
        scene = Scene(server)
        return scene.finish(scene.start().WrapperSampler(seed=scene.seed))

    server.request("/settings/Aule.EveryWorkflow", True)
    try:
        got, _, report = run()
    finally:
        server.request("/settings/Aule.EveryWorkflow", False)
    want, _, later_report = run()
    assert "no attention ran on Aule" in later_report
    assert re.search(r"WrapperSampler #\d+: 3 attention calls", report)
    assert error(got, want) < TOLERANCE


def test_a_cached_run_is_marked_as_reused_and_is_the_right_one(server):
    scene = Scene(server, "flux")
    assert "reused" not in scene.run(patch())[2]
    scene.run(patch(backend="torch"))
    assert "(reused from an earlier run): 4 attention calls: cpu 4" in scene.run(patch())[2]


def test_the_report_names_a_second_sampler_that_is_not_patched(server):
    scene = Scene(server, "flux")
    graph = scene.start()
    scene.latent = scene.sample(graph.AuleAttentionPatch(model=scene.model))
    second = scene.sample(scene.model)
    assert f"KSampler #{second[0]}: Its model ran without Aule" in scene.finish(second)[2]


def test_a_wrong_vulkan_device_is_pointed_out_under_auto(server):
    report = Scene(server, "flux").run(patch(backend="auto", vulkan_device="Voodoo", vulkan_max_head_dim=512))[2]
    assert re.search(r"Aule Attention Patch #\d+ cannot use Vulkan: its vulkan_device 'Voodoo' matches none", report)


def test_two_models_with_different_settings(server):
    scene = Scene(server, "flux")
    graph = scene.start()
    scene.latent = scene.sample(graph.AuleAttentionPatch(model=scene.model, backend="torch"))
    report = scene.finish(scene.sample(graph.AuleAttentionPatch(model=scene.model, backend="cpu")))[2]
    assert report.index("calls: torch 4") < report.index("calls: cpu 4")


def test_lora_in_either_order(server):
    key = "diffusion_model.double_blocks.0.img_attn.qkv"
    weights = {f"{key}.lora_up.weight": torch.randn(768, 2), f"{key}.lora_down.weight": torch.randn(2, 256) / 16}
    (server.base / "models/loras").mkdir(exist_ok=True)
    save_file(weights, server.base / "models/loras/tiny.safetensors")
    scene, lora = Scene(server, "flux"), ("LoraLoaderModelOnly", {"lora_name": "tiny.safetensors", "strength_model": 1})
    want = scene.run(lora)[0]
    assert error(scene.run()[0], want) > 10 * TOLERANCE
    for steps in ((lora, patch()), (patch(), lora)):
        got, calls, _ = scene.run(*steps)
        assert calls == 4
        assert error(got, want) < TOLERANCE


def test_a_compiled_model_follows_the_patch(server):
    scene, compiled = Scene(server, "wan"), ("CompileModel", {})
    want, calls, _ = scene.run(compiled)
    assert calls == 0
    for steps, backend in (((compiled, patch()), "cpu"), ((patch(backend="torch"), compiled), "torch")):
        got, calls, report = scene.run(*steps)
        assert calls == 8
        assert f"8 attention calls: {backend} 8" in report
        assert error(got, want) < TOLERANCE
    scene.seed = next(_seeds)
    assert scene.run(compiled)[1] == 0


def test_controlnet(server):
    scene = Scene(server)

    def run(*patches, with_model=True):
        graph = scene.start()
        loaded = graph.ControlNetLoader(control_net_name="tiny_controlnet.safetensors")
        hint = graph.EmptyImage(width=128, height=128, batch_size=1, color=0x336699)
        for is_patched in patches:
            network = graph.AuleControlNetPatch(control_net=loaded, backend="cpu") if is_patched else loaded
            scene.prompt = graph.ControlNetApply(conditioning=scene.prompt, control_net=network, image=hint, strength=1)
        model = graph.AuleAttentionPatch(model=scene.model, backend="cpu") if with_model else scene.model
        return scene.finish(scene.sample(model))

    (got, calls, report), (want, stock_calls, _) = run(True), run(False)
    assert (calls, stock_calls) == (40, 28)
    assert "40 attention calls" in report
    assert error(got, want) < TOLERANCE
    assert run(False, True)[1] == 40
    alone = run(True, with_model=False)[2]
    assert "12 attention calls: cpu 12" in alone and "WARNING" not in alone


def test_vae(server):
    scene = Scene(server, pixels=64)

    def run(backend):
        graph = scene.start()
        vae = graph.AuleVAEPatch(vae=scene.vae, backend=backend) if backend else scene.vae
        picture = graph.VAEDecode(samples=scene.sample(scene.model), vae=vae)
        return scene.finish(graph.VAEEncode(pixels=picture, vae=vae))

    (got, calls, report), (want, stock_calls, _) = run("cpu"), run(None)
    assert (calls, stock_calls) == (2, 0)
    assert error(run("auto")[0], want) < TOLERANCE
    assert any("host/normal_attention" in path.read_text() for path in server.base.glob("cache/*/*.json"))
    assert report.count("1 heads of 512") == 2
    assert error(got, want) < TOLERANCE


def test_compare(server):
    scene = Scene(server, pixels=64)
    graph = scene.start()
    model = graph.AuleAttentionPatch(model=scene.model, cpu=False)
    compare = graph.AuleAttentionCompare(model=model, conditioning=scene.prompt, latent=scene.latent)
    graph.SaveImage(images=compare, filename_prefix="chart")
    graph.Probe(value=compare)
    table, verdict = server.run(graph)[compare[0]]["text"][0].split("\n\n")
    rows = {cells[0]: cells for line in table.splitlines()[1:] if len(cells := re.split("  +", line)) > 1}
    assert list(rows) == ["stock", "auto", "vulkan", "vulkan 512", "torch"]
    assert "vulkan 6" in rows["vulkan"][3] and rows["vulkan 512"][3] == "vulkan 14"
    assert all(float(cells[2]) < TOLERANCE for cells in rows.values())
    assert "No cpu row: switched off" in table and "No int8 row: the triton back end cannot" in table
    assert verdict.startswith("Verdict: ") and "MiB" not in table
    assert len(Image.open(next((server.base / "output").glob("chart*.png"))).getcolors(2**16)) > 3


def test_cancel_interrupts_one_long_call(server):
    scene = Scene(server, "flux")
    graph = scene.start()
    model = graph.AuleAttentionPatch(model=scene.model, backend="cpu")
    graph.Probe(value=scene.sample(graph.Faults(model=model, fault="stall")))
    prompt_id = server.queue(graph)
    server.wait(lambda: (server.base / "input/stalled").exists())
    server.request("/interrupt", {})
    assert server.result(prompt_id, seconds=60)["status"]["messages"][-1][0] == "execution_interrupted"
    assert "cpu 4" in scene.run(patch())[2]


@pytest.mark.parametrize(
    ("widgets", "calls"), [({}, 2), ({"approximate_start": 0}, 4), ({"approximate_start": 0.6}, 0)]
)
def test_approximations_follow_the_schedule(server, widgets, calls):
    """On the CPU the calls stay exact, and the report counts those that would not have."""
    report = Scene(server, "flux").run(patch(precision="int8", **widgets))[2]
    assert re.findall(r"(\d+) x int8 not used", report) == [str(calls)] * bool(calls)


def test_a_refusal_says_why(server):
    scene = Scene(server, "flux")
    graph = scene.start()
    graph.Probe(value=scene.sample(graph.AuleAttentionPatch(model=scene.model, backend="vulkan", fallback=False)))
    message = server.result(server.queue(graph))["status"]["messages"][-1][1]["exception_message"]
    assert "head_dim 128 is above vulkan_max_head_dim (64)" in message
    assert re.match(r"Aule Attention Patch #\d+ has fallback off.*Turn its fallback widget on", message)


def test_every_node_has_tooltips_and_a_help_page(server):
    nodes = {name: info for name, info in server.request("/object_info").items() if name.startswith("Aule")}
    assert len(nodes) == 5
    for node, info in nodes.items():
        assert all(
            spec[1]["tooltip"] for kind in ("required", "optional") for spec in info["input"].get(kind, {}).values()
        )
        assert (server.base / f"custom_nodes/aule/comfyui_aule/web/docs/{node}.md").exists()
