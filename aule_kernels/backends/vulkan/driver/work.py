"""What a device is asked to run, as plain data."""

import math
from typing import NamedTuple

CALL_FORMAT = "<6Iif4I"  # the push constants in common.glsl


class Columns(NamedTuple):
    """Of the rows that a shader reads, with their padding."""

    depth: int
    width: int
    itemsize: int


class Variant(NamedTuple):
    module: str
    constants: tuple[int, ...]
    columns: Columns
    rows: int  # of queries per workgroup
    slices: int  # workgroups across the value columns
    lanes: int  # the subgroup size that it needs, or 0 for any
    shared_bytes: int


class Region(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    itemsize: int

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.itemsize


class Regions(NamedTuple):
    """In the order of the shaders' bindings."""

    query: Region
    key: Region
    value: Region
    mask: Region
    lists: Region
    out: Region
    stats: Region


BINDINGS = len(Regions._fields)


class Submit(NamedTuple):
    constants: bytes
    workgroups: int


class Piece(NamedTuple):
    of_queries: tuple[slice, slice, slice]
    of_keys: tuple[slice, slice, slice]
    regions: Regions
    submits: tuple[Submit, ...]

    @property
    def input_bytes(self) -> int:
        return self.regions.out.offset

    @property
    def total_bytes(self) -> int:
        return self.regions.stats.offset + self.regions.stats.size
