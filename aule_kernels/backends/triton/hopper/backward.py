"""The Hopper backward kernel: five products for each tile, where two kernels without atomics take seven.

A thread block owns 128 keys, and each of its two consumer warpgroups keeps the gradients of 64 of them in
registers. A producer warp streams past them the queries of every head that shares those keys. Tiles are
transposed, keys by queries, so that the weights and the scores' gradient feed the next products from registers.

The queries' gradient sums over the keys of both consumers. They swap the scores' gradient through shared memory,
and each adds one piece, half of the result, to sums in global memory. That happens a step late, so that neither
waits for the other, and one's softmax hides behind the other's products.
"""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from aule_kernels.backends.triton.hopper import config
from aule_kernels.backends.triton.hopper.layouts import operand_layout, product_layout
from aule_kernels.backends.triton.hopper.softmax import LOG2_E
from aule_kernels.backends.triton.hopper.sync import (
    Cursor,
    Ring,
    acquire,
    advance,
    fill,
    make_barriers,
    make_ring,
    peek,
    release,
    start,
    sync_threads,
    tma_load,
    tma_store,
)

SIDE = gl.constexpr(config.ROWS)  # a consumer's keys, and either side of a piece
KEYS = gl.constexpr(config.BACKWARD_KEYS)
BAND_HEADS = gl.constexpr(8)
# A consumer writes step n once the other has written n - 1, and so has read n - 3. Three slots need no "free" barrier.
SWAP_SLOTS = gl.constexpr(3)


class Buffers(NamedTuple):
    """Shared memory. The barriers of the queries' ring stand for the output's gradient and the statistics too."""

    key: Ring
    value: Ring
    query: Ring
    out_grads: Any
    stats: Any  # for each slot, the rows' negated LSE in base 2, and then their deltas
    swaps: Any  # for each consumer, slots for its scores' gradient
    swapped: Any  # for each such slot, a barrier that both consumers have written it


class State(NamedTuple):
    """What a consumer carries from tile to tile."""

    key_grad: Any
    value_grad: Any
    query_at: Cursor
    last_swap: Cursor
    last_place: Any


