"""The `aule` command."""

import argparse
import io
import sys
from collections.abc import Sequence

import aule_kernels as aule
from aule_kernels.core.errors import is_out_of_memory, summarise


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
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a redirected one may have a code page that lacks some characters
            stream.reconfigure(errors="backslashreplace")
    options = parser.parse_args(arguments)
    try:
        return int(options.run(options))
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if not (isinstance(error, aule.AuleError) or is_out_of_memory(error)):
            raise
        cause = error if isinstance(error, aule.AuleError) else f"out of memory ({summarise(error)})"
        print(f"aule: {cause}", file=sys.stderr)
        return 1
