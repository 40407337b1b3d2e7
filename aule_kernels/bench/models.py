"""Whole denoising steps: real architectures at their real sizes, with random weights."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

import aule_kernels as aule
from aule_kernels.bench import timing
from aule_kernels.core.errors import UnsupportedError
from aule_kernels.platform import torch_private

Built = tuple[torch.nn.Module, dict[str, Any]]


def _sd15(diffusers: Any) -> Built:
    model = diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
    inputs = {"sample": torch.randn(2, 4, 64, 64), "encoder_hidden_states": torch.randn(2, 77, 768)}
    return model, inputs | {"timestep": torch.tensor([500.0] * 2)}


def _sdxl(diffusers: Any) -> Built:
    model = diffusers.UNet2DConditionModel(
        sample_size=128,
        block_out_channels=(320, 640, 1280),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(5, 10, 20),
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )
    return model, {
        "sample": torch.randn(2, 4, 128, 128),
        "timestep": torch.tensor([500.0] * 2),
        "encoder_hidden_states": torch.randn(2, 77, 2048),
        "added_cond_kwargs": {"text_embeds": torch.randn(2, 1280), "time_ids": torch.randn(2, 6)},
    }


def _flux(diffusers: Any) -> Built:
    return diffusers.FluxTransformer2DModel(), {
        "hidden_states": torch.randn(1, 4096, 64),
        "encoder_hidden_states": torch.randn(1, 512, 4096),
        "pooled_projections": torch.randn(1, 768),
        "timestep": torch.tensor([0.5]),
        "img_ids": torch.cartesian_prod(torch.zeros(1), *[torch.arange(64.0).to(torch.get_default_dtype())] * 2),
        "txt_ids": torch.zeros(512, 3),
    }


def _wan(diffusers: Any) -> Built:
    return diffusers.WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=30), {
        "hidden_states": torch.randn(1, 16, 21, 60, 104),
        "timestep": torch.tensor([500.0]),
        "encoder_hidden_states": torch.randn(1, 512, 4096),
    }


# SD 1.5 at 512 x 512, SDXL and Flux at 1024 x 1024, and Wan 1.3B at 480p and 81 frames.
MODELS: dict[str, tuple[Callable[[Any], Built], torch.dtype]] = {
    "sd15": (_sd15, torch.float16),
    "sdxl": (_sdxl, torch.float16),
    "flux": (_flux, torch.bfloat16),
    "wan": (_wan, torch.bfloat16),
}


@dataclasses.dataclass(frozen=True)
class StepMeasurement:
    model: str
    mode: str
    seconds: float
    stock_seconds: float
    ratio: float
    calls: dict[str, int]
    difference: float  # relative L2, from stock


def _build(name: str, device: torch.device) -> Built:
    try:
        import diffusers
    except ImportError:
        raise UnsupportedError("--models needs diffusers: `pip install diffusers`.") from None
    build, dtype = MODELS[name]
    usual = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32 if device.type == "cpu" else dtype)
    torch.manual_seed(0)
    try:
        with device:
            model, inputs = build(diffusers)
    finally:
        torch.set_default_dtype(usual)
    return model.eval(), inputs


def measure(name: str, mode: str, device: torch.device) -> StepMeasurement:
    """`mode` "compiled" compiles each repeated block, as diffusers recommends."""
    built, inputs = _build(name, device)
    weights = {id(tensor): tensor for tensor in itertools.chain(built.parameters(), built.buffers())}
    # Both are copies, because Python runs a copy of a model up to 1% slower than its original.
    models: dict[str, Any] = {label: copy.deepcopy(built, dict(weights)) for label in ("aule", "stock")}
    aule.enable(models["aule"])
    torch.compiler.reset()
    for model in models.values() if mode == "compiled" else ():
        model.compile_repeated_blocks(fullgraph=True, dynamic=False)
    runners = {label: functools.partial(model, **inputs, return_dict=False) for label, model in models.items()}
    with torch.no_grad(), torch_private.allow_recompiles(32):
        with aule.record() as report:
            ours, theirs = (run()[0].float() for run in runners.values())
        difference = float((ours - theirs).norm() / theirs.norm())
        with aule.configure() as settings:  # random weights give approximations no structure to use
            allowed = 1 if settings.approximations else 0.05
        if not difference < allowed:
            raise UnsupportedError(f"Wrong result: the step differs from stock by {difference:.1e}.")
        slowest = max(timing.race(runners, device, rounds=1).values())
        times = timing.race(runners, device, rounds=max(3, min(101, round(4 / slowest))))
    ratio = times["stock"] / times["aule"]
    return StepMeasurement(name, mode, times["aule"], times["stock"], ratio, report.calls, difference)
