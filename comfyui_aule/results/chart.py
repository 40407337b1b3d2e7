"""Horizontal bar charts, drawn with Pillow, which ComfyUI always has."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

WIDTH, MARGIN, LINE = 720, 24, 32
NAME_WIDTH, LABEL_WIDTH = 110, 190
BACKGROUND, INK, PEER, OURS = "#202124", "#e8eaed", "#80868b", "#f29d38"


class Panel(NamedTuple):
    title: str
    values: Sequence[float]
    labels: Sequence[str]


def draw(names: Sequence[str], panels: Sequence[Panel]) -> torch.Tensor:
    """A ComfyUI IMAGE. The first bar of each panel is the peer."""
    image = Image.new("RGB", (WIDTH, MARGIN + len(panels) * (len(names) + 2) * LINE), BACKGROUND)
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(18)
    left, room = MARGIN + NAME_WIDTH, WIDTH - 2 * MARGIN - NAME_WIDTH - LABEL_WIDTH
    top = MARGIN
    for title, values, labels in panels:
        pen.text((MARGIN, top), title, INK, font)
        lengths = np.nan_to_num(values, posinf=0)
        for index, (name, length, label) in enumerate(zip(names, lengths, labels, strict=True)):
            top += LINE
            right = left + round(room * length / (lengths.max() or 1))
            pen.text((MARGIN, top), name, INK, font)
            pen.rectangle((left, top, right, top + LINE - 10), OURS if index else PEER)
            pen.text((right + 10, top), label, INK, font)
        top += 2 * LINE
    return torch.from_numpy(np.array(image))[None] / 255
