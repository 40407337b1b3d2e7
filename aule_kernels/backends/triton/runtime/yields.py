"""Make Hopper machine code leave the tensor cores their turn.

A warp keeps its scheduler until it stalls or yields, and meanwhile the other warps' products wait. ptxas can lay out a
softmax as a hundred instructions that do neither, and a kernel then takes up to 40% more cycles. Whether it does
changes with its version and with any edit, and PTX cannot ask for a yield. So the bit is set in the cubin.
That changes when an instruction issues, and never what it computes.
"""

import struct
from collections.abc import Iterator

import numpy as np

# An sm90 instruction is two 64-bit words. The first starts with the opcode, and the second has the scheduling bits.
_OPCODE = 0x1FF
_ARITHMETIC = (0x020, 0x021, 0x023, 0x045)  # FMUL, FADD, FFMA, I2FP
_STALL_SHIFT, _STALL = 41, 0xF
_KEEPS_TURN = 1 << 45
_REUSES_OPERANDS = 0xF << 58  # which only a warp that keeps its turn may do
_EXECUTABLE_SECTION = 4


def _code_sections(elf: bytearray) -> Iterator[np.ndarray]:
    """Each as a view, with a row for each instruction."""
    table, entry_bytes, entries = struct.unpack_from("<Q10xHH", elf, 0x28)
    for entry in range(entries):
        flags, start, size = struct.unpack_from("<8xQ8xQQ", elf, table + entry * entry_bytes)
        if flags & _EXECUTABLE_SECTION:
            yield np.frombuffer(elf, "<u8", size // 8, start).reshape(-1, 2)


def with_yields(cubin: bytes, period: int) -> bytes:
    """Where instructions issue on consecutive cycles, arithmetic yields after every `period` of them."""
    elf = bytearray(cubin)
    for code in _code_sections(elf):
        run = 0
        for index, (operation, scheduling) in enumerate(code.tolist()):
            run = run + 1 if scheduling >> _STALL_SHIFT & _STALL == 1 else 0
            if run >= period and operation & _OPCODE in _ARITHMETIC:
                code[index, 1], run = scheduling & ~(_KEEPS_TURN | _REUSES_OPERANDS), 0
    return bytes(elf)
