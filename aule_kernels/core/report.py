"""What ran, and why something else did not."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from aule_kernels.platform import forks

# Text generation has a new length in every call.
MAX_SHAPE_LINES = 20


class Call(NamedTuple):
    """One kind of call, as a report shows it."""

    backend: str
    kernel: str
    shape: str
    fallbacks: tuple[str, ...] = ()
    non_finite: str = ""  # what check_finite found


class PendingErrors(NamedTuple):
    """One call's error in each head, which a GPU may still be computing."""

    is_ready: Callable[[], bool]
    read: Callable[[], list[float]]


class SampledError(NamedTuple):
    """An approximation's relative L2 error against exact attention, over the heads that were checked."""

    mean: float = 0.0
    worst: float = 0.0
    heads: int = 0

    def including(self, errors: list[float]) -> "SampledError":
        heads = self.heads + len(errors)
        mean = (self.mean * self.heads + sum(errors)) / heads
        return SampledError(mean, mean if math.isnan(mean) else max(self.worst, *errors), heads)  # max drops a NaN

    def __str__(self) -> str:
        return f"mean error {self.mean:.1%}, worst head {self.worst:.1%}"


class Report:
    """The attention calls made inside `with aule.record()`."""

    def __init__(self) -> None:
        self._counts: Counter[Call] = Counter()
        self._first_number: dict[str, int] = {}
        self._fused: Counter[str] = Counter()
        self._not_fused: Counter[str] = Counter()
        self._checked: set[Call] = set()
        self._pending: deque[tuple[str, PendingErrors]] = deque()
        self._errors: dict[str, SampledError] = {}
        self._lock = forks.lock()

    def add(self, call: Call) -> None:
        with self._lock:
            self._counts[call] += 1
            if call.non_finite:
                self._first_number.setdefault(call.non_finite, self._counts.total())

    def add_fusion(self, fused: str, refusal: str) -> None:
        """What one layer's call fused, or else why it fused nothing."""
        with self._lock:
            if fused:
                self._fused[fused] += 1
            else:
                self._not_fused[f"not fused: {refusal}"] += 1

    def has_error_of(self, call: Call) -> bool:
        return call in self._checked

    def add_errors(self, call: Call, errors: PendingErrors) -> None:
        with self._lock:
            self._checked.add(call)
            self._pending.append((f"{call.backend}/{call.kernel}", errors))
        self._settle_errors(wait=False)

    def _settle_errors(self, wait: bool) -> None:
        with self._lock:
            while self._pending and (wait or self._pending[0][1].is_ready()):
                kernel, errors = self._pending.popleft()
                self._errors[kernel] = self._errors.get(kernel, SampledError()).including(errors.read())

    def _tally(self, labels: Callable[[Call], Iterable[str]]) -> dict[str, int]:
        totals: Counter[str] = Counter()
        with self._lock:
            for call, count in self._counts.items():
                totals.update(dict.fromkeys(labels(call), count))
        return dict(totals.most_common())

    @property
    def calls(self) -> dict[str, int]:
        """Calls by back end."""
        return self._tally(lambda call: [call.backend])

    @property
    def kernels(self) -> dict[str, int]:
        """Calls by kernel, such as "triton/hopper"."""
        return self._tally(lambda call: [f"{call.backend}/{call.kernel}"])

    @property
    def shapes(self) -> dict[str, int]:
        """Calls by kernel and shape."""
        return self._tally(lambda call: [f"{call.backend}/{call.kernel}: {call.shape}"])

    @property
    def fallbacks(self) -> dict[str, int]:
        """Calls by the reason that a preferred back end or kernel did not take them."""
        return self._tally(lambda call: call.fallbacks) | dict(self._not_fused)

    @property
    def fused(self) -> dict[str, int]:
        """Layers' calls by what ran in one pass before attention, such as "QK-norm and RoPE"."""
        return dict(self._fused)

    @property
    def errors(self) -> dict[str, SampledError]:
        """By approximate kernel. Reading this waits for the GPU."""
        self._settle_errors(wait=True)
        return dict(self._errors)

    @property
    def non_finite(self) -> dict[str, int]:
        """Calls by what `check_finite` found, earliest first: a NaN spreads to every later call."""
        counts = self._tally(lambda call: [call.non_finite])
        numbers = self._first_number.copy()
        return {f"call {number}: {finding}": counts.get(finding, 1) for finding, number in numbers.items()}

    def __str__(self) -> str:
        if not (calls := self.calls):
            return "No attention calls."
        shares = ", ".join(f"{backend} {count}" for backend, count in calls.items())
        total = sum(calls.values())
        lines = [f"{total} attention call{'s' * (total != 1)}: {shares}"]
        if findings := self.non_finite:
            lines += ["WARNING: non-finite results, each from its first call on:"]
            lines += [*(f"{count:6} x {finding}" for finding, count in findings.items()), "Shapes:"]
        shapes = list(self.shapes.items())
        lines += [f"{count:6} x {shape}" for shape, count in shapes[:MAX_SHAPE_LINES]]
        if rarer := shapes[MAX_SHAPE_LINES:]:
            lines += [f"{sum(count for _, count in rarer):6} x in {len(rarer)} rarer shapes"]
        if errors := self.errors:
            lines += ["Heads checked against exact attention:"]
            lines += [f"{error.heads:6} x {kernel}: {error}" for kernel, error in errors.items()]
        if fused := self.fused:
            lines += ["Fused:", *(f"{count:6} x {what}" for what, count in fused.items())]
        if fallbacks := self.fallbacks:
            lines += ["Fallbacks:", *(f"{count:6} x {reason}" for reason, count in fallbacks.items())]
        return "\n".join(lines)
