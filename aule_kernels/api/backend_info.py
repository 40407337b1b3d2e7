"""Which back ends can run on this computer."""

from typing import Any

from aule_kernels.core.scope import current_scope
from aule_kernels.dispatch import routing


def get_backend_info(*, test: bool = False) -> dict[str, dict[str, Any]]:
    """For each back end, best first: `available`, the `reason` if it is not, its `version` and `devices`.

    With `test`, Triton is available only if it compiles and runs a small kernel, which takes a second or two.
    """
    settings = current_scope().settings()
    info: dict[str, dict[str, Any]] = {}
    for name, backend in routing.BACKENDS.items():
        # A back end that is off is not even probed: its driver may be what crashes.
        if reason := routing.switched_off(name, settings):
            info[name] = {"available": False, "reason": reason, "version": "", "devices": []}
        else:
            status = backend.status(settings)
            missing = status.missing or (backend.self_test(settings) if test else None)
            info[name] = {
                "available": missing is None,
                "reason": missing,
                "version": status.version,
                "devices": list(status.devices),
            }
    return info


def get_available_backends() -> list[str]:
    """The back ends that can run here, best first."""
    return [name for name, facts in get_backend_info().items() if facts["available"]]


def print_backend_info() -> None:
    for name, facts in get_backend_info(test=True).items():
        print(
            f"{name:7} " + (f"available, {facts['version']}" if facts["available"] else f"missing: {facts['reason']}")
        )
        for device in facts["devices"]:
            print(f"{'':9} {device}")
