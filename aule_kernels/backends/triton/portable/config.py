"""What is fixed when the portable kernels compile, and the tiles to try on each card."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from aule_kernels.backends.triton.runtime.arguments import Layout
from aule_kernels.backends.triton.runtime.card import KIB, Card


class Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None  # a cap, so that one more thread block fits
    query_in_registers: bool = False

    def __str__(self) -> str:
        extras = [f"{self.registers} registers"] * bool(self.registers) + ["queries held"] * self.query_in_registers
        return ", ".join([f"{self.rows} x {self.keys}", f"{self.warps} warps", f"{self.stages} stages", *extras])

    @property
    def options(self) -> dict[str, int]:
        cap = {"maxnreg": self.registers} if self.registers else {}
        return {"num_warps": self.warps, "num_stages": self.stages, **cap}


# ptxas otherwise guesses at a lower limit, and spills.
ALL_REGISTERS = 255


@dataclasses.dataclass(frozen=True)
class Config:
    rows: int
    keys: int
    head_dim: int
    value_dim: int
    depth: int  # the columns of query and key in one product: head_dim padded, or a chunk of a wide one
    width: int  # the value columns of one thread block
    has_left: bool
    has_right: bool
    bottom_right: bool
    softcap: bool
    alibi: bool
    dropout: bool
    masked: bool
    mask_rows: bool  # the mask differs from query to query
    additive: bool
    int8: bool
    scaled_keys: int  # that share an int8 scale
    sparse: bool
    # Scores go to base 2 with the scale, unless a bias is added: finfo.min times log2(e) would overflow.
    natural_units: bool
    wide_offsets: bool  # offsets within a tile need 64 bits
    fixed_max: bool  # try the inner tiles without an online maximum first
    # Weights that are rebuilt from the LSE carry its rounding. A mask such as finfo.min leaves the LSE no bits for
    # the log of the sum.
    renormalise: bool
    # The softmax's gradient subtracts delta = out . out_grad, which must cancel exactly where one key fills a row.
    # It does not under dropout, which rounds that row's output.
    refine_delta: bool
    query_in_registers: bool
    thirds: bool  # fp32 goes through the matrix units, as three bf16 parts
    # The interpreter cannot multiply bfloat16, or round to it.
    emulate_bfloat16: bool
    # For the forward kernel alone: the columns of a second part, or 0.
    depth_tail: int = 0
    width_tail: int = 0
    chunks_in_a_loop: bool = False  # unrolled, a wide head's chunks are all loaded ahead, and on AMD they spill
    list_rows: int = 0  # the queries that share a list of keys, if there is one
    listed_keys: int = 0  # that one entry of a list stands for
    fp32_stages: int | None = None  # for the loops that sum in fp32, if not the kernel's own
    sweep_bytes: int = 0  # that a thread block loads with one instruction. Given, it trades time for registers

    @property
    def walk_masked(self) -> bool:
        """A list has its clear tiles apart."""
        return self.masked and not self.list_rows


class Layouts(NamedTuple):
    query: Layout
    key: Layout
    value: Layout
    out: Layout
    lists: Layout | None = None
    query_grad: Layout | None = None
    key_grad: Layout | None = None
    value_grad: Layout | None = None


class Shape(NamedTuple):
    heads: int
    group: int
    queries: int
    keys: int
    sequences: int


class Rule(NamedTuple):
    """How a product of a query and a key becomes a score."""

    scale: float
    softcap: float
    left: int
    right: int
    drop_below: int
    keep_scale: float
    mask_layout: Layout | None
    slope_entry_stride: int | None
    slope_head_stride: int | None
    absent: None = None  # see `check_records`


# For 16-bit inputs, by padded head_dim. ROOMY is for Hopper, and TIGHT for cards with less shared memory.
# Of TIGHT, the forward tiles up to 128 were timed on a stand-in, and the rest are the largest that spill little.
_FORWARD_ROOMY = {
    64: Tile(64, 64, 4, 3),
    128: Tile(64, 64, 4, 3),
    256: Tile(128, 64, 8, 2),
    512: Tile(64, 32, 4, 2),
}
_FORWARD_TIGHT = {
    64: Tile(128, 64, 4, 3, ALL_REGISTERS),
    128: Tile(128, 32, 4, 3, ALL_REGISTERS),
    256: Tile(64, 32, 4, 2),
    512: Tile(64, 32, 4, 1),
}
_QUERY_GRAD_ROOMY = {64: Tile(64, 64, 4, 3), 128: Tile(64, 64, 4, 2), 256: Tile(64, 32, 4, 2)}
_QUERY_GRAD_TIGHT = {64: Tile(64, 64, 4, 2), 128: Tile(64, 32, 4, 2), 256: Tile(32, 16, 4, 1)}
_KEY_GRAD_ROOMY = {64: Tile(64, 64, 4, 3), 128: Tile(32, 64, 4, 4), 256: Tile(32, 64, 8, 2)}
_KEY_GRAD_TIGHT = {64: Tile(32, 64, 4, 2), 128: Tile(32, 64, 4, 2), 256: Tile(16, 32, 4, 1)}
# The largest that keep scratch memory out of the loops, with masks too. RDNA3 holds each operand twice over.
_FORWARD_RDNA3 = {64: Tile(128, 32, 8, 1), 128: Tile(128, 16, 8, 1), 256: Tile(64, 16, 8, 1), 512: Tile(64, 16, 8, 1)}
_FORWARD_AMD = {64: Tile(128, 64, 8, 1), 128: Tile(128, 32, 8, 1), 256: Tile(64, 16, 8, 1), 512: Tile(64, 16, 8, 1)}
_TABLES = {
    "forward": (_FORWARD_ROOMY, _FORWARD_TIGHT),
    "query_grad": (_QUERY_GRAD_ROOMY, _QUERY_GRAD_TIGHT),
    "key_grad": (_KEY_GRAD_ROOMY, _KEY_GRAD_TIGHT),
}
SMALLEST = Tile(16, 16, 4, 1)
# For fp32 in thirds, Hopper's and the others'. A head that is not listed gets SMALLEST.
_THIRDS_TABLES = {
    "forward": (
        {64: Tile(128, 128, 8, 1), 128: Tile(128, 64, 8, 1), 256: Tile(64, 32, 4, 1), 512: Tile(32, 16, 4, 1)},
        {64: Tile(64, 32, 4, 1), 128: Tile(32, 32, 4, 1)},
    ),
    "query_grad": (
        {64: Tile(128, 64, 8, 1), 128: Tile(64, 64, 4, 1)},
        {64: Tile(32, 32, 4, 1), 128: Tile(16, 32, 4, 1)},
    ),
    "key_grad": (
        {64: Tile(64, 128, 8, 1), 128: Tile(64, 64, 4, 1)},
        {64: Tile(32, 32, 4, 1), 128: Tile(32, 16, 4, 1)},
    ),
}
# Cross-attention to a prompt is bound by memory, and wants many small thread blocks.
FEW_KEYS = 128
_FEW_KEYS_TILE = Tile(64, 32, 4, 2)
# For heads of 64. Four of these fit a multiprocessor, and without the cap ptxas may take a register too many.
HOPPER_NARROW = Tile(64, 64, 4, 3, registers=128)
# For heads of 128. Two of these fit a multiprocessor, and read each key for twice as many queries as a 64-row tile.
HOPPER_INT8 = Tile(128, 64, 8, 3, registers=128)
HOPPER_FIXED_MAX = Tile(128, 64, 8, 2, registers=128)
# Where two tiles of different swizzles take turns at one address, ptxas 12.8 builds a wgmma descriptor from
# registers that it has not set, and the result is wrong. A tile under 64 rows gets the older instruction.
WITHOUT_WGMMA = Tile(32, 32, 2, 2)


def first_tile(kernel: str, card: Card, padded_dim: int, itemsize: int, keys: int, mask_rows: bool) -> Tile:
    size = max(padded_dim, 64)
    roomy, tight = _TABLES[kernel]
    if card.is_interpreter:
        return Tile(128, 64, 4, 1)
    if itemsize == 4 and not card.splits_fp32:
        return Tile(32, 32, 4, 1) if size <= 128 else SMALLEST
    if kernel == "forward" and card.is_amd:
        tile = (_FORWARD_RDNA3 if card.arch.startswith("gfx11") else _FORWARD_AMD)[size]
        return tile._replace(keys=min(tile.keys, 32)) if mask_rows or keys <= FEW_KEYS else tile
    if itemsize == 4:
        tile = _THIRDS_TABLES[kernel][0 if card.is_hopper else 1].get(size, SMALLEST)
    elif kernel == "forward" and keys <= FEW_KEYS and size <= 256:
        tile = _FEW_KEYS_TILE
    else:
        tile = (roomy if card.shared_memory >= 200 * KIB else tight)[size]
    if mask_rows:  # a tile of the mask needs room too
        tile = tile._replace(rows=min(tile.rows, 64), keys=min(tile.keys, 64), warps=4, stages=min(tile.stages, 2))
    return tile._replace(stages=1) if card.is_amd else tile


def shrinking(tile: Tile) -> Iterator[Tile]:
    """`tile`, then ever smaller ones for a launch that runs out of resources."""
    yield tile
    if tile.stages > 1:
        yield (tile := tile._replace(stages=1))
    while max(tile.rows, tile.keys) > 16:
        yield (tile := Tile(max(tile.rows // 2, 16), max(tile.keys // 2, 16), min(tile.warps, 4), 1))
