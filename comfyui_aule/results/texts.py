"""What the nodes show after a run: the report, each patch's one line, and the comparison's table."""

from collections import Counter
from collections.abc import Sequence

from comfyui_aule import runs, switch
from comfyui_aule.comfyui_private import Prompt
from comfyui_aule.results import gain, graph
from comfyui_aule.runs import Run, Use

REUSED = "reused from an earlier run"
_UNFINISHED = {
    "running": "Running...",
    "cancelled": "WARNING: the last run was cancelled.",
    "failed": "WARNING: the last run failed.",
}
_PATCHES = ("AuleAttentionPatch", "AuleVAEPatch", "AuleControlNetPatch")


def _runs_of(prompt: Prompt, reused_by: Sequence[str]) -> list[Run]:
    """Its own, and those of cached nodes that feed `reused_by`."""
    kept = list(runs.by_signature.items())
    candidates = {run.node_id for _, run in kept}.intersection(graph.upstream(prompt.graph, reused_by))
    signatures = {graph.signature(prompt.graph, node_id) for node_id in candidates}
    return [run for signature, run in kept if run.prompt_id == prompt.id or signature in signatures]


def _section(run: Run, prompt: Prompt) -> str:
    lines = [f"WARNING: {warning}" for warning in run.warnings]
    if run.report and not run.table:
        timings = sum((use.timings for use in run.uses.values()), Counter())
        first, *rest = run.report.splitlines()
        lines += ["; ".join(filter(None, [first, gain.describe(timings)])), *rest]
    if run.bypassed:
        lines += ["Calls that went round Aule:", *(f"{count:6} x {why}" for why, count in run.bypassed.items())]
    if run.samples and not any(owner.title == "Aule Attention Patch" or owner == switch.OWNER for owner in run.uses):
        lines += ["Its model ran without Aule: no Aule Attention Patch leads to it."]
    reused = f" ({REUSED})" * (run.prompt_id != prompt.id)
    return f"{run.kind} #{run.node_id}{reused}: " + "\n".join(lines) if lines else ""


def report(prompt: Prompt, reused_by: Sequence[str]) -> str:
    found = _runs_of(prompt, reused_by)
    sections = [section for run in found if (section := _section(run, prompt))]
    if reused_by and not any(run.report or run.warnings for run in found):
        sections.insert(
            0,
            "WARNING: no attention ran on Aule. Put Aule Attention Patch between the model and the sampler, and check "
            'that it is not bypassed or muted. Or turn on "Use Aule for every workflow" in the settings.',
        )
    return "\n\n".join(sections)


def _line(uses: Sequence[Use]) -> str:
    backends = sum((use.backends for use in uses), Counter())
    ran = ", ".join(f"{name} {count}" for name, count in backends.most_common())
    return ": ".join(filter(None, [ran, gain.describe(sum((use.timings for use in uses), Counter()))]))


def _patch_text(node_id: str, found: Sequence[Run], prompt: Prompt) -> str:
    served = [(run, use) for run in found for owner, use in run.uses.items() if owner.node_id == node_id]
    own_warnings = [warning for run in found if run.node_id == node_id for warning in run.warnings]
    line = _line([use for _, use in served]) or "WARNING: no attention call reached this patch."
    if prompt.graph[node_id]["class_type"] == "AuleAttentionPatch":
        line += "".join(f"; {error}" for run in dict(served) for error in run.errors)
    if bypassed := sum(run.bypassed.total() for run in dict(served)):
        line += f"; {bypassed} calls went round Aule"
    if served and all(run.prompt_id != prompt.id for run, _ in served):
        line += f" ({REUSED})"
    return "\n".join([line, *(f"WARNING: {warning}" for warning in own_warnings)])


def on_canvas(prompt: Prompt) -> dict[str, str]:
    """By node id. Under "switch" is the line for what the switch covered."""
    unfinished = _UNFINISHED.get(prompt.status, "")
    reused_by = [] if unfinished else prompt.outputs
    found, texts = _runs_of(prompt, reused_by), {}
    for node_id, node in prompt.graph.items():
        if node["class_type"] == "AuleAttentionReport":
            texts[node_id] = "\n\n".join(filter(None, [unfinished, report(prompt, reused_by)]))
        elif node["class_type"] in _PATCHES:
            texts[node_id] = unfinished or _patch_text(node_id, found, prompt)
        elif node["class_type"] == "AuleAttentionCompare":
            texts[node_id] = unfinished
    for run in found:
        if run.table:
            again = f"\nThese figures are {REUSED}. Change an input to measure again."
            texts[run.node_id] = run.table + again * (run.prompt_id != prompt.id)
    fresh = [run.uses[switch.OWNER] for run in found if run.prompt_id == prompt.id and switch.OWNER in run.uses]
    return texts | {"switch": _line(fresh)}
