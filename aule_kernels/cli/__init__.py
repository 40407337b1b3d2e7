"""The `aule` command."""

import argparse
import sys
from collections.abc import Sequence

import torch

import aule_kernels as aule


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        from aule_kernels.cli import bench, demo, doctor, tune
    except ModuleNotFoundError as error:
        print(f"aule: the command needs {error.name}. Install it with `pip install {error.name}`.", file=sys.stderr)
        return 1
    parser = argparse.ArgumentParser(prog="aule", description="Fast attention for diffusion, on any GPU.")
    parser.add_argument("--version", action="version", version=f"aule {aule.__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")
    for name, command in {"demo": demo, "bench": bench, "tune": tune, "doctor": doctor}.items():
        own = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        command.add_arguments(own)
        own.set_defaults(run=command.run)
    options = parser.parse_args(arguments)
    try:
        return int(options.run(options))
    except (aule.AuleError, torch.cuda.OutOfMemoryError) as error:
        print(f"aule: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
