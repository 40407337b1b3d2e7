"""A thread block takes all the heads of one token, which share its angles. Each value is read and written once."""

import triton
import triton.language as tl

from aule_kernels.backends.triton.portable.products import narrow


@triton.jit
def _token(Base, layout, batch, token):
    return Base + (tl.cast(batch, tl.int64) * layout.batch + tl.cast(token, tl.int64) * layout.row)


@triton.jit
def _mean(tile, C: tl.constexpr):
    if C.across_heads:
        return tl.sum(tile) / (C.heads * C.head_dim)
    else:
        return tl.sum(tile, 1)[:, None] / C.head_dim


@triton.jit
def _load_small(Base, head_stride, heads, columns, wanted, BY_HEAD: tl.constexpr, C: tl.constexpr):
    """A weight or a table. It is one row for all heads, unless it differs BY_HEAD."""
    if BY_HEAD:
        return tl.load(Base + heads * head_stride + columns, wanted & (heads < C.heads), other=0).to(tl.float32)
    else:
        return tl.load(Base + columns, wanted, other=0).to(tl.float32)


@triton.jit
def _weighted(tile, stream, heads, columns, C: tl.constexpr):
    if stream.weight is not None:
        tile *= _load_small(stream.weight, C.head_dim, heads, columns, columns < C.head_dim, C.across_heads, C)
    if stream.bias is not None:
        tile += _load_small(stream.bias, C.head_dim, heads, columns, columns < C.head_dim, C.across_heads, C)
    return tile


@triton.jit
def normalise_and_rotate(stream, Out, rows_layout, cos_layout, sin_layout, out_layout, shape, eps, C: tl.constexpr):
    batch, token = tl.program_id(0) // shape.tokens, tl.program_id(0) % shape.tokens
    heads, columns = tl.arange(0, C.padded_heads)[:, None], tl.arange(0, C.depth)[None, :]
    inside = (heads < C.heads) & (columns < C.head_dim)
    rows = _token(stream.rows, rows_layout, batch, token) + heads * rows_layout.head
    x = tl.load(rows + columns * rows_layout.column, inside, other=0).to(tl.float32)

    mean, scale = 0.0, 1.0
    if C.normalised:
        if C.centred:
            mean = _mean(x, C)
            x = tl.where(inside, x - mean, 0.0)
        scale = tl.rsqrt(_mean(x * x, C) + eps)
        x = _weighted(x * scale, stream, heads, columns, C)

    if C.pairs:
        turns = (columns < 2 * C.pairs) & (token < shape.rotated_tokens)
        if C.interleaved:  # a thread holds both columns of a pair
            even, odd = tl.split(x.reshape(C.padded_heads, C.depth // 2, 2))
            partners, pair = tl.join(-odd, even).reshape(C.padded_heads, C.depth), columns // 2
        else:  # another thread has the partner, and reading it again from the cache is cheaper than an exchange
            pair, is_second = columns % C.pairs, columns >= C.pairs
            partner = tl.where(is_second, pair, pair + C.pairs)
            partners = tl.load(rows + partner * rows_layout.column, inside, other=0).to(tl.float32)
            partners = _weighted((partners - mean) * scale, stream, heads, partner, C)
            partners = tl.where(is_second, partners, -partners)
        entry = columns if C.per_column else pair
        cos_row, sin_row = _token(stream.cos, cos_layout, batch, token), _token(stream.sin, sin_layout, batch, token)
        cos = _load_small(cos_row, cos_layout.head, heads, entry * cos_layout.column, turns, C.angles_by_head, C)
        sin = _load_small(sin_row, sin_layout.head, heads, entry * sin_layout.column, turns, C.angles_by_head, C)
        x = tl.where(turns, x * cos + partners * sin, x)

    out = _token(Out, out_layout, batch, shape.first_token + token) + heads * out_layout.head
    tl.store(out + columns, narrow(x, Out.dtype.element_ty, C), inside)
