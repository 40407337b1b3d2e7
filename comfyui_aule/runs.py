"""What attention did while each node ran, kept for the texts on the canvas."""

import contextlib
import contextvars
import dataclasses
import logging
import threading
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import aule_kernels as aule
from comfyui_aule.results.gain import Timing

log = logging.getLogger("aule_kernels")

MAX_RUNS = 512


class Owner(NamedTuple):
    """The patch node, or the switch, that put some calls on Aule."""

    title: str
    node_id: str | None = None

    def __str__(self) -> str:
        return self.title + (f" #{self.node_id}" if self.node_id else "")


@dataclasses.dataclass
class Use:
    """One owner's share of a run."""

    backends: Counter[str] = dataclasses.field(default_factory=Counter)
    timings: Counter[Timing] = dataclasses.field(default_factory=Counter)


@dataclasses.dataclass(eq=False)
class Run:
    """One node's execution."""

    prompt_id: str = ""
    node_id: str = ""
    kind: str = ""  # the node's class
    samples: bool = False
    report: str = ""
    errors: list[str] = dataclasses.field(default_factory=list)  # of each approximate kernel
    table: str = ""  # what Aule Attention Compare found
    uses: defaultdict[Owner, Use] = dataclasses.field(default_factory=lambda: defaultdict(Use))
    bypassed: Counter[str] = dataclasses.field(default_factory=Counter)  # calls that went round Aule, by reason
    warnings: list[str] = dataclasses.field(default_factory=list)
    thread: threading.Thread = dataclasses.field(default_factory=threading.current_thread)
    context: contextvars.Context = dataclasses.field(default_factory=contextvars.Context)

    def warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)
            log.warning("Aule: %s", warning)


# ComfyUI runs one node at a time, although a node may use several threads.
_open: list[Run] = []
by_signature: OrderedDict[str, Run] = OrderedDict()


def current() -> Run:
    """Outside any node, one that nobody reads."""
    return _open[-1] if _open else Run()


@contextlib.contextmanager
def opened(run: Run) -> Iterator[Run]:
    with aule.record() as report:
        run.context = contextvars.copy_context()
        _open.append(run)
        try:
            yield run
        finally:
            _open.remove(run)
            if report.calls:
                run.report, run.errors = str(report), [str(error) for error in report.errors.values()]
                log.info("Aule: %s", run.report.splitlines()[0])


def ensure_open() -> contextlib.AbstractContextManager[Run]:
    """For ComfyUI as a library, where no node is running."""
    return contextlib.nullcontext(current()) if _open else opened(Run())


def in_its_context(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Reports belong to a context, which the threads of the multi-GPU split do not inherit."""
    if (run := current()).thread is threading.current_thread():
        return function(*args, **kwargs)
    return run.context.copy().run(function, *args, **kwargs)


def keep(signature: str, run: Run) -> None:
    by_signature[signature] = run
    by_signature.move_to_end(signature)
    if len(by_signature) > MAX_RUNS:
        by_signature.popitem(last=False)
