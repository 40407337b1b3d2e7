"""List the devices and back ends, why any is missing, and what the checks and timings have found."""

import argparse
import dataclasses
import itertools
import json
import platform

import aule_kernels as aule
from aule_kernels.backends.triton.runtime.card import is_paced, stand_in
from aule_kernels.core.errors import UnsupportedError
from aule_kernels.dispatch import cache
from aule_kernels.dispatch.trials.verdict import FAILED
from aule_kernels.platform import system


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    actions = parser.add_mutually_exclusive_group()
    actions.add_argument("--cache", action="store_true", help="list every check and timing, and not only failures")
    actions.add_argument("--clear-cache", action="store_true", help="forget them, so that they run again")


def _clear() -> int:
    try:
        return cache.clear()
    except OSError as error:
        raise UnsupportedError(f"{cache.folder()} cannot be cleared: {error.strerror}.") from None


def _print_cache(entries: list[cache.Entry], everything: bool) -> None:
    checks = [entry for entry in entries if entry.key.kind == "check"]
    timings = [entry for entry in entries if entry.key.kind in ("race", "tune")]
    failed = [entry for entry in checks if entry.outcome == FAILED]
    print(f"\nCache: {cache.folder()}")
    print(f"Checks: {len(checks) - len(failed)} passed, {len(failed)} failed. Timings: {len(timings)}.")
    shown = sorted(entries if everything else failed, key=lambda entry: entry.key.system)
    for where, own in itertools.groupby(shown, lambda entry: entry.key.system):
        print(f"\n{where}")
        for key, outcome, detail in own:
            print(f"  {key.subject}\n    {outcome}" + f": {detail}" * bool(detail))


def run(options: argparse.Namespace) -> int:
    if options.clear_cache:  # before any driver is touched
        removed = _clear()
        message = f"Removed {removed} from {cache.folder()}. Restart any program that is using Aule."
        print(json.dumps({"removed": removed}) if options.json else message)
        return 0
    facts = {"aule": system.build(), "python": platform.python_version(), "platform": platform.platform()}
    with aule.configure() as in_force:
        settings = dataclasses.asdict(in_force)
    entries = cache.entries()
    if options.json:
        listed = [{**key._asdict(), "outcome": outcome, "detail": detail} for key, outcome, detail in entries]
        stored = {"folder": str(cache.folder()), "entries": listed}
        print(
            json.dumps(
                {**facts, "settings": settings, "backends": aule.get_backend_info(test=True), "cache": stored}, indent=2
            )
        )
        return 0
    print("Aule {aule}, Python {python}, {platform}".format(**facts))
    defaults = dataclasses.asdict(aule.Settings())
    changed = [f"AULE_{name.upper()}={value}" for name, value in settings.items() if value != defaults[name]]
    changed += [f"AULE_STAND_IN={stand_in()}"] * bool(stand_in()) + ["AULE_STAND_IN_PACED=on"] * is_paced()
    print(f"Settings: {', '.join(changed) or 'the defaults'}\n")
    aule.print_backend_info()
    _print_cache(entries, options.cache)
    return 0
