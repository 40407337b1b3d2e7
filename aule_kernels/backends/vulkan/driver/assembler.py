"""SPIR-V assembly text to binary, so that users need no shader compiler and git holds no binaries.

It reads what `spirv-dis --raw-id` prints, guided by the part of Khronos's grammar that our shaders use.
"""

import functools
import json
import re
import struct
from collections import deque
from collections.abc import Iterator
from importlib import resources
from typing import Any

MAGIC = 0x07230203
_TOKEN = re.compile(r'"[^"]*"|\S+')
_FLOAT_CONTROLS = re.compile(r"^.*(SignedZeroInfNanPreserve|SPV_KHR_float_controls).*$", re.MULTILINE)
_SPIRV = resources.files("aule_kernels.backends.vulkan") / "spirv"


def _float_word(text: str, kind: str) -> int:
    """`kind` is "f" for fp32, "e" for fp16 and "b" for bf16."""
    value = float.fromhex(text) if "0x" in text else float(text)
    if abs(value) >= 2.0**128:  # the disassembler's way to write infinity
        value *= float("inf")
    if kind == "e":
        return int(struct.unpack("<H", struct.pack("<e", value))[0])
    return int(struct.unpack("<I", struct.pack("<f", value))[0]) >> (16 if kind == "b" else 0)


class _Assembler:
    def __init__(self, grammar: dict[str, Any]) -> None:
        self.instructions, self.enums = grammar["instructions"], grammar["enums"]
        self.extended = grammar["extended"]
        self.float_kinds: dict[str, str] = {}

    def instruction(self, line: str) -> list[int]:
        tokens = deque(_TOKEN.findall(line))
        self.result = ""
        if len(tokens) > 1 and tokens[1] == "=":
            self.result, _ = tokens.popleft(), tokens.popleft()
        name = tokens.popleft()
        if name == "OpTypeFloat":
            self.float_kinds[self.result] = "b" if len(tokens) > 1 else {"16": "e", "32": "f"}[tokens[0]]
        self.float_kind = self.float_kinds.get(tokens[0]) if tokens else None
        opcode, *kinds = self.instructions[name]
        words = list(self.operands(kinds, tokens))
        if tokens:
            raise ValueError(f"unexpected operands in: {line}")
        return [len(words) + 1 << 16 | opcode, *words]

    def operands(self, kinds: list[str], tokens: deque[str]) -> Iterator[int]:
        for kind in kinds:
            if kind == "IdResult":
                yield int(self.result[1:])
            elif kind.endswith("*"):
                while tokens:
                    yield from self.operand(kind[:-1], tokens)
            elif tokens:
                yield from self.operand(kind, tokens)

    def operand(self, kind: str, tokens: deque[str]) -> Iterator[int]:
        token = tokens.popleft()
        if token.startswith("%"):
            yield int(token[1:])
        elif token.startswith('"'):
            text = token[1:-1].encode()
            yield from struct.unpack(f"<{len(text) // 4 + 1}I", text.ljust(len(text) // 4 * 4 + 4, b"\0"))
        elif kind in self.enums:
            members = [self.enums[kind][name] for name in token.split("|")]
            yield sum(value for value, *_ in members)
            for _, *parameters in members:
                yield from self.operands(parameters, tokens)
        elif kind == "LiteralSpecConstantOpInteger":
            opcode, _type, _result, *kinds = self.instructions[f"Op{token}"]
            yield opcode
            yield from self.operands(kinds, tokens)
        elif kind == "LiteralExtInstInteger":
            yield self.extended[token]
        elif kind == "LiteralContextDependentNumber" and self.float_kind:
            yield _float_word(token, self.float_kind)
        else:
            yield int(token) & 0xFFFFFFFF


def assemble(text: str, grammar: dict[str, Any]) -> bytes:
    header = dict(re.findall(r"^; (Version|Bound): (\S+)$", text, re.MULTILINE))
    major, minor = map(int, header["Version"].split("."))
    words = [MAGIC, major << 16 | minor << 8, 0, int(header["Bound"]), 0]
    assembler = _Assembler(grammar)
    for line in text.splitlines():
        if line and not line.startswith(";"):
            words += assembler.instruction(line)
    return struct.pack(f"<{len(words)}I", *words)


@functools.cache
def module(name: str, float_controls: bool = True) -> bytes:
    """A device without `float_controls` would reject their declaration."""
    text = (_SPIRV / f"{name}.spvasm").read_text()
    return assemble(
        text if float_controls else _FLOAT_CONTROLS.sub("", text), json.loads((_SPIRV / "grammar.json").read_text())
    )
