"""How a warpgroup's tiles lie in its registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def product_layout(columns: int, depth: int = 16) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, depth])


@gluon.constexpr_function
def operand_layout(columns: int, bits: int = 16) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(0, product_layout(columns, 256 // bits), 32 // bits)
