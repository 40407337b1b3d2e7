"""What each sampler's last run did, kept for the report node."""

import dataclasses
import logging
from typing import Any

log = logging.getLogger("aule_kernels")

MAX_RUNS = 256


@dataclasses.dataclass
class Run:
    prompt_id: str | None
    texts: list[str]  # one for each time that the node sampled


_by_node: dict[str, Run] = {}


def executing() -> Any:
    """The prompt and node that ComfyUI is executing, or None outside its executor."""
    try:
        from comfy_execution.utils import get_executing_context
    except ImportError:
        return None
    return get_executing_context()


def remember(text: str) -> None:
    if (context := executing()) is None:
        return
    last = _by_node.pop(context.node_id, None)
    earlier = last.texts if last and last.prompt_id == context.prompt_id else []
    _by_node[context.node_id] = Run(context.prompt_id, [*earlier, text])
    if len(_by_node) > MAX_RUNS:
        del _by_node[next(iter(_by_node))]


def of_this_prompt(node_id: str) -> Run | None:
    run, context = _by_node.get(node_id), executing()
    return run if run and context and run.prompt_id == context.prompt_id else None
