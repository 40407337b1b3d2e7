"""How the producer and the consumers wait for one another."""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

# Triton 3.8 renamed these.
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
sync_threads = getattr(gl, "barrier", None) or gl.thread_barrier  # those of one partition

# Triton uses the hardware's named barriers from 0 up, one for each partition and two more.
VOTE_BARRIER = gl.constexpr(8)


class Ring(NamedTuple):
    """Slots for tiles in shared memory, each with two barriers."""

    tiles: Any
    filled: Any
    free: Any


class Cursor(NamedTuple):
    slot: Any
    lap: Any  # its parity, which is the phase that a barrier is waited for


@gluon.jit
def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit
def make_ring(source, SLOTS: gl.constexpr, READERS: gl.constexpr, TILE: gl.constexpr = None):
    """A TILE is one of the source's blocks, unless it is gathered."""
    block: gl.constexpr = source.block_type.shape if TILE is None else TILE
    tiles = gl.allocate_shared_memory(source.dtype, [SLOTS, 1, 1, block[-2], block[-1]], source.layout)
    return Ring(tiles, make_barriers(SLOTS, 1), make_barriers(SLOTS, READERS))


@gluon.jit
def start(SLOT: gl.constexpr = 0):
    return Cursor(gl.to_tensor(SLOT), gl.to_tensor(0))


@gluon.jit
def advance(tiles, cursor, STEP: gl.constexpr = 1):
    SLOTS: gl.constexpr = tiles.shape[0]
    wraps = cursor.slot + STEP >= SLOTS
    return Cursor(gl.where(wraps, cursor.slot + STEP - SLOTS, cursor.slot + STEP), cursor.lap ^ wraps.to(gl.int32))


@gluon.jit
def fill(ring, cursor, source, batch, head, row, column):
    """Rows and columns outside the tensor arrive as zeros."""
    mbarrier.wait(ring.free.index(cursor.slot), cursor.lap ^ 1)
    mbarrier.expect(ring.filled.index(cursor.slot), source.block_type.nbytes)
    tma_load(source, [batch, head, row, column], ring.filled.index(cursor.slot), ring.tiles.index(cursor.slot))
    return advance(ring.tiles, cursor)


@gluon.jit
def gather(ring, cursor, source, batch, head, groups):
    """`fill`, from groups of rows. A block of the source is a group's rows, and the columns of one swizzle."""
    ROWS: gl.constexpr = source.block_type.shape[2]
    COLUMNS: gl.constexpr = source.block_type.shape[3]
    PANELS: gl.constexpr = ring.tiles.shape[4] // COLUMNS
    tile, filled = ring.tiles.index(cursor.slot), ring.filled.index(cursor.slot)
    mbarrier.wait(ring.free.index(cursor.slot), cursor.lap ^ 1)
    mbarrier.expect(filled, source.block_type.nbytes * PANELS * len(groups))
    for i in gl.static_range(len(groups)):
        for panel in gl.static_range(PANELS):
            part = tile.slice(i * ROWS, ROWS, 2).slice(panel * COLUMNS, COLUMNS, 3)
            tma_load(source, [batch, head, groups[i] * ROWS, panel * COLUMNS], filled, part)
    return advance(ring.tiles, cursor)


@gluon.jit
def peek(tiles, slot):
    tile = tiles.index(slot)
    return tile.reshape([tile.shape[2], tile.shape[3]])


@gluon.jit
def acquire(ring, cursor):
    mbarrier.wait(ring.filled.index(cursor.slot), cursor.lap)
    return peek(ring.tiles, cursor.slot)


@gluon.jit
def release(ring, cursor, pred=True):
    mbarrier.arrive(ring.free.index(cursor.slot), pred=pred)


@gluon.constexpr_function
def _vote_ptx(consumer: int) -> str:
    return (
        f"bar.red.or.pred aule_vote, {VOTE_BARRIER.value + consumer}, 128, aule_vote; selp.b32 $0, 1, 0, aule_vote; }}"
    )


@gluon.jit
def any_above(values, LIMIT: gl.constexpr, ME: gl.constexpr):
    """Whether any of the warpgroup's `values`, two to a thread, is above LIMIT.

    A Gluon reduction to a scalar takes shuffles, shared memory and two barriers. The hardware does it in one
    instruction, but asm cannot turn a tensor into a scalar, so one PTX scope spans two statements.
    """
    gl.inline_asm_elementwise(
        "mov.b32 $0, 0; mov.b32 $1, 0; { .reg .pred aule_vote; "
        "setp.gt.f32 aule_vote, $2, $4; setp.gt.or.f32 aule_vote, $3, $5, aule_vote;",
        "=r,=r,r,r,r,r",
        [values, gl.full_like(values, LIMIT)],
        gl.int32,
        is_pure=False,
        pack=2,
    )
    return gl.inline_asm_elementwise(_vote_ptx(ME), "=r", [], gl.int32, is_pure=False, pack=1) != 0


@gluon.jit
def prefetch(Floats, count):
    """Start up to 1,024 of them on their way to the cache, a 32-byte sector for each thread."""
    offsets = gl.minimum(gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0])) * 8, count - 1)
    gl.inline_asm_elementwise(
        "prefetch.global.L1 [$1]; mov.b32 $0, 0;", "=r,l", [Floats + offsets], gl.int32, is_pure=False, pack=1
    )
