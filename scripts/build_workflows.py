"""Write the bundled workflows: each as a canvas graph with a thumbnail, and as an API graph."""

import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageDraw, ImageFont

FOLDER = Path(__file__).resolve().parent.parent / "workflows"
GAP, TITLE_HEIGHT, ROW_HEIGHT = 40, 30, 24
SEED = 42
PROMPT = "a lighthouse on a cliff at sunset, oil painting"
OURS = {"color": "#432", "bgcolor": "#653"}

OUTPUTS = {
    "CheckpointLoaderSimple": ["MODEL", "CLIP", "VAE"],
    "UNETLoader": ["MODEL"],
    "CLIPLoader": ["CLIP"],
    "DualCLIPLoader": ["CLIP"],
    "VAELoader": ["VAE"],
    "CLIPTextEncode": ["CONDITIONING"],
    "ModelSamplingSD3": ["MODEL"],
    "EmptyLatentImage": ["LATENT"],
    "EmptySD3LatentImage": ["LATENT"],
    "EmptyHunyuanLatentVideo": ["LATENT"],
    "KSampler": ["LATENT"],
    "VAEDecode": ["IMAGE"],
    "AuleAttentionPatch": ["MODEL"],
    "AuleVAEPatch": ["VAE"],
    "AuleAttentionReport": ["STRING"],
    "AuleAttentionCompare": ["IMAGE", "STRING"],
}
SIZES = {
    "CLIPTextEncode": (320, 130),
    "AuleAttentionReport": (720, 240),
    "AuleAttentionCompare": (620, 300),
    "SaveImage": (720, 400),
    "SaveAnimatedWEBP": (720, 400),
    "PreviewImage": (620, 560),
    "Note": (320, 190),
}
SETTINGS = {
    "backend": "auto",
    "fallback": True,
    **dict.fromkeys(["triton", "vulkan", "cpu", "triton_hopper", "vulkan_matrix"], True),
    "vulkan_max_head_dim": 64,
    "vulkan_device": "",
}
APPROXIMATIONS = {"precision": "exact", "sparsity": 0.0, "approximate_start": 0.2, "approximate_end": 1.0}
LAST = {"check_finite": False, "fp16_sums": True}


class Link(NamedTuple):
    node: int
    slot: int = 0


@dataclasses.dataclass
class Node:
    kind: str
    column: int
    inputs: dict[str, Any]  # widgets in the order in which the node declares them


class Workflow:
    def __init__(self, title: str, note: str) -> None:
        self.title = title
        self.nodes = [Node("Note", 0, {"text": note})]

    def add(self, column: int, kind: str, **inputs: Any) -> Link:
        self.nodes.append(Node(kind, column, inputs))
        return Link(len(self.nodes))

    def api(self) -> dict[str, Any]:
        return {
            str(number): {
                "class_type": node.kind,
                "inputs": {n: [str(v.node), v.slot] if isinstance(v, Link) else v for n, v in node.inputs.items()},
            }
            for number, node in enumerate(self.nodes, 1)
            if node.kind != "Note"
        }

    def canvas(self) -> dict[str, Any]:
        drawn: list[dict[str, Any]] = []
        links: list[list[Any]] = []
        bottoms: dict[int, int] = {}
        for number, node in enumerate(self.nodes, 1):
            inputs: list[dict[str, Any]] = []
            widgets = []
            for name, value in node.inputs.items():
                if isinstance(value, Link):
                    source = drawn[value.node - 1]["outputs"][value.slot]
                    links.append([len(links) + 1, value.node, value.slot, number, len(inputs), source["type"]])
                    source["links"].append(len(links))
                    inputs.append({"name": name, "type": source["type"], "link": len(links)})
                else:
                    widgets += [value, "fixed"] if name == "seed" else [value]
            outputs = [{"name": kind, "type": kind, "links": []} for kind in OUTPUTS.get(node.kind, [])]
            size = SIZES.get(node.kind, (320, 12 + ROW_HEIGHT * (max(len(inputs), len(outputs)) + len(widgets))))
            top = bottoms.get(node.column, 0) + GAP + TITLE_HEIGHT
            bottoms[node.column] = top + size[1]
            place = {"pos": [GAP + node.column * (320 + GAP), top], "size": list(size), "order": number, "mode": 0}
            wiring = {"inputs": inputs, "outputs": outputs, "widgets_values": widgets, "flags": {}, "properties": {}}
            drawn.append({"id": number, "type": node.kind, **place, **wiring, **(OURS if "Aule" in node.kind else {})})
        return {"last_node_id": len(drawn), "last_link_id": len(links), "nodes": drawn, "links": links, "version": 0.4}

    def thumbnail(self) -> Image.Image:
        """The title over a map of the graph."""
        image = Image.new("RGB", (400, 400), "#202124")
        pen, nodes = ImageDraw.Draw(image), self.canvas()["nodes"]
        pen.text((24, 28), "Aule", "#f29d38", ImageFont.load_default(26))
        pen.text((24, 64), self.title, "#e8eaed", ImageFont.load_default(42))
        scale = 376 / max(node["pos"][0] + node["size"][0] for node in nodes)
        for node in nodes:
            (x, y), (width, height) = node["pos"], node["size"]
            box = (x * scale + 12, y * scale + 140, (x + width) * scale + 12, (y + height) * scale + 140)
            pen.rounded_rectangle(box, 4, "#f29d38" if "Aule" in node["type"] else "#5f6368")
        return image


def checkpoint(flow: Workflow, name: str) -> tuple[Link, Link, Link]:
    loader = flow.add(0, "CheckpointLoaderSimple", ckpt_name=name).node
    return Link(loader, 0), Link(loader, 1), Link(loader, 2)


