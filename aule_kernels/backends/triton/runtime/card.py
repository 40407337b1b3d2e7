"""The facts about a GPU that kernels and tiles are chosen by."""

import dataclasses
import functools
import os
from typing import NamedTuple

import torch

from aule_kernels.core.errors import InputError
from aule_kernels.core.settings import flag_in_environment, unquoted

KIB = 1024
STAND_INS = ("sm80", "sm86", "sm89")
GEFORCES = ("sm86", "sm89", "sm120", "sm121")
# Of one matrix instruction on any RTX 30, 40 or 50, by the type of its sums.
GEFORCE_CYCLES = {"f32": 32, "f16": 16, "s32": 16}
_NVIDIA_SHARED = {"sm80": 163 * KIB, "sm87": 163 * KIB, "sm90": 227 * KIB, "sm100": 227 * KIB, "sm103": 227 * KIB}
_AMD_WITH_MATRIX_UNITS = ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")


class Pace(NamedTuple):
    """Of the card that is present, as measured."""

    cycles: tuple[float, ...]  # as in GEFORCE_CYCLES
    gigahertz: float


@dataclasses.dataclass(frozen=True)
class Card:
    arch: str  # "sm86", "gfx1100" or "interpreter"
    name: str = ""
    processors: int = 1
    played_by: str = ""  # the arch of a card that stands in for this one, and runs its code
    pace: Pace | None = None  # of that card, if it is slowed to this one's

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
    def gains_from_fp16_sums(self) -> bool:
        """GeForce cards sum fp16 products twice as fast in fp16. Workstation cards of the same chips lose the race."""
        return self.arch in GEFORCES

    @property
    def gains_from_int8_values(self) -> bool:
        return self.arch in GEFORCES or self.arch.startswith("gfx12")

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


def stand_in() -> str | None:
    """For developers: the card to behave as. The one present takes its tiles, shared-memory limit and PTX."""
    typed = os.environ.get("AULE_STAND_IN", "")
    arch = unquoted(typed).lower().replace("_", "")
    if arch and arch not in STAND_INS:
        raise InputError(f"AULE_STAND_IN is {typed!r}, but it must be one of {', '.join(STAND_INS)}.")
    return arch or None


def is_paced() -> bool:
    if (paced := flag_in_environment("AULE_STAND_IN_PACED")) and stand_in() not in GEFORCES:
        raise InputError("AULE_STAND_IN_PACED gives a GeForce's pace, so it needs AULE_STAND_IN=sm86 or sm89.")
    return paced


def standing_in() -> str:
    """The words to follow a card's name."""
    pace = ", at its pace" * is_paced()
    return f" standing in as {stand_in()}{pace}" if stand_in() else ""


@functools.cache
def card_of(device: torch.device) -> Card:
    if interpreting():
        return Card("interpreter", "Triton's interpreter")
    facts = torch.cuda.get_device_properties(device)
    arch = facts.gcnArchName.split(":")[0] if torch.version.hip else f"sm{facts.major}{facts.minor}"
    paced = is_paced()
    if (played := stand_in()) is None:
        return Card(arch, facts.name, facts.multi_processor_count)
    if torch.version.hip or int(arch[2:]) < int(played[2:]):
        raise InputError(f"AULE_STAND_IN is {played}, but the {facts.name} ({arch}) cannot run that card's code.")
    card = Card(played, f"{facts.name} standing in", facts.multi_processor_count, played_by=arch)
    if not paced:
        return card
    from aule_kernels.backends.triton.runtime.stand_in import measure_pace

    return dataclasses.replace(card, pace=measure_pace(device, arch, card.processors))
