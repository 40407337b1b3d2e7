"""Draw a picture with a pretrained model on Aule, and compare it with stock attention."""

import argparse
import functools
import inspect
import statistics
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import aule_kernels as aule
from aule_kernels.bench import glance
from aule_kernels.cli.devices import pick_device
from aule_kernels.core.errors import InputError, UnsupportedError, summarise
from aule_kernels.dispatch.trials import compiling
from aule_kernels.platform.clock import timed
from aule_kernels.platform.system import device_name

DEFAULT_MODEL = "google/ddpm-cifar10-32"
DEFAULT_PROMPT = "a lighthouse on a cliff at sunset, oil painting"
UNCONDITIONAL_STEPS, TIMED_STEPS = 30, 3
DOWNLOAD_PAUSES = (1, 5)  # seconds
# The default model's calls are so small that auto would give them all to torch, and show nothing of Aule.
OWN_BACKENDS = {"cuda": "triton", "cpu": "cpu"}
# A model that draws 32-pixel pictures fills a sheet with several, enlarged.
SHEET_SIDE, SHEET_PIXELS, SMALL_PIXELS = 2, 512, 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, default=Path("aule-demo.png"), metavar="FILE")
    parser.add_argument("--model", default=DEFAULT_MODEL, metavar="NAME", help="a diffusers model's name or folder")
    parser.add_argument("--prompt", metavar="TEXT", help="for a text-to-image model")
    parser.add_argument("--backend", metavar="B", help="auto, triton, vulkan, cpu or torch")
    parser.add_argument("--steps", type=int, metavar="N", help="denoising steps; by default, the model's own")
    parser.add_argument("--seed", type=int, default=0, metavar="N")


def _check_output(path: Path) -> None:
    """Before the work, so that none of it is lost."""
    from PIL import Image

    if Image.registered_extensions().get(path.suffix.lower()) not in Image.SAVE:
        raise InputError(f"--output {path} must end in the extension of a picture format, such as .png or .jpg.")
    existed = path.exists()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("ab").close()
    except OSError as error:
        raise InputError(f"--output {path} cannot be written: {error.strerror}.") from None
    if not existed:
        path.unlink()


def _download(name: str) -> Any:
    """A hub or its mirror can fail for a moment. Each try keeps the files that the last one fetched."""
    import diffusers

    for pause in DOWNLOAD_PAUSES:
        try:
            return diffusers.DiffusionPipeline.download(name)
        except OSError:
            time.sleep(pause)
    return diffusers.DiffusionPipeline.download(name)


def _load(name: str, device: torch.device) -> Any:
    import diffusers

    diffusers.utils.logging.set_verbosity(diffusers.utils.logging.CRITICAL)
    diffusers.utils.logging.disable_progress_bar()
    dtype = torch.float32
    if device.type != "cpu" and name != DEFAULT_MODEL:
        dtype = torch.bfloat16 if device.type == "cuda" and torch.cuda.is_bf16_supported(False) else torch.float16
    folder = Path(name).expanduser()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # older versions know only `torch_dtype`
            source = folder if folder.is_dir() else _download(name)
            pipe = diffusers.DiffusionPipeline.from_pretrained(source, torch_dtype=dtype)
    except Exception as error:  # the hub's client alone raises a dozen unrelated kinds
        if folder.is_dir():
            raise InputError(f"The folder {name} does not load as a diffusers pipeline ({summarise(error)}).") from None
        advice = "check its name and your connection"
        raise InputError(f"Could not download the model {name!r} ({summarise(error)}); {advice}.") from None
    if isinstance(pipe, diffusers.DDPMPipeline):  # DDIM needs 30 steps where DDPM needs 1,000
        pipe = diffusers.DDIMPipeline(pipe.unet, pipe.scheduler)
    return pipe.to(device)


