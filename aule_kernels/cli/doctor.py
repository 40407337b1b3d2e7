"""List the devices and back ends, and why any is missing."""

import argparse
import dataclasses
import json
import platform

import aule_kernels as aule


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(options: argparse.Namespace) -> int:
    system = {"aule": aule.__version__, "python": platform.python_version(), "platform": platform.platform()}
    with aule.configure() as in_force:
        settings = dataclasses.asdict(in_force)
    if options.json:
        print(json.dumps({**system, "settings": settings, "backends": aule.get_backend_info()}, indent=2))
        return 0
    print("Aule {aule}, Python {python}, {platform}".format(**system))
    defaults = dataclasses.asdict(aule.Settings())
    changed = [f"AULE_{name.upper()}={value}" for name, value in settings.items() if value != defaults[name]]
    print(f"Settings: {', '.join(changed) or 'the defaults'}\n")
    aule.print_backend_info()
    return 0
