"""How the pack joins a running ComfyUI: around each node, among its attention functions, and in its web server."""

import asyncio
import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from comfy.ldm.modules import attention
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from comfyui_aule import adapter, comfyui_private, runs, switch
from comfyui_aule.results import graph, texts
from comfyui_aule.takeover.coverage import take


def _denoisers(node: Any, inputs: list[Any]) -> list[Any]:
    """The models that a node samples with, given bare or in a guider."""
    kinds = getattr(node, "RETURN_TYPES", ())
    if "LATENT" not in kinds or "MODEL" in kinds:
        return []
    return [model for each in inputs if isinstance(model := getattr(each, "model_patcher", each), ModelPatcher)]


@functools.lru_cache(1)
def _is_switched_on(prompt_id: str) -> bool:
    """A run keeps to the state that it began with."""
    return switch.is_on()


@contextlib.contextmanager
def _around_node(prompt_id: str, node_id: str, node: Any, given: dict[str, list[Any]]) -> Iterator[None]:
    inputs = [each for values in given.values() if isinstance(values, (list, tuple)) for each in values]
    denoisers, kind = _denoisers(node, inputs), type(node).__name__
    is_covered = _is_switched_on(prompt_id) and not kind.startswith("Aule")
    run = runs.Run(prompt_id, node_id, kind, samples=bool(denoisers))
    try:
        with runs.opened(run), switch.covering(inputs, denoisers) if is_covered else contextlib.nullcontext():
            yield
    finally:
        if run.report or run.samples or run.warnings or run.table:
            prompt = next((each for each in comfyui_private.prompts() if each.id == prompt_id), None)
            is_in_graph = prompt is not None and node_id in prompt.graph  # a node can expand into others
            runs.keep(graph.signature(prompt.graph, node_id) if prompt and is_in_graph else prompt_id + node_id, run)


def attention_aule(*args: Any, **kwargs: Any) -> Tensor:
    """For nodes that offer a choice of ComfyUI's attention functions."""
    stock = getattr(attention.optimized_attention, "__wrapped__", attention.attention_pytorch)
    return take(adapter.comfyui_attention, stock, stock.__name__, *args, **kwargs)


async def _serve_texts(request: Any) -> Any:
    """The server holds the texts, so that they survive a reload and belong to one workflow."""
    from aiohttp import web

    def find(workflow_id: str) -> dict[str, str]:
        prompt = next((each for each in comfyui_private.prompts() if each.workflow_id == workflow_id), None)
        return texts.on_canvas(prompt) if prompt else {}

    return web.json_response(await asyncio.to_thread(find, request.query.get("workflow", "")))


def join() -> None:
    attention.register_attention_function("aule", attention.wrap_attn(attention_aule))
    is_watching = comfyui_private.watch_nodes(_around_node)
    if (server := comfyui_private.server()) is not None:
        server.routes.get("/aule/texts")(_serve_texts)
        if not is_watching:
            runs.log.warning(
                "Aule: this ComfyUI runs its nodes in a new way, so only the patch nodes work. Update Aule."
            )
