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
    "FluxGuidance": ["CONDITIONING"],
    "ModelSamplingSD3": ["MODEL"],
    "ModelSamplingAuraFlow": ["MODEL"],
    "EmptyFlux2LatentImage": ["LATENT"],
    "EmptyLatentImage": ["LATENT"],
    "EmptySD3LatentImage": ["LATENT"],
    "EmptyHunyuanLatentVideo": ["LATENT"],
    "KSampler": ["LATENT"],
    "KSamplerAdvanced": ["LATENT"],
    "RandomNoise": ["NOISE"],
    "BasicGuider": ["GUIDER"],
    "KSamplerSelect": ["SAMPLER"],
    "Flux2Scheduler": ["SIGMAS"],
    "SamplerCustomAdvanced": ["LATENT", "LATENT"],
    "VAEDecode": ["IMAGE"],
    "AuleAttentionPatch": ["MODEL"],
    "AuleVAEPatch": ["VAE"],
    "AuleAttentionReport": ["STRING"],
    "AuleAttentionCompare": ["IMAGE", "STRING"],
}
SIZES = {
    "CLIPTextEncode": (320, 130),
    "AuleAttentionPatch": (320, 240),
    "AuleVAEPatch": (320, 170),
    "AuleAttentionReport": (720, 360),
    "AuleAttentionCompare": (680, 400),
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
MODEL_FOLDERS = {"ckpt_name": "checkpoints", "unet_name": "diffusion_models", "vae_name": "vae"}
MODEL_FOLDERS |= dict.fromkeys(["clip_name", "clip_name1", "clip_name2"], "text_encoders")
# Where ComfyUI's own templates get each file: a folder on Hugging Face, with {} for the kind of model.
SOURCES = {
    "Comfy-Org/stable-diffusion-v1-5-archive/resolve/main": ["v1-5-pruned-emaonly-fp16"],
    "stabilityai/stable-diffusion-xl-base-1.0/resolve/main": ["sd_xl_base_1.0"],
    "Comfy-Org/flux1-dev/resolve/main": ["flux1-dev"],
    "comfyanonymous/flux_text_encoders/resolve/main": ["clip_l", "t5xxl_fp16"],
    "Comfy-Org/flux2-dev/resolve/main/split_files/{}": [
        "flux2_dev_fp8mixed",
        "mistral_3_small_flux2_bf16",
        "flux2-vae",
    ],
    "Comfy-Org/z_image_turbo/resolve/main/split_files/{}": ["z_image_turbo_bf16", "qwen_3_4b", "ae"],
    "Comfy-Org/Qwen-Image_ComfyUI/resolve/main/split_files/{}": [
        "qwen_image_fp8_e4m3fn",
        "qwen_2.5_vl_7b_fp8_scaled",
        "qwen_image_vae",
    ],
    "Comfy-Org/Wan_2.1_ComfyUI_repackaged/resolve/main/split_files/{}": [
        "wan2.1_t2v_1.3B_fp16",
        "umt5_xxl_fp8_e4m3fn_scaled",
        "wan_2.1_vae",
    ],
    "Comfy-Org/Wan_2.2_ComfyUI_Repackaged/resolve/main/split_files/{}": [
        "wan2.2_t2v_high_noise_14B_fp8_scaled",
        "wan2.2_t2v_low_noise_14B_fp8_scaled",
    ],
}


def _download(widget: str, file: str) -> dict[str, str]:
    (source,) = (folder for folder, stems in SOURCES.items() if Path(file).stem in stems)
    url = f"https://huggingface.co/{source.format(MODEL_FOLDERS[widget])}/{file}"
    return {"name": file, "url": url, "directory": MODEL_FOLDERS[widget]}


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
                    widgets += [value, "fixed"] if name.endswith("seed") else [value]
            outputs = [{"name": kind, "type": kind, "links": []} for kind in OUTPUTS.get(node.kind, [])]
            size = SIZES.get(node.kind, (320, 12 + ROW_HEIGHT * (max(len(inputs), len(outputs)) + len(widgets))))
            top = bottoms.get(node.column, 0) + GAP + TITLE_HEIGHT
            bottoms[node.column] = top + size[1]
            place = {"pos": [GAP + node.column * (320 + GAP), top], "size": list(size), "order": number, "mode": 0}
            wiring: dict[str, Any] = {"inputs": inputs, "outputs": outputs, "widgets_values": widgets, "flags": {}}
            files = [_download(name, value) for name, value in node.inputs.items() if name in MODEL_FOLDERS]
            wiring["properties"] = {"models": files} if files else {}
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


def loaders(flow: Workflow, model: str, clip: str, clip_type: str, vae: str) -> tuple[Link, Link, Link]:
    return (
        flow.add(0, "UNETLoader", unet_name=f"{model}.safetensors", weight_dtype="default"),
        flow.add(0, "CLIPLoader", clip_name=f"{clip}.safetensors", type=clip_type, device="default"),
        flow.add(0, "VAELoader", vae_name=f"{vae}.safetensors"),
    )


def prompts(flow: Workflow, clip: Link, cfg: float) -> dict[str, Link]:
    texts = {"positive": PROMPT, "negative": "" if cfg == 1 else "blurry, watermark"}
    return {name: flow.add(1, "CLIPTextEncode", clip=clip, text=text) for name, text in texts.items()}


def patch(flow: Workflow, model: Link, **settings: Any) -> Link:
    """Last in its column, where it has room to unfold its widgets."""
    return flow.add(
        1, "AuleAttentionPatch", model=model, **SETTINGS | APPROXIMATIONS | LAST | {"max_error": 0.0} | settings
    )


def decode(flow: Workflow, latent: Link, vae: Link) -> Link:
    vae = flow.add(0, "AuleVAEPatch", vae=vae, **SETTINGS | LAST)
    images = flow.add(2, "VAEDecode", samples=latent, vae=vae)
    flow.add(3, "AuleAttentionReport", latent=latent, images=images)
    return images


def sample(
    flow: Workflow,
    parts: tuple[Link, Link, Link],
    latent: Link,
    steps: int,
    cfg: float,
    sampler: str = "euler",
    **settings: Any,
) -> Link:
    """Prompt, patch, sample, decode and report."""
    model, clip, vae = parts
    conditioning = prompts(flow, clip, cfg)
    links = {"model": patch(flow, model, **settings), **conditioning, "latent_image": latent}
    widgets = {"seed": SEED, "steps": steps, "cfg": cfg, "sampler_name": sampler, "scheduler": "simple", "denoise": 1.0}
    return decode(flow, flow.add(2, "KSampler", **links, **widgets), vae)


def save_video(flow: Workflow, frames: Link) -> None:
    encoding = {"fps": 16.0, "lossless": False, "quality": 90, "method": "default"}
    flow.add(3, "SaveAnimatedWEBP", images=frames, filename_prefix="aule", **encoding)


USAGE = "The orange nodes are Aule's. Run, then read the report to see what ran. Bypass a patch (Ctrl+B) to compare."
SD15 = "v1-5-pruned-emaonly-fp16.safetensors"


def stable_diffusion(title: str, note: str, name: str, pixels: int, **settings: Any) -> Workflow:
    flow = Workflow(title, note)
    parts = checkpoint(flow, name)
    latent = flow.add(2, "EmptyLatentImage", width=pixels, height=pixels, batch_size=1)
    flow.add(3, "SaveImage", images=sample(flow, parts, latent, 20, 7.0, **settings), filename_prefix="aule")
    return flow


def flux() -> Workflow:
    flow = Workflow("Flux", USAGE)
    model = flow.add(0, "UNETLoader", unet_name="flux1-dev.safetensors", weight_dtype="default")
    encoders = {"clip_name1": "clip_l.safetensors", "clip_name2": "t5xxl_fp16.safetensors"}
    clip = flow.add(0, "DualCLIPLoader", **encoders, type="flux", device="default")
    vae = flow.add(0, "VAELoader", vae_name="ae.safetensors")
    latent = flow.add(2, "EmptySD3LatentImage", width=1024, height=1024, batch_size=1)
    flow.add(3, "SaveImage", images=sample(flow, (model, clip, vae), latent, 20, 1.0), filename_prefix="aule")
    return flow


def wan() -> Workflow:
    note = (
        "Attention is over half of a video step. This uses the fast modes, int8 and sparsity 0.8, after the first "
        "fifth of the steps. They change the result a little: for exact attention, choose exact and 0."
    )
    flow = Workflow("Wan video", f"{note}\n\n{USAGE}")
    model, clip, vae = loaders(flow, "wan2.1_t2v_1.3B_fp16", "umt5_xxl_fp8_e4m3fn_scaled", "wan", "wan_2.1_vae")
    model = flow.add(0, "ModelSamplingSD3", model=model, shift=8.0)
    latent = flow.add(2, "EmptyHunyuanLatentVideo", width=832, height=480, length=81, batch_size=1)
    save_video(flow, sample(flow, (model, clip, vae), latent, 30, 6.0, precision="int8", sparsity=0.8))
    return flow


def wan22() -> Workflow:
    flow = Workflow("Wan 2.2", f"Two models share the steps, so each has a patch.\n\n{USAGE}")
    early, clip, vae = loaders(
        flow, "wan2.2_t2v_high_noise_14B_fp8_scaled", "umt5_xxl_fp8_e4m3fn_scaled", "wan", "wan_2.1_vae"
    )
    late = flow.add(
        0, "UNETLoader", unet_name="wan2.2_t2v_low_noise_14B_fp8_scaled.safetensors", weight_dtype="default"
    )
    latent = flow.add(2, "EmptyHunyuanLatentVideo", width=640, height=640, length=81, batch_size=1)
    conditioning = prompts(flow, clip, 3.5)
    for model, start, noise in ((early, 0, "enable"), (late, 10, "disable")):
        model = patch(flow, flow.add(0, "ModelSamplingSD3", model=model, shift=5.0))
        latent = flow.add(
            2, "KSamplerAdvanced", model=model, **conditioning, latent_image=latent, add_noise=noise, noise_seed=SEED,
            steps=20, cfg=3.5, sampler_name="euler", scheduler="simple", start_at_step=start, end_at_step=start + 10,
            return_with_leftover_noise=noise,
        )  # fmt: skip
    save_video(flow, decode(flow, latent, vae))
    return flow


def aura_flow(title: str, files: tuple[str, str, str, str], shift: float, pixels: int, *sampling: Any) -> Workflow:
    flow = Workflow(title, USAGE)
    model, clip, vae = loaders(flow, *files)
    model = flow.add(0, "ModelSamplingAuraFlow", model=model, shift=shift)
    latent = flow.add(2, "EmptySD3LatentImage", width=pixels, height=pixels, batch_size=1)
    flow.add(3, "SaveImage", images=sample(flow, (model, clip, vae), latent, *sampling), filename_prefix="aule")
    return flow


def flux2() -> Workflow:
    flow = Workflow("Flux 2", USAGE)
    model, clip, vae = loaders(flow, "flux2_dev_fp8mixed", "mistral_3_small_flux2_bf16", "flux2", "flux2-vae")
    prompt = flow.add(
        1, "FluxGuidance", conditioning=flow.add(1, "CLIPTextEncode", clip=clip, text=PROMPT), guidance=4.0
    )
    links = {
        "noise": flow.add(2, "RandomNoise", noise_seed=SEED),
        "guider": flow.add(2, "BasicGuider", model=patch(flow, model), conditioning=prompt),
        "sampler": flow.add(2, "KSamplerSelect", sampler_name="euler"),
        "sigmas": flow.add(2, "Flux2Scheduler", steps=20, width=1024, height=1024),
        "latent_image": flow.add(2, "EmptyFlux2LatentImage", width=1024, height=1024, batch_size=1),
    }
    images = decode(flow, flow.add(2, "SamplerCustomAdvanced", **links), vae)
    flow.add(3, "SaveImage", images=images, filename_prefix="aule")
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
    qwen_files = ("qwen_image_fp8_e4m3fn", "qwen_2.5_vl_7b_fp8_scaled", "qwen_image", "qwen_image_vae")
    z_image_files = ("z_image_turbo_bf16", "qwen_3_4b", "lumina2", "ae")
    return {
        "aule_sd15": stable_diffusion("SD 1.5", USAGE, SD15, 512),
        "aule_sdxl": stable_diffusion("SDXL", USAGE, "sd_xl_base_1.0.safetensors", 1024),
        "aule_flux": flux(),
        "aule_flux2": flux2(),
        "aule_qwen_image": aura_flow("Qwen-Image", qwen_files, 3.1, 1328, 20, 4.0),
        "aule_z_image": aura_flow("Z-Image", z_image_files, 3.0, 1024, 8, 1.0, "res_multistep"),
        "aule_wan_video": wan(),
        "aule_wan22": wan22(),
        "aule_vulkan_fallback": stable_diffusion("Vulkan fallback", vulkan_note, SD15, 512, backend="vulkan"),
        "aule_compare": comparison(),
    }


if __name__ == "__main__":
    for stem, workflow in workflows().items():
        (FOLDER / f"{stem}.json").write_text(json.dumps(workflow.canvas()) + "\n")
        (FOLDER / "api" / f"{stem}.json").write_text(json.dumps(workflow.api(), indent=1) + "\n")
        workflow.thumbnail().save(FOLDER / f"{stem}.jpg", quality=85)
