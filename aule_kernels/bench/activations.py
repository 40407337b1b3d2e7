"""Real attention inputs. Random tensors have no structure, so they can time a sparse kernel but not judge it."""

from typing import Any

import torch
from torch import Tensor

from aule_kernels.core.errors import UnsupportedError
from aule_kernels.core.problem import Tensors
from aule_kernels.platform.torch_private import stock_sdpa

MODEL = "facebook/dinov2-small"
PIXELS = 1344  # 96 x 96 patches of 14


def capture(device: torch.device, model: str = MODEL, pixels: int = PIXELS) -> list[Tensors]:
    """Each layer's query, key and value for the patch tokens of scikit-image's astronaut photograph, in bf16."""
    try:
        import skimage.data
        import transformers
    except ImportError as error:
        raise UnsupportedError("--quality needs `pip install transformers scikit-image`.") from error
    layers = []

    def keep(
        module: object, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, None]:
        layers.append(Tensors(*(tensor[:, :, 1:].bfloat16() for tensor in (query, key, value))))
        return stock_sdpa(query, key, value, scale=kwargs.get("scaling")).transpose(1, 2).contiguous(), None

    transformers.AttentionInterface.register("aule_capture", keep)
    transformers.logging.disable_progress_bar()
    try:
        network = transformers.AutoModel.from_pretrained(model, attn_implementation="aule_capture")
    except OSError:
        raise UnsupportedError(f"Could not download the model {model!r}; check your connection.") from None
    photo = torch.from_numpy(skimage.data.astronaut()).permute(2, 0, 1)[None] / 255
    photo = torch.nn.functional.interpolate(photo, (pixels, pixels), mode="bicubic")
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    with torch.no_grad():
        network.float().to(device)(((photo - mean) / deviation).to(device))
    return layers