def _arguments(pipe: Any, options: argparse.Namespace) -> dict[str, Any]:
    if "prompt" in inspect.signature(pipe.__call__).parameters:
        arguments = {"prompt": options.prompt or DEFAULT_PROMPT}
    elif options.prompt:
        raise InputError(f"{options.model} takes no prompt. Name a text-to-image model with --model.")
    else:
        small = np.max(pipe.unet.config.sample_size) <= SMALL_PIXELS
        arguments = {"batch_size": SHEET_SIDE**2 if small else 1, "num_inference_steps": UNCONDITIONAL_STEPS}
    return arguments | ({"num_inference_steps": options.steps} if options.steps else {})


def _draw(pipe: Any, label: str, arguments: dict[str, Any], seed: int) -> NDArray[Any]:
    pipe.set_progress_bar_config(desc=label)
    return np.asarray(pipe(**arguments, generator=torch.Generator().manual_seed(seed), output_type="np").images)


def _time_in_turns(pipe: Any, arguments: dict[str, Any], settings: dict[str, Any]) -> tuple[float, float]:
    """Aule's and stock's median seconds. Both are warm by now, and they take turns, since a machine's speed drifts."""
    pipe.set_progress_bar_config(disable=True)
    seconds: dict[bool, list[float]] = {True: [], False: []}
    for on_aule in (True, False, False, True, True, False):
        subject = aule.enable(pipe, **settings) if on_aule else aule.disable(pipe)
        run = functools.partial(subject, **arguments | {"num_inference_steps": TIMED_STEPS, "output_type": "np"})
        seconds[on_aule].append(timed(run, pipe.device)[1])
    return statistics.median(seconds[True]), statistics.median(seconds[False])


def _print_gains(device: torch.device) -> None:
    print("\nLarger models' attention on this machine, against torch's (above 1 is faster):")
    for gain in glance.measure(device):
        found = f"{gain.ratio:.2f}x on {gain.kernel}" if gain.ratio else "no kernel on this device has it"
        print(f"  {gain.call:32}{gain.mode:14}{found}", flush=True)


def _save(images: NDArray[Any], path: Path) -> None:
    from PIL import Image

    rows = np.split(images, SHEET_SIDE) if len(images) == SHEET_SIDE**2 else [images]
    sheet = Image.fromarray(
        (np.vstack([np.hstack(list(row)) for row in rows]) * 255).round().astype(np.uint8).squeeze()
    )
    zoom = max(SHEET_PIXELS // max(sheet.size), 1)
    sheet.resize((sheet.width * zoom, sheet.height * zoom), Image.Resampling.LANCZOS).save(path)


def run(options: argparse.Namespace) -> int:
    settings = {"backend": options.backend} if options.backend else {}
    aule.Settings(**settings)
    if options.steps is not None and not 1 <= options.steps <= 1000:
        raise InputError(f"--steps must be from 1 to 1000, not {options.steps}.")
    try:
        import diffusers  # noqa: F401
    except ImportError:
        raise UnsupportedError('The demo needs diffusers: `pip install "diffusers[torch]" transformers`.') from None
    output = options.output.expanduser()
    _check_output(output)
    device = pick_device()
    with aule.configure() as in_force:
        if options.model == DEFAULT_MODEL and in_force.backend == "auto" and not options.backend:
            settings = {"backend": OWN_BACKENDS.get(device.type, "auto")}
    print(f"Drawing with {options.model} on {device_name(device)}", flush=True)
    pipe = _load(options.model.strip(), device)
    arguments = _arguments(pipe, options)

    with compiling.patiently():
        with aule.record() as report:
            ours = _draw(aule.enable(pipe, **settings), "Aule ", arguments, options.seed)
        _save(ours, output)
        stock = _draw(aule.disable(pipe), "Stock", arguments, options.seed)
        our_seconds, stock_seconds = _time_in_turns(pipe, arguments, settings)
    print(f"\n{report}\n")
    print(f"{TIMED_STEPS} steps take {our_seconds:.2f} s with Aule, and {stock_seconds:.2f} s with stock attention")
    print(f"Largest difference from stock attention: {np.abs(ours - stock).max() * 255:.3g} of 255 levels")
    print(f"Saved {output}")
    del pipe  # its memory may be needed
    with compiling.patiently():
        _print_gains(device)
    return 0
