"""Print what a checkout offers its users, as JSON: python interface.py CHECKOUT COMFYUI_DIR

A process of its own, since importing ComfyUI changes torch's global settings.
"""

import argparse
import dataclasses
import inspect
import json
import sys
from unittest import mock

sys.path[:0] = sys.argv[1:3]

import comfy.cli_args

comfy.cli_args.args.cpu = True

import torch

import aule_kernels as aule
import comfyui_aule
from aule_kernels import cli, flash_attn


def parameters(function):
    return [str(each.replace(annotation=each.empty)) for each in inspect.signature(function).parameters.values()]


def signatures():
    found = {name: getattr(aule, name) for name in aule.__all__ if name != "AuleError"}
    found |= {f"flash_attn.{name}": getattr(flash_attn, name) for name in flash_attn.__all__}
    found |= {f"Host.{name}": getattr(aule.Host, name) for name in ("running", "attention")}
    return {name: parameters(function) for name, function in found.items()}


def attributes():
    tensor = torch.zeros(1, 1, 1, 8)
    with aule.record() as report:
        results = {"module": aule.__all__, "report": dir(report), "explain": dir(aule.explain(tensor, tensor, tensor))}
    results["backend info"] = aule.get_backend_info()["torch"]
    return {kind: [name for name in names if not name.startswith("_")] for kind, names in results.items()}


def flags():
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse:
        cli.main([])
    parser = parse.call_args.args[0]
    (commands,) = (action.choices for action in parser._actions if action.choices)
    return {
        name: {flag: list(each.choices or ()) for each in own._actions for flag in each.option_strings}
        for name, own in {"aule": parser, **commands}.items()
    }


def nodes():
    def widget(name, kind, options=None):
        return {"name": name, "kind": kind, "default": (options or {}).get("default")}

    return {
        node_id: {
            "outputs": node.RETURN_TYPES,
            **{
                group: [widget(name, *spec) for name, spec in node.INPUT_TYPES().get(group, {}).items()]
                for group in ("required", "optional")
            },
        }
        for node_id, node in comfyui_aule.NODE_CLASS_MAPPINGS.items()
    }


interface = {
    "signatures": signatures(),
    "attributes": attributes(),
    "settings": dataclasses.asdict(aule.Settings()),
    "ops": {
        name: str(getattr(torch.ops.aule, name).default._schema)
        for name in ("attention", "attention_backward", "plain_attention")
    },
    "flags": flags(),
    "nodes": nodes(),
}
print(json.dumps(interface, indent=1))
