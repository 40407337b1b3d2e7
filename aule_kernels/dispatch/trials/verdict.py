"""The first-use check: before a GPU kernel's variant serves a call, it is compared with its definition.

Attention, the KV cache and the prologue each bring their own kind of input.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from aule_kernels.core.errors import FailedCheck
from aule_kernels.core.settings import Settings
from aule_kernels.dispatch import cache, routing
from aule_kernels.platform import child, system

PASSED, FAILED = OUTCOMES = "passed", "failed"
CPU = torch.device("cpu")

# As shares of the largest true value. They are several times a right kernel's error: the check is for a kernel
# that is broken, and must never switch off one that only rounds another way.
OUTPUT_TOLERANCE = {"float32": 2**-12, "float16": 2**-8, "bfloat16": 2**-5}


def relative_error(got: Tensor, want: Tensor) -> float:
    got, want = got.cpu().double(), want.detach()
    return float(torch.where(got == want, 0, got - want).abs().max() / want.nan_to_num(neginf=0).abs().max())


def fault_among(errors: Mapping[str, float]) -> str | None:
    """Each is a multiple of what is allowed."""
    wrong = (f"gave a wrong {name} ({e:.2g} times the allowed error)" for name, e in errors.items() if not e <= 1)
    return next(wrong, None)


def key_of(backend: str, device: torch.device, settings: Settings, variant: str) -> cache.Key:
    where = system.describe(device, routing.BACKENDS[backend].identity(settings))
    return cache.Key("check", where, f"{backend}/{variant}")


class Check(NamedTuple):
    key: cache.Key
    find_fault: Callable[[], str | None]
    repeatable: bool = True  # its input is always the same, so a failure is for good

    @property
    def outcome(self) -> str | None:
        """None if it is still to come."""
        entry = cache.find(self.key, OUTCOMES)
        return entry and entry.outcome

    def require(self) -> None:
        """Raises unless the variant is right.

        A wrong result, a crash and a second hang are remembered. An exception is not: it is quick to meet again, and
        its cause, such as a broken install or a full GPU, may have gone by then.
        """
        if (entry := cache.find(self.key, OUTCOMES)) is None:
            try:
                fault = self.find_fault()
            except child.ChildHung as hang:
                fault, warning = str(hang), self.key._replace(kind="time-out")
                if cache.find(warning) is None:
                    cache.keep(cache.Entry(warning, "once", fault))
                    raise FailedCheck(
                        f"its first-use check {fault}, and is tried once more at the next start"
                    ) from None
            entry = cache.Entry(self.key, FAILED if fault else PASSED, fault or "")
            entry = cache.keep(entry) if self.repeatable or not fault else entry
        if entry.outcome != PASSED:
            raise FailedCheck(f"its first-use check {entry.detail}")
