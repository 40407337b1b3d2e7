"""Real attention inputs. Random tensors have no structure, so they can time a sparse kernel but not judge it."""

import importlib
import itertools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from aule_kernels.core.errors import InputError, UnsupportedError, summarise
from aule_kernels.core.problem import Options, Tensors, check_call
from aule_kernels.platform.torch_private import stock_sdpa

PHOTO_MODEL = "facebook/dinov2-small"
PHOTO_PIXELS = 1344  # 96 x 96 patches of 14
VIDEO_MODEL = "facebook/vjepa2-vitl-fpc64-256"
VIDEO_FRAMES, VIDEO_PIXELS = 64, 256  # 32 x 16 x 16 patches
VIDEO_HEADS = {1: 3, 3: 7, 6: 11, 8: 0, 11: 5, 13: 9, 16: 14, 18: 2, 21: 6, 23: 12}  # by layer
_IMAGENET_MEAN, _IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def _library(module: str, package: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UnsupportedError(f"--quality needs `pip install {package}`.") from error


def _normalised(pixels: Tensor) -> Tensor:
    mean, deviation = torch.tensor([_IMAGENET_MEAN, _IMAGENET_DEVIATION])[..., None, None].unbind()
    return (pixels - mean) / deviation


def _layers(model: str, pixels: Tensor, device: torch.device, **options: object) -> list[Tensors]:
    """Each layer's query, key and value, in bf16."""
    transformers, layers = _library("transformers", "transformers"), []

    def keep(
        module: object, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, None]:
        layers.append(Tensors(query.bfloat16().cpu(), key.bfloat16().cpu(), value.bfloat16().cpu()))
        return stock_sdpa(query, key, value, scale=kwargs.get("scaling")).transpose(1, 2).contiguous(), None

    transformers.AttentionInterface.register("aule_capture", keep)
    transformers.logging.disable_progress_bar()
    try:
        network = transformers.AutoModel.from_pretrained(model, attn_implementation="aule_capture")
    except OSError:
        raise UnsupportedError(f"Could not download the model {model!r}; check your connection.") from None
    with torch.no_grad():
        network.float().to(device)(_normalised(pixels).to(device), **options)
    return layers


def of_photograph(device: torch.device) -> list[Tensors]:
    """Every layer, for the patch tokens of scikit-image's astronaut."""
    photo = torch.from_numpy(_library("skimage.data", "scikit-image").astronaut()).permute(2, 0, 1)[None] / 255
    layers = _layers(PHOTO_MODEL, interpolate(photo, (PHOTO_PIXELS, PHOTO_PIXELS), mode="bicubic"), device)
    return [Tensors(layer.query[:, :, 1:], layer.key[:, :, 1:], layer.value[:, :, 1:]) for layer in layers]


def _frames(clip: Path) -> Tensor:
    """The middle square of every second frame, or of every frame of a short clip."""
    av = _library("av", "av")

    def square(frame: Any) -> Tensor:
        pixels = torch.from_numpy(frame.to_ndarray(format="rgb24")).permute(2, 0, 1)[None] / 255
        side = min(pixels.shape[2:])
        top, left = ((size - side) // 2 for size in pixels.shape[2:])
        middle = pixels[..., top : top + side, left : left + side]
        return interpolate(middle, (VIDEO_PIXELS, VIDEO_PIXELS), mode="bicubic", antialias=True)

    try:
        with av.open(str(clip)) as container:
            decoded = container.decode(video=0) if container.streams.video else ()
            frames = list(map(square, itertools.islice(decoded, 2 * VIDEO_FRAMES)))
    except av.FFmpegError as error:
        raise InputError(f"Could not read {clip} as a video: {error.strerror}.") from None
    if len(frames) < VIDEO_FRAMES:
        raise InputError(f"{clip} has {len(frames)} frames of video, but must have at least {VIDEO_FRAMES}.")
    return torch.cat(frames[:: len(frames) // VIDEO_FRAMES][:VIDEO_FRAMES])


def of_clip(clip: Path, device: torch.device) -> list[Tensors]:
    """One head from each of ten layers."""
    layers = _layers(VIDEO_MODEL, _frames(clip)[None], device, skip_predictor=True)
    return [Tensors(*(part[:, [head]] for part in layers[layer][:3])) for layer, head in VIDEO_HEADS.items()]


def save(layers: list[Tensors], path: Path) -> None:
    """As a list of query, key and value, each with a batch entry for every layer."""
    try:
        with path.open("wb") as file:
            torch.save([torch.cat(parts) for parts in zip(*(layer[:3] for layer in layers), strict=True)], file)
    except OSError as error:
        raise InputError(f"Could not write {path}: {error.strerror}.") from None


def load(path: Path) -> list[Tensors]:
    """Each batch entry is judged apart. If there is only one, each of its heads is."""
    try:
        query, key, value = torch.load(path, map_location="cpu", weights_only=True)
        check_call(Tensors(query, key, value), Options())
    except OSError as error:
        raise InputError(f"Could not read {path}: {error.strerror}.") from None
    except Exception as error:  # what torch raises depends on what the file holds
        raise InputError(f"{path} does not hold a saved query, key and value ({summarise(error)}).") from None
    by = 1 if len(query) == 1 and query.shape[1] == key.shape[1] else 0
    return [Tensors(*layer) for layer in zip(*(part.split(1, by) for part in (query, key, value)), strict=True)]
