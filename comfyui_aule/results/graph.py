"""A prompt's graph, in ComfyUI's API form."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

Graph = dict[str, Any]


def _is_link(graph: Graph, value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and isinstance(value[0], str) and value[0] in graph


def upstream(graph: Graph, node_ids: Iterable[str]) -> list[str]:
    """These nodes, and all that feed them."""
    found = [each for each in node_ids if each in graph]
    seen = set(found)
    for node_id in found:
        sources = {value[0] for value in graph[node_id]["inputs"].values() if _is_link(graph, value)} - seen
        seen |= sources
        found += sources
    return found


def signature(graph: Graph, node_id: str) -> str:
    """The same for as long as ComfyUI may reuse the node's result."""
    nodes = {each: (graph[each]["class_type"], graph[each]["inputs"]) for each in upstream(graph, [node_id])}
    return hashlib.sha256(json.dumps([node_id, nodes], sort_keys=True, default=str).encode()).hexdigest()
