"""What a Vulkan device offers, as plain data, and the choice between devices."""

import dataclasses
from collections.abc import Sequence

KINDS = ("discrete", "integrated", "virtual", "other", "software")  # best first
AMD, INTEL, NVIDIA = 0x1002, 0x8086, 0x10DE


@dataclasses.dataclass(frozen=True)
class Adapter:
    index: int
    name: str
    kind: str
    vendor: int
    driver: str
    uuid: bytes
    pci: tuple[int, int, int] | None
    extensions: frozenset[str]
    shared_bytes: int
    buffer_bytes: int
    max_workgroups: int
    keeps_infinities: bool  # if a shader asks it to
    has_int8_dots: bool  # four-way, in hardware
    lanes: int  # the subgroup size that the matrix shader asks for
    # (M, N) for each dtype with an M x N by N x N product into fp32.
    matrix_shapes: tuple[tuple[str, tuple[int, int]], ...]
    # The floating-point operations in one submit. Drivers reset a GPU that is busy for about 2 s.
    submit_flops: float

    def __str__(self) -> str:
        matrices = ", ".join(dtype for dtype, _ in self.matrix_shapes) or "none"
        return f"{self.index}: {self.name} ({self.kind}; driver {self.driver}; matrices: {matrices})"


def pick(adapters: Sequence[Adapter], wanted: str) -> Adapter | None:
    """By index, by part of the name, or the best. A number that is no index is a name, such as 4090."""
    if wanted.isdecimal() and (indexed := [each for each in adapters if each.index == int(wanted)]):
        return indexed[0]
    if wanted.isdecimal() and len(wanted) == 1:
        return None
    matches = [adapter for adapter in adapters if wanted.casefold() in adapter.name.casefold()]
    return min(matches, key=lambda adapter: KINDS.index(adapter.kind), default=None)
