"""The facts about a GPU that kernels and tiles are chosen by."""

import dataclasses
import functools
import os

import torch

KIB = 1024
_NVIDIA_SHARED = {"sm80": 163 * KIB, "sm87": 163 * KIB, "sm90": 227 * KIB, "sm100": 227 * KIB, "sm103": 227 * KIB}
_AMD_WITH_MATRIX_UNITS = ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")


@dataclasses.dataclass(frozen=True)
class Card:
    arch: str  # "sm86", "gfx1100" or "interpreter"
    name: str = ""
    processors: int = 1
    is_stand_in: bool = False  # another card runs this one's code

    @property
    def is_amd(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def is_hopper(self) -> bool:
        return self.arch == "sm90"

    @property
    def is_interpreter(self) -> bool:
        return self.arch == "interpreter"

    @property
    def splits_fp32(self) -> bool:
        """Into bf16 parts, for its matrix units. CDNA's take fp32 whole, and the rounding of RDNA's is untested."""
        return self.arch.startswith("sm")

    @property
    def shared_memory(self) -> int:
        """Bytes for one block."""
        return 64 * KIB if self.is_amd else _NVIDIA_SHARED.get(self.arch, 99 * KIB)

    @property
    def unfit(self) -> str | None:
        if self.is_amd and not self.arch.startswith(_AMD_WITH_MATRIX_UNITS):
            return f"{self.arch} has no matrix units (RDNA3, CDNA and later do)"
        if self.arch.startswith("sm") and int(self.arch[2:]) < 80:
            return f"Triton has no tensor-core code for {self.arch} (RTX 30 and later have it)"
        return None


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def card_of(device: torch.device) -> Card:
    if interpreting():
        return Card("interpreter", "Triton's interpreter")
    facts = torch.cuda.get_device_properties(device)
    arch = facts.gcnArchName.split(":")[0] if torch.version.hip else f"sm{facts.major}{facts.minor}"
    return Card(arch, facts.name, facts.multi_processor_count)
