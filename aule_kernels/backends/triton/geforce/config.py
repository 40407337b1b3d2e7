"""What is fixed when the GeForce kernel compiles, beyond the portable kernel's config."""

import dataclasses
from typing import Any, NamedTuple

from aule_kernels.backends.triton.portable import config


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(config.Config):
    converted: bool  # a pass before the kernel rewrites the keys and values. Exact attention in fp16 needs none
    int8_scores: bool
    int8_values: bool  # otherwise the weighted values are summed in fp16
    takes_rest: bool  # the accumulator also takes the tiles that its walk leaves out
    ptx: bool  # it runs on an NVIDIA card

    @property
    def key_pitch(self) -> int:
        return self.depth + self.depth_tail

    @property
    def value_pitch(self) -> int:
        return self.width + self.width_tail


class Converted(NamedTuple):
    """What the pass leaves, for each key head that it takes. The last tile is filled up with zeros."""

    keys: Any  # (keys, key_pitch), in their frame, and in units that give base-2 scores
    value_tiles: Any  # in fp16 (keys, value_pitch), and in int8 (tiles, value_pitch, keys in a tile)
    key_offsets: Any  # with int8 scores, one for each key
    key_sizes: Any  # for each tile, its int8 scale, or the length of its longest key
    value_sizes: Any  # its int8 scale, or its largest value