def sample(
    flow: Workflow, parts: tuple[Link, Link, Link], latent: Link, steps: int, cfg: float, **settings: Any
) -> Link:
    """Patch, prompt, sample, report and decode."""
    model, clip, vae = parts
    model = flow.add(1, "AuleAttentionPatch", model=model, **SETTINGS | APPROXIMATIONS | LAST | settings)
    positive = flow.add(1, "CLIPTextEncode", clip=clip, text=PROMPT)
    negative = flow.add(1, "CLIPTextEncode", clip=clip, text="" if cfg == 1 else "blurry, watermark")
    links = {"model": model, "positive": positive, "negative": negative, "latent_image": latent}
    widgets = {"seed": SEED, "steps": steps, "cfg": cfg, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0}
    latent = flow.add(2, "KSampler", **links, **widgets)
    flow.add(3, "AuleAttentionReport", latent=latent)
    vae = flow.add(2, "AuleVAEPatch", vae=vae, **SETTINGS | LAST)
    return flow.add(2, "VAEDecode", samples=latent, vae=vae)


USAGE = "The orange nodes are Aule's. Run, then read the report to see what ran. Bypass a patch (Ctrl+B) to compare."
SD15 = "v1-5-pruned-emaonly-fp16.safetensors"


def stable_diffusion(title: str, note: str, name: str, pixels: int, **settings: Any) -> Workflow:
    flow = Workflow(title, note)
    parts = checkpoint(flow, name)
    latent = flow.add(0, "EmptyLatentImage", width=pixels, height=pixels, batch_size=1)
    flow.add(3, "SaveImage", images=sample(flow, parts, latent, 20, 7.0, **settings), filename_prefix="aule")
    return flow


def flux() -> Workflow:
    flow = Workflow("Flux", USAGE)
    model = flow.add(0, "UNETLoader", unet_name="flux1-dev.safetensors", weight_dtype="default")
    encoders = {"clip_name1": "clip_l.safetensors", "clip_name2": "t5xxl_fp16.safetensors"}
    clip = flow.add(0, "DualCLIPLoader", **encoders, type="flux", device="default")
    vae = flow.add(0, "VAELoader", vae_name="ae.safetensors")
    latent = flow.add(0, "EmptySD3LatentImage", width=1024, height=1024, batch_size=1)
    flow.add(3, "SaveImage", images=sample(flow, (model, clip, vae), latent, 20, 1.0), filename_prefix="aule")
    return flow


def wan() -> Workflow:
    note = (
        "Attention is over half of a video step. This uses the fast modes, int8 and sparsity 0.8, after the first "
        "fifth of the steps. They change the result a little: for exact attention, choose exact and 0."
    )
    flow = Workflow("Wan video", f"{note}\n\n{USAGE}")
    model = flow.add(0, "UNETLoader", unet_name="wan2.1_t2v_1.3B_fp16.safetensors", weight_dtype="default")
    model = flow.add(0, "ModelSamplingSD3", model=model, shift=8.0)
    clip = flow.add(0, "CLIPLoader", clip_name="umt5_xxl_fp8_e4m3fn_scaled.safetensors", type="wan", device="default")
    vae = flow.add(0, "VAELoader", vae_name="wan_2.1_vae.safetensors")
    latent = flow.add(0, "EmptyHunyuanLatentVideo", width=832, height=480, length=81, batch_size=1)
    frames = sample(flow, (model, clip, vae), latent, 30, 6.0, precision="int8", sparsity=0.8)
    encoding = {"fps": 16.0, "lossless": False, "quality": 90, "method": "default"}
    flow.add(3, "SaveAnimatedWEBP", images=frames, filename_prefix="aule", **encoding)
    return flow


def comparison() -> Workflow:
    flow = Workflow("Compare", "Choose your model and size, and run. Each back end is timed against stock attention.")
    model, clip, _ = checkpoint(flow, SD15)
    prompt = flow.add(1, "CLIPTextEncode", clip=clip, text=PROMPT)
    latent = flow.add(1, "EmptyLatentImage", width=512, height=512, batch_size=1)
    links = {"model": model, "conditioning": prompt, "latent": latent}
    chart = flow.add(2, "AuleAttentionCompare", **links, vulkan_max_head_dim=64, vulkan_device="")
    flow.add(4, "PreviewImage", images=chart)
    return flow


def workflows() -> dict[str, Workflow]:
    vulkan_note = (
        "SD 1.5 has heads 40, 80 and 160 wide. With vulkan_max_head_dim at 64, the first run on Vulkan and the "
        "others fall back, in one picture. The report shows the split and its reason. Raise the limit to 160 to "
        "put them all on Vulkan."
    )
    return {
        "aule_sd15": stable_diffusion("SD 1.5", USAGE, SD15, 512),
        "aule_sdxl": stable_diffusion("SDXL", USAGE, "sd_xl_base_1.0.safetensors", 1024),
        "aule_flux": flux(),
        "aule_wan_video": wan(),
        "aule_vulkan_fallback": stable_diffusion("Vulkan fallback", vulkan_note, SD15, 512, backend="vulkan"),
        "aule_compare": comparison(),
    }


if __name__ == "__main__":
    for stem, workflow in workflows().items():
        (FOLDER / f"{stem}.json").write_text(json.dumps(workflow.canvas()) + "\n")
        (FOLDER / "api" / f"{stem}.json").write_text(json.dumps(workflow.api(), indent=1) + "\n")
        workflow.thumbnail().save(FOLDER / f"{stem}.jpg", quality=85)
