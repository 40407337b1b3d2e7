"""Every private name of Triton that Aule uses. Only the Hopper kernel needs one, and it steps aside without it."""

from typing import Any


def gluon_source_type() -> Any:
    """What `triton.compile` takes for a Gluon kernel. Triton 3.9 made it public."""
    from triton.experimental import gluon

    return getattr(gluon, "GluonASTSource", None) or gluon._runtime.GluonASTSource
