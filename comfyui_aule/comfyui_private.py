"""The parts of ComfyUI that the pack uses and that are not public, each beside the way to go on without it."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import CellType
from typing import Any, NamedTuple

from comfy.ldm.modules import attention

AroundNode = Callable[[str, str, Any, dict[str, list[Any]]], contextlib.AbstractContextManager[object]]


class Prompt(NamedTuple):
    id: str
    graph: dict[str, Any]
    workflow_id: str | None
    outputs: list[str]
    status: str  # "running", "success", "cancelled" or "failed"


def attention_cells() -> list[CellType]:
    """Where each of ComfyUI's attention functions keeps the function that does its work.

    Models import those functions by name, so no other place reaches every caller. Without it, Aule gets the calls that
    carry ComfyUI's hook, and those that end in torch's SDPA.
    """
    wrappers = [each for name, each in vars(attention).items() if name.startswith("attention")]
    return [
        cell
        for wrapper in wrappers
        if hasattr(wrapper, "__wrapped__")
        for cell in getattr(wrapper, "__closure__", None) or ()
        if cell.cell_contents is wrapper.__wrapped__
    ]


def watch_nodes(around: AroundNode) -> bool:
    """Run every node inside `around(prompt_id, node_id, node, inputs)`. Without it, only the patch nodes work."""
    execution: Any = sys.modules.get("execution")
    if (stock := getattr(execution, "get_output_data", None)) is None:
        return False

    @functools.wraps(stock)
    async def get_output_data(prompt_id: str, node_id: str, node: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        with around(prompt_id, node_id, node, inputs):
            return await stock(prompt_id, node_id, node, inputs, *args, **kwargs)

    execution.get_output_data = get_output_data
    return True


def server() -> Any:
    """None where ComfyUI is used as a library."""
    return getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)


def _prompt(item: tuple[Any, ...], status: str) -> Prompt:
    _, prompt_id, graph, extra, outputs, *_ = item
    canvas = (extra.get("extra_pnginfo") or {}).get("workflow")
    return Prompt(prompt_id, graph, canvas.get("id") if isinstance(canvas, dict) else None, outputs, status)


def prompts() -> Iterator[Prompt]:
    """The one that is running, then the finished ones, newest first."""
    if (queue := getattr(server(), "prompt_queue", None)) is None:
        return
    for item in queue.get_current_queue_volatile()[0]:
        yield _prompt(item, "running")
    for entry in reversed(queue.get_history().values()):
        status = entry["status"] or {}
        cancelled = any(kind == "execution_interrupted" for kind, _ in status.get("messages", ()))
        ended = "success" if status.get("status_str") == "success" else "cancelled" if cancelled else "failed"
        yield _prompt(entry["prompt"], ended)