@gluon.jit
def _find_keys(shape, C: gl.constexpr):
    """This thread block's batch entry, key head and first key, and the first tile of queries that sees them."""
    kv_heads = shape.heads // shape.group
    head, block = gl.program_id(0) // shape.blocks, gl.program_id(0) % shape.blocks
    first_tile = gl.to_tensor(0)
    if C.causal:  # the longest blocks first, in bands of heads that stay in the cache
        first_head = head // BAND_HEADS * BAND_HEADS
        width = gl.minimum(gl.num_programs(0) // shape.blocks - first_head, BAND_HEADS)
        index = gl.program_id(0) - first_head * shape.blocks
        head, block = first_head + index % width, index // width
        first_tile = gl.minimum(gl.maximum(block * KEYS - shape.shift, 0) // C.rows, shape.tiles)
    return head // kv_heads, head % kv_heads, block * KEYS, first_tile


@gluon.jit
def _tile_at(step, first_tile, shape):
    """Thread blocks share the cache only while they are at the same tile, and under causality all have the last one.

    The first wave starts together, so it begins there. The second starts raggedly and ends together, so it ends there.
    """
    return gl.where(gl.program_id(0) // shape.processors % 2 == 0, shape.tiles - 1 - step, first_tile + step)


@gluon.jit
def _place(batch, head, tile, shape):
    """Of a tile of queries, in `Stats` and `Sums`."""
    return (batch * shape.heads + head).to(gl.int64) * shape.tiles + tile


@gluon.jit
def _producer(buffers, Q, K, V, OutGrad, Stats, shape, C: gl.constexpr):
    batch, kv_head, first_key, first_tile = _find_keys(shape, C)
    for consumer in gl.static_range(2):
        fill(buffers.key, start(consumer), K, batch, kv_head, first_key + consumer * SIDE, 0)
        fill(buffers.value, start(consumer), V, batch, kv_head, first_key + consumer * SIDE, 0)

    at, rows = start(), gl.arange(0, C.rows, gl.BlockedLayout([C.rows // 32], [32], [1], [0]))
    for step in range(shape.tiles - first_tile):
        tile = _tile_at(step, first_tile, shape)
        for head in range(kv_head * shape.group, (kv_head + 1) * shape.group):
            OwnStats = Stats + _place(batch, head, tile, shape) * (2 * C.rows)
            negated_lse, deltas = gl.load(OwnStats + rows), gl.load(OwnStats + C.rows + rows)
            filled, free = buffers.query.filled.index(at.slot), buffers.query.free.index(at.slot)
            mbarrier.wait(free, at.lap ^ 1)
            buffers.stats.index(2 * at.slot).store(negated_lse)
            buffers.stats.index(2 * at.slot + 1).store(deltas)
            sync_threads()
            mbarrier.expect(filled, 2 * Q.block_type.nbytes)
            tma_load(Q, [batch, head, tile * C.rows, 0], filled, buffers.query.tiles.index(at.slot))
            tma_load(OutGrad, [batch, head, tile * C.rows, 0], filled, buffers.out_grads.index(at.slot))
            at = advance(buffers.query.tiles, at)


@gluon.jit
def _resident(ring, SLOT: gl.constexpr):
    """A tile that stays for the whole loop. If LLVM knew that, it would hoist its descriptors, and they would spill."""
    slot = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [SLOT], gl.int32, is_pure=False, pack=1)
    return peek(ring.tiles, slot)


@gluon.jit
def _start_piece(buffers, swap, ME: gl.constexpr, C: gl.constexpr):
    """This consumer's half of a tile of the queries' gradient: by rows if the tile is tall, and else by columns."""
    piece = gl.zeros([SIDE, SIDE], gl.float32, product_layout(SIDE))
    for owner in gl.static_range(2):
        score_grads, key = buffers.swaps[owner].index(swap.slot), _resident(buffers.key, owner)
        if C.rows > SIDE:
            score_grads = score_grads.slice(ME * SIDE, SIDE, 1)
        else:
            key = key.slice(ME * SIDE, SIDE, 1)
        piece = warpgroup_mma(score_grads.permute((1, 0)), key, piece, use_acc=owner > 0, is_async=True)
    return piece


_ADD_OPERANDS = gl.constexpr(",".join(["=r"] * 32 + ["r"] * 32 + ["l"] * 32))


@gluon.constexpr_function
def _add_ptx() -> str:
    """Operands 0 to 31 are unused results. Then come a thread's 32 values, and their address."""
    quads = (", ".join(f"${32 + 4 * quad + index}" for index in range(4)) for quad in range(8))
    return " ".join(f"red.global.add.v4.f32 [$64 + {index * 2048}], {{{quad}}};" for index, quad in enumerate(quads))


@gluon.jit
def _add_piece(Sums, place, piece, ME: gl.constexpr):
    """The sums are laid out as the registers are, so that a warp adds 512 bytes at a time. A `place` of -1 is none."""
    rows = gl.arange(0, SIDE, gl.SliceLayout(1, piece.type.layout))[:, None]
    columns = gl.arange(0, SIDE, gl.SliceLayout(0, piece.type.layout))[None, :]
    thread = rows // 16 * 32 + rows % 8 * 4 + columns % 8 // 2
    addresses = (Sums + (2 * place + ME) * (SIDE * SIDE)).to(gl.int64) + 16 * thread
    if place >= 0:
        gl.inline_asm_elementwise(_add_ptx(), _ADD_OPERANDS, [piece, addresses], gl.int32, is_pure=False, pack=32)


@gluon.jit
def _hide(weights, first_key, first_row, shape, C: gl.constexpr):
    keys = first_key + gl.arange(0, SIDE, gl.SliceLayout(1, weights.type.layout))[:, None]
    visible = keys < shape.keys
    if C.causal:
        rows = gl.arange(0, C.rows, gl.SliceLayout(0, weights.type.layout))[None, :]
        visible = rows >= gl.where(visible, keys - shape.shift - first_row, C.rows)
    return gl.where(visible, weights, 0.0)


@gluon.jit
def _differentiate(buffers, at, first_key, first_row, shape, scale, ME: gl.constexpr, C: gl.constexpr):
    """A tile's weights and its scores' gradient. Each statistic loads after a wait: any sooner, and it spills."""
    query, out_grad = acquire(buffers.query, at).permute((1, 0)), peek(buffers.out_grads, at.slot).permute((1, 0))
    unused = gl.zeros([SIDE, C.rows], gl.float32, product_layout(C.rows))
    per_query: gl.constexpr = gl.SliceLayout(0, unused.type.layout)
    products = warpgroup_mma(_resident(buffers.key, ME), query, unused, use_acc=False, is_async=True)
    weight_grads = warpgroup_mma(_resident(buffers.value, ME), out_grad, unused, use_acc=False, is_async=True)

    products = warpgroup_mma_wait(1, deps=[products])
    weights = gl.exp2(gl.fma(products, scale * LOG2_E, buffers.stats.index(2 * at.slot).load(per_query)[None, :]))
    seen_by_all = gl.minimum(first_row + shape.shift + 1, shape.keys) if C.causal else shape.keys
    if first_key + SIDE > seen_by_all:
        weights = _hide(weights, first_key, first_row, shape, C)

    weight_grads = warpgroup_mma_wait(0, deps=[weight_grads])
    score_grads = weights * (weight_grads - buffers.stats.index(2 * at.slot + 1).load(per_query)[None, :])
    return weights.to(query.dtype), score_grads.to(query.dtype)


@gluon.jit
def _step(state, buffers, Sums, first_key, first_row, place, shape, scale, ME: gl.constexpr, C: gl.constexpr):
    """This tile's part of the keys' and values' gradients, and the last tile's piece."""
    at, last_swap = state.query_at, state.last_swap
    weights, score_grads = _differentiate(buffers, at, first_key, first_row, shape, scale, ME, C)
    weights = gl.convert_layout(weights, operand_layout(C.depth), assert_trivial=True)
    value_grad = warpgroup_mma(weights, peek(buffers.out_grads, at.slot), state.value_grad, is_async=True)

    mbarrier.wait(buffers.swapped.index(last_swap.slot), last_swap.lap)
    swap = advance(buffers.swaps[ME], last_swap)
    buffers.swaps[ME].index(swap.slot).store(score_grads)
    piece = _start_piece(buffers, last_swap, ME, C)
    score_grads = gl.convert_layout(score_grads, operand_layout(C.depth), assert_trivial=True)
    key_grad = warpgroup_mma(score_grads, peek(buffers.query.tiles, at.slot), state.key_grad, is_async=True)
    fence_async_shared()
    sync_threads()
    mbarrier.arrive(buffers.swapped.index(swap.slot))

    _add_piece(Sums, state.last_place, warpgroup_mma_wait(1, deps=[piece]), ME)
    key_grad, value_grad, weights, score_grads = warpgroup_mma_wait(
        0, deps=[key_grad, value_grad, weights, score_grads]
    )
    sync_threads()
    release(buffers.query, at)
    return State(key_grad, value_grad, advance(buffers.query.tiles, at), swap, place)


@gluon.jit
def _store(Target, staging, gradient, batch, kv_head, first_key):
    staging.store(gradient.to(Target.dtype).reshape(staging.shape))
    fence_async_shared()
    sync_threads()
    tma_store(Target, [batch, kv_head, first_key, 0], staging)


@gluon.jit
def _consumer(buffers, KeyGrad, ValueGrad, Sums, shape, scale, ME: gl.constexpr, C: gl.constexpr):
    batch, kv_head, first_key, first_tile = _find_keys(shape, C)
    first_key += ME * SIDE
    acquire(buffers.key, start(0))
    acquire(buffers.key, start(1))
    acquire(buffers.value, start(ME))

    # The first step has no tile before it. It multiplies whatever is in the last slot, and drops the result.
    zeros = gl.zeros([SIDE, C.depth], gl.float32, product_layout(C.depth))
    before_first = Cursor(gl.to_tensor(SWAP_SLOTS - 1), gl.to_tensor(1))
    state = State(zeros, zeros, start(), before_first, gl.to_tensor(-1).to(gl.int64))
    for step in range(shape.tiles - first_tile):
        tile = _tile_at(step, first_tile, shape)
        for head in range(kv_head * shape.group, (kv_head + 1) * shape.group):
            place = _place(batch, head, tile, shape)
            state = _step(state, buffers, Sums, first_key, tile * C.rows, place, shape, scale, ME, C)

    staging = buffers.value.tiles.index(ME)  # the other consumer may still be reading the keys
    _store(ValueGrad, staging, state.value_grad, batch, kv_head, first_key)
    mbarrier.wait(buffers.swapped.index(state.last_swap.slot), state.last_swap.lap)
    _add_piece(Sums, state.last_place, warpgroup_mma_wait(0, deps=[_start_piece(buffers, state.last_swap, ME, C)]), ME)
    tma.store_wait(0)
    sync_threads()
    _store(KeyGrad, staging, state.key_grad * scale, batch, kv_head, first_key)
    tma.store_wait(0)


@gluon.jit
def gradients(Q, K, V, OutGrad, KeyGrad, ValueGrad, Stats, Sums, shape, scale, C: gl.constexpr):
    swizzled: gl.constexpr = gl.NVMMASharedLayout(128, 16, rank=2)
    swapped = make_barriers(SWAP_SLOTS, 2)
    swaps = (
        gl.allocate_shared_memory(Q.dtype, [SWAP_SLOTS, SIDE, C.rows], swizzled),
        gl.allocate_shared_memory(Q.dtype, [SWAP_SLOTS, SIDE, C.rows], swizzled),
    )
    out_grads = gl.allocate_shared_memory(Q.dtype, [C.stages, 1, 1, C.rows, C.depth], OutGrad.layout)
    stats = gl.allocate_shared_memory(gl.float32, [2 * C.stages, C.rows], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    buffers = Buffers(
        make_ring(K, 2, 1), make_ring(V, 2, 1), make_ring(Q, C.stages, 2), out_grads, stats, swaps, swapped
    )
    fence_async_shared()
    gl.warp_specialize(
        [
            (_consumer, (buffers, KeyGrad, ValueGrad, Sums, shape, scale, 0, C)),
            (_consumer, (buffers, KeyGrad, ValueGrad, Sums, shape, scale, 1, C)),
            (_producer, (buffers, Q, K, V, OutGrad, Stats, shape, C)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )
