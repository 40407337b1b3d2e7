"""What is fixed when the Hopper kernels compile, and how their work is shared out."""

import dataclasses
from typing import NamedTuple

from aule_kernels.backends.triton.runtime.arguments import Layout

ROWS = 64  # of queries per consumer: the height of one warpgroup product
BACKWARD_KEYS = 2 * ROWS  # per thread block


@dataclasses.dataclass(frozen=True)
class Config:
    depth: int  # head_dim, padded to a power of two
    width: int  # the value columns that one job produces
    keys: int  # per tile
    consumers: int
    query_stages: int
    key_stages: int
    value_stages: int
    query_in_registers: bool
    overlapped: bool = True  # a tile's scores wait in registers beside the weights of the tile before
    causal: bool = False
    int8: bool = False
    masked: bool = False  # each block of queries then has a list of the tiles to visit
    mask_rows: bool = False  # the mask differs from query to query
    sparse: bool = False  # the mask has one row for each block of queries, and covers only the first tiles
    tile_groups: int = 1  # the listed groups of keys that make a tile: one or two
    key_bias: bool = False  # a row that all blocks share covers the other tiles
    value_dim: int = 0  # in a sparse call. Otherwise TMA keeps to it
    trains: bool = False

    @property
    def rows(self) -> int:
        return ROWS * self.consumers


@dataclasses.dataclass(frozen=True)
class BackwardConfig:
    depth: int  # head_dim and value_dim, padded
    rows: int  # of queries, per tile
    stages: int
    causal: bool = False


class Layouts(NamedTuple):
    mask: Layout | None
    lists: Layout | None
    out: Layout | None  # where the output is scattered, and so leaves without TMA


class Shape(NamedTuple):
    heads: int
    group: int
    queries: int
    keys: int
    shift: int
    blocks: int  # of queries, per head
    slices: int  # of value columns
    tiles: int  # of keys


class Schedule(NamedTuple):
    """An item is one block of queries, for one slice of one head.

    Thread blocks take whole items in rounds. The items that would leave a last round part empty are
    laid end to end instead, and each thread block takes an equal share of their key tiles.
    """

    whole_items: int
    split_tiles: int
    share: int


class BackwardShape(NamedTuple):
    heads: int
    group: int
    queries: int
    keys: int
    shift: int
    blocks: int  # of keys, per head
    tiles: int  # of queries
    processors: int
