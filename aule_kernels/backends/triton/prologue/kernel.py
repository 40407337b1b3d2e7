"""A thread block takes all the heads of one token, which share its angles. Each value is read and written once.

The heads come in chunks that give a thread 16 bytes each. Weights and tables are loaded in a chunk's own shape: as a
single row they would get another layout, and Triton would move every chunk through shared memory to meet them.
"""

# mypy: disable-error-code="assignment, no-untyped-def", no-check-untyped-defs

import triton
import triton.language as tl

from aule_kernels.backends.triton.blocks.products import cast


@triton.jit
def _token(Base, layout, batch, token):
    return Base + (tl.cast(batch, tl.int64) * layout.batch + tl.cast(token, tl.int64) * layout.row)


@triton.jit
def _heads(CHUNK: tl.constexpr, C: tl.constexpr):
    return CHUNK * C.chunk_heads + tl.arange(0, C.chunk_heads)[:, None]


@triton.jit
def _load(Base, head_stride, offsets, wanted, CHUNK: tl.constexpr, C: tl.constexpr):
    heads = _heads(CHUNK, C)
    return tl.load(Base + heads * head_stride + offsets, wanted & (heads < C.heads), other=0).to(tl.float32)


@triton.jit
def _load_for_chunks(Base, head_stride, offsets, wanted, BY_HEAD: tl.constexpr, C: tl.constexpr):
    """One tile for each chunk. They are all the first one, unless the rows differ BY_HEAD."""
    tiles = (_load(Base, head_stride if BY_HEAD else 0, offsets, wanted, 0, C),)
    for i in tl.static_range(1, C.chunks):
        tiles = tiles + (_load(Base, head_stride, offsets, wanted, i, C) if BY_HEAD else tiles[0],)
    return tiles


@triton.jit
def _load_entries(Table, layout, batch, token, entries, wanted, C: tl.constexpr):
    Entries = _token(Table, layout, batch, token)
    return _load_for_chunks(Entries, layout.head, entries * layout.column, wanted, C.angles_by_head, C)


@triton.jit
def _load_angles(Table, layout, Second, second_layout, batch, token, C: tl.constexpr):
    """The cosine or sine of each column. `Second` has those of each pair's second column, if they differ."""
    columns, tiles = tl.arange(0, C.depth)[None, :], ()
    if C.per_column or (Second is None and not C.interleaved):
        entries = columns if C.per_column else columns % C.pairs
        tiles = _load_entries(Table, layout, batch, token, entries, columns < 2 * C.pairs, C)
    elif C.interleaved:  # one thread has both columns of a pair
        pairs = tl.arange(0, C.depth // 2)[None, :]
        firsts = _load_entries(Table, layout, batch, token, pairs, pairs < C.pairs, C)
        seconds = (
            firsts if Second is None else _load_entries(Second, second_layout, batch, token, pairs, pairs < C.pairs, C)
        )
        for i in tl.static_range(C.chunks):
            tiles = tiles + (tl.interleave(firsts[i], seconds[i]),)
    else:
        is_second = (columns >= C.pairs) & (columns < 2 * C.pairs)
        firsts = _load_entries(Table, layout, batch, token, columns, columns < C.pairs, C)
        seconds = _load_entries(Second, second_layout, batch, token, columns % C.pairs, is_second, C)
        for i in tl.static_range(C.chunks):
            tiles = tiles + (firsts[i] + seconds[i],)
    return tiles


@triton.jit
def _means(chunks, C: tl.constexpr):
    """For each chunk, those of its heads, or the one across all heads."""
    means = ()
    if C.across_heads:
        total = chunks[0]
        for i in tl.static_range(1, C.chunks):
            total += chunks[i]
        mean = tl.sum(total) * (1 / (C.heads * C.head_dim))
    for i in tl.static_range(C.chunks):
        means = means + (mean if C.across_heads else tl.sum(chunks[i], 1)[:, None] * (1 / C.head_dim),)
    return means


@triton.jit
def _statistics(chunks, columns, eps, C: tl.constexpr):
    """Each chunk's centres and scales."""
    centres, squares, scales = _means(chunks, C), (), ()
    for i in tl.static_range(C.chunks):
        x = chunks[i]
        if C.centred:
            x = tl.where((_heads(i, C) < C.heads) & (columns < C.head_dim), x - centres[i], 0.0)
        squares = squares + (x * x,)
    variances = _means(squares, C)
    for i in tl.static_range(C.chunks):
        scales = scales + (tl.rsqrt(variances[i] + eps),)
    return centres, scales


@triton.jit
def _normalised(chunks, centres, scales, stream, columns, C: tl.constexpr):
    results = ()
    if stream.weight is not None:
        weights = _load_for_chunks(stream.weight, C.head_dim, columns, columns < C.head_dim, C.across_heads, C)
    if stream.bias is not None:
        biases = _load_for_chunks(stream.bias, C.head_dim, columns, columns < C.head_dim, C.across_heads, C)
    for i in tl.static_range(C.chunks):
        x = (chunks[i] - centres[i] if C.centred else chunks[i]) * scales[i]
        if stream.weight is not None:
            x *= weights[i]
        if stream.bias is not None:
            x += biases[i]
        results = results + (x,)
    return results


@triton.jit
def normalise_and_rotate(stream, layouts, Out, out_layout, shape, eps, C: tl.constexpr):
    batch, token = tl.program_id(0) // shape.tokens, tl.program_id(0) % shape.tokens
    Rows, columns = _token(stream.rows, layouts.rows, batch, token), tl.arange(0, C.depth)[None, :]
    inside = columns < C.head_dim
    chunks = _load_for_chunks(Rows, layouts.rows.head, columns * layouts.rows.column, inside, True, C)
    if C.pairs:
        cos = _load_angles(stream.cos, layouts.cos, stream.second_cos, layouts.second_cos, batch, token, C)
        sin = _load_angles(stream.sin, layouts.sin, stream.second_sin, layouts.second_sin, batch, token, C)
        if not C.interleaved:  # another thread has the partner, and the cache is cheaper than an exchange
            partner = columns % C.pairs + tl.where(columns >= C.pairs, 0, C.pairs)
            partners = _load_for_chunks(Rows, layouts.rows.head, partner * layouts.rows.column, inside, True, C)

    if C.normalised:
        centres, scales = _statistics(chunks, columns, eps, C)
        chunks = _normalised(chunks, centres, scales, stream, columns, C)
        if C.pairs and not C.interleaved:
            partners = _normalised(partners, centres, scales, stream, partner, C)

    Out = _token(Out, out_layout, batch, shape.first_token + token)
    for i in tl.static_range(C.chunks):
        x, heads = chunks[i], _heads(i, C)
        if C.pairs:
            if C.interleaved:  # a thread holds both columns of a pair
                even, odd = tl.split(x.reshape(C.chunk_heads, C.depth // 2, 2))
                turned = tl.join(odd * C.first_sign, even * C.second_sign).reshape(C.chunk_heads, C.depth)
            else:
                turned = partners[i] * tl.where(columns >= C.pairs, C.second_sign, C.first_sign)
            x = tl.where(columns < 2 * C.pairs, tl.fma(x, cos[i], turned * sin[i]), x)
        tl.store(Out + heads * out_layout.head + columns, cast(x, Out.dtype.element_ty, C), inside & (heads < C.heads))
