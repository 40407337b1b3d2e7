"""All that Aule knows of Triton's insides, each with what happens if a release changes it."""

from typing import Any


def gluon_source_type() -> Any:
    """What `triton.compile` takes for a Gluon kernel. Triton 3.9 made it public. Without it, Hopper's steps aside."""
    from triton.experimental import gluon

    return getattr(gluon, "GluonASTSource", None) or gluon._runtime.GluonASTSource


def hash_callees_first(function: Any, *callers: Any) -> None:
    """Up to 3.6, a function's hash depends on which of its callees were hashed before it, and so on the order in which
    threads compile. Without this, a new process may miss Triton's cache and compile again.
    """
    source = getattr(function, "fn", None)
    if source is not None and getattr(function, "hash", "") is None and not any(function is each for each in callers):
        for name in source.__code__.co_names:
            hash_callees_first(source.__globals__.get(name), function, *callers)
        hash(function)
