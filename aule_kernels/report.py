"""What ran, and why something else did not."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple


class Call(NamedTuple):
    """One kind of call, as a report shows it."""

    backend: str
    kernel: str
    shape: str
    fallbacks: tuple[str, ...] = ()


class Report:
    """The attention calls made inside `with aule.record()`."""

    def __init__(self) -> None:
        self._counts: Counter[Call] = Counter()
        self._lock = threading.Lock()

    def add(self, call: Call) -> None:
        with self._lock:
            self._counts[call] += 1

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
        return self._tally(lambda call: call.fallbacks)

    def __str__(self) -> str:
        if not (calls := self.calls):
            return "No attention calls."
        shares = ", ".join(f"{backend} {count}" for backend, count in calls.items())
        total = sum(calls.values())
        lines = [f"{total} attention call{'s' * (total != 1)}: {shares}"]
        lines += [f"{count:6} x {shape}" for shape, count in self.shapes.items()]
        if fallbacks := self.fallbacks:
            lines += ["Fallbacks:", *(f"{count:6} x {reason}" for reason, count in fallbacks.items())]
        return "\n".join(lines)
